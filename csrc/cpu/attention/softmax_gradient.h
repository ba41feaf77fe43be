// The elementwise passes of attention's backward, each over one strip of a tile: up to kLanes rows from `first`.
// `grads` holds grad_out @ value^T.
#pragma once

#include "../matrix/formats.h"
#include "score_mask.h"

namespace fastdrop {
namespace {

// Of e^(score - logsumexp), and of its product with keep * grads. There is a lane for each row of a strip.
template <class A>
struct WeightSums {
  Vector<A> plain, with_grads;
};

// The softmax is P = e^(score - logsumexp) * normaliser, and `mean` is the sum of P * keep * grads.
template <class A>
struct RowStatistics {
  static constexpr int64_t kRows = round_up(kBlockRows, kLanes<A>);
  A logsumexp[kRows], normaliser[kRows], mean[kRows];

  FD_INLINE void take(int64_t first, const WeightSums<A>& sums) {
    const Vector<A> reciprocal = sums.plain == 0 ? Vector<A>{} : 1 / sums.plain;
    store(normaliser + first, reciprocal);
    store(mean + first, sums.with_grads * reciprocal);
  }
};

// Replaces scores by e^(score - logsumexp), and sums them if asked.
template <class Format, bool kSums, class A>
FD_NOINLINE WeightSums<A> recover_weights(Matrix<A> scores, Matrix<A> grads, const RowStatistics<A>& statistics,
                                          const ScoreMask& mask, int64_t first, int64_t rows, int64_t keys) {
  Vector<A> plain[kLanes<A>], with_grads[kLanes<A>];
  for (int64_t i = 0; i < kLanes<A>; ++i) {
    WeightSums<A> sums{};
    if (i < rows) {
      A* const row = scores.at(first + i);
      const int16_t* const flags = mask.row(first + i);
      const A logsumexp = statistics.logsumexp[first + i];
      for (int64_t j = 0; j < keys; j += kLanes<A>) {
        const Vector<A> weight = shifted_exp<Format>(load(row + j), logsumexp);
        store(row + j, weight);
        sums.plain += weight;
        sums.with_grads += weight * kept(load(grads.at(first + i) + j), flags + j);
      }
    }
    plain[i] = sums.plain;
    with_grads[i] = sums.with_grads;
  }
  if constexpr (!kSums) return WeightSums<A>{};
  return {fold(plain, plus), fold(with_grads, plus)};
}

// Works out G = P * (keep * grads - mean), adds it to grad_mask if there is one, and leaves matmul's operands in place.
// `weights` gets G, with words along its rows. Of each kPack rows of `grads`, the first gets keep * P and any second
// gets G, with words that run down those rows. Only kLive of each kPack exist.
template <class Format, int kLive = Format::kPack, class A>
FD_NOINLINE void differentiate(Matrix<A> weights, Matrix<A> grads, Matrix<A> grad_mask,
                               const RowStatistics<A>& statistics, const ScoreMask& mask, int64_t first, int64_t rows,
                               int64_t keys) {
  constexpr int kPack = Format::kPack;
  int64_t i = first;
  for (; i + kLive <= first + rows; i += kPack) {
    A normaliser[kLive], mean[kLive];
    const int16_t* flags[kLive];
    for (int r = 0; r < kLive; ++r) {
      normaliser[r] = statistics.normaliser[i + r];
      mean[r] = statistics.mean[i + r];
      flags[r] = mask.row(i + r);
    }
    for (int64_t j = 0; j < keys; j += kLanes<A>) {
      Vector<A> dropped[kPack] = {}, grad[kPack] = {};
      FD_UNROLL
      for (int r = 0; r < kLive; ++r) {
        const Vector<A> weight = load(weights.at(i + r) + j) * normaliser[r];
        dropped[r] = kept(weight, flags[r] + j);
        grad[r] = weight * (kept(load(grads.at(i + r) + j), flags[r] + j) - mean[r]);
      }
      FD_UNROLL
      for (int r = 0; r < kLive; ++r) {
        Format::put(weights.at(i + r), j, grad[r]);
        if (grad_mask.data) store(grad_mask.at(i + r) + j, load(grad_mask.at(i + r) + j) + grad[r]);
      }
      store(grads.at(i) + j, Format::interleave(dropped));
      if (kPack > 1) store(grads.at(i + 1) + j, Format::interleave(grad));
    }
  }
  if constexpr (kLive > 1) {
    if (rows % kPack) differentiate<Format, 1>(weights, grads, grad_mask, statistics, mask, i, 1, keys);
  }
}

}  // namespace
}  // namespace fastdrop
