// Runs the steps that fastdrop/runtime/program.py describes, on a row of tensors called slots.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/alias.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <variant>

#include "launcher.h"

namespace fastdrop {

inline const Launcher* launcher;

// Slot -1 stands for None.
using Slots = c10::SmallVector<at::Tensor, 24>;

// The tensor holds the key unless the host knows it.
struct Key {
  int64_t value = -1;
  at::Tensor tensor;
};

// Any other dispatch key marks a tensor whose values are not simply in its memory: sparse, batched, lazily negated...
inline bool is_plain(const at::Tensor& tensor) {
  using K = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain({K::CPU, K::CUDA, K::ADInplaceOrView, K::AutogradCPU, K::AutogradCUDA, K::AutocastCPU,
                                        K::AutocastCUDA});
  return !(tensor.key_set().raw_repr() & ~kPlain.raw_repr());
}

inline bool is_aligned(const at::Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0; }

inline uintptr_t current_stream(c10::Device device) {
  return reinterpret_cast<uintptr_t>(c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle());
}

struct Layout {
  c10::DimVector sizes, strides;
  at::ScalarType dtype;
  bool aligned;

  bool fits(const at::Tensor& tensor) const {
    if (tensor.scalar_type() != dtype || !tensor.sizes().equals(sizes)) return false;
    const auto actual = tensor.strides();
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] > 1 && actual[dim] != strides[dim]) return false;
    }
    return !aligned || is_aligned(tensor);
  }

  at::Tensor allocate(c10::Device device) const {
    return at::empty_strided(sizes, strides, at::TensorOptions(device).dtype(dtype));
  }
};

struct Frame {
  Slots& slots;
  const Key& key;
  double p;
  c10::Device device;
};

struct Allocate {
  int slot;
  Layout layout;
  int donor;

  // Whether nobody could tell that the tensor was written to. On a GPU the recorder offers only the program's own.
  static bool is_unseen(const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    return tensor.use_count() == 1 && storage.use_count() == 1 && storage.resizable() &&
           storage.nbytes() == tensor.nbytes() && !c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
  }

  void run(const Frame& frame) const {
    const bool takes = donor >= 0 && is_unseen(frame.slots[donor]) && layout.fits(frame.slots[donor]);
    frame.slots[slot] = takes ? at::alias(frame.slots[donor]) : layout.allocate(frame.device);
  }
};

struct Conform {
  int slot;
  Layout layout;
  int source;

  void run(const Frame& frame) const {
    const at::Tensor& tensor = frame.slots[source];
    frame.slots[slot] = layout.fits(tensor) ? tensor : layout.allocate(frame.device).copy_(tensor);
  }
};

struct Call {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<std::pair<int, int>> tensors;  // a position among the arguments, and the slot that goes there
  std::vector<int> results;

  void run(const Frame& frame) const {
    torch::jit::Stack stack = arguments;
    for (const auto& [position, slot] : tensors) stack[position] = frame.slots[slot];
    op.callBoxed(stack);
    for (size_t i = 0; i < results.size(); ++i) frame.slots[results[i]] = std::move(stack[i]).toTensor();
  }
};

struct Kernel {
  const Launch* launch;
  std::vector<int> operands;

  void run(const Frame& frame) const {
    // A mutable address would copy a caller's lazy clone. No kernel writes to one.
    const void* pointers[kMostPointers];
    for (size_t i = 0; i < operands.size(); ++i) {
      pointers[i] = operands[i] < 0 ? nullptr : frame.slots[operands[i]].const_data_ptr();
    }
    const void* key_address = frame.key.value < 0 ? frame.key.tensor.const_data_ptr() : nullptr;
    const uintptr_t where = frame.device.is_cpu() ? at::get_num_threads() : current_stream(frame.device);
    launcher->run(launch, pointers, frame.key.value, key_address, frame.p, where);
  }
};

struct Program {
  struct Step {
    std::variant<Allocate, Conform, Call, Kernel> action;
    std::vector<int> frees;
  };
  std::vector<Step> steps;
  std::vector<int> results;
  size_t slot_count = 0;

  // `slots` starts with the inputs.
  std::vector<at::Tensor> run(Slots slots, const Key& key, double p, c10::Device device) const {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    slots.resize(slot_count);
    const Frame frame{slots, key, p, device};
    for (const Step& step : steps) {
      std::visit([&](const auto& action) { action.run(frame); }, step.action);
      for (const int slot : step.frees) slots[slot].reset();
    }
    std::vector<at::Tensor> tensors;
    tensors.reserve(results.size());
    for (const int slot : results) tensors.push_back(slot < 0 ? at::Tensor() : slots[slot]);
    return tensors;
  }
};

}  // namespace fastdrop
