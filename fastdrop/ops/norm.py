"""layer_norm(dropout(x) + residual) over the last `rank` dimensions."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import rule
from fastdrop.ops import checks, dropout, fusable
from fastdrop.runtime import door, private, traced
from fastdrop.runtime.drop import memory_order
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Op, Operand, Tensors, needs_of
from fastdrop.runtime.plans import Plan
from fastdrop.runtime.recorder import contiguous, dense, empty


@traced.register
@dataclass
class DropoutAddNorm(Op):
    """`total` is the sum that was normalised, and `moments` has each row's mean and reciprocal deviation.

    x and its gradient are contiguous, but for a swap of the first two of three dimensions.
    """

    rank: int
    eps: float
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype
    output_dtype: torch.dtype

    def forward(self, key: Tensor, x: Tensor, addend: Tensor, weight: Operand, bias: Operand) -> Tensors:
        from fastdrop.kernels import norm

        results = self.empty_results(x, addend, weight, bias)
        operands = dense(x, self.drop.order), *map(contiguous, (addend, weight, bias))
        norm.add_norm(self.drop, key, operands, self.eps, [results[name] for name in ("out", "total", "moments")])
        return results

    def saved(self) -> dict[str, str]:
        return {name: name for name in ("total", "moments", "weight")}

    def backward(self, key: Tensor, grad: Tensor, total: Tensor, moments: Tensor, weight: Any) -> Tensors:
        from fastdrop.kernels import norm

        operands = tuple(map(contiguous, (grad, total, moments, weight)))
        grads = self.empty_grads(*operands)
        norm.add_norm_backward(self.drop, key, operands, [grads[name] for name in self.inputs])
        return grads

    def differentiable_backward(
        self, key: Tensor, grad: Tensor, second: Tensors, total: Tensor, moments: Tensor, weight: Any
    ) -> Tensors:
        shape, row_shape = total.shape[-self.rank :], (*total.shape[: -self.rank], *[1] * self.rank)
        mean, rstd = (values.reshape(row_shape).contiguous() for values in moments.detach().unbind(-1))
        scale = moments.new_ones(shape) if weight is None else weight.float()
        through, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
            grad.float(), total.float(), shape, mean, rstd, scale, torch.zeros_like(scale), [True] * 3
        )
        through = through + second["total"] if "total" in second else through
        grad_x = dropout.gradient_through(self.drop, key, through, None, self.input_dtype)
        return {"x": grad_x, "addend": through, "weight": grad_weight, "bias": grad_bias}

    def empty_results(self, x: Tensor, addend: Tensor, weight: Operand, bias: Operand) -> Tensors:
        return {
            "out": empty(x, x.shape, self.output_dtype),
            "total": empty(x, x.shape, torch.promote_types(x.dtype, addend.dtype)),
            "moments": empty(x, (*x.shape[: -self.rank], 2), torch.float32),
        }

    def empty_grads(self, grad: Tensor, total: Tensor, moments: Tensor, weight: Any) -> Tensors:
        layouts: dict[str, tuple] = {
            "x": (total.shape, self.input_dtype, self.drop.order),
            "addend": (total.shape, total.dtype, None, total),  # it may take the memory of the total
            "weight": (total.shape[-self.rank :], self.weight_dtype),
            "bias": (total.shape[-self.rank :], self.bias_dtype),
        }
        return {name: empty(grad, *layout) if name in self.needs else None for name, layout in layouts.items()}


def plan(
    key: Operand, p: float, x: Tensor, residual: Tensor, weight: Operand, bias: Operand, normalized_shape: Any, eps: Any
) -> Plan:
    drop = checks.options(key, p, x)
    checks.residual(residual, x)
    shape, eps = checks.norm(x, residual, weight, bias, normalized_shape, eps)
    dtype = torch.promote_types(x.dtype, residual.dtype)
    autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    # Only on a CPU does torch take float32 parameters with a 16-bit input.
    widens = x.is_cuda and not autocast and any(t is not None and t.dtype is not dtype for t in (weight, bias))

    def norm(total: Tensor, weight: Operand, bias: Operand) -> Tensor:
        if widens:
            return F.layer_norm(total.float(), shape, weight, bias, eps).to(dtype)
        return F.layer_norm(total, shape, weight, bias, eps)

    if p == 0:
        return lambda key, p, x, residual, weight, bias: norm(x + residual, weight, bias)
    backend = rule.backend_for(drop, key, x, residual, weight, bias)
    # Attention hands over a [batch, time, width] tensor that lies time first in memory.
    is_known = not private.has_unknown_size(x)
    swapped = (
        is_known and not x.is_contiguous() and x.dim() == 3 and len(shape) == 1 and x.transpose(0, 1).is_contiguous()
    )
    has_kernel = is_known and backend not in rule.UNFUSED and not fusable.pays(x, ()) and (swapped or x.is_contiguous())
    if has_kernel and rule.fuses_norm(x, dtype, math.prod(shape)):
        drop, needs = drop.over(memory_order(x), backend), needs_of(x=x, addend=residual, weight=weight, bias=bias)
        weight_dtype, bias_dtype = (dtype if tensor is None else tensor.dtype for tensor in (weight, bias))
        output_dtype = torch.float32 if autocast else dtype
        op = DropoutAddNorm(drop, needs, len(shape), eps, x.dtype, weight_dtype, bias_dtype, output_dtype)
        return bind(op, x, residual, weight, bias)
    if swapped:  # the sum then lies as the residual does, and the norm need not copy it
        alone = dropout.plan_checked(key, p, x, None, None, drop, False)
        return lambda key, p, x, residual, weight, bias: norm(residual + alone(key, p, x, None), weight, bias)
    added = dropout.plan_checked(key, p, x, residual, None, drop, False)
    return lambda key, p, x, residual, weight, bias: norm(added(key, p, x, residual), weight, bias)


call = door.define(
    "dropout_add_layer_norm",
    plan,
    "Tensor x, Tensor residual, Tensor? weight, Tensor? bias, SymInt[1] normalized_shape, float eps",
)
