"""Which calls of torch's own ops fastdrop serves under `enable`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import rule
from fastdrop.ops import attention, dropout, fusable
from fastdrop.runtime import private
from fastdrop.runtime.drop import DTYPES, Backend, Dims, Drop
from fastdrop.runtime.op import Operand, needs_of
from fastdrop.runtime.overrides import Override
from fastdrop.runtime.plans import Plan, run


def _decline(*_tensors: Operand) -> None:
    return None


def _is_ordinary(x: Tensor, *others: Operand) -> bool:
    """The rule would give some of the rest to the reference, or raise, where torch must keep its say."""
    return x.dtype in DTYPES and all(t is None or (private.is_plain(t) and t.numel() > 0) for t in (x, *others))


def _with_one_key(plan: Plan, x: Tensor) -> Plan:
    """Dynamo has finished by now, so this can neither break the graph nor add a checkpoint, as `new_key` would."""
    if not private.is_stand_in(x):
        return plan
    return lambda key, x, *others: plan(fusable.draw_key(x.device), x, *others)


def _plan_fusable(p: float, inplace: bool, dims: Dims) -> Plan:
    def plan(key: Operand, x: Tensor, residual: Operand) -> Tensor:
        out = fusable.dropout(x, fusable.draw_key(x.device), p, dims, x.dim_order())
        return x.copy_(out) if inplace else out

    return plan


def _plan_dropout(key: Operand, x: Tensor, residual: Operand, p: float, inplace: bool, by_channel: bool) -> Plan:
    dims = tuple(range(2, x.dim())) if by_channel else ()
    if by_channel and x.dim() < 2:
        return _decline
    if fusable.pays(x, dims):
        return _plan_fusable(p, inplace, dims)
    if not _is_ordinary(x) or rule.backend_for(Drop(p, None, dims), key, x) is Backend.STOCK:
        return _decline
    return _with_one_key(dropout.plan(key, x, residual, inplace, p, True, None, dims), x)


def _plan_attention(key: Operand, query: Tensor, keys: Tensor, value: Tensor, mask: Operand, *options: Any) -> Plan:
    if not _is_ordinary(query, keys, value, mask) or not attention.serves(query, keys, value, mask, *options):
        return _decline
    # With dropout torch keeps copies, so a program may write to its own tensors before backward, as a cache does.
    copies = any(needs_of(query, keys, value, mask)) and not private.is_stand_in(query)

    def plan(key: Operand, query: Tensor, keys: Tensor, value: Tensor, mask: Operand) -> Tensor:
        if copies:
            query, keys, value = map(_copy, (query, keys, value))
            # All layers may share one additive mask, whose copies would add up. Torch's flash kernel keeps it too.
            mask = _copy(mask) if mask is not None and (mask.dtype is torch.bool or mask.is_inference()) else mask
        out = run(attention.plan, (key, query, keys, value, mask), options)
        return out.contiguous()  # as torch's, on which a `view` may rely

    return _with_one_key(plan, query)


def _copy(tensor: Tensor) -> Tensor:
    """It is contiguous, but stays expanded where the tensor is and needs no gradient."""
    if tensor.requires_grad or 0 not in tensor.stride():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].clone().expand(tensor.shape)


def _dropout(inplace: bool, by_channel: bool) -> Callable[..., Any]:
    @private.never_compiled
    def serve(x: Tensor, p: float, train: bool) -> Operand:
        return run(_plan_dropout, (None, x, None), (p, inplace, by_channel))

    return serve


def _drops(x: Tensor, p: float, train: bool) -> bool:
    return train and 0 < p <= 1


class _AlsoInAttention(Override):
    """The dropout inside torch's math attention comes here and not to `serve`. Inductor must not draw that either."""

    def decompose(self, *arguments: Any) -> Tensor:
        x = arguments[0]
        if self.drops(*arguments) and x.is_cuda and fusable.pays(x, ()) and not private.falls_back_for_random():
            return _plan_fusable(arguments[1], inplace=False, dims=())(None, x, None)
        return super().decompose(*arguments)


@private.never_compiled
def _attend(query: Tensor, keys: Tensor, value: Tensor, mask: Operand, *options: Any) -> Operand:
    return run(_plan_attention, (None, query, keys, value, mask), options)


def _attention_drops(query: Tensor, keys: Tensor, value: Tensor, mask: Operand, p: float, *options: Any) -> bool:
    return _drops(query, p, True) and query.is_cpu


def overrides() -> list[Override]:
    aten = torch.ops.aten
    return [
        _AlsoInAttention(aten.dropout.default, _drops, _dropout(inplace=False, by_channel=False)),
        Override(aten.dropout_.default, _drops, _dropout(inplace=True, by_channel=False)),
        Override(aten.feature_dropout.default, _drops, _dropout(inplace=False, by_channel=True)),
        Override(aten.feature_dropout_.default, _drops, _dropout(inplace=True, by_channel=True)),
        Override(aten.scaled_dot_product_attention.default, _attention_drops, _attend),
    ]
