// The dropout mask of one tile, as mask.h's flags. The Philox blocks that its rows need are listed first, so that
// vectors of them run on from row to row and stay full however short or ragged the rows are.
#pragma once

#include "../mask.h"
#include "../scratch.h"
#include "schedule.h"

namespace fastdrop {
namespace {

constexpr int kListChains = kBytes == 64 ? 4 : 2;
constexpr int kListStep = kListChains * kLanes<uint64_t>;

// The flags of the listed blocks, kListStep at a time.
FD_NOINLINE void draw_listed(Key key, uint64_t threshold, const uint64_t* blocks, int64_t count, int16_t* flags) {
  constexpr auto kEachWord = std::make_index_sequence<kLanes<uint32_t>>{};
  using Lanes = Vector<uint16_t>;
  // The lowest kept lane is 0 to 65536. To fit 16 bits, compare with the highest dropped one wherever there is one.
  const uint32_t whole = uint32_t(threshold >> 32), exclusive = whole > 0;
  const Bits rounded_down = Bits{} + (whole - exclusive) * 0x10001, rounded_up = rounded_down + 0x10001;

  for (int64_t done = 0; done < count; done += kListStep) {
    Longs counters[kListChains][4];
    FD_UNROLL
    for (int i = 0; i < kListChains; ++i) {
      counters[i][0] = read<Longs>(blocks + done + i * kLanes<uint64_t>);
      counters[i][1] = VectorWords::high(counters[i][0]);
      counters[i][2] = counters[i][3] = Longs{};
    }
    philox<VectorWords>(counters, key);
    FD_UNROLL
    for (int i = 0; i < kListChains; ++i) {
      const int64_t at = done + i * kLanes<uint64_t>;
      const Longs noise = dither<VectorWords>(read<Longs>(blocks + at), key);
      const Lanes limit = Lanes(pair_words(noise, noise, kEachWord) < uint32_t(threshold) ? rounded_up : rounded_down);
      const auto decide = [&](Longs a, Longs b) {
        const Lanes lanes = Lanes(pair_words(a, b, kEachWord));
        return exclusive ? Longs(lanes > limit) : Longs(lanes >= limit);
      };
      const Longs front = decide(counters[i][0], counters[i][1]), back = decide(counters[i][2], counters[i][3]);
      write(flags + at * kBlock, zip<0>(front, back));
      write(flags + at * kBlock + kLanes<int16_t>, zip<1>(front, back));
    }
  }
}

class TileMask {
 public:
  TileMask(const Schedule& schedule, Carver& carver) : job_(schedule.job) {
    const int64_t room = schedule.block_rows * schedule.tile_keys / kBlock + kListStep;
    blocks_ = carver.take<uint64_t>(room);
    flags_ = carver.take<int16_t>(room * kBlock);
  }

  FD_NOINLINE void draw(const Block& block, Tile tile) {
    const uint64_t pitch = divide_up(job_.keys, kBlock);
    const uint64_t first_row = (uint64_t(block.batch) * job_.heads + block.head) * job_.queries + block.first;
    Longs firsts = lane_numbers<uint64_t>() + (first_row * pitch + tile.first / kBlock);
    uint64_t* const blocks = blocks_;
    const int64_t rows = block.rows;
    int64_t count = 0;
    for (int64_t i = 0; i < rows; ++i, firsts += pitch) {
      const int64_t length = divide_up(tile.visible(i), kBlock);
      for (int64_t j = 0; j < length; j += kLanes<uint64_t>) write(blocks + count + j, firsts + uint64_t(j));
      starts_[i] = count;
      count += length;
    }
    draw_listed(split_key(job_.dropout_key), job_.threshold, blocks, count, flags_);
  }

  // A tile's width of flags can be read, but only those of visible keys mean anything.
  FD_INLINE const int16_t* row(int64_t i) const { return flags_ + starts_[i] * kBlock; }

 private:
  const AttentionJob& job_;
  uint64_t* blocks_;
  int16_t* flags_;
  int64_t starts_[kBlockRows];
};

}  // namespace
}  // namespace fastdrop
