// A plan as one node of autograd's graph. fastdrop/runtime/node.py does the same in Python.
#pragma once

#include <ATen/ops/full.h>
#include <c10/core/SafePyObject.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/csrc/utils/pybind.h>

#include <map>

#include "key.h"

namespace fastdrop {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

Program to_program(pybind11::handle source);

// Calls f(the Python node) under the GIL, on any thread.
template <class F>
auto with_owner(const c10::SafePyObject& owner, F f) {
  const pybind11::gil_scoped_acquire gil;
  try {
    return f(pybind11::handle(owner.ptr(getPyInterpreter())));
  } catch (pybind11::error_already_set& error) {
    error.restore();
    python_error carried;  // which the engine can take to the thread that called backward
    carried.persist();
    throw std::move(carried);
  }
}

using InputBits = int;  // one for each input

struct Plan {
  std::string name;
  c10::Device device = c10::kCPU;
  size_t input_count;
  Program forward;
  int returned;  // a result that the caller gets beside the output, or 0
  bool in_place;
  InputBits needs;
  std::vector<int> saved;  // counted over the inputs and then forward's results
  std::vector<std::optional<Layout>> saved_layouts;
  std::optional<c10::SafePyObject> owner;  // the Python node, which owns the launches

  Program backward;  // from the output's gradient and the saved tensors

  // autograd.grad may ask for only some of the gradients. Each such program is recorded when first needed.
  const Program& backward_for(InputBits wanted) const {
    if (wanted == needs) return backward;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (const auto found = partial_.find(wanted); found != partial_.end()) return found->second;
    }
    Program program = with_owner(*owner, [&](auto node) { return to_program(node.attr("backward_program")(wanted)); });
    const std::lock_guard<std::mutex> lock(mutex_);  // never held while waiting for the GIL
    return partial_.try_emplace(wanted, std::move(program)).first->second;
  }

  variable_list backward_in_python(const char* method, const at::Tensor& key, double p, InputBits wanted,
                                   const variable_list& grads, const variable_list& tensors) const {
    return with_owner(*owner, [&](auto node) {
      variable_list results;
      for (const pybind11::handle grad : node.attr(method)(key, p, wanted, grads, tensors)) {
        results.push_back(grad.is_none() ? at::Tensor() : THPVariable_Unpack(grad.ptr()));
      }
      return results;
    });
  }

 private:
  mutable std::mutex mutex_;
  mutable std::map<InputBits, Program> partial_;
};

class Backward final : public autograd::Node {
 public:
  std::shared_ptr<const Plan> plan;
  Key key;  // no saved tensor, because a hook that compresses those would change it
  double p;
  std::vector<autograd::SavedVariable> saved;

