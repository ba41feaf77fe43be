// The register-blocked matrix product of packed operands.
#pragma once

#include "vectors.h"

namespace fastdrop {
namespace {

constexpr int kTileVectors = kBytes == 64 ? 4 : 2;  // six rows of these leave registers for the operands
constexpr int64_t kDepthStep = 128;                 // words; the panels under one tile then stay in L1

template <class T>
struct Matrix {
  T* data;
  int64_t row, column = 1;  // strides

  FD_INLINE T* at(int64_t i, int64_t j = 0) const { return data + i * row + j * column; }
  FD_INLINE Matrix from(int64_t i, int64_t j = 0) const { return {at(i, j), row, column}; }
  FD_INLINE Matrix transposed() const { return {data, column, row}; }
};

// A right-hand operand, cut into panels one vector wide, each with its rows of words one after another.
template <class Word>
struct Panels {
  Word* data;
  int64_t depth;

  FD_INLINE Word* at(int64_t k, int64_t panel) const { return data + (panel * depth + k) * kLanes<Word>; }
  FD_INLINE Panels from(int64_t k, int64_t panel) const { return {at(k, panel), depth}; }
};

// Covers `rows` rows with tiles of kRows by kVectors, and the last few with lower ones.
template <class Format, int kRows, int kVectors, class A>
FD_NOINLINE void multiply_tiles(Matrix<A> c, Matrix<A> a, Panels<A> b, int64_t rows, int64_t depth, bool accumulate) {
  for (; rows >= kRows; rows -= kRows, a = a.from(kRows), c = c.from(kRows)) {
    // Starting from zero, not from c, keeps rounding error from growing with the whole depth.
    Vector<A> sums[kRows][kVectors];
    FD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vector<A>{};
    int64_t k = 0;
    do {
      Vector<A> right[kVectors];
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) right[v] = load(b.at(k, v));
      FD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Vector<A> left = splat(read<A>(a.at(i, k)));
        FD_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i][v] = Format::multiply_add(sums[i][v], left, right[v]);
      }
    } while (++k < depth);
    FD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        A* const to = c.at(i) + v * kLanes<A>;
        store(to, accumulate ? sums[i][v] + load(to) : sums[i][v]);
      }
    }
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_tiles<Format, (kRows > 4 ? 4 : kRows / 2), kVectors>(c, a, b, rows, depth, accumulate);
  }
}

template <class Format, int kVectors = kTileVectors, class... Arguments>
FD_INLINE void multiply_panels(int64_t vectors, Arguments... arguments) {
  // A narrow tile needs more rows to hide the latency of its sums.
  constexpr int kRows = 4 * kVectors <= kTileVectors ? 12 : 2 * kVectors <= kTileVectors ? 8 : 6;
  if (vectors == kVectors) return multiply_tiles<Format, kRows, kVectors>(arguments...);
  if constexpr (kVectors > 1) multiply_panels<Format, kVectors - 1>(vectors, arguments...);
}

// A step at which a sum of this many floats rounds about as little as in the short chains of torch's own kernels.
constexpr int64_t exact_step(int64_t depth) { return depth <= 1024 ? 32 : depth <= 4096 ? 64 : kDepthStep; }

// c = a @ b, or c += a @ b, in whole vectors. `depth` counts elements, and the operands' strides count words.
// It sums `usual` words at a time.
template <class Format, class A>
FD_NOINLINE void matmul(Matrix<A> c, Matrix<A> a, Panels<A> b, int64_t rows, int64_t columns, int64_t depth,
                        bool accumulate, int64_t usual = kDepthStep) {
  const int64_t vectors = divide_up(columns, kLanes<A>), words = divide_up(depth, Format::kPack);
  if (words == 0 && !accumulate) {
    for (int64_t i = 0; i < rows; ++i) std::memset(c.at(i), 0, vectors * kBytes);
  }
  for (int64_t k = 0, step; k < words; k += step) {
    step = words - k < usual * 5 / 4 ? words - k : usual;
    for (int64_t v = 0, count; v < vectors; v += count) {
      // Five vectors run faster as three and two than as four and one.
      count = vectors - v == kTileVectors + 1 ? kTileVectors / 2 + 1 : least(vectors - v, kTileVectors);
      multiply_panels<Format>(count, c.from(0, v * kLanes<A>), a.from(0, k), b.from(k, v), rows, step, accumulate || k);
    }
  }
}

}  // namespace
}  // namespace fastdrop
