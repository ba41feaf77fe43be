// The elementwise pass on a CPU. The build compiles this once for each instruction set, as FD_ISA.
#include <tuple>

#include "../activation.h"
#include "../kernels.h"
#include "mask.h"
#include "parallel.h"

namespace fastdrop {
namespace {

constexpr int kPrefetchBytes = 2048;

template <class In, class Out>
struct Operands {
  const In* x;
  const Out *residual, *grad;
  Out* out;
  In* grad_x;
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
void apply(Operands<In, Out> at, uint64_t offset, uint64_t count, const int16_t* flags, const Accumulator<In>* bias,
           Accumulator<In> scale) {
  using T = Accumulator<In>;
  for (uint64_t i = 0; i < count; i += kLanes<T>) {
    Vector<T> value = load_ahead(at.x + offset + i), grad{};
    if (bias) value += load(bias + i);
    if (kGrad) grad = load_ahead(at.grad + offset + i);
    activate<kActivation, Math<T>>(value, grad);
    if (kGrad) store_ahead(at.grad_x + offset + i, kept(grad * scale, flags + i));
    if (kGrad && !at.out) continue;
    value = kept(value * scale, flags + i);
    if (at.residual) value += load_ahead(at.residual + offset + i);
    store_ahead(at.out + offset + i, value);
  }
}

// A whole vector's room for an operand's last few elements.
template <class T>
struct Padded {
  T values[kLanes<float>] = {};

  T* from(const T* operand, uint64_t offset, uint64_t count) {
    if (!operand) return nullptr;
    std::memcpy(values, operand + offset, count * sizeof(T));
    return values;
  }
  void to(T* operand, uint64_t offset, uint64_t count) {
    if (operand) std::memcpy(operand + offset, values, count * sizeof(T));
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
      store(values + i, i + kLanes<T> <= size ? load(bias + i) : load(Padded<In>().from(bias, i, size - i)));
    }
  }
  ~WideBias() { delete[] values; }
};

template <class In, class Out>
void run(const Job& job, int threads) {
  using T = Accumulator<In>;
  const Settings& settings = job.settings;
  const Operands<In, Out> at{static_cast<const In*>(job.x), static_cast<const Out*>(job.residual),
                             static_cast<const Out*>(job.grad), static_cast<Out*>(job.out), static_cast<In*>(job.grad_x)};
  const WideBias<In> wide_bias(static_cast<const In*>(job.bias), settings.bias.runs[0].size.value);
  auto kernel = apply<In, Out, Activation::none, false>;
  with_activation(settings.activation,
                  [&](auto tag) { kernel = job.grad ? apply<In, Out, tag.value, true> : apply<In, Out, tag.value, false>; });

  const auto work = [&](uint64_t first_chunk, uint64_t end_chunk) {
    Mask mask(settings, job.key.read());
    Gatherer<T> biases(settings.bias);
    for (uint64_t offset = first_chunk * kChunk; offset < end_chunk * kChunk; offset += kChunk) {
      const uint64_t count = smaller(kChunk, settings.size - offset), rest = count % kLanes<T>, whole = count - rest;
      const int16_t* flags = mask.flags(offset, count);
      const T* bias = job.bias ? biases.at(offset, count, [&](uint64_t i, uint64_t&) { return wide_bias.values + i; }) : nullptr;
      kernel(at, offset, whole, flags, bias, T(settings.scale));
      if (rest == 0) continue;

      const uint64_t last = offset + whole;
      Padded<In> x, grad_x;
      Padded<Out> residual, grad, out;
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

}  // namespace

void FD_ISA::elementwise(const void* block, int threads) {
  using Types = std::tuple<Half, BFloat, float, double>;
  const Job job = read<Job>(block);
  with_types(job.settings, [&](auto in, auto out) {
    run<std::tuple_element_t<in.value, Types>, std::tuple_element_t<out.value, Types>>(job, threads);
  });
}

}  // namespace fastdrop
