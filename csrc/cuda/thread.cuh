// What one CUDA thread does. It also compiles for the host, where the tests run it over the launch grid.
#pragma once

#include <cmath>

#include "../activation.h"
#include "group.cuh"

namespace fastdrop::cuda {

constexpr int kThreads = 128;

struct ScalarWords {
  using Type = uint32_t;
  static FD_INLINE uint64_t multiply(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
    // From C++, nvcc makes a 64-bit multiply, whose unused half costs an addition.
    uint64_t product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    return product;
#else
    return uint64_t(a) * b;
#endif
  }
  static FD_INLINE uint32_t low(uint64_t product) { return uint32_t(product); }
  static FD_INLINE uint32_t high(uint64_t product) { return uint32_t(product >> 32); }
};

template <class T>
struct Math {
  using Scalar = T;
  static FD_INLINE T abs(T v) { return ::fabs(v); }
  static FD_INLINE T erfc(T v) { return ::erfc(v); }

  static FD_INLINE T exp2(T v) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, float>) {
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
      return v;
    }
#endif
    return ::exp2(v);
  }

  static FD_INLINE T reciprocal(T v) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, float>) {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
      return v;
    }
#endif
    return 1 / v;
  }
};

// One Philox block's decisions.
struct Decisions {
  uint32_t words[1][4], threshold;

  FD_INLINE Decisions(uint64_t block, Key key, uint64_t fine_threshold)
      : words{{uint32_t(block), uint32_t(block >> 32), 0, 0}} {
    philox<ScalarWords>(words, key);
    threshold = uint32_t(fine_threshold >> 32) + (dither<ScalarWords>(uint32_t(block), key) < uint32_t(fine_threshold));
  }

  FD_INLINE bool keeps(int lane) const {
    const uint32_t word = words[0][lane / 2];
    return (lane % 2 ? word >> 16 : word & 0xFFFF) >= threshold;
  }

  template <class T>
  FD_INLINE void drop(Group<T>& group) const {
    FD_UNROLL
    for (int lane = 0; lane < kBlock; lane += 2) {
      if constexpr (sizeof(T) == 2) {
        // Two at a time: a lane below the threshold borrows, which sets the upper half of the difference.
        const uint32_t word = words[0][lane / 2], low = (word & 0xFFFF) - threshold, high = (word >> 16) - threshold;
#ifdef __CUDA_ARCH__
        const uint32_t dropped = __byte_perm(low, high, 0x7632);
#else
        const uint32_t dropped = low >> 16 | (high & 0xFFFF0000);
#endif
        uint32_t pair;
        memcpy(&pair, group.values + lane, 4);
        pair &= ~dropped;
        memcpy(static_cast<void*>(group.values + lane), &pair, 4);
      } else {
        if (!keeps(lane)) group.values[lane] = 0;
        if (!keeps(lane + 1)) group.values[lane + 1] = 0;
      }
    }
  }

  FD_INLINE uint32_t bits() const {
    uint32_t bits = 0;
    FD_UNROLL
    for (int lane = 0; lane < kBlock; ++lane) bits |= uint32_t(keeps(lane)) << lane;
    return bits;
  }
};

// Bit i says whether the element at offset + i is kept, under any mask.
FD_INLINE uint32_t keep_bits(const Plan& plan, Key key, uint64_t offset) {
  if (plan.elementwise()) return Decisions(offset / kBlock, key, plan.threshold).bits();
  uint32_t bits = 0;
  for (int done = 0; done < kBlock;) {
    const Span span = plan.mask.at(offset + done);
    const int lane = span.position % kBlock;
    int length = span.length < kBlock ? int(span.length) : kBlock;
    uint32_t drawn = Decisions(span.position / kBlock, key, plan.threshold).bits() >> lane;
    if (!plan.mask.consecutive()) {
      drawn = drawn & 1 ? ~0u : 0;
    } else if (length > kBlock - lane) {
      length = kBlock - lane;
    }
    bits |= (drawn & ((1u << length) - 1)) << done;
    done += length;
  }
  return bits;
}

template <class In>
FD_INLINE void add_bias(const Job& job, uint64_t offset, bool aligned, Accumulator<In> (&values)[kBlock]) {
  using T = Accumulator<In>;
  const Broadcast& layout = job.plan.bias;
  const In* bias = static_cast<const In*>(job.bias);
  Span span = layout.at(offset);
  if (span.length >= kBlock && !layout.consecutive()) {
    const T value = T(bias[span.position]);
    FD_UNROLL
    for (int i = 0; i < kBlock; ++i) values[i] += value;
  } else if (span.length >= kBlock && aligned && span.position % kBlock == 0) {
    const Group<In> group = load<In>(bias, span.position, 0, true);
    FD_UNROLL
    for (int i = 0; i < kBlock; ++i) values[i] += group[i];
  } else {
    const uint64_t stride = layout.runs[0].stride.value, size = layout.runs[0].size.value;
    uint64_t left = layout.consecutive() ? 1 : span.length;
    FD_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      values[i] += T(bias[span.position]);
      if (--left == 0) left = stride, span.position = span.position + 1 == size ? 0 : span.position + 1;
    }
  }
}

