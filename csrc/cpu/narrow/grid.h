// How the wide matrix is shared out: each part takes a rectangle, and walks it in tiles.
// Parts side by side each hold a term of low_out, and parts above each other a term of grad_weight.
#pragma once

#include "../../narrow.h"
#include "../matrix/vectors.h"
#include "../parallel.h"

namespace fastdrop {
namespace {

constexpr int64_t kTileRows = 48;  // whole register tiles of every height
constexpr int64_t kTileColumns = 512;
// Up to this rank the weight's tile fits in L1, and a strip of the tile's rows beside it.
constexpr int64_t kStripRank = 16, kStripRows = 12;
constexpr int64_t kColumnStep = 64;  // whole register tiles of every width

class Grid {
 public:
  Grid(const NarrowJob& job, int threads) : job_(job) {
    const int64_t most_parts = least(threads, divide_up(job.rows * job.columns, kMostSerial));
    // Beside its rectangle, a part pays for each of its rows of low and each of its columns of the weight.
    constexpr int64_t kEdgeCost = 24;  // in elements of the rectangle
    int64_t lowest = INT64_MAX;
    for (int64_t across = 1; across <= least(most_parts, divide_up(job.columns, kColumnStep)); ++across) {
      const int64_t down = least(most_parts / across, job.rows);
      const int64_t height = divide_up(job.rows, down), width = round_up(divide_up(job.columns, across), kColumnStep);
      const int64_t cost = height * width + kEdgeCost * (height + width);
      if (cost >= lowest) continue;
      lowest = cost;
      parts_down = int(down), parts_across = int(across);
      most_rows = height, most_columns = width;
    }
  }

  int parts_down = 1, parts_across = 1;
  int64_t most_rows = 0, most_columns = 0;  // of any part

  int parts() const { return parts_down * parts_across; }
  Range rows(int part) const { return Range{0, job_.rows}.share(part / parts_across, parts_down, 1); }
  Range columns(int part) const { return Range{0, job_.columns}.share(part % parts_across, parts_across, kColumnStep); }

 private:
  const NarrowJob& job_;
};

}  // namespace
}  // namespace fastdrop
