// One tile of softmax_scale * query @ key^T + attn_mask, which both passes must compute to the same bits.
#pragma once

#include "visibility.h"

namespace fastdrop {
namespace {

// Scales and masks `rows` rows from the block's row `first`, in place. What a row does not see becomes -inf, up to
// the end of the tile's last vector. peaks[i] gets row i's lane-wise maximum. M is void where there is no attn_mask.
template <class A, class M>
FD_NOINLINE void mask_scores(const AttentionJob& job, const Block& block, Tile tile, Matrix<A> scores, int64_t first,
                             int64_t rows, Vector<A>* peaks) {
  constexpr bool kMasked = !std::is_void_v<M>;
  const A scale = A(job.softmax_scale);
  const Vector<A> hidden = splat(-kInfinity<A>);
  Matrix<const M> mask{};
  if constexpr (kMasked) mask = block.rows_of<const M>(job.attn_mask).from(first, tile.first);

  for (int64_t i = 0; i < rows; ++i) {
    A* const row = scores.at(first + i);
    const int64_t visible = tile.visible(first + i);
    const auto score = [&](int64_t j, int64_t stride, int64_t count) __attribute__((always_inline)) {
      if constexpr (kMasked) return load(row + j) * scale + load_some<A>(mask.at(i) + j * stride, stride, count);
      return load(row + j) * scale;
    };
    Vector<A> peak = hidden;
    int64_t j = 0;
    if (!kMasked || mask.column == 1) {
      for (; j + kLanes<A> <= visible; j += kLanes<A>) {
        const Vector<A> value = score(j, 1, kLanes<A>);
        store(row + j, value);
        peak = larger(peak, value);
      }
    }
    for (; j < visible; j += kLanes<A>) {
      const Vector<A> value = lane_numbers<A>() < A(visible - j) ? score(j, mask.column, visible - j) : hidden;
      store(row + j, value);
      peak = larger(peak, value);
    }
    for (; j < tile.keys; j += kLanes<A>) store(row + j, hidden);
    peaks[i] = peak;
  }
}

// Room for a block's tile, and a row that completes the last word. The spare vector spreads a column over cache sets.
template <class A>
Matrix<A> take_tile(const Schedule& schedule, Carver& carver) {
  return take_matrix<A>(carver, schedule.block_rows + 1, schedule.tile_keys + kLanes<A>);
}

template <class T, class Format, class A = typename Format::Word>
class Scores {
 public:
  Scores(const Schedule& schedule, Carver& carver)
      : values(take_tile<A>(schedule, carver)),
        schedule_(schedule),
        job_(schedule.job),
        queries_(take_matrix<A>(carver, schedule.block_rows, divide_up(job_.width, Format::kPack))),
        keys_(carver, schedule.keys, job_.width) {}

  const Matrix<A> values;

  void pack(const Block& block, bool new_keys) {
    if (new_keys) keys_.pack(block.keys_of<const T>(job_.key), schedule_.keys);
    pack_rows<Format>(queries_, block.rows_of<const T>(job_.query), block.rows, job_.width);
  }

  // Calls f(first row, rows, their peaks) for each strip of kLanes rows, while masking has left it in L1.
  template <class F>
  FD_INLINE void each_strip(const Block& block, Tile tile, F f) const {
    matmul<Format>(values, queries_, keys_.from(tile.first), block.rows, tile.keys, job_.width, false);
    const auto masking = [](auto type) { return mask_scores<A, std::remove_pointer_t<decltype(type)>>; };
    const auto mask = job_.mask_kind == MaskKind::none ? mask_scores<A, void> : with_mask_type<T>(job_, masking);
    Vector<A> peaks[kLanes<A>] = {};
    for (int64_t first = 0; first < block.rows; first += kLanes<A>) {
      const int64_t rows = least(block.rows - first, kLanes<A>);
      mask(job_, block, tile, values, first, rows, peaks);
      f(first, rows, peaks);
    }
  }

 private:
  const Schedule& schedule_;
  const AttentionJob& job_;
  const Matrix<A> queries_;
  Transposed<Format> keys_;
};

}  // namespace
}  // namespace fastdrop
