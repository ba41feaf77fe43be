"""Which calls of torch's own ops fastdrop serves under `enable`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import rule
from fastdrop.ops import dropout
from fastdrop.runtime import private
from fastdrop.runtime.drop import DTYPES, Backend, Drop
from fastdrop.runtime.op import Operand
from fastdrop.runtime.overrides import Override
from fastdrop.runtime.plans import Plan, run

COMPILED_FROM = 4096  # elements; with fewer, calling an op costs a compiled CPU graph more than its own slow draws


def _decline(*_tensors: Operand) -> None:
    return None


def _serves(drop: Drop, x: Tensor, *others: Operand) -> bool:
    if x.dtype not in DTYPES or not all(t is None or private.is_plain(t) for t in (x, *others)):
        return False
    return x.numel() > 0 and rule.backend_for(drop, None, x, *others) is not Backend.STOCK


def _may_draw_again(x: Tensor) -> bool:
    """Whether the compiler may run a random op again in backward, and so change its mask."""
    return private.is_stand_in(x) and torch.is_grad_enabled() and private.memory_budget() < 1


def _with_replayed_key(plan: Plan) -> Plan:
    """Dynamo has finished by now, so this can neither break the graph nor add a checkpoint, as `new_key` would."""

    def keyed(key: Operand, x: Tensor, *others: Operand) -> Tensor:
        # Inductor would put a seed of its own in place of randint, without the mark.
        key = torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=x.device), torch.iinfo(torch.int64).max)
        private.mark_last_op_recomputed()  # the compiler restores the generator for a random op with this mark
        return plan(key, x, *others)

    return keyed


def _compiler_does_better(x: Tensor, by_channel: bool) -> bool:
    """It fuses its own dropout with the ops around it, where ours is a launch and a pass over memory."""
    return private.is_stand_in(x) and (by_channel or x.is_cuda or private.is_known(x.numel() < COMPILED_FROM))


def _plan_dropout(key: Operand, x: Tensor, residual: Operand, p: float, inplace: bool, by_channel: bool) -> Plan:
    dims = tuple(range(2, x.dim())) if by_channel else ()
    if (by_channel and x.dim() < 2) or not _serves(Drop(p, None, dims), x):
        return _decline
    if _compiler_does_better(x, by_channel) and not _may_draw_again(x):
        return _decline
    plan = dropout.plan(key, x, residual, inplace, p, True, None, dims)
    return _with_replayed_key(plan) if _may_draw_again(x) else plan


def _dropout(inplace: bool, by_channel: bool) -> Callable[..., Any]:
    @private.never_compiled
    def serve(x: Tensor, p: float, train: bool) -> Operand:
        return run(_plan_dropout, (None, x, None), (p, inplace, by_channel))

    return serve


def _drops(x: Tensor, p: float, train: bool) -> bool:
    return train and 0 < p <= 1


def overrides() -> list[Override]:
    aten = torch.ops.aten
    return [
        Override(aten.dropout.default, _drops, _dropout(inplace=False, by_channel=False)),
        Override(aten.dropout_.default, _drops, _dropout(inplace=True, by_channel=False)),
        Override(aten.feature_dropout.default, _drops, _dropout(inplace=False, by_channel=True)),
        Override(aten.feature_dropout_.default, _drops, _dropout(inplace=True, by_channel=True)),
    ]
