// A gradient that each `span` consecutive rows of the schedule add to, with no atomics. A part that has all of a
// span writes it out itself. Otherwise each part leaves its share, and a second pass adds them in a fixed order.
#pragma once

#include "../matrix/pack.h"
#include "schedule.h"

namespace fastdrop {
namespace {

template <class A>
class SharedSum {
 public:
  // A gradient that is not wanted has no rows.
  FD_NOINLINE SharedSum(const Schedule& schedule, int part, Carver& carver, int64_t span, int64_t rows, int64_t columns)
      : schedule_(schedule),
        part_(part),
        begin_(schedule.begin(part)),
        span_(span),
        rows_(rows),
        pitch_(carver.pitch / sizeof(A)),
        started_(take_matrix<A>(carver, rows, columns)),
        joined_(take_matrix<A>(carver, schedule.parts > 1 ? rows : 0, columns)) {}

  // The sum that the block adds to.
  Matrix<A> of(const Block& block) const { return share(part_, block.start / span_ * span_ < begin_); }

  // The same, cleared if this block is the first to add to it.
  Matrix<A> open(const Block& block) const {
    const Matrix<A> sum = of(block);
    if (block.start == begin_ || block.start % span_ == 0) std::memset(sum.data, 0, rows_ * sum.row * sizeof(A));
    return sum;
  }

  // Both of these hand finished rows to write(the span's first block, sum, first row, rows).
  template <class Write>
  void close(const Block& block, Write write) const {
    const int64_t end = block.start + block.rows, first = end - span_;
    if (rows_ && end % span_ == 0 && first >= begin_) write(schedule_.block_at(first), started_, 0, rows_);
  }

  // Every part takes a slice of each span that was split.
  template <class Write>
  void merge(Write write) const {
    const int parts = schedule_.parts;
    const int64_t row = rows_ * part_ / parts, rows = rows_ * (part_ + 1) / parts - row;
    if (rows == 0) return;
    Matrix<A> total{};
    for (int part = 0; part < parts; ++part) {
      const int64_t begin = schedule_.begin(part), end = schedule_.begin(part + 1), first = begin / span_ * span_;
      if (begin == end) continue;
      if (first < begin) {
        add_to(total.from(row), share(part, true).from(row), rows, total.row);
        if (end < first + span_) continue;
        write(schedule_.block_at(first), total, row, rows);
      }
      total = share(part, false);
    }
  }

 private:
  Matrix<A> share(int part, bool joined) const {
    return {(joined ? joined_ : started_).data + (part - part_) * pitch_, started_.row};
  }

  const Schedule& schedule_;
  const int part_;
  const int64_t begin_, span_, rows_, pitch_;
  const Matrix<A> started_, joined_;  // for a span that begins in this part, and for one that began before it
};

}  // namespace
}  // namespace fastdrop
