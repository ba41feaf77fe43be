// The entry points that the binding file calls. `block` is a kernel's job, as launch.h fills it in.
#pragma once

#include <string>

#include "job.h"

namespace fastdrop {

// All but the first throw std::bad_alloc if there is no room for scratch.
struct CpuKernels {
  using Kernel = void(const void* block, int threads);
  Kernel *elementwise, *narrow, *skip, *attention, *attention_backward, *samples;
};

namespace portable {
CpuKernels::Kernel elementwise, narrow, skip, attention, attention_backward, samples;
constexpr CpuKernels kKernels{elementwise, narrow, skip, attention, attention_backward, samples};
}  // namespace portable
namespace avx2 {
CpuKernels::Kernel elementwise, narrow, skip, attention, attention_backward, samples;
constexpr CpuKernels kKernels{elementwise, narrow, skip, attention, attention_backward, samples};
}  // namespace avx2
namespace avx512 {
CpuKernels::Kernel elementwise, narrow, skip, attention, attention_backward, samples;
constexpr CpuKernels kKernels{elementwise, narrow, skip, attention, attention_backward, samples};
}  // namespace avx512

namespace cuda {
struct Choice {
  std::string name;
  uint64_t blocks;
  int threads;
};

// The machine code of every kernel.
const void* image();
// Only whether each of the job's pointers is null counts.
Choice choose(const Job& job);
// Runs the launch's per-thread code on the host, over host pointers, so that it is testable with no GPU.
void elementwise_on_host(const void* block, int threads);
}  // namespace cuda

}  // namespace fastdrop
