// The dropout mask of one tile, as mask.h's flags. The Philox blocks that its rows need are listed first, so that
// vectors of them run on from row to row and stay full however short or ragged the rows are.
#pragma once

#include "../mask.h"
#include "../scratch.h"
#include "vectors.h"

namespace fastdrop {
namespace {

class TileMask {
 public:
  TileMask(Carver& carver, int64_t key, uint64_t threshold, int64_t rows, int64_t columns)
      : key_(split_key(key)), threshold_(threshold) {
    // A row may start and end inside a block, and a whole vector is drawn, listed or read past the last.
    const int64_t room = rows * (columns / kBlock + 2) + 2 * kStepBlocks;
    blocks_ = carver.take<uint64_t>(room);
    flags_ = carver.take<int16_t>(room * kBlock);
    starts_ = carver.take<int64_t>(rows);
  }

  // Row i has the length(i) positions from first + i * pitch.
  template <class Length>
  FD_NOINLINE void draw(uint64_t first, uint64_t pitch, int64_t rows, Length length) {
    uint64_t* const blocks = blocks_;
    int64_t* const starts = starts_;
    int64_t count = 0;
    for (int64_t i = 0; i < rows; ++i, first += pitch) {
      const int64_t skipped = first % kBlock, listed = divide_up(skipped + length(i), kBlock);
      const Longs numbers = lane_numbers<uint64_t>() + first / kBlock;
      for (int64_t j = 0; j < listed; j += kLanes<uint64_t>) write(blocks + count + j, numbers + uint64_t(j));
      starts[i] = count * kBlock + skipped;
      count += listed;
    }
    draw_blocks(key_, threshold_, count, flags_, [&](uint64_t done, int i) {
      const Longs listed = read<Longs>(blocks + done / kBlock + i);
      return Blocks{listed, VectorWords::high(listed)};
    });
  }

  // The flags of the last draw, as a value that a loop can hold in registers.
  struct Rows {
    const int16_t* flags;
    const int64_t* starts;

    // A tile's width of flags can be read, but only the row's length of them mean anything.
    FD_INLINE const int16_t* operator[](int64_t i) const { return flags + starts[i]; }
  };
  FD_INLINE Rows rows() const { return {flags_, starts_}; }

 private:
  const Key key_;
  const uint64_t threshold_;
  uint64_t* blocks_;
  int16_t* flags_;
  int64_t* starts_;
};

}  // namespace
}  // namespace fastdrop
