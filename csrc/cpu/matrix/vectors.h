// What matrix kernels need beyond simd.h: partial and strided accesses, transposes, and reductions of many rows at once.
#pragma once

#include "../simd.h"

namespace fastdrop {
namespace {

template <class A>
constexpr A kInfinity = A(__builtin_inf());

// The standard library's have external linkage.
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return divide_up(n, step) * step; }
FD_INLINE float logarithm(float x) { return __builtin_logf(x); }
FD_INLINE double logarithm(double x) { return __builtin_log(x); }

template <class A>
FD_INLINE Vector<A> splat(A value) {
  return value - Vector<A>{};
}

constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto plus = [](auto a, auto b) { return a + b; };

// An element of a boolean mask. It loads as the additive mask that it stands for.
struct Visible {
  uint8_t flag;
};

template <class A>
FD_INLINE auto widen_bytes(const void* from) {
  if constexpr (sizeof(A) == 8) {
    return __builtin_convertvector(read<Vector<uint8_t, kLanes<A>>>(from), Longs);
  } else {
#if defined(__AVX512F__)
    return Ints(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
    return Ints(_mm256_cvtepu8_epi32(__m128i{read<int64_t>(from)}));
#else
    return __builtin_convertvector(read<Vector<uint8_t, kLanes<A>>>(from), Ints);
#endif
  }
}

template <class A, class T>
FD_INLINE Vector<A> load_as(const T* from) {
  if constexpr (std::is_same_v<T, Visible>) {
    return widen_bytes<A>(from) == 0 ? splat(-kInfinity<A>) : Vector<A>{};
  } else if constexpr (std::is_same_v<Accumulator<T>, A>) {
    return load(from);
  } else {
    return __builtin_convertvector(read<Vector<T, kLanes<A>>>(from), Vector<A>);
  }
}

template <class A, class T>
FD_INLINE void store_as(T* to, Vector<A> v) {
  if constexpr (std::is_same_v<Accumulator<T>, A>) {
    store(to, v);
  } else {
    write(to, __builtin_convertvector(v, Vector<T, kLanes<A>>));
  }
}

template <class A, class T>
FD_NOINLINE Vector<A> load_each(const T* from, int64_t stride, int64_t count) {
  T values[kLanes<A>] = {};
  for (int64_t i = 0; i < least(count, kLanes<A>); ++i) values[i] = from[i * stride];
  return load_as<A>(values);
}

// Up to a vector of the `count` > 0 elements that lie `stride` apart. Any other lanes load as zero bits do.
template <class A, class T>
FD_INLINE Vector<A> load_some(const T* from, int64_t stride, int64_t count) {
  if (__builtin_expect(stride != 1, 0)) return load_each<A>(from, stride, count);
  if (count >= kLanes<A>) return load_as<A>(from);
#ifdef __AVX512F__
  T values[kBytes / sizeof(T)];
  write(values, _mm512_maskz_loadu_epi8((uint64_t(1) << count * sizeof(T)) - 1, from));
  return load_as<A>(values);
#else
  return load_each<A>(from, 1, count);
#endif
}

template <class A, class T>
FD_INLINE void store_some(T* to, Vector<A> v, int64_t count) {
  if (count >= kLanes<A>) return store_as<A>(to, v);
  T values[kLanes<A>];
  store_as<A>(values, v);
  std::memcpy(to, values, count * sizeof(T));
}

template <class V, int N>
FD_INLINE void transpose(V (&rows)[N]) {
  FD_UNROLL
  for (int stage = 0; stage < __builtin_ctz(N); ++stage) {
    V zipped[N];
    FD_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + N / 2]);
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + N / 2]);
    }
    FD_UNROLL
    for (int i = 0; i < N; ++i) rows[i] = zipped[i];
  }
}

// Lane i of the result combines the lanes of rows[i], at three instructions for each row.
template <class V, int N, class Combine>
FD_INLINE V fold(const V (&rows)[N], Combine combine) {
  if constexpr (N == 1) {
    return rows[0];
  } else {
    V halved[N / 2];
    FD_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      halved[i] = combine(zip<0>(rows[i], rows[i + N / 2]), zip<1>(rows[i], rows[i + N / 2]));
    }
    return fold(halved, combine);
  }
}

}  // namespace
}  // namespace fastdrop
