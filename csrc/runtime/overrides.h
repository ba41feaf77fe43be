// Kernels over torch's own dropout and attention. fastdrop/runtime/overrides.py does the same in Python.
#pragma once

#include <ATen/SDPBackend.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/dropout_ops.h>
#include <ATen/ops/feature_dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/feature_dropout_ops.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <c10/core/impl/PythonDispatcherTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "node.h"

namespace fastdrop {

// While one lives, this thread gets torch's kernels: a fallback must not call itself, nor torch's attention our dropout.
class Inside {
 public:
  const bool is_nested = std::exchange(is_inside_, true);
  ~Inside() { is_inside_ = is_nested; }

 private:
  static inline thread_local bool is_inside_ = false;
};

inline bool drops(const at::Tensor&, double p, bool train) { return train && p > 0 && p <= 1; }

// A GPU call that torch would give to its flash or cuDNN kernel is spared the way through Python, which would decline it.
inline bool drops(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& value,
                  const std::optional<at::Tensor>& mask, double p, bool is_causal, std::optional<double> scale, bool gqa) {
  if (!drops(query, p, true)) return false;
  const auto is_usual = [](const at::Tensor& tensor) { return tensor.is_cuda() && is_plain(tensor) && tensor.dim() == 4; };
  const bool is_watched = c10::impl::PythonDispatcherTLS::get_state() || c10::impl::dispatch_mode_enabled();
  if (is_watched || (mask && mask->defined()) || !is_usual(query) || !is_usual(keys) || !is_usual(value)) return true;
  const auto backend = at::SDPBackend(at::_fused_sdp_choice(query, keys, value, mask, p, is_causal, scale, gqa));
  return backend == at::SDPBackend::math || backend == at::SDPBackend::efficient_attention;
}

// Undefined if the function returns None.
template <class... Arguments>
at::Tensor call_python(PyObject* function, const Arguments&... arguments) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::object owned[]{pybind11::cast(arguments)...};
  PyObject* objects[sizeof...(Arguments)];
  std::transform(std::begin(owned), std::end(owned), objects, [](const auto& object) { return object.ptr(); });
  const auto result = pybind11::reinterpret_steal<pybind11::object>(
      PyObject_Vectorcall(function, objects, sizeof...(Arguments), nullptr));
  if (!result) {
    python_error carried;
    carried.persist();
    throw std::move(carried);
  }
  return result.is_none() ? at::Tensor() : THPVariable_Unpack(result.ptr());
}

template <class Op, auto kStock, class Schema = typename Op::schema>
class Override;

template <class Op, auto kStock, class Result, class Input, class... Rest>
class Override<Op, kStock, Result(Input, Rest...)> {
 public:
  // `overrides` has a Python Override for each op that is wanted, by name.
  static void add(torch::Library& library, const pybind11::dict& overrides) {
    if (!overrides.contains(Op::name)) return;
    // Never released: a call may outlast the registration, and this file's statics outlast Python.
    serve_ = pybind11::object(overrides[Op::name].attr("serve")).release().ptr();
    decompose_ = pybind11::object(overrides[Op::name].attr("decompose")).release().ptr();
    give_way_ = pybind11::object(overrides[Op::name].attr("give_way")).release().ptr();
    const auto add_if_free = [&](c10::DispatchKey key, auto kernel) {
      if (!has_kernel(key)) library.impl(Op::name, torch::dispatch(key, std::move(kernel)));
    };
    add_if_free(c10::DispatchKey::AutogradCPU, TORCH_FN(at_autograd));
    add_if_free(c10::DispatchKey::AutogradCUDA, TORCH_FN(at_autograd));
    add_if_free(c10::DispatchKey::BackendSelect, TORCH_FN(below_autograd));
  }

 private:
  static bool has_kernel(c10::DispatchKey key) {
    static const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    return op.hasKernelForDispatchKey(key);
  }

  // Whether another library has a kernel for this device. It may come and go at any time.
  static bool is_taken(const at::Tensor& x) {
    return has_kernel(x.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU) ||
           has_kernel(c10::DispatchKey::CompositeExplicitAutograd);
  }

  static Result at_autograd(Input x, Rest... rest) {
    const Inside inside;
    if (is_taken(x)) {
      at::Tensor out = call_python(give_way_, x, rest...);
      return result(x, out);
    }
    const bool is_traced = c10::impl::PythonDispatcherTLS::get_state();
    if (!inside.is_nested && drops(x, rest...) && (is_traced || is_plain(x))) {
      if (at::Tensor out = call_python(serve_, x, rest...); out.defined()) return result(x, out);
    }
    if (!is_traced) return kStock(x, rest...);
    at::Tensor out = call_python(decompose_, x, rest...);
    return result(x, out);
  }

  static Result below_autograd(c10::DispatchKeySet keys, Input x, Rest... rest) {
    const Inside inside;
    if (!inside.is_nested && drops(x, rest...) && is_plain(x) && !is_taken(x)) {
      if (at::Tensor out = call_python(serve_, x, rest...); out.defined()) return result(x, out);
    }
    return Op::redispatch(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect), x, rest...);
  }

  static Result result(Input x, at::Tensor& out) {
    if constexpr (std::is_reference_v<Result>) {
      return x;
    } else {
      return std::move(out);
    }
  }

  static inline PyObject *serve_, *decompose_, *give_way_;
};

// The kernels stay registered for as long as the library lives.
inline torch::Library override_ops(const pybind11::dict& overrides) {
  namespace ops = at::_ops;
  namespace stock = at::compositeimplicitautograd;
  torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  Override<ops::dropout, stock::dropout>::add(library, overrides);
  Override<ops::dropout_, stock::dropout_>::add(library, overrides);
  Override<ops::feature_dropout, stock::feature_dropout>::add(library, overrides);
  Override<ops::feature_dropout_, stock::feature_dropout_>::add(library, overrides);
  Override<ops::scaled_dot_product_attention, stock::scaled_dot_product_attention>::add(library, overrides);
  return library;
}

}  // namespace fastdrop
