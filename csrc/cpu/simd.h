// Vector types, loads, stores and arithmetic for the instruction set that this file is compiled for.
// All of it has internal linkage, so that the linker cannot hand one set's code to another.
#pragma once

#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "../job.h"

namespace fastdrop {
namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
constexpr int kLanes = kBytes / sizeof(T);
template <class T, int N = kLanes<T>>
using Vector = typename VectorOf<T, N>::Type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Ints = Vector<int32_t>;
using Bits = Vector<uint32_t>;
using Longs = Vector<uint64_t>;
using Shorts = Vector<uint16_t, kLanes<float>>;

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class V>
FD_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FD_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class A>
FD_INLINE Vector<A> lane_numbers() {
  Vector<A> numbers{};
  for (int i = 0; i < kLanes<A>; ++i) numbers[i] = A(i);
  return numbers;
}

// GCC splits __builtin_convertvector into halves, so the x86 builds name the instruction.
FD_INLINE Ints sign_extend(Shorts v) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi16_epi32(__m256i(v)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(Vector<int16_t, 4>(v), Ints);
#endif
}

// Each value is below 2^16.
FD_INLINE Shorts narrow(Bits v) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtepi32_epi16(__m512i(v)));
#elif defined(__AVX2__)
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1)));
#else
  return __builtin_convertvector(v, Shorts);
#endif
}

FD_INLINE Floats load(const float* from) { return read<Floats>(from); }
FD_INLINE Doubles load(const double* from) { return read<Doubles>(from); }
FD_INLINE Floats load(const BFloat* from) { return Floats(Bits(sign_extend(read<Shorts>(from))) << 16); }

FD_INLINE Floats load(const Half* from) {
  const Shorts halves = read<Shorts>(from);
#if defined(__AVX512F__)
  return Floats(_mm512_cvtph_ps(__m256i(halves)));
#elif defined(__AVX2__)
  return Floats(_mm256_cvtph_ps(__m128i(halves)));
#else
  const Bits bits = Bits(sign_extend(halves)), magnitude = bits & 0x7FFF;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Bits rebiased = (magnitude << 13) + (112u << 23);
  const Bits normal = magnitude >= 0x7C00 ? rebiased | 0x7F800000 : rebiased;
  return Floats((magnitude < 0x400 ? subnormal : normal) | (bits & 0x80000000u));
#endif
}

FD_INLINE void store(float* to, Floats v) { write(to, v); }
FD_INLINE void store(double* to, Doubles v) { write(to, v); }

