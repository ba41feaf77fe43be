// The mask for one CUDA thread's groups.
#pragma once

#include "group.cuh"

namespace fastdrop::cuda {

// The upper halves of two words, side by side.
FD_INLINE uint32_t upper_halves(uint32_t low, uint32_t high) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, 0x7632);
#else
  return low >> 16 | (high & 0xFFFF0000);
#endif
}

// A group's decisions as 16-bit flags, all ones for a dropped element, so that one instruction masks two 16-bit values.
struct Dropped {
  uint32_t pairs[kBlock / 2];

  // Bit i says whether element i is kept.
  static FD_INLINE Dropped from_bits(uint32_t kept) {
    Dropped dropped;
    FD_UNROLL
    for (int i = 0; i < kBlock / 2; ++i) dropped.pairs[i] = (((~kept >> 2 * i & 3) * 0x8001) & 0x10001) * 0xFFFF;
    return dropped;
  }

  template <class T>
  FD_INLINE void apply(T (&values)[kBlock]) const {
    FD_UNROLL
    for (int i = 0; i < kBlock; i += 2) {
      if constexpr (sizeof(T) == 2) {
        uint32_t pair;
        memcpy(&pair, values + i, 4);
        pair &= ~pairs[i / 2];
        memcpy(static_cast<void*>(values + i), &pair, 4);
      } else {
        if (pairs[i / 2] & 1) values[i] = 0;
        if (pairs[i / 2] >> 31) values[i + 1] = 0;
      }
    }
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

  // A lane below the threshold borrows, which sets the upper half of the difference.
  FD_INLINE uint32_t borrow(int lane) const {
    const uint32_t word = words[0][lane / 2];
    return (lane % 2 ? word >> 16 : word & 0xFFFF) - threshold;
  }

  FD_INLINE Dropped dropped() const {
    Dropped dropped;
    FD_UNROLL
    for (int lane = 0; lane < kBlock; lane += 2) dropped.pairs[lane / 2] = upper_halves(borrow(lane), borrow(lane + 1));
    return dropped;
  }

  FD_INLINE uint32_t kept_bits() const {
    uint32_t dropped = 0;
    FD_UNROLL
    for (int lane = kBlock - 1; lane >= 0; --lane) dropped = dropped << 1 | borrow(lane) >> 31;
    return dropped ^ 0xFF;
  }
};

// The group at `offset`, under any mask.
FD_INLINE Dropped any_group(const Settings& settings, Key key, uint64_t offset) {
  uint32_t bits = 0;
  for (int done = 0; done < kBlock;) {
    const Span span = settings.mask.at(offset + done);
    const Decisions decisions(span.position / kBlock, key, settings.threshold);
    const int lane = span.position % kBlock;
    int length = span.length < kBlock ? int(span.length) : kBlock;
    if (settings.mask.consecutive() && length == kBlock && lane + done == 0) return decisions.dropped();
    uint32_t drawn = decisions.kept_bits() >> lane;
    if (!settings.mask.consecutive()) {
      drawn = drawn & 1 ? ~0u : 0;
    } else if (length > kBlock - lane) {
      length = kBlock - lane;
    }
    bits |= (drawn & ((1u << length) - 1)) << done;
    done += length;
  }
  return Dropped::from_bits(bits);
}

// Whether the mask has one decision for each of a series of planes, as Dropout2d has on a contiguous tensor, and
// the planes are long enough for `elements` neighbours to touch no more than four Philox blocks.
FD_INLINE bool has_planes(const Settings& settings, uint32_t elements) {
  const Broadcast::Run& run = settings.mask.runs[0];
  return settings.mask.narrow && run.stride.value * run.size.value == settings.size && run.stride.value * 24 >= elements;
}

// The kCount groups of one thread, kWarp groups apart. `warp_first` is the offset of its warp's first.
template <int kCount>
FD_INLINE void draw_groups(const Settings& settings, Key key, uint64_t warp_first, int lane, Dropped (&dropped)[kCount]) {
  constexpr uint32_t kStep = kWarp * kBlock;
  const uint64_t first = warp_first + lane * kBlock;
  if (settings.elementwise()) {
    FD_UNROLL
    for (int g = 0; g < kCount; ++g) dropped[g] = Decisions(first / kBlock + g * kWarp, key, settings.threshold).dropped();
  } else if (has_planes(settings, kCount * kStep)) {
    // The whole warp draws the same blocks, so no lane waits for another that straddles two planes.
    const Divisor& plane = settings.mask.runs[0].stride;
    const uint32_t first_block = plane.quotient(uint32_t(warp_first)) / kBlock;
    uint32_t block = plane.quotient(uint32_t(warp_first) + kCount * kStep - 1) / kBlock + 1, bits = 0;
    while (block-- > first_block) bits = bits << kBlock | Decisions(block, key, settings.threshold).kept_bits();
    FD_UNROLL
    for (int g = 0; g < kCount; ++g) {
      const uint32_t offset = uint32_t(first) + g * kStep, position = plane.quotient(offset);
      const uint32_t left = (position + 1) * uint32_t(plane.value) - offset, two = bits >> (position - first_block * kBlock);
      const uint32_t in_first = left < kBlock ? (1u << left) - 1 : 0xFF;
      dropped[g] = Dropped::from_bits((two & 1 ? in_first : 0) | (two & 2 ? ~in_first : 0));
    }
  } else {
    FD_UNROLL
    for (int g = 0; g < kCount; ++g) dropped[g] = any_group(settings, key, first + g * kStep);
  }
}

}  // namespace fastdrop::cuda
