// A thread's unit of work: kBlock neighbouring elements, which are 16 bytes of a 16-bit type and one Philox call.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "../philox.h"

namespace fastdrop::cuda {

constexpr int kWarp = 32;

template <class T>
struct alignas(16) Group {
  T values[kBlock];

  FD_INLINE Accumulator<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      // One instruction, where the library's conversion takes two for the upper half of a register.
      uint32_t pair;
      memcpy(&pair, values + i / 2 * 2, 4);
      pair = i % 2 ? pair & 0xFFFF0000 : pair << 16;
      float value;
      memcpy(&value, &pair, 4);
      return value;
    } else {
      return values[i];
    }
  }
};

// In 16-byte accesses; left to itself, the compiler copies 16-bit types one by one.
template <class T>
FD_INLINE void copy(Group<T>& to, const Group<T>& from) {
#ifdef __CUDA_ARCH__
  FD_UNROLL
  for (size_t i = 0; i < sizeof to / 16; ++i) reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
#else
  to = from;
#endif
}

// `whole` promises that the groups of the whole warp are aligned and inside the tensor.
template <class T>
FD_INLINE Group<T> load(const void* base, uint64_t offset, uint64_t size, bool whole) {
  const T* from = static_cast<const T*>(base) + offset;
  Group<T> group;
  if (whole) {
    copy(group, *reinterpret_cast<const Group<T>*>(from));
  } else {
    FD_UNROLL
    for (int i = 0; i < kBlock; ++i) group.values[i] = offset + i < size ? from[i] : T(0.0f);
  }
  return group;
}

// A whole warp calls this together, on neighbouring groups. Each even lane is `inside` if the next one is.
template <class T>
FD_INLINE void store_in_step(Group<T>* to, const Group<T>& group, bool inside) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    // Two lanes trade halves, so that each store fills 32-byte sectors instead of half of twice as many.
    const int odd = threadIdx.x % 2;
    Group<T> traded;
    FD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const T received = __shfl_xor_sync(~0u, odd ? group.values[i] : group.values[i + 4], 1);
      traded.values[i] = odd ? received : group.values[i];
      traded.values[i + 4] = odd ? group.values[i + 4] : received;
    }
    uint4* halves = reinterpret_cast<uint4*>(to) - odd;
    if (inside) halves[0] = reinterpret_cast<uint4*>(&traded)[0], halves[2] = reinterpret_cast<uint4*>(&traded)[1];
    return;
  }
#endif
  if (inside) copy(*to, group);
}

template <class T>
FD_INLINE void store(void* base, uint64_t offset, uint64_t size, bool whole, const Group<T>& group) {
  T* to = static_cast<T*>(base) + offset;
  if (whole) return store_in_step(reinterpret_cast<Group<T>*>(to), group, true);
  FD_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    if (offset + i < size) to[i] = group.values[i];
  }
}

// Rounds to T. One instruction does a pair of 16-bit values.
template <class T, class Wide>
FD_INLINE Group<T> pack(const Wide (&values)[kBlock]) {
  Group<T> group;
  FD_UNROLL
  for (int i = 0; i < kBlock; i += 2) {
    const auto put = [&](auto pair) { memcpy(static_cast<void*>(group.values + i), &pair, sizeof pair); };
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      put(__floats2bfloat162_rn(values[i], values[i + 1]));
    } else if constexpr (std::is_same_v<T, __half>) {
      put(__floats2half2_rn(values[i], values[i + 1]));
    } else {
      group.values[i] = values[i], group.values[i + 1] = values[i + 1];
    }
  }
  return group;
}

}  // namespace fastdrop::cuda
