// The one place where CPU kernels start threads.
#pragma once

namespace fastdrop {
namespace {

// Calls f(part) for each part below `threads`. One thread may run several, so parts must not wait for each other.
template <class F>
void parallel(int threads, F f) {
  if (threads == 1) return f(0);
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static)
#endif
  for (int part = 0; part < threads; ++part) f(part);
}

}  // namespace
}  // namespace fastdrop
