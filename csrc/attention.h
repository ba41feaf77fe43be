// Attention with dropout on a CPU, with neither the scores nor the mask stored:
//
//   out = (keep * scale * softmax(softmax_scale * query @ key^T + attn_mask)) @ value
//
// The decision for (batch b, query head h, query i, key j) is that of position
// ((b * heads + h) * queries + i) * round_up(keys, 8) + j in docs/mask.md.
// Python has checked every pointer and size before they arrive here.
#pragma once

#include <initializer_list>

#include "job.h"

namespace fastdrop {

// `additive` has the operands' dtype. A boolean mask is true where a query may see a key.
enum class MaskKind { none, boolean, additive, additive_float32 };

// Strides count elements. One of 0 broadcasts.
template <class Void>
struct Strided {
  Void* data;
  int64_t batch, head, row, column;
};

struct AttentionJob {
  int64_t batch, heads, kv_heads;  // heads is a multiple of kv_heads
  int64_t queries, keys, width, value_width;
  DType dtype;
  MaskKind mask_kind;
  bool is_causal;  // query i sees keys 0 to i, and attn_mask applies as well
  double softmax_scale;
  uint64_t threshold;  // p * 2^48
  double scale;
  int64_t dropout_key;

  Strided<const void> query, key, value, attn_mask;
  // Forward writes these, with a column stride of 1. Backward reads only logsumexp.
  // logsumexp has one column of the accumulator's type, and is 0 for a fully masked row.
  Strided<void> out, logsumexp;

  Strided<const void> grad_out;
  // Each may be null, and is otherwise overwritten whole, with a column stride of 1.
  // grad_mask has attn_mask's dtype and is summed along each dimension where its own stride is 0, columns included.
  Strided<void> grad_query, grad_key, grad_value, grad_mask;
};

// Calls f(operand, its number), in the order of a launch's addresses.
template <class F>
FD_INLINE void each_operand(AttentionJob& job, F f) {
  int i = 0;
  for (auto* operand : {&job.query, &job.key, &job.value, &job.attn_mask}) f(*operand, i++);
  for (auto* operand : {&job.out, &job.logsumexp}) f(*operand, i++);
  f(job.grad_out, i++);
  for (auto* operand : {&job.grad_query, &job.grad_key, &job.grad_value, &job.grad_mask}) f(*operand, i++);
}

// The order of the fields is the one that launch.h asks for. `planned` lacks only the key and the addresses.
struct AttentionLaunch {
  static constexpr int kOperands = 11;
  KeySource key;
  void* addresses[kOperands];
  AttentionJob planned;

  FD_INLINE AttentionJob job() const {
    AttentionJob job = planned;
    job.dropout_key = key.read();
    each_operand(job, [&](auto& operand, int i) __attribute__((always_inline)) { operand.data = addresses[i]; });
    return job;
  }
};

}  // namespace fastdrop
