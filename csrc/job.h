// What one streaming pass computes, over dense operands that share one layout:
//
//   out    = keep * scale * activation(x + bias) + residual
//   grad_x = keep * scale * activation'(x + bias) * grad
//
// Python has checked every pointer and size before they arrive here.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define FD_INLINE __host__ __device__ __forceinline__
#else
#define FD_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define FD_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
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
struct Plan {
  uint64_t size;
  DType in_type, out_type;  // of x, bias and grad_x; of out, residual and grad
  Activation activation;
  uint64_t threshold;  // p * 2^48
  double scale;
  Broadcast mask, bias;

  FD_INLINE bool elementwise() const { return mask.runs[0].size.value == size; }
};

// bias and residual may be null. grad and grad_x come together, and then out may be null.
// out may be x or grad, and grad_x may be grad.
struct Job {
  Plan plan;
  const int64_t* key;
  const void *x, *bias, *residual, *grad;
  void *out, *grad_x;
};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls f(In{}, Out{}) for the plan's types: equal ones, or float32 with a 16-bit type.
template <class Half, class BFloat, class F>
void with_types(const Plan& plan, F f) {
  using D = DType;
  const auto is = [&](D in, D out) { return plan.in_type == in && plan.out_type == out; };
  if (is(D::float32, D::float32)) return f(float{}, float{});
  if (is(D::bfloat16, D::bfloat16)) return f(BFloat{}, BFloat{});
  if (is(D::float16, D::float16)) return f(Half{}, Half{});
  if (is(D::float64, D::float64)) return f(double{}, double{});
  if (is(D::float32, D::bfloat16)) return f(float{}, BFloat{});
  if (is(D::bfloat16, D::float32)) return f(BFloat{}, float{});
  if (is(D::float32, D::float16)) return f(float{}, Half{});
  if (is(D::float16, D::float32)) return f(Half{}, float{});
  throw std::invalid_argument("fastdrop has no kernel for this pair of dtypes");
}

}  // namespace fastdrop
