// The elementwise pass on a CPU.
#include <tuple>

#include "../activation.h"
#include "../kernels.h"
#include "mask.h"
#include "parallel.h"

namespace fastdrop {
namespace {

constexpr int kPrefetchBytes = 2048;

struct Operands {
  const void *x, *residual, *grad;
  void *out, *grad_x;
};

template <class T>
FD_INLINE auto load_ahead(const T* from) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + kPrefetchBytes));
  return load(from);
}

template <class T, class V>
FD_INLINE void store_ahead(T* to, V value) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(to) + kPrefetchBytes), 1);
  store(to, value);
}

// `count` elements from `offset`, in whole vectors. flags and bias start at that offset.
template <class In, class Out, Activation kActivation, bool kGrad>
void apply(Operands at, uint64_t offset, uint64_t count, const int16_t* flags, const Accumulator<In>* bias,
           Accumulator<In> scale) {
  using T = Accumulator<In>;
  const auto* const x = static_cast<const In*>(at.x);
  const auto *const residual = static_cast<const Out*>(at.residual), *const grad_out = static_cast<const Out*>(at.grad);
  auto* const out = static_cast<Out*>(at.out);
  auto* const grad_x = static_cast<In*>(at.grad_x);
  for (uint64_t i = 0; i < count; i += kLanes<T>) {
    Vector<T> value = load_ahead(x + offset + i), grad{};
    if (bias) value += load(bias + i);
    if (kGrad) grad = load_ahead(grad_out + offset + i);
    activate<kActivation, Math<T>>(value, grad);
    if (kGrad) store_ahead(grad_x + offset + i, kept(grad * scale, flags + i));
    if (kGrad && !out) continue;
    value = kept(value * scale, flags + i);
    if (residual) value += load_ahead(residual + offset + i);
    store_ahead(out + offset + i, value);
  }
}

// A whole vector's room for an operand's last few elements.
struct Padded {
  size_t element_size;
  alignas(double) char values[kBytes] = {};

  const void* from(const void* operand, uint64_t offset, uint64_t count) {
    if (!operand) return nullptr;
    return std::memcpy(values, static_cast<const char*>(operand) + offset * element_size, count * element_size);
  }
  void to(void* operand, uint64_t offset, uint64_t count) {
    if (operand) std::memcpy(static_cast<char*>(operand) + offset * element_size, values, count * element_size);
  }
};

// The bias in the accumulator's type, with the spare room that gather needs.
template <class In>
struct WideBias {
  using T = Accumulator<In>;
  T* values = nullptr;

  WideBias(const In* bias, uint64_t size) {
    if (!bias) return;
    values = new T[size + 2 * kLanes<T>]();
    for (uint64_t i = 0; i < size; i += kLanes<T>) {
      store(values + i, load_some<T>(bias + i, 1, size - i));
    }
  }
  ~WideBias() { delete[] values; }
};

// `kernel` is an `apply`, and alone knows the operands' types, so that one copy of this serves all with accumulator T.
template <class T, class Kernel>
FD_NOINLINE void each_chunk(const Job& job, int threads, Kernel kernel, const T* wide_bias, size_t in_size, size_t out_size) {
  const Settings& settings = job.settings;
  const Operands at{job.x, job.residual, job.grad, job.out, job.grad_x};
  const auto work = [&](uint64_t first_chunk, uint64_t end_chunk) {
    Mask mask(settings, job.key.read());
    Gatherer<T> biases(settings.bias);
    for (uint64_t offset = first_chunk * kChunk; offset < end_chunk * kChunk; offset += kChunk) {
      const uint64_t count = smaller(kChunk, settings.size - offset), rest = count % kLanes<T>, whole = count - rest;
      const int16_t* flags = mask.flags(offset, count);
      const T* bias = job.bias ? biases.at(offset, count, [&](uint64_t i, uint64_t&) { return wide_bias + i; }) : nullptr;
      kernel(at, offset, whole, flags, bias, T(settings.scale));
      if (rest == 0) continue;

      const uint64_t last = offset + whole;
      Padded x{in_size}, grad_x{in_size}, residual{out_size}, grad{out_size}, out{out_size};
      kernel({x.from(at.x, last, rest), residual.from(at.residual, last, rest), grad.from(at.grad, last, rest),
              out.values, grad_x.values},
             0, rest, flags + whole, bias ? bias + whole : nullptr, T(settings.scale));
      out.to(at.out, last, rest);
      grad_x.to(at.grad_x, last, rest);
    }
  };

  const uint64_t chunks = (settings.size + kChunk - 1) / kChunk;
  if (threads == 1 || settings.size <= kMostSerial) return work(0, chunks);
  parallel(threads, threads, [&](int part) { work(chunks * part / threads, chunks * (part + 1) / threads); });
}

template <class In, class Out>
void run(const Job& job, int threads) {
  const WideBias<In> bias(static_cast<const In*>(job.bias), job.settings.bias.runs[0].size.value);
  auto kernel = apply<In, Out, Activation::none, false>;
  with_activation(job.settings.activation,
                  [&](auto tag) { kernel = job.grad ? apply<In, Out, tag.value, true> : apply<In, Out, tag.value, false>; });
  each_chunk(job, threads, kernel, bias.values, sizeof(In), sizeof(Out));
}

}  // namespace

void FD_ISA::elementwise(const void* block, int threads) {
  using Types = std::tuple<Half, BFloat, float, double>;
  const Job job = read<Job>(block);
  with_types(job.settings, [&](auto in, auto out) {
    run<std::tuple_element_t<in.value, Types>, std::tuple_element_t<out.value, Types>>(job, threads);
  });
}

}  // namespace fastdrop
