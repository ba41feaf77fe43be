"""Dropout that Inductor fuses."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastdrop.runtime.private.compiler import is_symbolic
from fastdrop.runtime.private.names import COMPILER, INDUCTOR, POOLED_KEYS, has
from fastdrop.runtime.private.state import is_exporting
from fastdrop.runtime.private.tensors import PLAIN_TYPES


def is_traced_for_inductor(tensor: Tensor) -> bool:
    """Whether AOTAutograd is tracing with this in place of a plain tensor, and Inductor will compile the graph."""
    if type(tensor) in PLAIN_TYPES or not (has(COMPILER) and is_symbolic(tensor) and has(INDUCTOR)):
        return False
    return isinstance(torch._inductor.virtualized.V.fake_mode, torch._subclasses.FakeTensorMode) and not is_exporting()


def falls_back_for_random() -> bool:
    """Whether Inductor runs torch's own random kernels, so as to give the numbers of eager mode."""
    return torch._inductor.config.fallback_random


@cache
def lower_as_seeds(op: Any) -> None:
    """Has Inductor draw the int64 of every call of `op(like)` in a graph with one launch, as it does its own seeds."""
    if not has(POOLED_KEYS):
        return
    from torch._inductor.lowering import fallback_handler, inductor_seeds, register_lowering, slice_
    from torch._inductor.virtualized import V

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
