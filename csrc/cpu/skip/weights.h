// The weight and the terms of its gradient, transposed so that a kept channel is whole rows. All parts share them.
#pragma once

#include "../../skip.h"
#include "../matrix/pack.h"
#include "../parallel.h"

namespace fastdrop {
namespace {

template <class A>
class Weights {
 public:
  Weights(const SkipJob& job, int terms, void* memory = nullptr)
      : job_(job),
        rows_(job.channels * job.taps),
        stride_(round_up(job.outputs, kLanes<A>)),
        terms_(job.addresses[SkipJob::grad_weight] ? terms : 0),
        data_(static_cast<A*>(memory)) {}

  size_t bytes() const { return (1 + terms_) * rows_ * stride_ * sizeof(A); }
  Matrix<A> transposed() const { return {data_, stride_}; }
  Matrix<A> term(int index) const { return transposed().from(terms_ ? (1 + index) * rows_ : 0); }

  // Each of these does one part's share of the rows.
  void read(int part, int parts) const {
    const Range rows = Range{0, rows_}.share(part, parts, kLanes<A>);
    const Matrix<A> weight{job_.at<A>(SkipJob::weight), rows_};
    unpack_any(transposed().from(rows.first).transposed(), weight.from(0, rows.first), job_.outputs, rows.size, A(1));
  }

  void write_gradient(int part, int parts) const {
    const Range rows = Range{0, rows_}.share(part, parts, kLanes<A>);
    const Matrix<A> grad{job_.at<A>(SkipJob::grad_weight), rows_}, sums = term(0).from(rows.first);
    for (int index = 1; index < terms_; ++index) add_to(sums, term(index).from(rows.first), rows.size, job_.outputs);
    unpack_any(grad.transposed().from(rows.first), sums, rows.size, job_.outputs, A(1));
  }

 private:
  const SkipJob& job_;
  const int64_t rows_, stride_;
  const int terms_;
  A* const data_;
};

}  // namespace
}  // namespace fastdrop
