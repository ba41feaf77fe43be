"""How an op keeps its input for backward.

Stock layers keep the input of a GELU or SiLU. Everywhere else they keep a tensor of their own, so the caller is free to
change the input before backward, and must stay so.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime import private
from fastdrop.runtime.drop import Backend, Drop
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Op, Operand, named
from fastdrop.runtime.plans import Plan
from fastdrop.runtime.program import Function
from fastdrop.runtime.recorder import call, conform, dense, empty

_CLONE, _LAZY_CLONE = Function(torch.clone, "clone"), Function(private.lazy_clone, "_lazy_clone")
_HARMLESS_HOOKS = (None, "torch.utils.checkpoint")
_REPLAYS = ("GraphedBackward", "CompiledFunctionBackward")  # their outputs may be a CUDA graph's


@named
class Keep(Enum):
    NOTHING = auto()
    INPUT = auto()
    DROPPED = auto()  # the dropped tensor in place of the input
    LAZY = auto()  # a clone that shares the input's memory until either is written to
    COPY = auto()


def stock_keeps_input(drop: Drop, x: Tensor) -> bool:
    return drop.activation not in (None, "relu") and x.requires_grad


def can_share(x: Tensor) -> bool:
    """Whether a lazy clone of x is safe, and holds no more memory than a copy.

    It changes x's own storage, which the first write then moves. A tensor that needs no gradient may be a batch that
    other threads read, or a buffer that is resized. Another library would write to the memory without moving it.
    """
    if not x.requires_grad or private.is_traced():
        return False
    if x.is_cuda:
        # A CUDA graph would not follow its input or output, and torch copies on the default stream.
        source = private.base_of(x).grad_fn
        if source is None or type(source).__name__ in _REPLAYS or private.was_written_to(x):
            return False
        # record_stream ignores such a storage, and hooks that offload what is kept rely on that call.
        if private.current_stream(x.get_device()) or private.saved_tensor_hook_owner() not in _HARMLESS_HOOKS:
            return False
    elif x.is_pinned() or x.untyped_storage().is_shared():  # torch cannot clone these lazily
        return False
    storage = x.untyped_storage()
    return storage.resizable() and storage.nbytes() == x.nbytes and not private.has_other_holder(x)


def snapshot(drop: Drop, keep: Keep, x: Tensor) -> list[Tensor]:
    """The clone that backward keeps, if any."""
    if keep not in (Keep.LAZY, Keep.COPY):
        return []
    if drop.backend is Backend.SHAPES:
        return [empty(x, x.shape, x.dtype, drop.order)]
    source = dense(x, drop.order)
    if source is not x:
        return [source]
    return [conform(call(_LAZY_CLONE if keep is Keep.LAZY else _CLONE, x), x.shape, drop.order, x.dtype)]


def deciding_late(choose: Callable[[Tensor], Keep], make: Callable[[Keep], Op]) -> Plan:
    """A plan that asks at each call how to keep its first input: a signature does not say who owns the memory."""
    nodes: dict[int, Plan] = {}

    def plan(key: Operand, *inputs: Any) -> Tensor:
        keep = choose(inputs[0])
        if is_dynamo_compiling():
            return bind(make(keep), *inputs)(key, *inputs)
        if (node := nodes.get(id(keep))) is None:
            node = nodes[id(keep)] = bind(make(keep), *inputs)
        return node(key, *inputs)

    return plan
