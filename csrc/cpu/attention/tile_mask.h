// The dropout mask of one tile, as mask.h's flags. The Philox blocks that its rows need are listed first, so that
// vectors of them run on from row to row and stay full however short or ragged the rows are.
#pragma once

#include "../mask.h"
#include "../scratch.h"
#include "schedule.h"

namespace fastdrop {
namespace {

class TileMask {
 public:
  TileMask(const Schedule& schedule, Carver& carver) : job_(schedule.job) {
    const int64_t room = schedule.block_rows * schedule.tile_keys / kBlock + kStepBlocks;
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
    draw_blocks(split_key(job_.dropout_key), job_.threshold, count, flags_, [&](uint64_t done, int i) {
      const Longs listed = read<Longs>(blocks + done / kBlock + i);
      return Blocks{listed, VectorWords::high(listed)};
    });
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
