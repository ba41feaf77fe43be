// fastdrop._C. Tensors arrive as addresses, so one build serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "attention.h"
#include "kernels.h"
#include "launch.h"
#include "narrow.h"
#include "samples.h"
#include "skip.h"

namespace py = pybind11;
using namespace fastdrop;

namespace {

using Runs = std::vector<std::pair<uint64_t, uint64_t>>;
using Words = std::vector<uint64_t>;

Divisor make_divisor(uint64_t value) {
  int shift = 0;
  while ((uint64_t(1) << shift) < value) ++shift;
  return {value, uint64_t((((unsigned __int128)1 << (63 + shift)) + value - 1) / value), shift};
}

Broadcast make_broadcast(const Runs& runs, uint64_t elements) {
  if (runs.size() > Broadcast::kMaxRuns) throw std::invalid_argument("too many runs of dimensions");
  Broadcast broadcast;
  broadcast.narrow = elements < (uint64_t(1) << 31) - 1024;  // the last group or chunk may overhang
  for (const auto& [stride, size] : runs) broadcast.runs[broadcast.count++] = {make_divisor(stride), make_divisor(size)};
  return broadcast;
}

// Of x, bias, residual, grad, out and grad_x, `given` says which exist.
Job make_job(std::array<bool, 6> given, uint64_t size, std::array<int, 3> codes, std::pair<uint64_t, double> rate,
             const Runs& mask, const Runs& bias, bool aligned) {
  const auto mark = [&](int i) { return reinterpret_cast<void*>(uintptr_t(given[i])); };
  return {{}, mark(0), mark(1), mark(2), mark(3), mark(4), mark(5),
          {size, DType(codes[0]), DType(codes[1]), Activation(codes[2]), rate.first, rate.second,
           make_broadcast(mask, size), make_broadcast(bias, size), aligned}};
}

// The sizes are in AttentionJob's order, and the codes are its dtype and mask_kind.
AttentionLaunch make_attention(std::array<int64_t, 7> sizes, std::array<int, 2> codes, bool is_causal,
                               double softmax_scale, std::pair<uint64_t, double> rate,
                               std::array<std::array<int64_t, 4>, AttentionLaunch::kOperands> strides) {
  const auto [batch, heads, kv_heads, queries, keys, width, value_width] = sizes;
  AttentionJob job{batch, heads, kv_heads, queries, keys, width, value_width,
                   DType(codes[0]), MaskKind(codes[1]), is_causal, softmax_scale, rate.first, rate.second};
  each_operand(job, [&](auto& operand, int i) {
    operand = {nullptr, strides[i][0], strides[i][1], strides[i][2], strides[i][3]};
  });
  return {{}, {}, job};
}

// The sizes are in NarrowJob's order, and the codes are its format and activation. `types` has each operand's dtype.
NarrowJob make_narrow(std::array<int64_t, 3> sizes, std::array<int, 2> codes, uint64_t threshold, double factor,
                      std::array<int, NarrowJob::kOperands> types, std::array<int64_t, 2> weight_strides,
                      std::array<int64_t, 2> grad_weight_strides) {
  NarrowJob job{{}, {}, {}, sizes[0], sizes[1], sizes[2], DType(codes[0]), Activation(codes[1]), threshold, factor,
                {weight_strides[0], weight_strides[1]}, {grad_weight_strides[0], grad_weight_strides[1]}};
  for (int i = 0; i < NarrowJob::kOperands; ++i) job.types[i] = DType(types[i]);
  return job;
}

// The sizes are in SkipJob's order, and the codes are its dtype and activation.
SkipJob make_skip(std::array<int64_t, 11> sizes, std::array<int, 2> codes, std::array<int64_t, 2> weight,
                  std::array<int64_t, 3> x, std::array<int64_t, 3> out) {
  const auto [batch, channels, outputs, taps, input_pixels, pixels, most_kept, input_slab, slab, reach, step] = sizes;
  return {{}, {}, batch, channels, outputs, taps, input_pixels, pixels, most_kept, input_slab, slab, reach, step,
          DType(codes[0]), Activation(codes[1]), {weight[0], weight[1]}, {x[0], x[1], x[2]}, {out[0], out[1], out[2]}};
}

// The sizes and the codes are in SamplesJob's order.
SamplesJob make_samples(std::array<int64_t, 4> sizes, std::array<int, 4> codes, std::pair<uint64_t, double> rate) {
  return {{}, {}, sizes[0], sizes[1], sizes[2], sizes[3], SamplesJob::Pass(codes[0]), SamplesJob::Weights(codes[1]),
          DType(codes[2]), DType(codes[3]), rate.first, rate.second};
}

template <class AnyJob>
Words words_of(const AnyJob& job) {
  static_assert(sizeof job % 8 == 0 && sizeof job <= 8 * kMostWords);
  Words words(sizeof job / 8);
  std::memcpy(words.data(), &job, sizeof job);
  return words;
}

// In each job, the scale follows the threshold.
RateWords rate_at(size_t offset) { return {int(offset / 8), int(offset / 8 + 1)}; }
RateWords rate_of(const Job&) { return rate_at(offsetof(Job, settings.threshold)); }
RateWords rate_of(const NarrowJob&) { return rate_at(offsetof(NarrowJob, threshold)); }
RateWords rate_of(const AttentionLaunch&) { return rate_at(offsetof(AttentionLaunch, planned.threshold)); }
RateWords rate_of(const SamplesJob&) { return rate_at(offsetof(SamplesJob, threshold)); }
RateWords rate_of(const SkipJob&) { return {}; }

Launch on_gpu(Words words, int pointers, RateWords rate, std::vector<int> parameters, int device, uintptr_t function,
              std::array<unsigned, 3> blocks_threads_shared) {
  if (words.size() > kMostWords || parameters.size() > kMostWords || pointers > kMostPointers) {
    throw std::invalid_argument("too many arguments for a launch");
  }
  const auto [blocks, threads, shared] = blocks_threads_shared;
  return {std::move(words), pointers, rate, nullptr, device, function, blocks, threads, shared, std::move(parameters)};
}

struct Build {
  const char* name;
  CpuKernels kernels;
};

// The CPU builds that this processor can run, best first.
std::vector<Build> builds() {
  std::vector<Build> found;
#ifdef FD_X86
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", avx512::kKernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", avx2::kKernels});
#endif
  found.push_back({"portable", portable::kKernels});