  std::string name() const override { return "Fastdrop" + plan->name + "Backward"; }
  void will_release_variables() override { is_last_run_ = true; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& variable : saved) variable.reset_data();
  }

  variable_list apply(variable_list&& grads) override {
    variable_list tensors = unpack();
    if (std::none_of(grads.begin(), grads.end(), [](const auto& grad) { return grad.defined(); })) {
      return variable_list(num_outputs());
    }
    if (!grads[0].defined()) grads[0] = input_metadata(0).zeros_like();
    InputBits wanted = 0;
    for (size_t i = 0; i < num_outputs(); ++i) wanted |= task_should_compute_output(i) << i;
    if (!is_as_planned(grads, tensors)) {
      return plan->backward_in_python("checked_backward", key_tensor(), p, wanted, grads, tensors);
    }

    // Once released, their memory may be reused. Not what came through a hook, which another stream may be reading.
    const bool is_hooked = std::any_of(saved.begin(), saved.end(), [](const auto& variable) { return variable.has_hooks(); });
    const variable_list held = is_hooked && plan->device.is_cuda() ? tensors : variable_list{};
    if (is_last_run_) release_variables();
    Slots slots{};
    slots.push_back(std::move(grads[0]));
    for (at::Tensor& tensor : tensors) slots.push_back(std::move(tensor));
    const c10::DeviceGuard on_device(plan->device);
    return plan->backward_for(wanted).run(std::move(slots), key, p, plan->device);
  }

  // Compiled autograd traces the general backward, which serves every shape.
  void compiled_args(compiled::CompiledNodeArgs& arguments) const override {
    const auto describe = [&](pybind11::handle node) { return node.attr("description")(p).cast<std::string>(); };
    arguments.collect(with_owner(*plan->owner, describe));
    arguments.collect(key_tensor());
    arguments.collect(saved, true);
  }

  variable_list apply_with_saved(const variable_list& grads, compiled::SwapSavedVariables& proxies) override {
    proxies.before(key_tensor_), proxies.before(saved);
    std::vector<c10::IValue> arguments{key_tensor_};
    for (const at::Tensor& tensor : unpack()) arguments.emplace_back(tensor);
    const auto function = [plan = plan, p = p](const variable_list& grads, const std::vector<c10::IValue>& arguments) {
      variable_list tensors;
      for (const auto& argument : arguments) tensors.push_back(argument.isTensor() ? argument.toTensor() : at::Tensor());
      return plan->backward_in_python("general_backward", tensors[0], p, plan->needs, grads, {tensors.begin() + 1, tensors.end()});
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::vector<at::TypePtr> schema(arguments.size(), at::TensorType::get());
    const std::string bound = compiler->bind_function(proxies.get_py_compiler(), name(), function, schema, true, true);
    using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
    const c10::IValue metadata = compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges()));
    variable_list results =
        compiler->call_function(proxies.get_py_compiler(), "apply_functional", bound, grads, arguments, metadata);
    proxies.after(key_tensor_), proxies.after(saved);
    return results;
  }

 private:
  variable_list unpack() {
    const std::lock_guard<std::mutex> lock(mutex_);
    variable_list tensors;
    tensors.reserve(saved.size());
    for (const auto& variable : saved) tensors.push_back(variable.unpack(getptr()));
    return tensors;
  }

  const at::Tensor& key_tensor() const {
    std::call_once(has_key_tensor_, [&] {
      key_tensor_ = key.value < 0 ? key.tensor : at::full({1}, key.value, at::TensorOptions(plan->device).dtype(at::kLong));
    });
    return key_tensor_;
  }

  // Not if backward is itself differentiated or traced, or if a hook has laid a saved tensor out anew.
  bool is_as_planned(const variable_list& grads, const variable_list& tensors) const {
    const auto readable = [&](const at::Tensor& tensor) {
      return is_plain(tensor) && tensor.device() == plan->device && !autograd::isFwGradDefined(tensor);
    };
    const bool transformed = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
    if (at::GradMode::is_enabled() || transformed || c10::impl::TorchDispatchModeTLS::stack_len() > 0) return false;
    for (size_t i = 0; i < grads.size(); ++i) {
      if (i == 0 ? !readable(grads[i]) : grads[i].defined()) return false;
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (plan->saved_layouts[i] && !(readable(tensors[i]) && plan->saved_layouts[i]->fits(tensors[i]))) return false;
    }
    return true;
  }

  std::atomic<bool> is_last_run_ = false;
  mutable std::once_flag has_key_tensor_;
  mutable at::Tensor key_tensor_;
};

// Older versions of torch hold their nodes by shared_ptr.
template <class T>
auto make_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>();
  } else {
    return std::shared_ptr<T>(new T, [](auto* node) { deleteNode(node); });
  }
}

// Forward's results, with their history. `key` is undefined unless the caller fixes the mask.
inline variable_list apply(const std::shared_ptr<const Plan>& plan, const at::Tensor& key, double p, const Slots& inputs) {
  RECORD_FUNCTION(plan->name, c10::ArrayRef<const c10::IValue>{});
  const c10::DeviceGuard on_device(plan->device);
  decltype(make_node<Backward>()) node;
  if (plan->in_place) autograd::check_inplace(inputs[0], plan->needs != 0);
  if (plan->needs) {
    node = make_node<Backward>();
    node->plan = plan, node->p = p;
    node->set_next_edges(autograd::collect_next_edges(at::TensorList(inputs)));
  }
  if (plan->in_place) {
    autograd::impl::bump_version(inputs[0]);  // after the edges: a view renews its grad_fn once for each version
    inputs[0].mutable_data_ptr();             // if the caller made it copy-on-write, this copies it
  }
  Key own = key.defined() ? Key{-1, key.clone()} : draw_key(plan->device);  // the caller may change theirs
  variable_list results = plan->forward.run(inputs, own, p, plan->device);
  if (!node) return results;

  node->key = std::move(own);
  if (!plan->in_place) {
    // What is only saved gets a history too, as second derivatives run through it.
    for (const at::Tensor& result : results) autograd::set_history(result.is_floating_point() ? result : at::Tensor(), node);
  }
  node->saved.reserve(plan->saved.size());
  for (const int index : plan->saved) {
    const bool is_result = index >= int(inputs.size());
    node->saved.emplace_back(is_result ? results[index - inputs.size()] : inputs[index], is_result);
  }
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  c10::intrusive_ptr<autograd::Node> attached = node;
  autograd::fire_node_creation_hooks(plan->in_place ? autograd::rebase_history(results[0], node) : attached);
#else
  if (plan->in_place) autograd::rebase_history(results[0], node);
#endif
  return results;
}

}  // namespace fastdrop
