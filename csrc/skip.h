// A convolution on a CPU that leaves out each sample's dropped channels. With S = keep * activation(x):
//
//   out[n, p, o] = bias[o] + the sum over taps t and kept channels c of S[n, sources[p, t], c] * weight[o, c, t]
//
// keep is [batch, channels], and holds 0 or the scale. sources is [pixels, taps] of int32, and -1 in the padding.
// Python has checked every pointer and size before they arrive here.
#pragma once

#include "job.h"

namespace fastdrop {

// The forward pass has no grad. An operand that no result needs may be null, and so may the bias.
// The order of the fields is the one that launch.h asks for.
struct SkipJob {
  enum Operand { x, weight, bias, keep, sources, grad, out, grad_x, grad_weight, kOperands };

  KeySource key;  // not read
  void* addresses[kOperands];
  int64_t batch, channels, outputs, taps;
  int64_t input_pixels, pixels;
  int64_t most_kept;  // channels of any sample
  // A slab is the pixels at one place on the outermost axis. Along it, windows span `reach` slabs and lie `step` apart.
  int64_t input_slab, slab, reach, step;
  DType dtype;        // float32 or float64
  Activation activation;
  // Between channels and taps, of grad_weight too. Each output's weights are dense, and follow the last one's.
  int64_t weight_strides[2];
  // Between samples, pixels and channels. Every other operand is contiguous.
  int64_t x_strides[3], out_strides[3];  // also of grad_x, and of grad

  // The most input pixels that the windows of this many consecutive pixels lie between.
  FD_INLINE int64_t inputs_under(int64_t count) const {
    const int64_t most = ((count / slab + 1) * step + reach) * input_slab;
    return most < input_pixels ? most : input_pixels;
  }

  template <class T>
  FD_INLINE T* at(Operand operand) const {
    return static_cast<T*>(addresses[operand]);
  }
};

}  // namespace fastdrop
