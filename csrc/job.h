// What one elementwise pass computes, over dense operands that share one layout:
//
//   out    = keep * scale * activation(x + bias) + residual
//   grad_x = keep * scale * activation'(x + bias) * grad
//
// Python has checked every pointer and size before they arrive here.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

// FD_COMPACT is for code whose speed does not matter, where forced inlining and unrolling only cost compile time.
#if defined(__CUDACC__)
#define FD_INLINE __host__ __device__ __forceinline__
#elif defined(FD_COMPACT)
#define FD_INLINE inline
#else
#define FD_INLINE inline __attribute__((always_inline))
#endif
#define FD_NOINLINE __attribute__((noinline))

#if defined(__CUDA_ARCH__)
#define FD_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__) || defined(FD_COMPACT)
#define FD_UNROLL
#else
#define FD_UNROLL _Pragma("GCC unroll 32")
#endif

namespace fastdrop {

enum class DType { float16, bfloat16, float32, float64 };
enum class Activation { none, relu, gelu, gelu_tanh, silu };

// Division of any n < 2^63 by a multiply and a shift: a GPU has no integer divider.
struct Divisor {
  uint64_t value = 1, magic = 0;
  int shift = 0;

  // For n and value below 2^31, in a quarter of the instructions.
  FD_INLINE uint32_t quotient(uint32_t n) const {
    return uint32_t(uint64_t(2 * n) * uint32_t((magic + 0xFFFFFFFF) >> 32) >> 32) >> shift;
  }

  FD_INLINE uint64_t quotient(uint64_t n) const {
#ifdef __CUDA_ARCH__
    return __umul64hi(2 * n, magic) >> shift;
#else
    return uint64_t(((unsigned __int128)(2 * n) * magic) >> 64) >> shift;
#endif
  }
};

// The next `length` elements read `position` alone, or consecutive positions from it.
struct Span {
  uint64_t position, length;
};

// Maps an element's offset in memory to a position in something that broadcasts against it: the
// mask or the bias. Each run is a stretch of dimensions that it does not repeat along, innermost first.
struct Broadcast {
  static constexpr int kMaxRuns = 3;
  struct Run {
    Divisor stride, size;
  } runs[kMaxRuns];
  int count = 0;
  bool narrow = false;  // whether offsets stay below 2^31

  FD_INLINE bool consecutive() const { return runs[0].stride.value == 1; }

  FD_INLINE Span at(uint64_t offset) const { return narrow ? find(uint32_t(offset)) : find(offset); }

  template <class Index>
  FD_INLINE Span find(Index offset) const {
    Index position = 0, length = 0, step = 1;
    FD_UNROLL
    for (int r = 0; r < kMaxRuns; ++r) {
      if (r >= count) break;
      const Index stride = Index(runs[r].stride.value), size = Index(runs[r].size.value);
      const Index row = runs[r].stride.quotient(offset), index = row - runs[r].size.quotient(row) * size;
      if (r == 0) length = consecutive() ? size - index : (row + 1) * stride - offset;
      position += index * step;
      step *= size;
    }
    return {position, length};
  }
};

// Everything but the pointers, so that Python builds it once per shape.
struct Settings {
  uint64_t size;
  DType in_type, out_type;  // of x, bias and grad_x; of out, residual and grad
  Activation activation;
  uint64_t threshold;  // p * 2^48
  double scale;
  Broadcast mask, bias;
  bool aligned;  // whether every operand starts at a multiple of 16 bytes

  FD_INLINE bool elementwise() const { return mask.runs[0].size.value == size; }
};

// A key that the host knows is not negative and comes by value. Any other is read from memory.
struct KeySource {
  int64_t value;
  const int64_t* address;

  FD_INLINE int64_t read() const { return value >= 0 ? value : *address; }
};

// bias and residual may be null. grad and grad_x come together, and then out may be null.
// out may be x or grad, and grad_x may be grad. The order of the fields is the one that launch.h asks for.
struct Job {
  KeySource key;
  const void *x, *bias, *residual, *grad;
  void *out, *grad_x;
  Settings settings;
};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <int kValue>
using Number = std::integral_constant<int, kValue>;

// Calls f(in, out) with the numbers of the job's DTypes: equal ones, or float32 with a 16-bit type.
template <class Typed, class F>
void with_types(const Typed& settings, F f) {
  const auto tries = [&](auto in, auto out) {
    return int(settings.in_type) == in && int(settings.out_type) == out && (f(in, out), true);
  };
  const Number<int(DType::float16)> half;
  const Number<int(DType::bfloat16)> brain;
  const Number<int(DType::float32)> single;
  const Number<int(DType::float64)> wide;
  if (tries(single, single) || tries(brain, brain) || tries(half, half) || tries(wide, wide)) return;
  if (tries(single, brain) || tries(brain, single) || tries(single, half) || tries(half, single)) return;
  throw std::invalid_argument("fastdrop has no kernel for this pair of dtypes");
}

}  // namespace fastdrop
