// How matrix operands are held. A word is what one lane multiplies at a time: kPack neighbours along the summed
// dimension. It has the accumulator's size and is declared with its type, whatever its bits mean.
#pragma once

#include "vectors.h"

namespace fastdrop {
namespace {

// Operands widened to the accumulator's type.
template <class A>
struct Widened {
  using Word = A;
  using V = Vector<A>;
  static constexpr int kPack = 1;

  static FD_INLINE V multiply_add(V sum, V a, V b) { return sum + a * b; }
  static FD_INLINE V exp2(V v) { return Math<A>::exp2(v); }
  // Stores the elements from `column` of a row whose words run along it.
  static FD_INLINE void put(Word* row, int64_t column, V v) { write(row + column, v); }
  // The words that run down kPack rows.
  static FD_INLINE V interleave(const V (&rows)[kPack]) { return rows[0]; }
};

#ifdef __AVX512F__
// Pairs of bfloat16, which AVX512-BF16 multiplies at twice the rate of floats. Its instructions are written as
// assembly because a target attribute would be needed on every template that inlines them, for all formats alike.
struct BFloatPairs {
  using Word = float;
  using V = Floats;
  static constexpr int kPack = 2;

  static bool supported() { return __builtin_cpu_supports("avx512bf16"); }

  static FD_INLINE V multiply_add(V sum, V a, V b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  // A minimax cubic for 2^f on [0, 1). Its relative error, 9e-5, is far below that of the rounding which follows.
  static FD_INLINE V exp2(V v) {
    const V f = _mm512_reduce_ps(v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(((0.0770670f * f + 0.2276450f) * f + 0.6951168f) * f + 1.0f, v);
  }

  static FD_INLINE void put(Word* row, int64_t column, V v) {
    __m256i rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(v));
    write(reinterpret_cast<BFloat*>(row) + column, rounded);
  }

  // The first vector's elements, and then the second's.
  static FD_INLINE __m512i round(const V (&values)[kPack]) {
    __m512i rounded;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(values[0]), "v"(values[1]));
    return rounded;
  }

  static FD_INLINE V interleave(const V (&rows)[kPack]) {
    const Bits order = lane_numbers<uint32_t>() * 0x10001 + (kLanes<float> << 16);
    return V(_mm512_permutexvar_epi16(__m512i(order), round(rows)));
  }
};
#endif

// e^(score - shift). Subtracting first keeps a mask of the lowest finite value from overflowing.
template <class Format, class Shift>
FD_INLINE typename Format::V shifted_exp(typename Format::V score, Shift shift) {
  return Format::exp2((score - shift) * typename Format::Word(1.4426950408889634));
}

// Calls f(element, format) with the fastest format that this processor has for the dtype.
template <class F>
void with_format(DType dtype, F f) {
  switch (dtype) {
    case DType::float16:
      return f(Half{}, Widened<float>{});
    case DType::bfloat16:
#ifdef __AVX512F__
      if (BFloatPairs::supported()) return f(BFloat{}, BFloatPairs{});
#endif
      return f(BFloat{}, Widened<float>{});
    case DType::float32:
      return f(float{}, Widened<float>{});
    case DType::float64:
      return f(double{}, Widened<double>{});
  }
}

}  // namespace
}  // namespace fastdrop
