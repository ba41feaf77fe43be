// The mask's random numbers, for the CPU and CUDA kernels. docs/mask.md is the specification.
#pragma once

#include "job.h"

namespace fastdrop {

constexpr int kBlock = 8;  // decisions per Philox call: two 16-bit lanes in each of four words

struct Key {
  uint32_t low, high;
};

FD_INLINE Key split_key(int64_t key) { return {uint32_t(key), uint32_t(uint64_t(key) >> 32)}; }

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

// Philox4x32-10 in place on N independent counters, interleaved to hide the multiplier's latency.
// Words::Type holds one 32-bit word or a SIMD vector of them.
template <class Words, int N>
FD_INLINE void philox(typename Words::Type (&counters)[N][4], Key key) {
  FD_UNROLL
  for (int round = 0; round < 10; ++round) {
    FD_UNROLL
    for (int i = 0; i < N; ++i) {
      auto& c = counters[i];
      const auto first = Words::multiply(c[0], 0xD2511F53u);
      const auto second = Words::multiply(c[2], 0xCD9E8D57u);
      c[0] = Words::high(second) ^ c[1] ^ key.low;
      c[1] = Words::low(second);
      c[2] = Words::high(first) ^ c[3] ^ key.high;
      c[3] = Words::low(first);
    }
    key.low += 0x9E3779B9u;
    key.high += 0xBB67AE85u;
  }
}

// A block rounds its 16-bit threshold up when this is below the threshold's 32-bit fraction.
template <class Words>
FD_INLINE typename Words::Type dither(typename Words::Type block, Key key) {
  return Words::low(Words::multiply(block, 0x9E3779B9u)) + key.low;
}

}  // namespace fastdrop
