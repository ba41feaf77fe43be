// The one place where CPU kernels start threads.
#pragma once

namespace fastdrop {
namespace {

// Elements; torch's own limit. Threads that start below it would hang torch's ops in a child that is forked later.
constexpr int kMostSerial = 1 << 15;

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
