// fastdrop._C. Tensors arrive as addresses, so one build serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels.h"

namespace py = pybind11;
using namespace fastdrop;

namespace {

using Runs = std::vector<std::pair<uint64_t, uint64_t>>;

Divisor make_divisor(uint64_t value) {
  int shift = 0;
  while ((uint64_t(1) << shift) < value) ++shift;
  return {value, uint64_t((((unsigned __int128)1 << (63 + shift)) + value - 1) / value), shift};
}

Broadcast make_broadcast(const Runs& runs, uint64_t elements) {
  if (runs.size() > Broadcast::kMaxRuns) throw std::invalid_argument("too many runs of dimensions");
  Broadcast broadcast;
  broadcast.narrow = elements < (uint64_t(1) << 31) - 8;  // the last group may overhang
  for (const auto& [stride, size] : runs) broadcast.runs[broadcast.count++] = {make_divisor(stride), make_divisor(size)};
  return broadcast;
}

Plan make_plan(uint64_t size, int in_type, int out_type, int activation, uint64_t threshold, double scale,
               const Runs& mask, const Runs& bias) {
  return {size, DType(in_type), DType(out_type), Activation(activation), threshold, scale,
          make_broadcast(mask, size), make_broadcast(bias, size)};
}

// Binds kernel(job, where...) as name(plan, key, x, bias, residual, grad, out, grad_x, where...).
template <class... Where>
void bind_stream(py::module_& module, const char* name, void (*kernel)(const Job&, Where...)) {
  using A = uintptr_t;
  module.def(
      name,
      [kernel](const Plan& plan, A key, A x, A bias, A residual, A grad, A out, A grad_x, Where... where) {
        const auto at = [](A address) { return reinterpret_cast<void*>(address); };
        kernel({plan, static_cast<int64_t*>(at(key)), at(x), at(bias), at(residual), at(grad), at(out), at(grad_x)},
               where...);
      },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace

// A kernel that this build or this processor lacks is not bound.
PYBIND11_MODULE(_C, module) {
  py::class_<Plan>(module, "Plan", py::module_local()).def(py::init(&make_plan));
  bind_stream(module, "stream_portable", portable::stream);
#ifdef FD_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) bind_stream(module, "stream_avx2", avx2::stream);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    bind_stream(module, "stream_avx512", avx512::stream);
  }
#endif
#ifdef FD_CUDA
  bind_stream(module, "stream_cuda", cuda::stream);
  bind_stream(module, "stream_cuda_on_host", cuda::stream_on_host);
  module.def("cuda_load_error", cuda::load_error);
#endif
}
