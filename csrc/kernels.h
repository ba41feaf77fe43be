// The entry points that the binding file calls.
#pragma once

#include "job.h"

namespace fastdrop {

namespace portable {
void stream(const Job& job, int threads);
}
namespace avx2 {
void stream(const Job& job, int threads);
}
namespace avx512 {
void stream(const Job& job, int threads);
}

namespace cuda {
void stream(const Job& job, int device, uintptr_t cuda_stream);
// Runs the launch's per-thread code on the host, over host pointers, so that it is testable with no GPU.
void stream_on_host(const Job& job);
// Why the kernels cannot run on this device, or null if they can.
const char* load_error(int device);
}  // namespace cuda

}  // namespace fastdrop
