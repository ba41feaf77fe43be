// Shares work out, and is the one place where CPU kernels start threads.
#pragma once

#include "matrix/vectors.h"

namespace fastdrop {
namespace {

// Elements; torch's own limit. Threads that start below it would hang torch's ops in a child that is forked later.
constexpr int kMostSerial = 1 << 15;

struct Range {
  int64_t first, size;

  // One of `count` nearly equal shares, in whole units. It may be empty.
  Range share(int64_t index, int64_t count, int64_t unit) const {
    const int64_t units = divide_up(size, unit), begin = least(size, units * index / count * unit);
    return {first + begin, least(size, units * (index + 1) / count * unit) - begin};
  }
};

// Calls f(part) for each of `parts` <= `threads`. One thread may run several, so parts must not wait for each other.
// Spare threads join in and do nothing, because libgomp ends those that a smaller team leaves out.
template <class F>
void parallel(int threads, int parts, F f) {
  if (parts == 1) return f(0);
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static)
#endif
  for (int part = 0; part < parts; ++part) f(part);
}

}  // namespace
}  // namespace fastdrop
