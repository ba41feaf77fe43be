"""Every private name of torch's that fastdrop uses."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any, TypeVar

import torch
import torch._functorch.config
import torch.fx.traceback
import torch.nn.functional as F
from torch import _C, Tensor
from torch._C import _disabled_torch_function_impl
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as _module
from torch.nn.modules.dropout import _DropoutNd

# Keys of a module's __dict__. Reading that is several times cheaper than going through Module.__getattr__.
MODULES = "_modules"
PARAMETERS = "_parameters"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS, BACKWARD_PRE_HOOKS = "_backward_hooks", "_backward_pre_hooks"
COMPILED_CALL = "_compiled_call_impl"  # absent until Module.compile sets it
CONV_PADDING = "_reversed_padding_repeated_twice"  # F.pad's argument, which a convolution fixes when it is built

# Methods of a module.
CONV_FORWARD = "_conv_forward"
REPLICATE = "_replicate_for_data_parallel"

DropoutNd = _DropoutNd
canonical_mask = F._canonical_mask
none_or_dtype = F._none_or_dtype


def calls_are_intercepted() -> object:
    """Whether a global hook, or a tracer such as torch.fx, expects to see every call of a module."""
    return Module.__call__ is not Module._wrapped_call_impl or (
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """layer.weight and layer.bias, without Module.__getattr__ where they are ordinary parameters."""
    state, parameters = layer.__dict__, layer._parameters
    if "weight" in parameters and "bias" in parameters and "weight" not in state and "bias" not in state:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


def overrides_functions(cls: type[Tensor]) -> bool:
    """Whether this subclass of Tensor has its own say in what functions such as F.linear do."""
    return cls.__torch_function__ is not _disabled_torch_function_impl


# Tensors.

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
# Any of these marks a tensor whose values are not simply in its memory: sparse, batched, lazily negated...
_OTHER_KEYS = ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS))
_dispatch_keys = _C._dispatch_keys
is_fake = torch._subclasses.fake_tensor.is_fake
lazy_clone = torch._lazy_clone
suggest_memory_format = torch._prims_common.suggest_memory_format
_storage_address = _C._data_address  # type: ignore[attr-defined]


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read this tensor's memory."""
    if type(tensor) not in _PLAIN_TYPES:
        return False
    if is_dynamo_compiling():
        return (tensor.is_cpu or tensor.is_cuda) and tensor.layout == torch.strided and not tensor.is_nested
    return not _dispatch_keys(tensor).raw_repr() & _OTHER_KEYS


def _address(tensor: Tensor) -> int:
    return _storage_address(tensor) + tensor.storage_offset() * tensor.itemsize


address = getattr(Tensor, "const_data_ptr", _address)  # data_ptr() would copy a lazily cloned tensor


def form(tensor: Any) -> tuple[Any, ...] | None:
    """A tensor's layout and device. None unless its values lie in its memory, judged much faster than by `is_plain`."""
    if type(tensor) not in _PLAIN_TYPES or tensor.is_neg():
        return None
    try:
        start = address(tensor)
        return (tensor.shape, tensor.stride(), tensor.dtype, not start & 15, tensor.device) if start else None
    except RuntimeError:  # it has no memory, or no strides
        return None


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


# What is going on around a call.

current_stream = getattr(_C, "_cuda_getCurrentRawStream", int)  # a build without CUDA lacks it, and never needs it
device_guard = torch.cuda._DeviceGuard
keep_gpu_busy = torch.cuda._sleep
mode_count = _C._len_torch_dispatch_stack
_is_in_transform = _C._are_functorch_transforms_active
_is_jit_tracing = _C._is_tracing
_is_deterministic = _C._get_deterministic_algorithms
_any_autocast = _C._is_any_autocast_enabled
_top_hooks = _C._autograd._top_saved_tensors_default_hooks


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode, such as selective checkpointing, must see each op that runs."""
    return is_dynamo_compiling() or mode_count() > 0


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    return _is_in_transform() or forward_ad._current_level >= 0


def is_plain_backward() -> bool:
    """Whether nobody is differentiating, batching or tracing this backward."""
    return not (torch.is_grad_enabled() or mode_count() or _is_in_transform() or forward_ad._current_level >= 0)


def is_exporting() -> bool:
    # In torch 2.11, Dynamo takes torch.compiler.is_exporting() for true in any compilation.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def has_saved_tensor_hooks() -> bool:
    return _top_hooks(False) is not None


def settings() -> tuple[Any, ...] | None:
    """The state that a plan may depend on; None under a transform or a trace."""
    if _is_in_transform() or forward_ad._current_level >= 0 or _is_jit_tracing():
        return None
    casts = _any_autocast() and [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return torch.is_grad_enabled(), _is_deterministic(), mode_count(), casts and tuple(casts)


# The compiler.

Function = TypeVar("Function", bound=Callable[..., Any])


def constant(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def memory_budget() -> float:
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return region.get("_region_activation_memory_budget", torch._functorch.config.activation_memory_budget)


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def bypass_dispatcher(op: Any, kernel: Callable[..., Any], is_safe: Callable[..., bool]) -> Any:
    """Lets calls of the op go straight to its Python kernel. Getting there would cost more than running it."""
    dispatch = op._op

    def call(*arguments: Any, **named: Any) -> Any:
        return kernel(*arguments) if not named and is_safe(*arguments) else dispatch(*arguments, **named)

    op._op = call
    return op
