"""layer_norm(dropout(x) + residual) over the last `rank` dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import elementwise, rule, triton
from fastdrop.ops import checks, dropout
from fastdrop.runtime.drop import Backend, Dims, Drop, memory_order
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Grads, Op, Operand, named, needs_of
from fastdrop.runtime.plans import Plan
from fastdrop.runtime.recorder import contiguous, dense, empty


@named
@dataclass
class DropoutAddNorm(Op):
    """Its results are the output, the total that was normalised, and each row's mean and reciprocal deviation.

    x and its gradient are contiguous, but for a swap of the first two of three dimensions.
    """

    rank: int
    eps: float
    dtypes: tuple[Any, ...]  # of x, the weight, the bias and the output

    def forward(self, key: Tensor, x: Tensor, residual: Tensor, weight: Operand, bias: Operand) -> list[Tensor]:
        shapes = x.shape, x.shape, (*x.shape[: -self.rank], 2)
        dtypes = self.dtypes[3], torch.promote_types(x.dtype, residual.dtype), torch.float32
        results = [empty(x, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        if self.drop.backend is not Backend.SHAPES:
            operands = dense(x, self.drop.order), *map(contiguous, (residual, weight, bias))
            triton.kernels("norm").add_norm(self.drop, key, operands, self.eps, results)
        return results

    def kept(self) -> Dims:
        return 5, 6, 2

    def backward(self, key: Tensor, grads: Sequence[Any], total: Tensor, moments: Tensor, weight: Any) -> Grads:
        if self.drop.backend is Backend.REFERENCE:
            return self._differentiable_backward(key, grads, total, moments, weight)
        grad, total, moments, weight = map(contiguous, (grads[0], total, moments, weight))
        results = [
            empty(grad, total.shape, self.dtypes[0], self.drop.order, grad) if self.needs[0] else None,
            empty(grad, total.shape, total.dtype, None, total) if self.needs[1] else None,
            *(empty(grad, total.shape[-self.rank :], self.dtypes[i - 1]) if self.needs[i] else None for i in (2, 3)),
        ]
        if self.drop.backend is not Backend.SHAPES:
            triton.kernels("norm").add_norm_backward(self.drop, key, (grad, total, moments, weight), results)
        return results

    def _differentiable_backward(self, key: Tensor, grads: Any, total: Tensor, moments: Tensor, weight: Any) -> Grads:
        shape, kept = total.shape[-self.rank :], (*total.shape[: -self.rank], *[1] * self.rank)
        mean, rstd = (values.reshape(kept).contiguous() for values in moments.detach().unbind(-1))
        scale = moments.new_ones(shape) if weight is None else weight.float()
        through, *others = torch.ops.aten.native_layer_norm_backward(
            grads[0].float(), total.float(), shape, mean, rstd, scale, torch.zeros_like(scale), [True] * 3
        )
        through = through if len(grads) == 1 or grads[1] is None else through + grads[1]
        found = elementwise.backward(self.drop, key, through, self.dtypes[0]), through, *others
        return [grad if needed else None for grad, needed in zip(found, self.needs, strict=True)]


def plan(key: Operand, x: Tensor, residual: Tensor, weight: Operand, bias: Operand, *options: Any) -> Plan:
    """The options are normalized_shape, eps, p and training."""
    drop: Drop = checks.options(key, x, *options[2:])
    checks.residual(residual, x)
    shape, eps = checks.norm(x, residual, weight, bias, *options[:2])
    dtype = torch.promote_types(x.dtype, residual.dtype)
    autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    # Only on a CPU does torch take float32 parameters with a 16-bit input.
    widens = x.is_cuda and not autocast and any(t is not None and t.dtype is not dtype for t in (weight, bias))

    def norm(total: Tensor, weight: Operand, bias: Operand) -> Tensor:
        if widens:
            return F.layer_norm(total.float(), shape, weight, bias, eps).to(dtype)
        return F.layer_norm(total, shape, weight, bias, eps)

    if drop.p == 0:
        return lambda key, x, residual, weight, bias: norm(x + residual, weight, bias)
    backend = rule.backend_for(drop, key, x, residual, weight, bias)
    # Attention hands over a [batch, time, width] tensor that lies time first in memory.
    swapped = not x.is_contiguous() and x.dim() == 3 and len(shape) == 1 and x.transpose(0, 1).is_contiguous()
    if backend not in rule.UNFUSED and (swapped or x.is_contiguous()) and rule.fuses_norm(x, dtype, math.prod(shape)):
        dtypes = *(None if t is None else t.dtype for t in (x, weight, bias)), torch.float32 if autocast else dtype
        inputs, drop = (x, residual, weight, bias), drop.over(memory_order(x), backend)
        return bind(DropoutAddNorm(drop, needs_of(*inputs), len(shape), eps, dtypes), *inputs)
    if swapped:  # the sum then lies as the residual does, and the norm need not copy it
        alone = dropout.plan_checked(key, x, drop, False)
        return lambda key, x, residual, weight, bias: norm(residual + alone(key, x), weight, bias)
    added = dropout.plan_checked(key, x, residual, drop, False)
    return lambda key, x, residual, weight, bias: norm(added(key, x, residual), weight, bias)
