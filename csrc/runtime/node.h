// A plan as one node of autograd's graph. fastdrop/runtime/node.py does the same in Python.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <c10/core/SafePyObject.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/csrc/utils/pybind.h>

#include "program.h"

namespace fastdrop {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

struct Plan {
  std::string name;
  c10::Device device;
  Program forward;
  bool in_place, differentiable;
  Program backward;       // from the output's gradient and the kept tensors
  std::vector<int> kept;  // counted over the inputs and then forward's results
  std::vector<std::optional<Layout>> kept_layouts;
  // A Python object that owns the launches. Its `general_backward` serves what the program cannot.
  std::shared_ptr<c10::SafePyObject> owner;
};

// The number that torch.randint(2**63 - 1, (1,)) would give, with no launch unless a CUDA graph is being captured.
inline Key draw_key(c10::Device device) {
  if (device.is_cuda() && launcher->is_capturing(current_stream(device))) {
    return {-1, at::randint(INT64_MAX, {1}, at::TensorOptions(device).dtype(at::kLong))};
  }
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard<std::mutex> lock(generator.mutex());
  if (device.is_cpu()) return {int64_t(generator.get<at::CPUGeneratorImpl>()->random64() % INT64_MAX), {}};
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return {launcher->key_at(generator.current_seed(), offset), {}};
}

inline variable_list backward_in_python(const Plan& plan, const char* method, const at::Tensor& key, const variable_list& grads,
                                        const variable_list& kept) {
  const pybind11::gil_scoped_acquire gil;
  try {
    const pybind11::handle owner = plan.owner->ptr(getPyInterpreter());
    variable_list results;
    for (const pybind11::handle grad : owner.attr(method)(key, grads, kept)) {
      results.push_back(grad.is_none() ? at::Tensor() : THPVariable_Unpack(grad.ptr()));
    }
    return results;
  } catch (pybind11::error_already_set& error) {
    error.restore();
    python_error carried;  // which the engine can take to the thread that called backward
    carried.persist();
    throw std::move(carried);
  }
}

class Backward final : public autograd::Node {
 public:
  std::shared_ptr<const Plan> plan;
  Key key;  // no saved tensor, because a hook that compresses those would change it
  std::vector<autograd::SavedVariable> kept;

  std::string name() const override { return "Fastdrop" + plan->name + "Backward"; }
  void will_release_variables() override { is_last_run_ = true; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& variable : kept) variable.reset_data();
  }

  variable_list apply(variable_list&& grads) override {
    variable_list tensors = unpack();
    if (std::none_of(grads.begin(), grads.end(), [](const auto& grad) { return grad.defined(); })) {
      return variable_list(num_outputs());
    }
    if (!grads[0].defined()) grads[0] = input_metadata(0).zeros_like();
    if (!is_as_planned(grads, tensors)) return backward_in_python(*plan, "general_backward", key_tensor(), grads, tensors);

    if (is_last_run_) release_variables();  // so that the program may reuse or free their memory
    Slots slots{};
    slots.push_back(std::move(grads[0]));
    for (at::Tensor& tensor : tensors) slots.push_back(std::move(tensor));
    const c10::DeviceGuard on_device(plan->device);
    return plan->backward.run(std::move(slots), key, plan->device);
  }

  // Compiled autograd traces the general backward, which serves every shape.
  void compiled_args(compiled::CompiledNodeArgs& arguments) const override {
    const pybind11::gil_scoped_acquire gil;
    const pybind11::handle owner = plan->owner->ptr(getPyInterpreter());
    arguments.collect(owner.attr("general").attr("text").cast<std::string>());
    arguments.collect(key_tensor());
    arguments.collect(kept, true);
  }

  variable_list apply_with_saved(const variable_list& grads, compiled::SwapSavedVariables& proxies) override {
    proxies.before(key_tensor_), proxies.before(kept);
    std::vector<c10::IValue> arguments{key_tensor_};
    for (const at::Tensor& tensor : unpack()) arguments.emplace_back(tensor);
    const auto function = [plan = plan](const variable_list& grads, const std::vector<c10::IValue>& arguments) {
      variable_list tensors;
      for (const auto& argument : arguments) tensors.push_back(argument.isTensor() ? argument.toTensor() : at::Tensor());
      return backward_in_python(*plan, "any_backward", tensors[0], grads, {tensors.begin() + 1, tensors.end()});
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::vector<at::TypePtr> schema(arguments.size(), at::TensorType::get());
    const std::string bound = compiler->bind_function(proxies.get_py_compiler(), name(), function, schema, true, true);
    using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
    const c10::IValue metadata = compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges()));
    variable_list results =
        compiler->call_function(proxies.get_py_compiler(), "apply_functional", bound, grads, arguments, metadata);
    proxies.after(key_tensor_), proxies.after(kept);
    return results;
  }

 private:
  variable_list unpack() {
    const std::lock_guard<std::mutex> lock(mutex_);
    variable_list tensors;
    tensors.reserve(kept.size());
    for (const auto& variable : kept) tensors.push_back(variable.unpack(getptr()));
    return tensors;
  }

  const at::Tensor& key_tensor() const {
    std::call_once(has_key_tensor_, [&] {
      key_tensor_ = key.value < 0 ? key.tensor : at::full({1}, key.value, at::TensorOptions(plan->device).dtype(at::kLong));
    });
    return key_tensor_;
  }

  // Not if backward is itself differentiated or traced, or if a hook has laid a kept tensor out anew.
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
      if (plan->kept_layouts[i] && !(readable(tensors[i]) && plan->kept_layouts[i]->fits(tensors[i]))) return false;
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

// `key` is undefined unless the caller fixes the mask.
inline at::Tensor apply(const std::shared_ptr<const Plan>& plan, const at::Tensor& key, const Slots& inputs) {
  RECORD_FUNCTION(plan->name, c10::ArrayRef<const c10::IValue>{});
  const c10::DeviceGuard on_device(plan->device);
  decltype(make_node<Backward>()) node;
  if (plan->in_place) autograd::check_inplace(inputs[0], plan->differentiable);
  if (plan->differentiable) {
    node = make_node<Backward>();
    node->plan = plan;
    node->set_next_edges(autograd::collect_next_edges(at::TensorList(inputs)));
  }
  if (plan->in_place) {
    autograd::impl::bump_version(inputs[0]);  // after the edges: a view renews its grad_fn once for each version
    inputs[0].mutable_data_ptr();             // parts it from any lazy clone
  }
  Key own = key.defined() ? Key{-1, key.clone()} : draw_key(plan->device);  // the caller may change theirs
  const variable_list results = plan->forward.run(inputs, own, plan->device);
  if (!node) return results[0];

  node->key = std::move(own);
  if (!plan->in_place) autograd::set_history(results, node);  // of what is only kept too: second derivatives run through it
  node->kept.reserve(plan->kept.size());
  for (const int index : plan->kept) {
    const bool is_result = index >= int(inputs.size());
    node->kept.emplace_back(index < 0 ? at::Tensor() : is_result ? results[index - inputs.size()] : inputs[index], is_result);
  }
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  c10::intrusive_ptr<autograd::Node> attached = node;
  autograd::fire_node_creation_hooks(plan->in_place ? autograd::rebase_history(results[0], node) : attached);
#else
  if (plan->in_place) autograd::rebase_history(results[0], node);
#endif
  return results[0];
}

}  // namespace fastdrop
