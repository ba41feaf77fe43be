"""dropout(activation(x + bias)) + residual."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import elementwise, reference, rule
from fastdrop.backends.library import sum_to_dim
from fastdrop.backends.native import Operands
from fastdrop.ops import checks
from fastdrop.ops.keeping import Keep, can_share, deciding_late, snapshot, stock_keeps_input
from fastdrop.runtime import private
from fastdrop.runtime.drop import Backend, Dims, Drop, memory_order, strides_in
from fastdrop.runtime.key import own_key
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Grads, Op, Operand, named, needs_of
from fastdrop.runtime.plans import Plan, run


@named
@dataclass
class Dropout(Op):
    """Its inputs are x, the residual and the bias. The last two may be left out."""

    source: torch.dtype
    target: torch.dtype
    keep: Keep = Keep.NOTHING
    sums: bool = False  # whether backward's pass also sums the bias's gradient

    residual: ClassVar[int | None] = 1

    def forward(self, key: Tensor, x: Tensor, residual: Operand = None, bias: Operand = None) -> list[Tensor]:
        out = elementwise.forward(self.drop, key, x, self.target, bias=bias, residual=residual)
        return [out, *snapshot(self.drop, self.keep, x)]

    def kept(self) -> Dims:
        count = len(self.needs)
        if self.keep is Keep.INPUT:
            return (0, 2) if count == 3 else (0,)
        return () if self.keep is Keep.NOTHING else (count,) if self.keep is Keep.DROPPED else (count + 1,)

    def backward(self, key: Tensor, grads: Sequence[Any], x: Operand = None, bias: Operand = None) -> Grads:
        grad, (for_x, for_residual, for_bias) = grads[0], (*self.needs, False, False)[:3]
        drop, grad_x, grad_bias, reuses = self.drop, None, None, not for_residual
        if self.sums and drop.backend is not Backend.REFERENCE:
            grad_x, grad_bias = elementwise.backward_with_sum(
                drop, key, grad, self.source, x=x, bias=bias, reuses=reuses
            )
        elif for_x or for_bias:
            grad_x = elementwise.backward(drop, key, grad, self.source, x=x, bias=bias, reuses=reuses)
            grad_bias = sum_to_dim(grad_x, drop.bias_dim) if for_bias else None
        return (grad_x if for_x else None, grad if for_residual else None, grad_bias)[: len(self.needs)]


@named
@dataclass
class DropoutInPlace(Dropout):
    in_place: ClassVar[bool] = True

    def forward(self, key: Tensor, x: Tensor, residual: Operand = None, bias: Operand = None) -> list[Tensor]:
        elementwise.launch(self.drop, key, Operands(x, out=x))
        return [x]


def _stock(x: Tensor, drop: Drop, inplace: bool = False) -> Tensor:
    if not drop.shared_dims:
        return F.dropout(x, drop.p, True, inplace)
    noise = F.dropout(x.new_ones([1 if dim in drop.shared_dims else size for dim, size in enumerate(x.shape)]), drop.p)
    return x.mul_(noise) if inplace else x * noise


def without_dropout(x: Tensor, activation: str | None, residual: Operand = None) -> Tensor:
    x = reference.activate(x, activation)
    return x if residual is None else x + residual


def _unfused(drop: Drop, dtype: torch.dtype) -> Plan:
    def plan(key: Operand, x: Tensor, residual: Operand = None, bias: Operand = None) -> Tensor:
        if drop.backend is Backend.REFERENCE:
            return reference.elementwise(drop, own_key(key, x.device), x, bias, residual, dtype)
        x = _stock(reference.activate(reference.add_bias(x, bias, drop.bias_dim), drop.activation), drop)
        return x if residual is None else x + residual

    return plan


def plan_checked(key: Operand, x: Tensor, *rest: Any) -> Plan:
    """`rest` is a residual and a bias as far as given, the Drop, and whether x and the bias are the caller's own."""
    *others, drop, is_own = rest
    residual = others[0] if others else None
    backend = rule.backend_for(drop, key, x, *others)
    source = x.dtype
    target = source if residual is None else torch.promote_types(source, residual.dtype)
    drop = drop.over(() if backend is Backend.STOCK else memory_order(x), backend)
    if backend in rule.UNFUSED:
        checks.droppable(x)
        return _unfused(drop, target)
    if not rule.converts(source, target):
        return lambda key, x, *others: run(plan_checked, (key, x.to(target), *others), (drop, True))
    needs = needs_of(x, *others)
    sums = any(needs[2:]) and rule.sums_bias(drop, x, x.shape, source)
    if drop.activation is None or not (needs[0] or any(needs[2:])):
        return bind(Dropout(drop, needs, source, target, Keep.NOTHING, sums), x, *others)
    if is_own or stock_keeps_input(drop, x):
        return bind(Dropout(drop, needs, source, target, Keep.INPUT, sums), x, *others)
    return deciding_late(
        lambda x: Keep.LAZY if can_share(x) else Keep.COPY, lambda keep: Dropout(drop, needs, source, target, keep)
    )


def _plan_in_place(key: Operand, x: Tensor, residual: Operand, drop: Drop) -> Plan:
    if drop.activation is None and residual is None:
        backend = rule.backend_for(drop, key, x)
        if backend is Backend.STOCK:
            checks.droppable(x)
            return lambda key, x, residual: _stock(x, drop, inplace=True)
        order = memory_order(x)
        if backend is not Backend.REFERENCE and not private.is_traced() and x.stride() == strides_in(order, x.shape):
            return bind(DropoutInPlace(drop.over(order, backend), needs_of(x, None), x.dtype, x.dtype), x, None)

    def plan(key: Operand, x: Tensor, residual: Operand) -> Tensor:
        source = x if drop.activation is None else x.clone()  # its backward needs what is about to be overwritten
        return x.copy_(run(plan_checked, (key, source, residual), (drop, True)))

    return plan


def plan(key: Operand, x: Tensor, residual: Operand, inplace: bool, *options: Any) -> Plan:
    drop = checks.options(key, x, *options)
    if residual is not None:
        checks.residual(residual, x)
    if drop.p > 0:
        return _plan_in_place(key, x, residual, drop) if inplace else plan_checked(key, x, residual, drop, False)
    if inplace and (drop.activation is not None or residual is not None):
        return lambda key, x, residual: x.copy_(without_dropout(x.clone(), drop.activation, residual))
    return lambda key, x, residual: without_dropout(x, drop.activation, residual)
