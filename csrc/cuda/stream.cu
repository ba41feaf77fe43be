// Launches the streaming pass on a GPU.
#include <cuda_runtime.h>

#include <string>

#include "../kernels.h"
#include "thread.cuh"

namespace fastdrop::cuda {
namespace {

template <class Body>
__global__ void __launch_bounds__(kThreads) stream_kernel(const __grid_constant__ Job job, bool aligned) {
  Body::run(job, aligned, blockIdx.x, threadIdx.x);
}

// Calls launch(Body{}, blocks, aligned) with the kernel body that serves this job.
template <class Launch>
void with_body(const Job& job, Launch launch) {
  const Plan& plan = job.plan;
  const void* const pointers[] = {job.x, job.bias, job.residual, job.grad, job.out, job.grad_x};
  bool aligned = true;
  for (const void* pointer : pointers) aligned &= reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
  const bool plain = aligned && plan.size % (2 * kBlock) == 0 && plan.size < (uint64_t(1) << 32) && plan.elementwise() &&
                     !job.bias && !job.residual && plan.activation == Activation::none;
  const auto over_grid = [&](auto body) { launch(body, (plan.size + body.kTile - 1) / body.kTile, aligned); };
  with_types<__half, __nv_bfloat16>(plan, [&](auto in, auto out) {
    using In = decltype(in);
    using Out = decltype(out);
    if (job.grad) return over_grid(GeneralThread<In, Out, true>{});
    if (plain) return over_grid(PlainThread<In, Out>{});
    over_grid(GeneralThread<In, Out, false>{});
  });
}

}  // namespace

void stream(const Job& job, uintptr_t cuda_stream) {
  with_body(job, [&](auto body, uint64_t blocks, bool aligned) {
    stream_kernel<decltype(body)><<<blocks, kThreads, 0, reinterpret_cast<cudaStream_t>(cuda_stream)>>>(job, aligned);
  });
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(std::string("fastdrop's CUDA kernel did not launch: ") + cudaGetErrorString(error));
  }
}

void stream_on_host(const Job& job) {
  with_body(job, [&](auto body, uint64_t blocks, bool aligned) {
    for (uint64_t block = 0; block < blocks; ++block) {
      for (int thread = 0; thread < kThreads; ++thread) body.run(job, aligned, block, thread);
    }
  });
}

const char* load_error() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, stream_kernel<PlainThread<float, float>>);
  const cudaError_t error = cudaGetLastError();
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace fastdrop::cuda
