// Copies between strided tensors and the layouts that matmul reads and writes. All padding is zero.
#pragma once

#include "../scratch.h"
#include "formats.h"
#include "matmul.h"

namespace fastdrop {
namespace {

// Rows are whole vectors long.
template <class A>
Matrix<A> take_matrix(Carver& carver, int64_t rows, int64_t columns) {
  const int64_t stride = round_up(columns, kLanes<A>);
  return {carver.take<A>(rows * stride), stride};
}

// `depth` counts elements.
template <class Format, class A = typename Format::Word>
Panels<A> take_panels(Carver& carver, int64_t depth, int64_t columns) {
  // An odd number of vectors starts neighbouring panels in different cache sets.
  const int64_t words = divide_up(depth, Format::kPack) | 1;
  return {carver.take<A>(words * round_up(columns, kLanes<A>)), words};
}

// For rows whose elements are neighbours.
template <class A>
void clear(Matrix<A> matrix, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) std::memset(matrix.at(i), 0, columns * sizeof(A));
}

// In whole vectors.
template <class A>
void add_to(Matrix<A> sums, Matrix<A> term, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanes<A>) store(sums.at(i) + j, load(sums.at(i) + j) + load(term.at(i) + j));
  }
}

// What is packed is a Matrix, or anything else that has this function: up to a vector of `count` elements from (i, j).
template <class A, class T>
FD_INLINE Vector<A> fetch(const Matrix<const T>& from, int64_t i, int64_t j, int64_t count) {
  return load_some<A>(from.at(i, j), from.column, count);
}

// As a left-hand operand.
template <class Format, class A, class Source>
FD_NOINLINE void pack_rows(Matrix<A> to, Source from, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanes<A>) Format::put(to.at(i), j, fetch<A>(from, i, j, columns - j));
  }
}

// As a right-hand operand that is summed over its rows.
template <class Format, class A, template <class> class Layout, class Source>
FD_NOINLINE void pack_panels(Layout<A> to, Source from, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; i += Format::kPack) {
    for (int64_t j = 0; j < columns; j += kLanes<A>) {
      Vector<A> values[Format::kPack];
      FD_UNROLL
      for (int r = 0; r < Format::kPack; ++r) {
        values[r] = i + r < rows ? fetch<A>(from, i + r, j, columns - j) : Vector<A>{};
      }
      store(to.at(i / Format::kPack, j / kLanes<A>), Format::interleave(values));
    }
  }
}

// Turns kLanes rows of words into one panel.
template <class A>
FD_NOINLINE void transpose_panel(A* to, Matrix<A> from, int64_t words) {
  for (int64_t k = 0; k < words; k += kLanes<A>) {
    Vector<A> square[kLanes<A>];
    FD_UNROLL
    for (int i = 0; i < kLanes<A>; ++i) square[i] = load(from.at(i) + k);
    transpose(square);
    FD_UNROLL
    for (int i = 0; i < kLanes<A>; ++i) store(to + (k + i) * kLanes<A>, square[i]);
  }
}

// A right-hand operand that is summed over its columns.
template <class Format, class A = typename Format::Word>
class Transposed {
 public:
  Transposed(Carver& carver, int64_t rows, int64_t columns)
      : columns_(columns),
        staged_(take_matrix<A>(carver, kLanes<A>, divide_up(columns, Format::kPack))),
        panels_(take_panels<Format>(carver, staged_.row * Format::kPack, rows)) {}

  template <class T>
  void pack(Matrix<const T> from, int64_t rows) {
    pack(from, rows, columns_);
  }

  // Up to the rows and columns that there is room for.
  template <class T>
  void pack(Matrix<const T> from, int64_t rows, int64_t columns) {
    if (from.row == 1 && from.column != 1) return pack_panels<Format>(panels_, from.transposed(), columns, rows);
    for (int64_t i = 0; i < rows; i += kLanes<A>) {
      const int64_t count = least(rows - i, kLanes<A>);
      pack_rows<Format>(staged_, from.from(i), count, columns);
      if (count < kLanes<A>) std::memset(staged_.at(count), 0, (kLanes<A> - count) * staged_.row * sizeof(A));
      transpose_panel(panels_.at(0, i / kLanes<A>), staged_, staged_.row);
    }
  }

  // `row` is a multiple of kLanes.
  Panels<A> from(int64_t row) const { return panels_.from(0, row / kLanes<A>); }

 private:
  int64_t columns_;
  Matrix<A> staged_;
  Panels<A> panels_;
};

// Writes sums out, times factors[i * factor_stride] in row i.
template <class A, class T>
FD_NOINLINE void unpack(Matrix<T> to, Matrix<A> from, int64_t rows, int64_t columns, const A* factors,
                        int64_t factor_stride = 0) {
  for (int64_t i = 0; i < rows; ++i) {
    const A factor = factors[i * factor_stride];
    for (int64_t j = 0; j < columns; j += kLanes<A>) {
      store_some<A>(to.at(i) + j, load(from.at(i) + j) * factor, columns - j);
    }
  }
}

// The same with one factor, to a matrix that may lie column by column.
template <class A, class T>
FD_NOINLINE void unpack_any(Matrix<T> to, Matrix<A> from, int64_t rows, int64_t columns, A factor) {
  if (to.column == 1) return unpack(to, from, rows, columns, &factor);
  for (int64_t j = 0; j < columns; j += kLanes<A>) {
    for (int64_t i = 0; i < rows; i += kLanes<A>) {
      Vector<A> square[kLanes<A>];
      for (int r = 0; r < kLanes<A>; ++r) {
        square[r] = i + r < rows ? load_some<A>(from.at(i + r, j), 1, columns - j) * factor : Vector<A>{};
      }
      transpose(square);
      for (int64_t c = 0; c < least(kLanes<A>, columns - j); ++c) store_some<A>(to.at(i, j + c), square[c], rows - i);
    }
  }
}

}  // namespace
}  // namespace fastdrop
