// The products of a narrow Linear on a CPU, from one pass over a wide matrix. With S = keep * activation(wide):
//
//   low_out     = factor * S @ weight^T + bias
//   wide_out    = factor * keep * activation'(wide) * (low @ weight) + bias + added
//   grad_weight = factor * low^T @ S
//   grad_bias   = the sums of wide's columns
//   copy        = wide, bit for bit
//
// wide, added, wide_out and copy are [rows, columns], low and low_out [rows, rank], and the weights [rank, columns].
// The decision for (i, j) is that of position i * columns + j in docs/mask.md.
// Python has checked every pointer and size before they arrive here.
#pragma once

#include "job.h"

namespace fastdrop {

// An operand that no result needs may be null, and so may bias and added. low_out and wide_out exclude each other,
// grad_bias comes only with grad_weight, copy only with low_out, and added has wide_out's dtype and may be wide_out.
// The order of the fields is the one that launch.h asks for.
struct NarrowJob {
  enum Operand { wide, weight, low, bias, added, low_out, wide_out, grad_weight, grad_bias, copy, kOperands };

  KeySource key;
  void* addresses[kOperands];
  DType types[kOperands];  // all are float64, or none
  int64_t rows, columns, rank;
  DType format;  // the products are at least as exact as in this dtype
  Activation activation;
  uint64_t threshold;  // p * 2^48
  double factor;
  int64_t weight_strides[2], grad_weight_strides[2];  // one of the latter is 1. Every other operand is contiguous

  FD_INLINE bool has(Operand operand) const { return addresses[operand]; }
};

}  // namespace fastdrop