// Plain dropout: an elementwise mask and nothing else, on whole aligned groups at 32-bit offsets.
template <class In, class Out>
struct PlainThread {
  using T = Accumulator<In>;
  // Several groups share the key schedule, and their loads are in flight together.
  static constexpr int kGroups = sizeof(In) + sizeof(Out) > 4 ? 2 : 4;
  static constexpr uint32_t kTile = kThreads * kGroups * kBlock;

  static FD_INLINE void run(const Job& job, bool, uint32_t block, int thread) {
    const uint32_t first = block * kThreads * kGroups + thread, end = uint32_t(job.plan.size / kBlock);
    Group<Out>* outs = static_cast<Group<Out>*>(job.out) + first;
    Group<In> loaded[kGroups];
    FD_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      // Past the end it loads the last group, because a test here would hold the loads up.
      const uint32_t index = first + g * kThreads;
      copy(loaded[g], static_cast<const Group<In>*>(job.x)[index < end ? index : end - 1]);
    }
    const Key key = split_key(*job.key);
    const T scale = T(job.plan.scale);
    Group<Out> results[kGroups];
    FD_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const Decisions decisions(first + g * kThreads, key, job.plan.threshold);
      T values[kBlock];
      FD_UNROLL
      for (int i = 0; i < kBlock; ++i) values[i] = loaded[g][i] * scale;
      results[g] = pack<Out>(values);
      decisions.drop(results[g]);
    }
    FD_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      if (first + g * kThreads < end) copy(outs[g * kThreads], results[g]);
    }
  }
};

// Any job.
template <class In, class Out, bool kGrad>
struct GeneralThread {
  using T = Accumulator<In>;
  static constexpr int kGroups = sizeof(In) + sizeof(Out) > 4 ? 1 : 2;
  static constexpr uint32_t kTile = kThreads * kGroups * kBlock;

  static FD_INLINE void run(const Job& job, bool aligned, uint64_t block, int thread) {
    const uint64_t first = block * kTile + thread * kBlock;
    if (aligned && (block + 1) * kTile <= job.plan.size) return groups<kGroups, true>(job, first);
    for (uint64_t offset = first; offset < first + kTile && offset < job.plan.size; offset += kThreads * kBlock) {
      groups<1, false>(job, offset);
    }
  }

  template <int kCount, bool kWhole>
  static FD_INLINE void groups(const Job& job, uint64_t first) {
    const Plan& plan = job.plan;
    const void* second = kGrad ? job.grad : job.residual;
    Group<In> xs[kCount];
    Group<Out> seconds[kCount];
    FD_UNROLL
    for (int g = 0; g < kCount; ++g) {
      const uint64_t offset = first + g * kThreads * kBlock;
      xs[g] = load<In>(job.x, offset, plan.size, kWhole);
      if (kGrad || second) seconds[g] = load<Out>(second, offset, plan.size, kWhole);
    }
    const Key key = split_key(*job.key);
    const T scale = T(plan.scale);

    FD_UNROLL
    for (int g = 0; g < kCount; ++g) {
      const uint64_t offset = first + g * kThreads * kBlock;
      const uint32_t keep = keep_bits(plan, key, offset);
      T values[kBlock], grads[kBlock];
      FD_UNROLL
      for (int i = 0; i < kBlock; ++i) values[i] = xs[g][i], grads[i] = kGrad ? seconds[g][i] : 0;
      if (job.bias) add_bias<In>(job, offset, kWhole, values);
      with_activation(plan.activation, [&](auto tag) {
        FD_UNROLL
        for (int i = 0; i < kBlock; ++i) activate<decltype(tag)::value, Math<T>>(values[i], grads[i]);
      });
      FD_UNROLL
      for (int i = 0; i < kBlock; ++i) {
        values[i] = keep >> i & 1 ? values[i] * scale : 0;
        grads[i] = keep >> i & 1 ? grads[i] * scale : 0;
      }
      if (!kGrad && second) {
        FD_UNROLL
        for (int i = 0; i < kBlock; ++i) values[i] += seconds[g][i];
      }
      if (kGrad) store(job.grad_x, offset, plan.size, kWhole, pack<In>(grads));
      if (!kGrad || job.out) store(job.out, offset, plan.size, kWhole, pack<Out>(values));
    }
  }
};

}  // namespace fastdrop::cuda
