"""Dynamo and AOTAutograd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointPolicy

from fastdrop.runtime.private.names import COMPILER, KERNELS, constant, find, has
from fastdrop.runtime.private.state import is_exporting, is_in_compiler

_SKIP = find("torch._C._dynamo.eval_frame._FrameAction.SKIP")
_Strategy = find("torch._C._dynamo.eval_frame._FrameExecStrategy")
_set_strategy = find("torch._C._dynamo.eval_frame.set_code_exec_strategy")


def can_compile() -> bool:
    """Whether a compiled graph may hold fastdrop's ops."""
    return has(KERNELS) and has(COMPILER)


def is_compiling() -> bool:
    """Whether torch.compile is tracing, in Dynamo or below it."""
    return (is_dynamo_compiling() or is_in_compiler()) and not is_exporting()


def is_symbolic(tensor: Tensor) -> bool:
    """Whether this is a tracer's fake of a strided tensor. It needs COMPILER."""
    types = torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor
    return type(tensor) in types and tensor.layout == torch.strided and not tensor.is_nested


def is_compiled(tensor: Tensor) -> bool:
    """Whether torch.compile, below Dynamo, is tracing with this in place of a plain tensor."""
    return is_compiling() and is_symbolic(tensor) and tensor.device.type in ("cpu", "cuda")


@constant
def memory_budget() -> float:
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return region.get("_region_activation_memory_budget", torch._functorch.config.activation_memory_budget)


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.disable, without its import of Dynamo and its cost at each call."""
    if None not in (_SKIP, _Strategy, _set_strategy):  # to ask `has` would import Dynamo
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


def is_known(condition: bool) -> bool:
    """Whether a condition on symbolic sizes holds for all that the graph will serve."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):  # to Dynamo, a symbolic bool is a bool
        return has(COMPILER) and torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return condition


def has_unknown_size(tensor: Tensor) -> bool:
    """Whether a size depends on data, so that a compiler can answer no question about it, nor about contiguity."""
    if is_dynamo_compiling() or not is_compiled(tensor):
        return False
    return any(isinstance(size, torch.SymInt) and not example_size(size) for size in (*tensor.shape, *tensor.stride()))


def example_size(size: Any) -> int:
    """A size's value in the call that is being compiled, with no guard on it. It is 0 if it depends on data.

    So it may only choose between ways that are right for every size.
    """
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.hint or 0) if has(COMPILER) else 0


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