// Drops the low kDropped bits, rounding to nearest even.
template <int kDropped>
FD_INLINE Bits round_off(Bits bits) {
  return (bits + ((1u << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1)) >> kDropped;
}

FD_INLINE void store(BFloat* to, Floats v) { write(to, narrow(v == v ? round_off<16>(Bits(v)) : Bits{} + 0x7FC0)); }

FD_INLINE void store(Half* to, Floats v) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(__m512(v), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(__m256(v), _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits magnitude = Bits(v) & 0x7FFFFFFF;
  // Beside 0.5 a float's last bit is worth 2^-24, a subnormal half's, so the addition does the rounding.
  const Bits subnormal = Bits(Floats(magnitude) + 0.5f) & 0x7FF;
  Bits bits = Floats(magnitude) < 0x1p-14f ? subnormal : round_off<13>(magnitude - (112u << 23));
  bits = Floats(magnitude) >= 65536.0f ? Bits{} + 0x7C00 : bits;
  write(to, narrow((v == v ? bits : Bits{} + 0x7E00) | (Bits(v) >> 31 << 15)));
#endif
}

// v where the flags are all ones, and exactly 0 where they are zero.
FD_INLINE Floats kept(Floats v, const int16_t* flags) { return Floats(Ints(v) & sign_extend(read<Shorts>(flags))); }

FD_INLINE Doubles kept(Doubles v, const int16_t* flags) {
  const auto wide = __builtin_convertvector(read<Vector<int16_t, kLanes<double>>>(flags), Vector<int64_t>);
  return Doubles(Vector<int64_t>(v) & wide);
}

// Philox words sit in the low halves of 64-bit lanes. The multiplier ignores the high halves, so
// they are left to hold anything.
struct VectorWords {
  using Type = Longs;

  static FD_INLINE Longs multiply(Longs a, uint32_t b) {
#if defined(__AVX512F__)
    return Longs(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi64(b)));
#elif defined(__AVX2__)
    return Longs(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
#elif defined(__SSE2__)
    return Longs(_mm_mul_epu32(__m128i(a), _mm_set1_epi64x(b)));
#else
    return (a & 0xFFFFFFFFu) * uint64_t(b);
#endif
  }
  static FD_INLINE Longs low(Longs product) { return product; }
  static FD_INLINE Longs high(Longs product) { return swap_halves(product, std::make_index_sequence<kLanes<uint32_t>>{}); }

  // A shuffle runs on another port than the multiplier; a shift would compete with it.
  template <size_t... I>
  static FD_INLINE Longs swap_halves(Longs v, std::index_sequence<I...>) {
    return Longs(shuffle<(I ^ 1)...>(Bits(v), Bits(v)));
  }

  template <size_t... I>
  static FD_INLINE Bits shuffle(Bits a, Bits b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, I...);
#else
    return __builtin_shuffle(a, b, Bits{I...});
#endif
  }
};

// Alternates the lanes of a and b, taking the first or second half of each.
template <int kHalf, class V, size_t... I>
FD_INLINE V zip(V a, V b, std::index_sequence<I...>) {
  constexpr int kWords = kLanes<uint32_t>, kEach = sizeof(a[0]) / 4;
  return V(VectorWords::shuffle<(I / kEach % 2 * kWords + kHalf * kWords / 2 + I / kEach / 2 * kEach + I % kEach)...>(
      Bits(a), Bits(b)));
}

template <int kHalf, class V>
FD_INLINE V zip(V a, V b) {
  return zip<kHalf>(a, b, std::make_index_sequence<kLanes<uint32_t>>{});
}

template <class T>
struct Math;

template <>
struct Math<float> {
  using Scalar = float;

  static FD_INLINE Floats abs(Floats v) { return Floats(Bits(v) & 0x7FFFFFFF); }
  static FD_INLINE Floats reciprocal(Floats v) { return 1.0f / v; }

  // For v <= 0.
  static FD_INLINE Floats exp2(Floats v) {
    v = v < -127.0f ? Floats{} - 127.0f : v;  // where the power of two below is exactly 0
    constexpr float kRound = 0x1.8p23f + 127;  // leaves round(v) + 127, a biased exponent, in the low bits
    const Floats shifted = v + kRound;
    const Floats f = v - (shifted - kRound);
    // A minimax fit of 2^f on [-0.5, 0.5], with relative error 2e-9.
    Floats sum = 1.53533751e-4f * f + 1.33988785e-3f;
    sum = sum * f + 9.61843692e-3f;
    sum = sum * f + 5.55033237e-2f;
    sum = sum * f + 0.240226477f;
    sum = sum * f + 0.693147182f;
    return (sum * f + 1.0f) * Floats(Bits(shifted) << 23);
  }
};

template <>
struct Math<double> {
  using Scalar = double;

  static FD_INLINE Doubles abs(Doubles v) { return v < 0.0 ? -v : v; }
  static FD_INLINE Doubles reciprocal(Doubles v) { return 1.0 / v; }

  // As for floats, with the Taylor series of e^x.
  static FD_INLINE Doubles exp2(Doubles v) {
    v = v < -1023.0 ? Doubles{} - 1023.0 : v;
    constexpr double kRound = 0x1.8p52 + 1023;
    const Doubles shifted = v + kRound, x = (v - (shifted - kRound)) * 0.6931471805599453;
    double coefficient = 1 / 6227020800.0;  // 1 / 13!
    Doubles sum = Doubles{} + coefficient;
    FD_UNROLL
    for (int n = 13; n > 1; --n) sum = sum * x + (coefficient *= n);
    return (sum * x + 1.0) * Doubles(Longs(shifted) << 52);
  }
};

}  // namespace
}  // namespace fastdrop
