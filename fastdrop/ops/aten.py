"""Which calls of torch's own ops fastdrop serves under `enable`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import rule
from fastdrop.ops import attention, dropout, fusable
from fastdrop.runtime import private
from fastdrop.runtime.drop import DTYPES, Backend, Drop
from fastdrop.runtime.op import Operand
from fastdrop.runtime.overrides import Override
from fastdrop.runtime.plans import Plan, run


def _decline(*_arguments: Any) -> None:
    return None


def _is_ordinary(x: Tensor, *others: Operand) -> bool:
    """The rule would give some of the rest to the reference, or raise, where torch must keep its say."""
    tensors = [tensor for tensor in (x, *others) if tensor is not None]
    return x.dtype in DTYPES and all(private.is_plain(t) and not private.is_known(t.numel() == 0) for t in tensors)


def _plan_dropout(key: Operand, p: float, x: Tensor, residual: Operand, inplace: bool, by_channel: bool) -> Plan:
    dims = tuple(range(2, x.dim())) if by_channel else ()
    if not _is_ordinary(x) or (by_channel and x.dim() < 2):
        return _decline
    if rule.backend_for(Drop(p, None, dims), key, x) is Backend.STOCK:
        return _decline
    return (dropout.plan_in_place if inplace else dropout.plan)(key, p, x, residual, None, dims)


def _plan_attention(
    key: Operand, p: float, query: Tensor, keys: Tensor, value: Tensor, mask: Operand, *options: Any
) -> Plan:
    if not _is_ordinary(query, keys, value, mask) or not attention.serves(p, (query, keys, value, mask), *options):
        return _decline
    return attention.plan(key, p, query, keys, value, mask, *options, like_torch=True)  # type: ignore[misc]


def _dropout(inplace: bool, by_channel: bool) -> Callable[..., Any]:
    @private.never_compiled
    def serve(x: Tensor, p: float, train: bool) -> Operand:
        return run(_plan_dropout, None, p, (x, None), (inplace, by_channel))

    return serve


def _drops(x: Tensor, p: float, train: bool) -> bool:
    return train and 0 < p <= 1


class _AlsoInAttention(Override):
    """The dropout inside torch's math attention comes here and not to `serve`. Inductor must not draw that either."""

    def decompose(self, *arguments: Any) -> Tensor:
        x = arguments[0]
        if self.drops(*arguments) and x.is_cuda and fusable.pays(x, ()) and not private.falls_back_for_random():
            return run(dropout.plan, None, arguments[1], (x, None), (None, ()))
        return super().decompose(*arguments)


@private.never_compiled
def _attend(query: Tensor, keys: Tensor, value: Tensor, mask: Operand, p: float, *options: Any) -> Operand:
    if query.is_cpu and attention.user_has_chosen(query):  # a GPU's plan asks for itself
        return None
    return run(_plan_attention, None, p, (query, keys, value, mask), options)


def _attention_drops(query: Tensor, keys: Tensor, value: Tensor, mask: Operand, p: float, *options: Any) -> bool:
    return 0 < p <= 1


def overrides() -> list[Override]:
    aten = torch.ops.aten
    return [
        _AlsoInAttention(aten.dropout.default, _drops, _dropout(inplace=False, by_channel=False)),
        Override(aten.dropout_.default, _drops, _dropout(inplace=True, by_channel=False)),
        Override(aten.feature_dropout.default, _drops, _dropout(inplace=False, by_channel=True)),
        Override(aten.feature_dropout_.default, _drops, _dropout(inplace=True, by_channel=True)),
        Override(aten.scaled_dot_product_attention.default, _attention_drops, _attend),
    ]
