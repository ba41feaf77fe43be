// What one CUDA thread does. It also compiles for the host, where the tests run it over the launch grid.
#pragma once

#include <cmath>
#include <tuple>

#include "../activation.h"
#include "mask.cuh"

namespace fastdrop::cuda {

constexpr int kThreads = 128;

template <class T>
struct Math {
  using Scalar = T;
  static FD_INLINE T abs(T v) { return ::fabs(v); }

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

template <class In>
FD_INLINE void add_bias(const Job& job, uint64_t offset, bool aligned, Accumulator<In> (&values)[kBlock]) {
  using T = Accumulator<In>;
  const Broadcast& layout = job.settings.bias;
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

// Plain dropout: an elementwise mask and nothing else, on whole aligned pairs of groups at 32-bit offsets.
template <class In, class Out>
struct PlainThread {
  using T = Accumulator<In>;
  // Several groups share the key schedule, and their loads are in flight together.
  static constexpr int kGroups = sizeof(In) + sizeof(Out) > 4 ? 2 : 4;
  static constexpr uint32_t kTile = kThreads * kGroups * kBlock;

  static FD_INLINE void run(const Job& job, uint32_t block, int thread) {
    const uint32_t first = block * kThreads * kGroups + thread, end = uint32_t(job.settings.size / kBlock);
    Group<Out>* outs = static_cast<Group<Out>*>(job.out) + first;
    Group<In> loaded[kGroups];
    FD_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      // Past the end it loads the last group, because a test here would hold the loads up.
      const uint32_t index = first + g * kThreads;
      copy(loaded[g], static_cast<const Group<In>*>(job.x)[index < end ? index : end - 1]);
    }
    const Key key = split_key(job.key.read());
    const T scale = T(job.settings.scale);
    Group<Out> results[kGroups];
    FD_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const Decisions decisions(first + g * kThreads, key, job.settings.threshold);
      T values[kBlock];
      FD_UNROLL
      for (int i = 0; i < kBlock; ++i) values[i] = loaded[g][i] * scale;
      results[g] = pack<Out>(values);
      decisions.dropped().apply(results[g].values);
    }
    FD_UNROLL
    for (int g = 0; g < kGroups; ++g) store_in_step(outs + g * kThreads, results[g], first + g * kThreads < end);
  }
};

// Any job.
template <class In, class Out, bool kGrad>
struct GeneralThread {
  using T = Accumulator<In>;
  static constexpr int kGroups = sizeof(In) + sizeof(Out) > 4 ? 1 : 2;
  static constexpr uint32_t kStep = kWarp * kBlock;  // between a thread's groups
  static constexpr uint32_t kTile = kThreads * kGroups * kBlock;

  static FD_INLINE void run(const Job& job, uint64_t block, int thread) {
    const uint64_t warp_first = block * kTile + thread / kWarp * kGroups * kStep, first = warp_first + thread % kWarp * kBlock;
    const Key key = split_key(job.key.read());
    if (job.settings.aligned && (block + 1) * kTile <= job.settings.size) {
      return groups<kGroups, true>(job, first, [&](auto& dropped) {
        draw_groups(job.settings, key, warp_first, thread % kWarp, dropped);
      });
    }
    for (uint64_t offset = first; offset < first + kGroups * kStep && offset < job.settings.size; offset += kStep) {
      groups<1, false>(job, offset, [&](auto& dropped) { dropped[0] = any_group(job.settings, key, offset); });
    }
  }

  template <int kCount, bool kWhole, class Draw>
  static FD_INLINE void groups(const Job& job, uint64_t first, Draw draw) {
    const Settings& settings = job.settings;
    const void* second = kGrad ? job.grad : job.residual;
    Group<In> xs[kCount];
    Group<Out> seconds[kCount];
    FD_UNROLL
    for (int g = 0; g < kCount; ++g) {
      xs[g] = load<In>(job.x, first + g * kStep, settings.size, kWhole);
      if (kGrad || second) seconds[g] = load<Out>(second, first + g * kStep, settings.size, kWhole);
    }
    Dropped dropped[kCount];
    draw(dropped);
    const T scale = T(settings.scale);

    FD_UNROLL
    for (int g = 0; g < kCount; ++g) {
      const uint64_t offset = first + g * kStep;
      T values[kBlock], grads[kBlock];
      FD_UNROLL
      for (int i = 0; i < kBlock; ++i) values[i] = xs[g][i], grads[i] = kGrad ? seconds[g][i] : 0;
      if (job.bias) add_bias<In>(job, offset, kWhole, values);
      with_activation(settings.activation, [&](auto tag) {
        FD_UNROLL
        for (int i = 0; i < kBlock; ++i) activate<decltype(tag)::value, Math<T>>(values[i], grads[i]);
      });
      FD_UNROLL
      for (int i = 0; i < kBlock; ++i) values[i] *= scale, grads[i] *= scale;
      if (kGrad) {
        Group<In> grad_x = pack<In>(grads);
        dropped[g].apply(grad_x.values);
        store(job.grad_x, offset, settings.size, kWhole, grad_x);
        if (!job.out) continue;
      }
      Group<Out> out;
      if (!kGrad && second) {
        dropped[g].apply(values);
        FD_UNROLL
        for (int i = 0; i < kBlock; ++i) values[i] += seconds[g][i];
        out = pack<Out>(values);
      } else {
        out = pack<Out>(values);
        dropped[g].apply(out.values);
      }
      store(job.out, offset, settings.size, kWhole, out);
    }
  }
};

// Kernels are numbered, so that the host can spell their mangled names.
template <int kType>
using Element = std::tuple_element_t<kType, std::tuple<__half, __nv_bfloat16, float, double>>;

enum Kind { kPlain, kForward, kBackward };

template <int kIn, int kOut, int kKind>
using Body = std::conditional_t<kKind == kPlain, PlainThread<Element<kIn>, Element<kOut>>,
                                GeneralThread<Element<kIn>, Element<kOut>, kKind == kBackward>>;

// Calls f(in, out, kind) with the numbers of the kernel that serves this job, as integral constants.
template <class F>
void with_kernel(const Job& job, F f) {
  const Settings& settings = job.settings;
  const bool plain = settings.aligned && settings.size % (2 * kBlock) == 0 && settings.size < (uint64_t(1) << 32) &&
                     settings.elementwise() && !job.bias && !job.residual && settings.activation == Activation::none;
  with_types(settings, [&](auto in, auto out) {
    if (job.grad) return f(in, out, Number<kBackward>{});
    if (plain) return f(in, out, Number<kPlain>{});
    f(in, out, Number<kForward>{});
  });
}

}  // namespace fastdrop::cuda