#ifdef FD_CUDA
  found.push_back({"cuda_on_host", portable::kKernels});
  found.back().kernels.elementwise = cuda::elementwise_on_host;
#endif
  return found;
}

// launch(key_address, p, where, *addresses). Without the runtime each kernel of a step comes through here, and
// pybind11's own call would take longer than the launch.
PyObject* run(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  const auto* launch = static_cast<const Launch*>(PyCapsule_GetPointer(capsule, nullptr));
  if (count != 3 + launch->pointers) return PyErr_Format(PyExc_TypeError, "this launch takes %d addresses", launch->pointers);
  const void* pointers[kMostPointers];
  const void* key_address = PyLong_AsVoidPtr(arguments[0]);
  const double p = PyFloat_AsDouble(arguments[1]);
  const uintptr_t where = PyLong_AsLongLong(arguments[2]);
  for (int i = 3; i < count; ++i) pointers[i - 3] = PyLong_AsVoidPtr(arguments[i]);
  if (PyErr_Occurred()) return nullptr;
  try {
    py::gil_scoped_release unlocked;
    kLauncher.run(launch, pointers, -1, key_address, p, where);
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "fastdrop's kernel did not run: %s", error.what());
  }
  Py_RETURN_NONE;
}

// The runtime finds the Launch in the function's __self__.
py::object callable(Launch launch) {
  static PyMethodDef definition{"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run)), METH_FASTCALL};
  const py::capsule owner(new Launch(std::move(launch)), [](void* owned) { delete static_cast<Launch*>(owned); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, owner.ptr()));
}

template <class AnyJob>
py::cpp_function launch_maker(int pointers, HostKernel kernel) {
  return py::cpp_function([=](const AnyJob& job) { return callable({words_of(job), pointers, rate_of(job), kernel}); });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("launcher") = reinterpret_cast<uintptr_t>(&kLauncher);
  module.def("key_at", kLauncher.key_at);

  py::class_<Module>(module, "Module", py::module_local())
      .def(py::init([](const std::string& image, int device) { return Module(image.data(), device); }))
      .def("function", &Module::function);
  module.def("gpu_launch", [](Words words, int pointers, std::array<int, 2> rate, std::vector<int> parameters, int device,
                              uintptr_t function, std::array<unsigned, 3> sizes) {
    return callable(on_gpu(std::move(words), pointers, {rate[0], rate[1]}, std::move(parameters), device, function, sizes));
  });

  py::class_<Job>(module, "Job", py::module_local()).def(py::init(&make_job));
  py::class_<AttentionLaunch>(module, "AttentionJob", py::module_local()).def(py::init(&make_attention));
  py::class_<NarrowJob>(module, "NarrowJob", py::module_local()).def(py::init(&make_narrow));
  py::class_<SkipJob>(module, "SkipJob", py::module_local()).def(py::init(&make_skip));
  py::class_<SamplesJob>(module, "SamplesJob", py::module_local()).def(py::init(&make_samples));
  py::dict elementwise, narrow, skip, samples, attention;
  for (const Build& build : builds()) {
    const CpuKernels kernels = build.kernels;
    elementwise[build.name] = launch_maker<Job>(6, kernels.elementwise);
    narrow[build.name] = launch_maker<NarrowJob>(NarrowJob::kOperands, kernels.narrow);
    skip[build.name] = launch_maker<SkipJob>(SkipJob::kOperands, kernels.skip);
    samples[build.name] = launch_maker<SamplesJob>(SamplesJob::kOperands, kernels.samples);
    attention[build.name] = py::cpp_function([kernels](const AttentionLaunch& job, bool backward) {
      return callable({words_of(job), job.kOperands, rate_of(job), backward ? kernels.attention_backward : kernels.attention});
    });
  }
  module.attr("elementwise") = elementwise;
  module.attr("narrow") = narrow;
  module.attr("skip") = skip;
  module.attr("samples") = samples;
  module.attr("attention") = attention;
#ifdef FD_CUDA
  module.def("cuda_module", [](int device) { return Module(cuda::image(), device); });
  module.def("cuda_elementwise", [](const Job& job, const Module& code) {
    const cuda::Choice choice = cuda::choose(job);
    const uintptr_t function = code.function(choice.name.c_str(), 0);
    const std::array<unsigned, 3> sizes{unsigned(choice.blocks), unsigned(choice.threads), 0};
    return callable(on_gpu(words_of(job), 6, rate_of(job), {0}, code.device, function, sizes));
  });
#endif
}
