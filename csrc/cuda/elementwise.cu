// The elementwise pass on a GPU. It is built as device code alone, which the driver loads.
#include "thread.cuh"

// elementwise_host.cpp spells this function's mangled name.
template <int kIn, int kOut, int kKind>
__global__ void __launch_bounds__(fastdrop::cuda::kThreads) fastdrop_elementwise(const __grid_constant__ fastdrop::Job job) {
  fastdrop::cuda::Body<kIn, kOut, kKind>::run(job, blockIdx.x, threadIdx.x);
}

// Never called: it makes nvcc compile every kernel that the host may ask for.
void instantiate(const fastdrop::Job& job) {
  fastdrop::cuda::with_kernel(job, [&](auto in, auto out, auto kind) {
    fastdrop_elementwise<decltype(in)::value, decltype(out)::value, decltype(kind)::value><<<1, 1>>>(job);
  });
}
