// How a job is cut up. The query rows of all heads form one sequence, in which heads that add to the same gradient
// are neighbours. Each part takes a stretch of equal cost, and walks it in blocks of rows and tiles of keys.
#pragma once

#include "../../attention.h"
#include "../matrix/matmul.h"
#include "../parallel.h"

namespace fastdrop {
namespace {

constexpr int64_t kBlockRows = 96;
constexpr int64_t kCausalBlockRows = 24;  // the fewest; half of the square on each block's diagonal is wasted
constexpr int64_t kCausalBlocks = 8;      // in a head, for as long as that gives a height between those two
constexpr int64_t kRowStep = 24;          // whole register tiles of every height
constexpr int64_t kTileKeys = 256;
constexpr int64_t kKeyStep = 64;       // whole register tiles and whole Philox blocks
constexpr int64_t kRowCost = 32;       // what loading and storing a row costs, in keys
constexpr int64_t kKeyCost = 32;       // what the softmax and the mask cost for each key, in multiply-adds
constexpr double kPartCost = 1 << 18;  // multiply-adds; fewer do not pay for waking a thread

// Some rows of one query head.
struct Block {
  int64_t batch, head, kv_head, first, rows;
  int64_t start;  // the first row's place in the sequence

  template <class T, class Void>
  Matrix<T> rows_of(const Strided<Void>& operand) const {
    return matrix<T>(operand, head).from(first);
  }
  template <class T, class Void>
  Matrix<T> keys_of(const Strided<Void>& operand) const {
    return matrix<T>(operand, kv_head);
  }
  template <class T, class Void>
  Matrix<T> matrix(const Strided<Void>& operand, int64_t h) const {
    return {static_cast<T*>(operand.data) + batch * operand.batch + h * operand.head, operand.row, operand.column};
  }
};

// Some keys, as one block sees them.
struct Tile {
  int64_t first, keys;
  int64_t diagonal;  // how many of them the block's first row sees, before clamping
  bool is_first;     // of those that the block visits

  FD_INLINE int64_t visible(int64_t row) const { return most(0, least(keys, diagonal + row)); }
};

inline bool has_rows(const AttentionJob& job) { return job.batch && job.heads && job.queries; }

// For a job that has rows.
class Schedule {
 public:
  // With `batch_innermost`, a key head's batch entries are neighbours, in place of a batch entry's key heads.
  FD_NOINLINE Schedule(const AttentionJob& job, int threads, bool batch_innermost = false)
      : job(job),
        group(job.heads / job.kv_heads),
        keys(seen(job.queries)),
        block_rows(least(job.queries, job.is_causal ? causal_rows() : kBlockRows)),
        tile_keys(even_step(most(keys, 1), kTileKeys, kKeyStep)),
        parts(useful_parts(threads)),
        threads_(threads),
        batch_innermost_(batch_innermost) {}

  const AttentionJob& job;
  const int64_t group;  // query heads for each key head
  const int64_t keys;   // that any query sees
  const int64_t block_rows, tile_keys;
  const int parts;

  // Where a part's stretch begins, or for `parts` where the last one ends. A stretch may be empty.
  FD_NOINLINE int64_t begin(int part) const {
    const int64_t share = job.batch * job.heads * part;
    const double wanted = cost(job.queries) * (share % parts) / parts;
    int64_t low = 0, high = job.queries;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (cost(middle) < wanted) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return share / parts * job.queries + low;
  }

  Block block_at(int64_t start, int64_t rows = 0) const {
    const int64_t index = start / job.queries, pair = index / group;
    const int64_t batch = batch_innermost_ ? pair % job.batch : pair / job.kv_heads;
    const int64_t kv_head = batch_innermost_ ? pair / job.batch : pair % job.kv_heads;
    return {batch, kv_head * group + index % group, kv_head, start % job.queries, rows, start};
  }

  template <class F>
  void each_part(F f) const {
    parallel(threads_, parts, f);
  }

  // Calls f(block, whether its key head differs from the last block's).
  template <class F>
  void each_block(int part, F f) const {
    const int64_t first = begin(part), end = begin(part + 1);
    for (int64_t start = first, rows; start < end; start += rows) {
      const int64_t left = least(end - start, job.queries - start % job.queries);
      rows = least(even_step(left, block_rows, kRowStep), least(left, block_rows));
      f(block_at(start, rows), start == first || start % (group * job.queries) == 0);
    }
  }

  // The keys that a head's first rows see, whatever attn_mask says.
  int64_t seen(int64_t rows) const { return job.is_causal ? least(rows, job.keys) : job.keys; }

 private:
  // A multiple of `unit` that covers `size` in as few steps as `limit` does, without leaving a sliver.
  static int64_t even_step(int64_t size, int64_t limit, int64_t unit) {
    return round_up(divide_up(size, divide_up(size, limit)), unit);
  }

  int64_t causal_rows() const {
    return least(kBlockRows, most(kCausalBlockRows, job.queries / kCausalBlocks / kRowStep * kRowStep));
  }

  // Of a head's first rows, in keys.
  double cost(int64_t rows) const {
    const double width = seen(rows);
    return rows * (width + kRowCost) - (job.is_causal ? width * (width - 1) / 2 : 0);
  }

  int useful_parts(int threads) const {
    const double packing = double(job.kv_heads) * keys * kRowStep;
    const double per_key = job.width + job.value_width + kKeyCost;
    const double total = job.batch * (job.heads * cost(job.queries) + packing) * per_key;
    // Each part packs the keys for itself, which a few rows do not repay.
    const int64_t limit = least(threads, job.batch * job.kv_heads * divide_up(group * job.queries, kRowStep));
    return int(most(1, total / kPartCost < limit ? int64_t(total / kPartCost) : limit));
  }

  const int threads_;
  const bool batch_innermost_;
};

// The factor of a kept weight. At p = 1 it multiplies only zeros, so it must be finite.
inline double kept_scale(const AttentionJob& job) { return job.threshold >> 48 ? 0 : job.scale; }

}  // namespace
}  // namespace fastdrop
