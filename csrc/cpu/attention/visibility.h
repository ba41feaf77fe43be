// Which keys attn_mask hides from all of a block's rows, so that both passes can skip them.
#pragma once

#include "../matrix/pack.h"
#include "schedule.h"

namespace fastdrop {
namespace {

// Libraries hide a score by adding the lowest float, which is -65,504 in float16. Such a score counts for nothing,
// provided that its row has one that the mask leaves alone. kernels/survey.py has the same limits.
constexpr float kHiding = -65000, kHarmless = -1000;

// Returns f(a null pointer to attn_mask's element type). T is the operands' type.
template <class T, class F>
FD_INLINE auto with_mask_type(const AttentionJob& job, F f) {
  if (job.mask_kind == MaskKind::boolean) return f(static_cast<const Visible*>(nullptr));
  if (job.mask_kind == MaskKind::additive) return f(static_cast<const T*>(nullptr));
  return f(static_cast<const float*>(nullptr));
}

template <class T, class A>
class VisibleKeys {
 public:
  VisibleKeys(const Schedule& schedule, const Block& block)
      : schedule_(schedule), job_(schedule.job), block_(block), end_(schedule.seen(block.first + block.rows)) {
    if (job_.mask_kind == MaskKind::none || !end_) return;
    limit_ = each_row_shows_a_key() ? A(kHiding) : -kInfinity<A>;
    while (end_ > 0 && hides((end_ - 1) / kLanes<A> * kLanes<A>, end_)) end_ = (end_ - 1) / kLanes<A> * kLanes<A>;
    while (begin_ + kKeyStep < end_ && hides(begin_, begin_ + kKeyStep)) begin_ += kKeyStep;
  }

  bool fit_one_tile() const { return end_ - begin_ <= schedule_.tile_keys; }

  // There is always a first tile, if only an empty one, so that it can start the block's sums.
  template <class F>
  void each_tile(F f) const {
    int64_t first = begin_;
    do {
      const int64_t keys = least(schedule_.tile_keys, end_ - first);
      if (first > begin_ && job_.mask_kind != MaskKind::none && hides(first, first + keys)) continue;
      f(Tile{first, keys, job_.is_causal ? block_.first + 1 - first : schedule_.tile_keys, first == begin_});
    } while ((first += schedule_.tile_keys) < end_);
  }

 private:
  int64_t distinct_rows() const { return job_.attn_mask.row ? block_.rows : 1; }

  // It looks only where a row of a usual mask has one: at both ends and on the diagonal.
  FD_NOINLINE bool each_row_shows_a_key() const {
    return with_mask_type<T>(job_, [&](auto type) {
      const auto mask = block_.rows_of<std::remove_pointer_t<decltype(type)>>(job_.attn_mask);
      const auto shows = [&](int64_t i, int64_t j) { return load_some<A>(mask.at(i) + j * mask.column, 1, 1)[0] > kHarmless; };
      for (int64_t i = 0; i < distinct_rows(); ++i) {
        const int64_t diagonal = least(block_.first + i + most(job_.keys - job_.queries, 0), end_ - 1);
        if (!shows(i, 0) && !shows(i, diagonal) && !shows(i, end_ - 1)) return false;
      }
      return true;
    });
  }

  FD_NOINLINE bool hides(int64_t first, int64_t end) const {
    return with_mask_type<T>(job_, [&](auto type) {
      const auto mask = block_.rows_of<std::remove_pointer_t<decltype(type)>>(job_.attn_mask);
      for (int64_t j = first; j < end; j += kLanes<A>) {
        const int64_t count = least(end - j, kLanes<A>);
        auto is_hidden = splat(A(0)) == 0;
        for (int64_t i = 0; i < distinct_rows(); ++i) {
          is_hidden &= load_some<A>(mask.at(i) + j * mask.column, mask.column, count) <= limit_;
        }
        for (int64_t lane = 0; lane < count; ++lane) {
          if (!is_hidden[lane]) return false;
        }
      }
      return true;
    });
  }

  const Schedule& schedule_;
  const AttentionJob& job_;
  const Block& block_;
  int64_t begin_ = 0, end_;
  A limit_ = 0;  // the highest entry that hides its score
};

}  // namespace
}  // namespace fastdrop
