// The products of narrow.h.
#include "../kernels.h"
#include "narrow/grid.h"
#include "narrow/pairs.h"

namespace fastdrop {
namespace {

using Operand = NarrowJob::Operand;

// grad_weight is summed over this many rows at a time, as one running sum of all tiles would round too much.
constexpr int64_t kRowsPerSum = 32 * kTileRows;

// A left-hand operand that is summed over its rows, laid out by pack_panels.
template <class A>
struct Downwards {
  Matrix<A> words;

  FD_INLINE A* at(int64_t k, int64_t panel) const { return words.at(k) + panel * kLanes<A>; }
};

// For TileMask::draw. A lambda would have a type, and so a copy of Philox, for each format.
struct SameLength {
  int64_t length;

  FD_INLINE int64_t operator()(int64_t) const { return length; }
};

// One part's share of a job.
template <class Format, class A = typename Format::Word>
class Pass {
  static constexpr int kPack = Format::kPack;
  template <class Pointer>
  using TilesOf = Tiles<Format, std::remove_pointer_t<Pointer>>;

 public:
  FD_NOINLINE Pass(const NarrowJob& job, const Grid& grid, int part, Carver& carver)
      : job_(job),
        grid_(grid),
        part_(part),
        rows_(grid.rows(part)),
        columns_(grid.columns(part)),
        reduces_(job.has(Operand::low_out)),
        expands_(job.has(Operand::wide_out)),
        summed_ranks_(job.has(Operand::grad_weight) ? job.rank : 0),
        pitch_(carver.pitch),
        mask_(carver, job.key.read(), job.threshold, kTileRows, kTileColumns),
        weight_(carver, reduces_ ? job.rank : grid.most_columns * expands_, reduces_ ? grid.most_columns : job.rank),
        tile_(take_matrix<A>(carver, kTileRows + 1, kTileColumns + kLanes<A>)),
        low_(take_matrix<A>(carver, kTileRows, job.rank)),
        low_downwards_{take_matrix<A>(carver, kTileRows, summed_ranks_)},
        bias_(take_matrix<A>(carver, 1, reduces_ ? job.rank : grid.most_columns)),
        low_sums_(take_matrix<A>(carver, reduces_ && grid.parts_across > 1 ? grid.most_rows : kTileRows, job.rank)),
        weight_sums_(take_matrix<A>(carver, summed_ranks_, grid.most_columns + kLanes<A>)),
        recent_sums_(take_matrix<A>(carver, grid.most_rows > kRowsPerSum ? summed_ranks_ : 0, weight_sums_.row)),
        bias_sums_(take_matrix<double>(carver, job.has(Operand::grad_bias), grid.most_columns)) {}

  void run() {
    pack_parameters();
    for (int64_t row = 0; row < rows_.size; row += kTileRows) {
      const int64_t rows = least(kTileRows, rows_.size - row);
      pack_low(row, rows);
      for (int64_t column = 0; column < columns_.size; column += kTileColumns) multiply(row, rows, column);
      if (reduces_ && grid_.parts_across == 1) write_low(low_sums_, {rows_.first + row, rows});
    }
  }

  // After every part has run, each adds up a share of its neighbours' terms, in a fixed order.
  void finish() const {
    const int across = grid_.parts_across, i = part_ / across, j = part_ % across;
    if (reduces_ && across > 1) {
      const Range rows = Range{0, rows_.size}.share(j, across, 1);
      const Matrix<A> sums = total(low_sums_.from(rows.first), -j, 1, across, rows.size, job_.rank);
      write_low(sums, {rows_.first + rows.first, rows.size});
    }
    const Range columns = Range{0, columns_.size}.share(i, grid_.parts_down, kLanes<A>);
    if (!summed_ranks_ || !columns.size) return;
    const auto total_down = [&](auto own, int64_t rows) {
      return total(own.from(0, columns.first), -i * across, across, grid_.parts_down, rows, columns.size);
    };
    const Range placed{columns_.first + columns.first, columns.size};
    write_grad_weight(total_down(weight_sums_, summed_ranks_), placed);
    if (job_.has(Operand::grad_bias)) write_grad_bias(total_down(bias_sums_, 1), placed);
  }

