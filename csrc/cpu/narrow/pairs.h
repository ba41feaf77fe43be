// tile.h's work for bfloat16 operands of AVX512-BF16, a whole vector of them at a time. The products take so little
// time in that format that widening each element to a float and back would double it.
#pragma once

#include "tile.h"

#ifdef __AVX512F__
namespace fastdrop {
namespace {

constexpr int64_t kPairLanes = 2 * kLanes<float>;

FD_INLINE __mmask32 first_lanes(int64_t count) { return count >= kPairLanes ? ~0u : (1u << count) - 1; }

FD_INLINE __m512i fetch_pairs(const Dropped<BFloat>& from, int64_t i, int64_t j, __mmask32 lanes) {
  const BFloat* const at = from.wide + i * from.tile.stride + j;
  prefetch(at, from.tile.ahead);
  const __m512i values = _mm512_maskz_loadu_epi16(lanes, at);
  return from.tile.mask.flags ? values & read<__m512i>(from.tile.mask[i] + j) : values;
}

template <>
struct Tiles<BFloatPairs, BFloat> {
  using General = GeneralTiles<BFloatPairs, BFloat>;

  static FD_NOINLINE void pack_left(Matrix<float> to, Dropped<BFloat> from) {
    if (from.tile.activation != Activation::none) return General::pack_left(to, from);
    for (int64_t i = 0; i < from.tile.rows; ++i) {
      for (int64_t j = 0; j < from.tile.columns; j += kPairLanes) {
        write(to.at(i) + j / 2, fetch_pairs(from, i, j, first_lanes(from.tile.columns - j)));
      }
    }
  }

  static FD_NOINLINE void pack_right(Panels<float> to, Dropped<BFloat> from) {
    if (from.tile.activation != Activation::none) return General::pack_right(to, from);
    const Bits front = lane_numbers<uint32_t>() * 0x10001 + (kPairLanes << 16), back = front + kLanes<float> * 0x10001;
    for (int64_t i = 0; i < from.tile.rows; i += 2) {
      for (int64_t j = 0; j < from.tile.columns; j += kPairLanes) {
        const __mmask32 lanes = first_lanes(from.tile.columns - j);
        const __m512i upper = fetch_pairs(from, i, j, lanes);
        const __m512i lower = i + 1 < from.tile.rows ? fetch_pairs(from, i + 1, j, lanes) : __m512i{};
        write(to.at(i / 2, j / kLanes<float>), _mm512_permutex2var_epi16(upper, __m512i(front), lower));
        write(to.at(i / 2, j / kLanes<float> + 1), _mm512_permutex2var_epi16(upper, __m512i(back), lower));
      }
    }
  }

  static FD_NOINLINE void write_out(BFloat* out, Matrix<float> product, TileWork tile, float factor, const float* bias,
                                    const BFloat* added) {
    if (bias || tile.columns % kPairLanes) return General::write_out(out, product, tile, factor, bias, added);
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int16_t* const flags = tile.mask.flags ? tile.mask[i] : nullptr;
      for (int64_t j = 0; j < tile.columns; j += kPairLanes) {
        const int64_t at = i * tile.stride + j;
        if (added) prefetch(added + at, tile.ahead);
        if (added != out) prefetch(out + at, tile.ahead);
        Floats values[2];
        FD_UNROLL
        for (int64_t half = 0, k = 0; half < 2; ++half, k += kLanes<float>) {
          values[half] = load(product.at(i) + j + k) * factor;
          if (flags) values[half] = kept(values[half], flags + j + k);
          if (added) values[half] += load(added + at + k);
        }
        write(out + at, BFloatPairs::round(values));
      }
    }
  }
};

}  // namespace
}  // namespace fastdrop
#endif
