// Where the gradient of an additive attn_mask is summed. A span of the schedule holds all heads that share some
// matrices of it, and their sum has those matrices one below the other.
#pragma once

#include "shared_sum.h"

namespace fastdrop {
namespace {

inline bool shared_by_batch_only(const Strided<void>& grad) { return grad.data && !grad.batch && grad.head; }

template <class T, class A>
class MaskGradient {
  auto writer() const {
    return [this](auto... arguments) {
      job_.mask_kind == MaskKind::additive ? write_rows<T>(arguments...) : write_rows<float>(arguments...);
    };
  }

 public:
  MaskGradient(const Schedule& schedule, int part, Carver& carver)
      : job_(schedule.job),
        grad_(job_.grad_mask),
        matrices_(shared_by_batch_only(grad_) ? schedule.group : 1),
        rows_(grad_.row ? job_.queries : 1),
        columns_(grad_.column ? job_.keys : 1),
        sum_(schedule, part, carver,
             (grad_.batch ? 1 : job_.batch) * (grad_.head ? matrices_ : job_.heads) * job_.queries,
             grad_.data ? matrices_ * rows_ : 0, columns_),
        block_sum_(take_matrix<A>(carver, 1, shared_by_rows() ? columns_ : 0)) {}

  // The rows that the block adds to, or null. Softmax ignores what all keys share, so that gradient stays zero.
  Matrix<A> open(const Block& block) const {
    const Matrix<A> sum = sum_.open(block);
    if (!grad_.data || !grad_.column) return {};
    if (!shared_by_rows()) return sum.from(block.head % matrices_ * rows_ + block.first);
    std::memset(block_sum_.data, 0, block_sum_.row * sizeof(A));
    return {block_sum_.data, 0};
  }

  void close(const Block& block) const {
    A* const total = sum_.of(block).at(block.head % matrices_);
    for (int64_t j = 0; j < block_sum_.row; j += kLanes<A>) store(total + j, load(total + j) + load(block_sum_.data + j));
    sum_.close(block, writer());
  }

  void merge() const { sum_.merge(writer()); }

 private:
  bool shared_by_rows() const { return grad_.data && grad_.column && !grad_.row; }

  template <class M>
  FD_NOINLINE void write_rows(const Block& span, Matrix<A> sum, int64_t first, int64_t rows) const {
    const A scale = A(kept_scale(job_));
    for (int64_t i = first; i < first + rows; ++i) {
      unpack(span.matrix<M>(grad_, span.head + i / rows_).from(i % rows_), sum.from(i), 1, columns_, &scale);
    }
  }

  const AttentionJob& job_;
  const Strided<void>& grad_;
  const int64_t matrices_, rows_, columns_;
  const SharedSum<A> sum_;
  const Matrix<A> block_sum_;  // adding every row straight to the total would round far more
};

}  // namespace
}  // namespace fastdrop
