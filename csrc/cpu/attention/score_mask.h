// Where a tile of scores lies in the dropout mask, as attention.h specifies it.
#pragma once

#include "../matrix/tile_mask.h"
#include "schedule.h"

namespace fastdrop {
namespace {

class ScoreMask {
 public:
  ScoreMask(const Schedule& schedule, Carver& carver)
      : job_(schedule.job), mask_(carver, job_.dropout_key, job_.threshold, schedule.block_rows, schedule.tile_keys) {}

  void draw(const Block& block, Tile tile) {
    const uint64_t pitch = round_up(job_.keys, kBlock);
    const uint64_t first_row = (uint64_t(block.batch) * job_.heads + block.head) * job_.queries + block.first;
    mask_.draw(first_row * pitch + tile.first, pitch, block.rows, [tile](int64_t i) { return tile.visible(i); });
  }

  // Only the flags of visible keys mean anything.
  FD_INLINE const int16_t* row(int64_t i) const { return mask_.rows()[i]; }

 private:
  const AttentionJob& job_;
  TileMask mask_;
};

}  // namespace
}  // namespace fastdrop
