// Moves whole samples between a batch and the rows that a branch runs on. docs/mask.md specifies each sample's row.
//
//   take:  out[row]    = weight * gamma * source[sample]    grad_gamma = the sum of weight * source[sample] * other[row]
//   put:   out[sample] = weight * gamma * source[row] + other[sample]
//   table: out[0][sample] = row, out[1][row] = sample, out[2][sample] = whether it is kept
//
// A sample is `size` dense elements, along which gamma repeats. One with no row, or with a weight of 0, is not read.
// Python has checked every pointer and size before they arrive here.
#pragma once

#include "job.h"

namespace fastdrop {

// Any operand but out may be null. gamma and its gradient have the accumulator's type, and `drawn` receives the key.
// The order of the fields is the one that launch.h asks for.
struct SamplesJob {
  enum Operand { source, gamma, other, out, grad_gamma, drawn, kOperands };
  enum class Pass { take, put, table };
  enum class Weights { ones, kept, scaled };  // 1 for every row; 1 if the sample is kept; the scale if it is kept

  KeySource key;
  void* addresses[kOperands];
  int64_t samples, rows, size, channels;
  Pass pass;
  Weights weights;
  DType in_type, out_type;  // of the rows; of the batch
  uint64_t threshold;       // p * 2^48
  double scale;
};

}  // namespace fastdrop
