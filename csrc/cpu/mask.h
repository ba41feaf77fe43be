// The mask on a CPU, a chunk at a time, as 16-bit flags: all ones for a kept element, zero for a dropped one.
#pragma once

#include "../philox.h"
#include "simd.h"

namespace fastdrop {
namespace {

// Short enough for the processor to overlap one chunk's Philox with the last one's memory traffic.
constexpr uint64_t kChunk = 256;

FD_INLINE uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

// The low words of a's and b's 64-bit lanes, in pairs.
template <size_t... I>
FD_INLINE Bits pair_words(Longs a, Longs b, std::index_sequence<I...>) {
  return VectorWords::shuffle<(I % 2 ? kLanes<uint32_t> + I - 1 : I)...>(Bits(a), Bits(b));
}

constexpr int kChains = kBytes == 64 ? 4 : 2;
constexpr int kStepBlocks = kChains * kLanes<uint64_t>;

// The two words of a vector of block numbers.
struct Blocks {
  Longs low, high;
};

// The flags of `count` blocks, rounded up to kStepBlocks.
// numbers(done, i) gives the vector of blocks that starts i blocks after the first `done` flags.
template <class Numbers>
FD_INLINE void draw_blocks(Key key, uint64_t threshold, uint64_t count, int16_t* flags, Numbers numbers) {
  constexpr int kBlocks = kLanes<uint64_t>;
  constexpr auto kEachWord = std::make_index_sequence<kLanes<uint32_t>>{};
  using Lanes = Vector<uint16_t>;
  // Rounded up, a threshold of 65535 drops every lane. So does p = 1, whose threshold is 65536.
  const uint16_t whole = uint16_t(smaller(threshold >> 32, 65535));
  const Bits drop_all = Bits{} - uint32_t(threshold >> 48);

  for (uint64_t done = 0; done < count * kBlock; done += kStepBlocks * kBlock) {
    Longs counters[kChains][4];
    FD_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const Blocks blocks = numbers(done, i * kBlocks);
      counters[i][0] = blocks.low;
      counters[i][1] = blocks.high;
      counters[i][2] = counters[i][3] = Longs{};
    }
    philox<VectorWords>(counters, key);
    FD_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const Longs noise = dither<VectorWords>(numbers(done, i * kBlocks).low, key);
      const Bits up = Bits(pair_words(noise, noise, kEachWord) < uint32_t(threshold)) | drop_all;
      const auto decide = [&](Longs a, Longs b) {
        // Where the block rounds up, a lane equal to the threshold is dropped too.
        const Lanes lanes = Lanes(pair_words(a, b, kEachWord));
        return Longs(Bits(lanes > whole) | (Bits(lanes == whole) & ~up));
      };
      const Longs front = decide(counters[i][0], counters[i][1]), back = decide(counters[i][2], counters[i][3]);
      int16_t* to = flags + done + i * kBlocks * kBlock;
      write(to, zip<0>(front, back));
      write(to + kLanes<int16_t>, zip<1>(front, back));
    }
  }
}

// The flags of the kChunk positions from `first`, a multiple of kChunk.
FD_INLINE void draw_chunk(Key key, uint64_t threshold, uint64_t first, int16_t* flags) {
  const Longs iota = lane_numbers<uint64_t>();
  draw_blocks(key, threshold, kChunk / kBlock, flags, [&](uint64_t done, int i) {
    const uint64_t block = (first + done) / kBlock;
    return Blocks{iota + (block + i), Longs{} + (block >> 32)};
  });
}

// Copies or repeats values into `to` for `count` elements from `offset`, as `broadcast` lays them out.
// source(position, length) gives the values from a position on, and may shorten length.
// It writes whole vectors, so both sides need kBytes to spare.
template <class T, class Source>
FD_INLINE void gather(const Broadcast& broadcast, uint64_t offset, uint64_t count, T* to, Source source) {
  for (uint64_t done = 0; done < count;) {
    const Span span = broadcast.at(offset + done);
    uint64_t length = smaller(span.length, count - done), one = 1;
    if (broadcast.consecutive()) {
      const T* from = source(span.position, length);
      for (uint64_t i = 0; i < length; i += kLanes<T>) write(to + done + i, read<Vector<T>>(from + i));
    } else {
      const Vector<T> repeated = *source(span.position, one) - Vector<T>{};
      for (uint64_t i = 0; i < length; i += kLanes<T>) write(to + done + i, repeated);
    }
    done += length;
  }
}

// Lays out a mask or a bias for one chunk after another.
template <class T>
class Gatherer {
 public:
  explicit Gatherer(const Broadcast& broadcast) : broadcast_(broadcast) {}

  // The values for `count` <= kChunk elements from `offset`. They last until the next call.
  template <class Source>
  FD_INLINE const T* at(uint64_t offset, uint64_t count, Source source) {
    const Divisor& row = broadcast_.runs[0].size;
    if (broadcast_.consecutive() && row.value <= kChunk) {
      // A short row, such as a pixel's channels, repeats up to the next run. It is laid out once for that stretch.
      const Divisor& stretch = broadcast_.runs[1].stride;
      const uint64_t index = broadcast_.count > 1 ? stretch.quotient(offset) : 0;
      const bool repeats = broadcast_.count == 1 || (stretch.value > 4 * kChunk && stretch.quotient(offset + count - 1) == index);
      if (repeats) {
        if (index + 1 != laid_out_) gather(broadcast_, index * stretch.value, kChunk + row.value, values_, source);
        laid_out_ = index + 1;
        return values_ + (offset - row.quotient(offset) * row.value);
      }
    }
    laid_out_ = 0;
    gather(broadcast_, offset, count, values_, source);
    return values_;
  }

 private:
  const Broadcast& broadcast_;
  uint64_t laid_out_ = 0;  // the stretch that values_ holds, counted from 1
  alignas(64) T values_[2 * kChunk + kLanes<T>];
};

// One thread's view of a job's mask.
class Mask {
 public:
  Mask(const Settings& settings, int64_t key) : settings_(settings), key_(split_key(key)), gatherer_(settings.mask) {}

  // The flags of `count` <= kChunk elements from `offset`. They last until the next call.
  FD_INLINE const int16_t* flags(uint64_t offset, uint64_t count) {
    if (settings_.elementwise() && offset % kChunk == 0) return window(offset);
    return gatherer_.at(offset, count, [&](uint64_t position, uint64_t& length) {
      const uint64_t skip = position % kChunk;
      length = smaller(length, kChunk - skip);
      return window(position - skip) + skip;
    });
  }

 private:
  // A shared mask comes back to the same positions for each row, so recent chunks are kept.
  static constexpr int kWindows = 16;

  FD_NOINLINE const int16_t* window(uint64_t first) {
    const int slot = settings_.elementwise() ? 0 : first / kChunk % kWindows;
    int16_t* flags = windows_ + slot * kChunk;
    if (ends_[slot] != first + kChunk) draw_chunk(key_, settings_.threshold, first, flags);
    ends_[slot] = first + kChunk;
    return flags;
  }

  const Settings& settings_;
  const Key key_;
  Gatherer<int16_t> gatherer_;
  uint64_t ends_[kWindows] = {};
  alignas(64) int16_t windows_[kWindows * kChunk + kLanes<int16_t>];
};

}  // namespace
}  // namespace fastdrop