 private:
  // Calls f with a pointer to the operand's element at this offset.
  template <class F>
  FD_INLINE void with(Operand operand, int64_t offset, F f) const {
    void* const data = job_.addresses[operand];
    if constexpr (std::is_same_v<A, double>) {
      f(static_cast<double*>(data) + offset);
    } else if (job_.types[operand] == DType::bfloat16) {
      f(static_cast<BFloat*>(data) + offset);
    } else if (job_.types[operand] == DType::float16) {
      f(static_cast<Half*>(data) + offset);
    } else {
      f(static_cast<float*>(data) + offset);
    }
  }

  template <class T>
  static Matrix<const T> matrix(const T* data, int64_t row, int64_t column = 1) {
    return {data, row, column};
  }

  void pack_parameters() {
    const int64_t* const strides = job_.weight_strides;
    if (reduces_ || expands_) {
      with(Operand::weight, columns_.first * strides[1], [&](auto* data) {
        const auto weight = matrix(data, strides[0], strides[1]);
        if (reduces_) return weight_.pack(weight, job_.rank, columns_.size);
        weight_.pack(weight.transposed(), columns_.size, job_.rank);
      });
    }
    if (!job_.has(Operand::bias)) return;
    with(Operand::bias, reduces_ ? 0 : columns_.first,
         [&](auto* data) { pack_rows<Widened<A>>(bias_, matrix(data, 0), 1, reduces_ ? job_.rank : columns_.size); });
  }

  void pack_low(int64_t row, int64_t rows) {
    if (!job_.has(Operand::low)) return;
    with(Operand::low, (rows_.first + row) * job_.rank, [&](auto* data) {
      const auto low = matrix(data, job_.rank);
      if (expands_) pack_rows<Format>(low_, low, rows, job_.rank);
      pack_panels<Format>(low_downwards_, low, rows, summed_ranks_);
    });
  }

  void multiply(int64_t row, int64_t rows, int64_t column) {
    const int64_t stride = job_.columns, columns = least(kTileColumns, columns_.size - column);
    const int64_t first = (rows_.first + row) * stride + columns_.first + column;
    const int64_t ahead = column + columns < columns_.size ? columns : kTileRows * stride - column;
    if (job_.threshold) mask_.draw(first, stride, rows, SameLength{columns});
    const TileWork tile{rows, columns, stride, ahead, job_.threshold ? mask_.rows() : TileMask::Rows{}, job_.activation};

    if (summed_ranks_) sum_down(row, column, first, tile);
    const int64_t step = job_.rank <= kStripRank ? kStripRows : kTileRows;
    for (int64_t i = 0; i < rows; i += step) {
      const TileWork strip = tile.strip(i, step);
      if (reduces_) reduce(low_sums_.from(grid_.parts_across > 1 ? row + i : i), column, first + i * stride, strip);
      if (expands_) expand(low_.from(i), column, first + i * stride, strip);
    }
  }

  // In these three, `column` is the tile's within the part, and `first` its offset in the wide matrices.
  void sum_down(int64_t row, int64_t column, int64_t first, TileWork tile) {
    const Panels<A> packed{tile_.data, kTileRows / kPack + 1};
    with(Operand::wide, first, [&](auto* wide) {
      TilesOf<decltype(wide)>::pack_right(packed, {wide, tile});
      if (job_.has(Operand::grad_bias)) sum_columns<A>(bias_sums_.at(0, column), wide, tile, row > 0);
    });
    const Matrix<A> low = low_downwards_.words.transposed();
    const Matrix<A> sums = weight_sums_.from(0, column), recent = row < kRowsPerSum ? sums : recent_sums_.from(0, column);
    matmul<Format>(recent, low, packed, job_.rank, tile.columns, tile.rows, row % kRowsPerSum > 0);
    const int64_t end = row + tile.rows;
    if (row >= kRowsPerSum && (end % kRowsPerSum == 0 || end == rows_.size)) add_to(sums, recent, job_.rank, tile.columns);
  }

  void reduce(Matrix<A> sums, int64_t column, int64_t first, TileWork tile) {
    const Matrix<A> packed{tile_.data, kTileColumns / kPack + kLanes<A>};
    with(Operand::wide, first, [&](auto* wide) {
      TilesOf<decltype(wide)>::pack_left(packed, {wide, tile});
      if (auto* const copy = static_cast<decltype(wide)>(job_.addresses[Operand::copy])) copy_tile(copy + first, wide, tile);
    });
    const int64_t step = job_.format == DType::float32 ? exact_step(job_.columns) : kDepthStep;
    matmul<Format>(sums, packed, weight_.from(0).from(column / kPack, 0), tile.rows, job_.rank, tile.columns, column > 0, step);
  }

