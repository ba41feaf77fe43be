"""An op's two passes as ops of torch's, for a compiler or a dispatch mode to see. Each plans itself when it runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime import extension, loader, plans, private
from fastdrop.runtime.drop import Backend, Dims
from fastdrop.runtime.op import Grads, Op, Operand, describe, parse
from fastdrop.runtime.recorder import Recorder, layout_of

_LIBRARY = torch.library.Library("fastdrop", "DEF")
Pass = Callable[..., list[Tensor]]


def _forward(op: Op, key: Tensor, *inputs: Operand) -> list[Tensor]:
    return op.forward(key, *inputs)


def _backward(op: Op, key: Tensor, grad: Tensor, *kept: Operand) -> list[Tensor]:
    grads = op.backward(key, [grad], *kept)
    return [grads[i] for i, needed in enumerate(op.needs) if needed and i != op.residual]  # type: ignore[misc]


def _as_planned(plan: plans.Plan, *tensors: Operand) -> list[Tensor]:
    """The Function gives the results their history, and the op has fixed their dtypes."""
    with torch.no_grad(), private.without_autocast():
        return plan(*tensors)


def _register(work: Pass, name: str) -> Callable[[str, Tensor, Sequence[Operand]], list[Tensor]]:
    def plan(key: Tensor, *arguments: Any) -> plans.Plan:
        if torch.is_grad_enabled() or private.is_any_autocast_on():
            with torch.no_grad(), private.without_autocast():
                return partial(_as_planned, plan(key, *arguments))
        *tensors, text = arguments
        op, recorder = parse(text), Recorder(key.device)
        if extension.MISSING or not op.is_recordable(key.device):
            return lambda *tensors: work(op, *tensors)
        program = recorder.finish(work(op, recorder.key(), *recorder.inputs([layout_of(t) for t in tensors])))
        return runtime.bind_program(program) if (runtime := loader.runtime()) else program.in_python()

    def fake(text: str, key: Tensor, tensors: Sequence[Operand]) -> list[Tensor]:
        return work(parse(text).using(Backend.SHAPES), key, *tensors)

    def kernel(text: str, key: Tensor, tensors: Sequence[Operand]) -> list[Tensor]:
        return plans.run(plan, (key, *tensors), (text,))

    def is_unseen(text: str, key: Tensor, tensors: Sequence[Operand]) -> bool:
        return not private.mode_count() and plans.signature(key, *tensors) is not None

    _LIBRARY.define(f"{name}(str op, Tensor key, Tensor?[] tensors) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdrop::{name}", fake, lib=_LIBRARY)
    return private.bypass_dispatcher(getattr(torch.ops.fastdrop, name).default, kernel, is_unseen)


forward, backward = _register(_forward, "forward"), _register(_backward, "backward")


def _refuse_create_graph(_grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("a compiled fastdrop op has no double backward; call it outside torch.compile")


def _first_order_only(out: Tensor) -> None:
    """Dynamo traces backward without history, and its eager backend would lose second-order terms in silence."""
    if out.requires_grad:
        out.register_hook(_refuse_create_graph)


_LIBRARY.define("first_order_only(Tensor out) -> ()")
_LIBRARY.impl("first_order_only", _first_order_only, "CompositeImplicitAutograd")  # so other backends trace it away
first_order_only = torch.ops.fastdrop.first_order_only.default


def _needs_reference(grads: Grads, kept: Grads) -> bool:
    """Whether this backward is itself differentiated or batched, which no kernel supports."""
    if torch.is_grad_enabled() or private.is_transformed() or any(grad is not None for grad in grads[1:]):
        return True
    return not all(t is None or private.is_plain(t) or private.is_fake(t) for t in (grads[0], *kept))


class Passes(NamedTuple):
    """An op for any sizes and layouts, in constants that Dynamo can hold."""

    text: str
    kept: Dims
    needs: tuple[bool, ...]
    residual: int | None

    def results(self, key: Tensor, *inputs: Operand) -> list[Tensor]:
        return forward(self.text, key, list(inputs))

    def gradients(self, key: Tensor, grads: Grads, kept: Grads) -> Grads:
        if grads[0] is None:
            return [None] * len(self.needs)
        if not is_dynamo_compiling() and _needs_reference(grads, kept):
            grads = [grad if grad is None or grad.layout is torch.strided else grad.to_dense() for grad in grads]
            return parse(self.text).using(Backend.REFERENCE).backward(key, grads, *kept)
        found = list(backward(self.text, key, [grads[0], *kept]))
        return [
            None if not need else grads[0] if i == self.residual else found.pop(0) for i, need in enumerate(self.needs)
        ]


def passes_of(op: Op) -> Passes:
    return Passes(describe(op), op.kept(), op.needs, op.residual)
