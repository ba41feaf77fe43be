// The runtime's Python module. It is the only code that includes torch's headers, and is built for the installed torch.
#include <ATen/autocast_mode.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>

#include "node.h"
#include "overrides.h"

namespace py = pybind11;

namespace fastdrop {
namespace {

using Ints = std::vector<int>;

at::ScalarType to_dtype(py::handle dtype) { return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type; }

Layout to_layout(const py::tuple& fields) {
  const auto dims = [](py::handle values) {
    c10::DimVector found;
    for (const py::handle value : values) found.push_back(value.cast<int64_t>());
    return found;
  };
  return {dims(fields[0]), dims(fields[1]), to_dtype(fields[2]), fields[3].cast<bool>()};
}

c10::IValue to_constant(py::handle value) {
  if (value.is_none()) return {};
  if (PyBool_Check(value.ptr())) return value.cast<bool>();
  if (PyLong_Check(value.ptr())) return value.cast<int64_t>();
  if (PyFloat_Check(value.ptr())) return value.cast<double>();
  if (THPDtype_Check(value.ptr())) return to_dtype(value);
  if (py::len(value) == 0 || !PyBool_Check(value[py::int_(0)].ptr())) return value.cast<std::vector<int64_t>>();
  return value.cast<std::vector<bool>>();
}

Call to_call(const py::tuple& fields) {
  const py::tuple function = fields[0];
  const auto name = "aten::" + function[1].cast<std::string>(), overload = function[2].cast<std::string>();
  Call call{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())};
  for (const py::handle argument : py::object(fields[1])) call.arguments.push_back(to_constant(argument));
  const auto& declared = call.op.schema().arguments();
  while (call.arguments.size() < declared.size()) call.arguments.push_back(declared[call.arguments.size()].default_value().value());
  for (const auto [position, slot] : py::dict(fields[2])) call.tensors.emplace_back(position.cast<int>(), slot.cast<int>());
  call.results = fields[3].cast<Ints>();
  return call;
}

}  // namespace

Program to_program(py::handle source) {
  Program program{{}, source.attr("results").cast<Ints>(), source.attr("slot_count").cast<size_t>()};
  for (const py::handle entry : source.attr("steps")) {
    const py::tuple fields = entry[py::int_(1)];
    const auto add = [&](auto action) { program.steps.push_back({std::move(action), entry[py::int_(2)].cast<Ints>()}); };
    switch (entry[py::int_(0)].cast<int>()) {
      case 0: add(Allocate{fields[0].cast<int>(), to_layout(fields[1]), fields[2].cast<int>()}); break;
      case 1: add(Conform{fields[0].cast<int>(), to_layout(fields[1]), fields[2].cast<int>()}); break;
      case 2: add(to_call(fields)); break;
      default: add(Kernel{py::capsule(fields[0].attr("__self__")).get_pointer<Launch>(), fields[1].cast<Ints>()});
    }
  }
  return program;
}