  void expand(Matrix<A> low, int64_t column, int64_t first, TileWork tile) {
    matmul<Format>(tile_, low, weight_.from(column), tile.rows, tile.columns, job_.rank, false);
    if (job_.activation != Activation::none) {
      with(Operand::wide, first, [&](auto* wide) { multiply_by_slope(tile_, wide, tile); });
    }
    with(Operand::wide_out, first, [&](auto* out) {
      const auto* const added = static_cast<decltype(out)>(job_.addresses[Operand::added]);
      const A* const bias = job_.has(Operand::bias) ? bias_.at(0, column) : nullptr;
      TilesOf<decltype(out)>::write_out(out, tile_, tile, A(job_.factor), bias, added ? added + first : added);
    });
  }

  // Adds into the first of `count` parts' copies of `own`. They start at part_ + first, and lie `step` parts apart.
  template <class S>
  Matrix<S> total(Matrix<S> own, int first, int step, int count, int64_t rows, int64_t columns) const {
    const int64_t pitch = pitch_ / sizeof(S);
    const Matrix<S> sums{own.data + first * pitch, own.row};
    for (int term = 1; term < count; ++term) add_to(sums, {sums.data + term * step * pitch, sums.row}, rows, columns);
    return sums;
  }

  void write_low(Matrix<A> sums, Range rows) const {
    const TileWork tile{rows.size, job_.rank, job_.rank};
    const A* const bias = job_.has(Operand::bias) ? bias_.data : nullptr;
    with(Operand::low_out, rows.first * job_.rank,
         [&](auto* out) { TilesOf<decltype(out)>::write_out(out, sums, tile, A(job_.factor), bias, nullptr); });
  }

  void write_grad_weight(Matrix<A> sums, Range columns) const {
    const int64_t* const strides = job_.grad_weight_strides;
    with(Operand::grad_weight, columns.first * strides[1], [&](auto* data) {
      const Matrix<std::remove_pointer_t<decltype(data)>> grad{data, strides[0], strides[1]};
      unpack_any(grad, sums, job_.rank, columns.size, A(job_.factor));
    });
  }

  void write_grad_bias(Matrix<double> sums, Range columns) const {
    with(Operand::grad_bias, columns.first, [&](auto* grad) {
      for (int64_t j = 0; j < columns.size; j += kLanes<A>) {
        Vector<A> rounded;
        for (int lane = 0; lane < kLanes<A>; ++lane) rounded[lane] = A(*sums.at(0, j + lane));
        store_some<A>(grad + j, rounded, columns.size - j);
      }
    });
  }

  const NarrowJob& job_;
  const Grid& grid_;
  const int part_;
  const Range rows_, columns_;
  const bool reduces_, expands_;  // whether the job has low_out, and wide_out
  const int64_t summed_ranks_;    // the rank, or 0 if it has no grad_weight
  const int64_t pitch_;           // bytes from one part's buffers to the next's
  TileMask mask_;
  Transposed<Format> weight_;
  const Matrix<A> tile_;  // each product's operand or result in turn
  const Matrix<A> low_;
  const Downwards<A> low_downwards_;
  const Matrix<A> bias_, low_sums_, weight_sums_, recent_sums_;
  const Matrix<double> bias_sums_;  // torch sums pairwise, which a running sum of floats would fall behind
};

}  // namespace

void FD_ISA::narrow(const void* block, int threads) {
  const NarrowJob job = read<NarrowJob>(block);
  const Grid grid(job, threads);
  with_format(job.format, [&](auto, auto format) {
    using Share = Pass<decltype(format)>;
    const Scratch scratch(grid.parts(), [&](Carver& carver) { Share{job, grid, 0, carver}; });
    const auto each_share = [&](auto f) {
      parallel(threads, grid.parts(), [&](int part) {
        Carver carver = scratch.carver(part);
        Share share(job, grid, part, carver);
        f(share);
      });
    };
    each_share([](Share& share) { share.run(); });
    if (job.has(Operand::grad_weight) || grid.parts_across > 1) each_share([](Share& share) { share.finish(); });
  });
}

}  // namespace fastdrop
