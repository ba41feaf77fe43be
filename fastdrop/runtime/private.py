"""Every private name of torch's that fastdrop uses."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from itertools import islice
from operator import or_
from typing import Any, TypeVar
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

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
# Any of these marks a tensor whose values are not simply in its memory: sparse, batched, lazily negated...
_OTHER_KEYS = ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS))
_dispatch_keys = _C._dispatch_keys
is_fake = torch._subclasses.fake_tensor.is_fake
lazy_clone = torch._lazy_clone
_is_lazily_cloned = _C._is_cow_tensor  # type: ignore[attr-defined]
suggest_memory_format = torch._prims_common.suggest_memory_format
_storage_address = _C._data_address  # type: ignore[attr-defined]


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read this tensor's memory."""
    if type(tensor) not in _PLAIN_TYPES:
        return not is_dynamo_compiling() and is_stand_in(tensor)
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


def was_written_to(tensor: Tensor) -> bool:
    return tensor._version > 0


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def has_other_holder(tensor: Tensor) -> bool:
    """Whether anything holds this memory but the tensor's Python object, its base, and the op that made it.

    Nothing tells a DLPack export from another holder. A later export parts a lazy clone from the tensor.
    """
    if _is_lazily_cloned(tensor):
        return False
    base = base_of(tensor)
    is_view = base is not tensor
    if tensor._use_count() > 1 or base._use_count() > 1 + is_view:  # type: ignore[attr-defined]
        return True
    others = _C._storage_Use_Count(tensor.untyped_storage()._cdata) - 2 - is_view
    if others != 1:
        return others > 0
    maker = base.grad_fn
    saved: Any = getattr(maker, "_raw_saved_result", None) or getattr(maker, "_raw_saved_output", None)
    result = getattr(saved, "data", None)  # under a hook, whatever that packed
    return not (isinstance(result, Tensor) and _C._is_alias_of(result, tensor))  # type: ignore[attr-defined]


# What is going on around a call.

current_stream = getattr(_C, "_cuda_getCurrentRawStream", int)  # a build without CUDA lacks it, and never needs it
device_guard = torch.cuda._DeviceGuard
keep_gpu_busy = torch.cuda._sleep
mode_count = _C._len_torch_dispatch_stack
_is_in_transform = _C._are_functorch_transforms_active
_is_included, _PRE_DISPATCH = _C._dispatch_tls_is_dispatch_key_included, _C.DispatchKey.PreDispatch
unseen_by_modes = _C._DisableTorchDispatch
_is_jit_tracing = _C._is_tracing
_is_deterministic = _C._get_deterministic_algorithms
without_autocast = _C._DisableAutocast
is_any_autocast_on = _C._is_any_autocast_enabled
_top_hooks = _C._autograd._top_saved_tensors_default_hooks


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode, such as selective checkpointing, must see each op that runs."""
    return is_dynamo_compiling() or mode_count() > 0


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    return _is_in_transform() or forward_ad._current_level >= 0


def is_plain_backward() -> bool:
    """Whether nobody is differentiating, batching, tracing or casting this backward."""
    is_seen = torch.is_grad_enabled() or mode_count() or is_any_autocast_on()
    return not (is_seen or _is_in_transform() or forward_ad._current_level >= 0)


def saved_tensor_hook_owner() -> str | None:
    """The module that defines the pack hook in force, if one is."""
    pair = _top_hooks(False)
    return None if pair is None else getattr(pair[0], "__module__", None) or ""


def settings() -> tuple[Any, ...] | None:
    """The state that a plan may depend on; None under a transform or a trace."""
    if _is_in_transform() or forward_ad._current_level >= 0 or _is_jit_tracing() or _is_included(_PRE_DISPATCH):
        return None
    casts = is_any_autocast_on() and [
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    ]
    return torch.is_grad_enabled(), _is_deterministic(), mode_count(), casts and tuple(casts)


# The compiler.

Function = TypeVar("Function", bound=Callable[..., Any])


def constant(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant  # in torch 2.11, Dynamo takes torch.compiler.is_exporting() for true in any compilation
def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or _is_included(_PRE_DISPATCH)


def surely(condition: Any) -> bool:
    """False where the answer depends on a size that a compiler cannot know, as that of a masked selection."""
    if not is_dynamo_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


_answers: list[bool] = []


def _look_for_input(context: Any) -> None:
    examples = [node.meta.get("example_value") for node in context.graph().find_nodes(op="placeholder")]
    tensor = context.get_local("tensor").as_fake()
    is_alias = _C._is_alias_of  # type: ignore[attr-defined]
    _answers.append(not any(isinstance(given, Tensor) and is_alias(given, tensor) for given in examples))


@constant
def _answer() -> bool:
    return _answers.pop()


def is_made_in_graph(tensor: Tensor) -> bool:
    """Under Dynamo, whether the graph may keep this: it writes to nothing that it keeps, but its caller may."""
    from torch._dynamo.comptime import comptime

    comptime(_look_for_input)
    return _answer()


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


def never_compiled(function: Function) -> Function:
    """torch.compiler.disable, without its import of Dynamo and its cost at each call."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def is_stand_in(tensor: Tensor) -> bool:
    """Whether torch.compile, below Dynamo, is tracing with this in place of a plain tensor whose sizes it can guard."""
    if type(tensor) not in (torch._subclasses.FakeTensor, FunctionalTensor) or is_exporting():
        return False
    is_strided = tensor.device.type in ("cpu", "cuda") and tensor.layout == torch.strided and not tensor.is_nested
    if not is_strided or torch._guards.CompileContext.try_get() is None:
        return False
    return not torch.fx.experimental.symbolic_shapes.has_free_unbacked_symbols(tensor)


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


def example_of(size: Any) -> Any:
    """A size's value in the call that is being compiled, with no guard on it. None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


@contextmanager
def marked(policy: CheckpointPolicy) -> Iterator[None]:
    """Tells the partitioner whether to save or recompute the ops traced inside, whatever a checkpoint around says."""
    mode = torch.fx.experimental.proxy_tensor.get_proxy_mode()
    nodes: Any = mode.tracer.graph.nodes if mode else ()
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
