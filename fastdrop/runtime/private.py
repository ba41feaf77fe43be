"""Every private name of torch's that fastdrop uses."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from itertools import islice
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch._functorch.config
import torch.compiler.config
import torch.fx.traceback
import torch.nn.functional as F
from torch import _C, Tensor
from torch._C import _disabled_torch_function_impl
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as _module
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.checkpoint import CheckpointPolicy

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

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
# Any of these marks a tensor whose values are not simply in its memory: sparse, batched, lazily negated...
_OTHER_KEYS = ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS))
_dispatch_keys = _C._dispatch_keys
is_fake = torch._subclasses.fake_tensor.is_fake
suggest_memory_format = torch._prims_common.suggest_memory_format
_storage_address = _C._data_address  # type: ignore[attr-defined]


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read this tensor's memory."""
    if is_dynamo_compiling():  # it traces a planner only for calls that no kernel serves
        return False
    if type(tensor) not in PLAIN_TYPES:
        return is_compiled(tensor)
    return not _dispatch_keys(tensor).raw_repr() & _OTHER_KEYS


def _address(tensor: Tensor) -> int:
    return _storage_address(tensor) + tensor.storage_offset() * tensor.itemsize


address = getattr(Tensor, "const_data_ptr", _address)  # data_ptr() would copy a caller's lazy clone


def form(tensor: Any) -> tuple[Any, ...] | None:
    """A tensor's layout and device. None unless its values lie in its memory, judged much faster than by `is_plain`."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
        return None
    try:
        start = address(tensor)
        return (tensor.shape, tensor.stride(), tensor.dtype, not start & 15, tensor.device) if start else None
    except RuntimeError:  # it has no memory, or no strides
        return None


def version(tensor: Tensor) -> int:
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


# What is going on around a call.

current_stream = getattr(_C, "_cuda_getCurrentRawStream", int)  # a build without CUDA lacks it, and never needs it
device_guard = torch.cuda._DeviceGuard
keep_gpu_busy = torch.cuda._sleep
mode_count = _C._len_torch_dispatch_stack
_is_in_transform = _C._are_functorch_transforms_active
_is_included, _PRE_DISPATCH = _C._dispatch_tls_is_dispatch_key_included, _C.DispatchKey.PreDispatch
_is_jit_tracing = _C._is_tracing
_is_deterministic = _C._get_deterministic_algorithms
without_autocast = _C._DisableAutocast
is_any_autocast_on = _C._is_any_autocast_enabled


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode, such as selective checkpointing, must see each op that runs."""
    return mode_count() > 0


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    return _is_in_transform() or forward_ad._current_level >= 0


def is_plain_backward() -> bool:
    """Whether nobody is differentiating, batching, tracing or casting this backward."""
    is_seen = torch.is_grad_enabled() or mode_count() or is_any_autocast_on()
    return not (is_seen or _is_in_transform() or forward_ad._current_level >= 0)


def is_counting_flops() -> bool:
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack() if mode_count() else ()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def settings() -> tuple[Any, ...] | None:
    """The state that a plan may depend on; None under a transform, a trace or a dispatch mode."""
    if is_transformed() or mode_count() or _is_jit_tracing() or _is_included(_PRE_DISPATCH):
        return None
    casts = is_any_autocast_on() and [
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    ]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), _is_deterministic(), casts and tuple(casts)


# The compiler.


