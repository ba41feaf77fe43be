// The elementwise work on one tile of the wide matrices: reading S, and writing wide_out and copy.
#pragma once

#include "../matrix/activated.h"
#include "../matrix/pack.h"
#include "../matrix/tile_mask.h"

namespace fastdrop {
namespace {

// A tile's rows lie far apart, which the processor's own prefetcher does not follow.
template <class T>
FD_INLINE void prefetch(const T* element, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(element) + ahead * sizeof(T)), 0, 2);
}

// What a tile's elements share. `mask` has no flags if nothing is dropped.
struct TileWork {
  int64_t rows, columns, stride;
  int64_t ahead;  // elements from this tile to the next
  TileMask::Rows mask;
  Activation activation;

  // Up to `count` rows from `first`.
  TileWork strip(int64_t first, int64_t count) const {
    const TileMask::Rows below{mask.flags, mask.flags ? mask.starts + first : nullptr};
    return {least(count, rows - first), columns, stride, ahead, below, activation};
  }
};

// A tile of S, to be packed.
template <class T>
struct Dropped {
  const T* wide;
  TileWork tile;
};

template <class A, class T>
FD_INLINE Vector<A> fetch(const Dropped<T>& from, int64_t i, int64_t j, int64_t count) {
  const TileWork& tile = from.tile;
  const T* const at = from.wide + i * tile.stride + j;
  prefetch(at, tile.ahead);
  Vector<A> value = load_some<A>(at, 1, count);
  if (__builtin_expect(tile.activation != Activation::none, 0)) value = activated<A>(tile.activation, value, value, false);
  return tile.mask.flags ? kept(value, tile.mask[i] + j) : value;
}

template <class Format, class T, class A = typename Format::Word>
struct GeneralTiles {
  static void pack_left(Matrix<A> to, Dropped<T> from) { pack_rows<Format>(to, from, from.tile.rows, from.tile.columns); }
  static void pack_right(Panels<A> to, Dropped<T> from) { pack_panels<Format>(to, from, from.tile.rows, from.tile.columns); }

  // out = factor * keep * product + bias + added. The last two may be null.
  static FD_NOINLINE void write_out(T* out, Matrix<A> product, TileWork tile, A factor, const A* bias, const T* added) {
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int16_t* const flags = tile.mask.flags ? tile.mask[i] : nullptr;
      for (int64_t j = 0; j < tile.columns; j += kLanes<A>) {
        const int64_t at = i * tile.stride + j, count = tile.columns - j;
        Vector<A> value = load(product.at(i) + j) * factor;
        if (flags) value = kept(value, flags + j);
        if (bias) value += load(bias + j);
        if (added) prefetch(added + at, tile.ahead), value += load_some<A>(added + at, 1, count);
        if (added != out) prefetch(out + at, tile.ahead);
        store_some<A>(out + at, value, count);
      }
    }
  }
};

// For a format and the wide matrix's elements. pairs.h has a faster way for one such pair.
template <class Format, class T>
struct Tiles : GeneralTiles<Format, T> {};

template <class T>
FD_NOINLINE void copy_tile(T* to, const T* from, TileWork tile) {
  for (int64_t i = 0; i < tile.rows; ++i) std::memcpy(to + i * tile.stride, from + i * tile.stride, tile.columns * sizeof(T));
}

template <class A, class T>
FD_NOINLINE void multiply_by_slope(Matrix<A> product, const T* wide, TileWork tile) {
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = 0; j < tile.columns; j += kLanes<A>) {
      const Vector<A> value = load_some<A>(wide + i * tile.stride + j, 1, tile.columns - j);
      store(product.at(i) + j, activated<A>(tile.activation, value, load(product.at(i) + j), true));
    }
  }
}

template <class A, class T>
FD_NOINLINE void sum_columns(double* sums, const T* wide, TileWork tile, bool accumulate) {
  using Sums = Vector<double, kLanes<A>>;
  for (int64_t j = 0; j < tile.columns; j += kLanes<A>) {
    Sums sum{};
    if (accumulate) std::memcpy(&sum, sums + j, sizeof sum);
    for (int64_t i = 0; i < tile.rows; ++i) {
      sum += __builtin_convertvector(load_some<A>(wide + i * tile.stride + j, 1, tile.columns - j), Sums);
    }
    std::memcpy(sums + j, &sum, sizeof sum);
  }
}

}  // namespace
}  // namespace fastdrop