namespace {

at::Tensor to_tensor(PyObject* object) { return object == Py_None ? at::Tensor() : THPVariable_Unpack(object); }

Slots to_slots(PyObject* const* objects, Py_ssize_t count) {
  Slots slots;
  for (Py_ssize_t i = 0; i < count; ++i) slots.push_back(to_tensor(objects[i]));
  return slots;
}

// The functions below run at every call, so they spare themselves pybind11's dispatch. They trust their callers.
using Fast = PyObject* (*)(PyObject* self, PyObject* const* arguments, Py_ssize_t count);

template <Fast kFunction>
py::object expose(py::handle self = {}) {
  static PyMethodDef definition{"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(kFunction)), METH_FASTCALL};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

template <class T>
py::capsule own(T value) {
  return py::capsule(new T(std::move(value)), [](void* owned) { delete static_cast<T*>(owned); });
}

// signature(*tensors): bytes that differ wherever a plan might, or None if the call must be planned anew.
PyObject* signature(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  if (c10::impl::TorchDispatchModeTLS::stack_len() > 0) Py_RETURN_NONE;
  const auto keys = c10::impl::tls_local_dispatch_key_set();  // these show autocast, transforms and tracing
  c10::SmallVector<int64_t, 96> words{
      int64_t(keys.included_.raw_repr()),
      int64_t(keys.excluded_.raw_repr()),
      at::GradMode::is_enabled() | at::globalContext().deterministicAlgorithms() << 1 |
          bool(autograd::ForwardADLevel::try_get_by_idx(0)) << 2,
      int(at::autocast::get_autocast_dtype(at::kCPU)) << 8 | int(at::autocast::get_autocast_dtype(at::kCUDA))};
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (objects[i] == Py_None) {
      words.push_back(-1);
      continue;
    }
    if (!THPVariable_CheckExact(objects[i]) || !is_plain(THPVariable_Unpack(objects[i]))) Py_RETURN_NONE;
    const at::Tensor& tensor = THPVariable_Unpack(objects[i]);
    words.push_back(tensor.dim() << 24 | uint8_t(tensor.get_device()) << 16 | int(tensor.scalar_type()) << 8 |
                    tensor.requires_grad() << 1 | is_aligned(tensor));
    for (const auto values : {tensor.sizes(), tensor.strides()}) words.append(values.begin(), values.end());
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
  END_HANDLE_TH_ERRORS
}

// plan(key, p, *inputs): the output with its history, and the other result that the plan returns, if any.
PyObject* run_plan(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto& plan = *static_cast<std::shared_ptr<const Plan>*>(PyCapsule_GetPointer(self, nullptr));
  const at::Tensor key = to_tensor(objects[0]);
  const double p = PyFloat_AsDouble(objects[1]);
  Slots inputs = to_slots(objects + 2, count - 2);
  inputs.resize(plan->input_count);
  variable_list results;
  {
    const py::gil_scoped_release unlocked;
    results = apply(plan, key, p, inputs);
  }
  return plan->returned ? THPVariable_WrapList({results[0], results[plan->returned]}) : THPVariable_Wrap(results[0]);
  END_HANDLE_TH_ERRORS
}

// program(key, p, *inputs): its results, with no history.
PyObject* run_program(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto& program = static_cast<std::pair<Program, py::object>*>(PyCapsule_GetPointer(self, nullptr))->first;
  const Key key{-1, to_tensor(objects[0])};
  const double p = PyFloat_AsDouble(objects[1]);
  Slots inputs = to_slots(objects + 2, count - 2);
  variable_list results;
  {
    const py::gil_scoped_release unlocked;
    const c10::DeviceGuard guard(key.tensor.device());
    results = program.run(std::move(inputs), key, p, key.tensor.device());
  }
  return THPVariable_WrapList(results);
  END_HANDLE_TH_ERRORS
}

py::object bind_plan(py::object node) {
  const auto plan = std::make_shared<Plan>();
  plan->name = node.attr("name").cast<std::string>();
  plan->device = node.attr("device").cast<c10::Device>();
  plan->input_count = node.attr("input_count").cast<size_t>();
  plan->forward = to_program(node.attr("forward_program"));
  plan->returned = node.attr("returned").cast<int>();
  plan->in_place = node.attr("in_place").cast<bool>();
  plan->needs = node.attr("needs").cast<InputBits>();
  if (plan->needs) {
    plan->backward = to_program(node.attr("backward_program")(plan->needs));
    plan->saved = node.attr("saved").cast<Ints>();
    for (const py::handle layout : node.attr("saved_layouts")) {
      plan->saved_layouts.push_back(layout.is_none() ? std::nullopt : std::optional(to_layout(layout.cast<py::tuple>())));
    }
  }
  plan->owner.emplace(node.release().ptr(), getPyInterpreter());
  return expose<run_plan>(own(std::shared_ptr<const Plan>(plan)));
}

}  // namespace
}  // namespace fastdrop

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace fastdrop;
  module.def("connect", [](uintptr_t address) { launcher = reinterpret_cast<const Launcher*>(address); });
  module.def("bind_plan", bind_plan);
  module.def("bind_program", [](py::object source) { return expose<run_program>(own(std::pair(to_program(source), source))); });
  module.def("override_ops", [](const py::dict& overrides) {
    return py::cpp_function([library = std::make_shared<torch::Library>(override_ops(overrides))] { library->reset(); });
  });
  module.attr("signature") = expose<signature>();
}
