// Takes a key from torch's generator.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <dlfcn.h>

#include "program.h"

namespace fastdrop {

// CUDAGeneratorImpl::philox_engine_inputs: the seed and the offset, which it then advances as torch's kernels do.
// Generator::set_offset would also make cuDNN's RNNs seed their dropout again. It is found by name, because including
// its header needs CUDA's.
using TakeOffset = std::pair<uint64_t, uint64_t> (*)(c10::GeneratorImpl* generator, uint64_t increment);

inline TakeOffset find_take_offset() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<TakeOffset>(library ? dlsym(library, "_ZN2at17CUDAGeneratorImpl20philox_engine_inputsEm") : nullptr);
}

// The number that torch.randint(2**63 - 1, (1,)) would give, with no launch unless a CUDA graph is being captured.
inline Key draw_key(c10::Device device) {
  static const TakeOffset take_offset = find_take_offset();
  if (device.is_cuda() && (!take_offset || launcher->is_capturing(current_stream(device)))) {
    return {-1, at::randint(INT64_MAX, {1}, at::TensorOptions(device).dtype(at::kLong))};
  }
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard<std::mutex> lock(generator.mutex());
  if (device.is_cpu()) return {int64_t(generator.get<at::CPUGeneratorImpl>()->random64() % INT64_MAX), {}};
  const auto [seed, offset] = take_offset(generator.unsafeGetGeneratorImpl(), 4);
  return {launcher->key_at(seed, offset), {}};
}

}  // namespace fastdrop
