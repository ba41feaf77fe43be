// The entry points that the binding file calls.
#pragma once

#include "job.h"

namespace fastdrop {

// `first`, a multiple of 256, is added to each position, so that a tensor can be streamed a part at a time.
namespace portable {
void stream(const Job& job, int threads, uint64_t first);
}
namespace avx2 {
void stream(const Job& job, int threads, uint64_t first);
}
namespace avx512 {
void stream(const Job& job, int threads, uint64_t first);
}

// These use the current device.
namespace cuda {
void stream(const Job& job, uintptr_t cuda_stream);
// Runs the launch's per-thread code on the host, over host pointers, so that it is testable with no GPU.
void stream_on_host(const Job& job);
// Why the kernels cannot run there, or null if they can.
const char* load_error();
}  // namespace cuda

}  // namespace fastdrop