def constant[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant  # in torch 2.11, Dynamo takes torch.compiler.is_exporting() for true in any compilation
def is_exporting() -> bool:
    """Whether a graph is being made that someone else will run, and perhaps differentiate."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or _is_included(_PRE_DISPATCH):
        return True
    modes = _C._TorchDispatchModeKey
    if not mode_count() or _C._get_dispatch_mode(modes.PROXY) is None:
        return False
    # make_fx. Only in torch.compile's own trace, which is functional, has autograd had its turn.
    return torch._guards.CompileContext.try_get() is None or _C._get_dispatch_mode(modes.FUNCTIONAL) is None


def is_compiling() -> bool:
    """Whether torch.compile is tracing, in Dynamo or below it."""
    is_below = not is_dynamo_compiling() and mode_count() > 0 and torch._guards.CompileContext.try_get() is not None
    return (is_below or is_dynamo_compiling()) and not is_exporting()


def is_compiled(tensor: Tensor) -> bool:
    """Whether torch.compile, below Dynamo, is tracing with this in place of a plain tensor."""
    if type(tensor) not in (torch._subclasses.FakeTensor, FunctionalTensor) or not is_compiling():
        return False
    return tensor.device.type in ("cpu", "cuda") and tensor.layout == torch.strided and not tensor.is_nested


def is_made_in_graph(tensor: Tensor) -> bool:
    """Of a tensor under torch.compile. An input of the graph has no history there, or one that only raises."""
    maker = (tensor if tensor._base is None else tensor._base).grad_fn
    return maker is not None and "Error" not in maker.name()


@constant
def memory_budget() -> float:
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return region.get("_region_activation_memory_budget", torch._functorch.config.activation_memory_budget)


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


# Kernels over torch's own ops.

destroy_library = torch.library.Library._destroy
_BELOW_BACKEND_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_frames: Any = _C._dynamo.eval_frame
_CACHE_TAG = torch.compiler.config._config["cache_key_tag"]  # type: ignore[attr-defined]
_UNFORCED = _CACHE_TAG.env_value_force


def by_position(op: Any, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """A Python kernel is not given the arguments that have their defaults."""
    return *given, *[named.get(spec.name, spec.default_value) for spec in op._schema.arguments[len(given) :]]


def call_by_position(op: Any, kernel: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
    named = {spec.name: value for spec, value in zip(op._schema.arguments, arguments, strict=True) if spec.kwarg_only}
    with _C.DisableTorchFunction():  # it has had its turn
        return kernel(*arguments[: len(arguments) - len(named)], **named)


def composite_kernel(op: Any) -> Callable[..., Tensor]:
    return partial(op._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def backend_kernel(op: Any, keys: Any) -> Callable[..., Tensor]:
    return partial(op.redispatch, keys & _BELOW_BACKEND_SELECT)


def has_python_dispatcher() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PythonDispatcher)


def forget_dispatch(op: Any) -> None:
    op._dispatch_cache.clear()


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.disable, without its import of Dynamo and its cost at each call."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def is_known(condition: bool) -> bool:
    """Whether a condition on symbolic sizes holds for all that the graph will serve."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def retag_compiled_graphs(tag: str | None) -> None:
    """Drops the graphs in memory, and adds the tag to the keys of those on disk. Setting it would reach one thread."""
    _CACHE_TAG.env_value_force = _UNFORCED
    if tag is not None:
        _CACHE_TAG.env_value_force = torch.compiler.config.cache_key_tag + tag
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


# Dropout that Inductor fuses.


def is_traced_for_inductor(tensor: Tensor) -> bool:
    """Whether AOTAutograd is tracing with this in place of a plain tensor, and Inductor will compile the graph."""
    state = getattr(sys.modules.get("torch._inductor.virtualized"), "V", None)
    is_fake = type(tensor) in (torch._subclasses.FakeTensor, FunctionalTensor)
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    is_compiling = isinstance(getattr(state, "fake_mode", None), torch._subclasses.FakeTensorMode)
    return is_compiling and is_fake and is_strided and not is_exporting()


def falls_back_for_random() -> bool:
    """Whether Inductor runs torch's own random kernels, so as to give the numbers of eager mode."""
    from torch._inductor import config

    return config.fallback_random


def example_size(size: Any) -> int:
    """A size's value in the call that is being compiled, with no guard on it. It is 0 if it depends on data.

    So it may only choose between ways that are right for every size.
    """
    return size.node.hint or 0 if isinstance(size, torch.SymInt) else size


@contextmanager
def marked(policy: CheckpointPolicy) -> Iterator[None]:
    """Tells the partitioner whether to save or recompute the ops traced inside, whatever a checkpoint around says."""
    mode = torch.fx.experimental.proxy_tensor.get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else ()
    before = len(nodes)
    yield
    for node in islice(reversed(nodes), len(nodes) - before):
        node.meta["recompute"] = policy
        node.meta.pop("ac_graph_id", None)  # with it, a later checkpoint that reads the result would change the mark


@cache
def lower_as_seeds(op: Any) -> None:
    """Has Inductor draw the int64 of every call of `op(like)` in a graph with one launch, as it does its own seeds."""
    try:
        from torch._inductor.lowering import fallback_handler, inductor_seeds, register_lowering, slice_
        from torch._inductor.virtualized import V
    except ImportError as error:
        warnings.warn(f"with this torch, each compiled dropout takes a launch to draw its key: {error}", stacklevel=2)
        return
    pools: WeakKeyDictionary[Any, dict[torch.device, Any]] = WeakKeyDictionary()

    def lower(like: Any) -> Any:
        if falls_back_for_random():
            return fallback_handler(op, add_to_fallback_set=False)(like)
        node, device, by_device = V.graph.current_node, like.get_device(), pools.setdefault(V.graph, {})
        calls = node.graph.find_nodes(op="call_function", target=op)
        if device not in by_device:
            by_device[device] = inductor_seeds(2 * len(calls), device)
        start = 2 * calls.index(node)  # backward expects what was saved to be aligned to 16 bytes
        return slice_(by_device[device], 0, start, start + 1)

    register_lowering(op, type_promotion_kind=None)(lower)
