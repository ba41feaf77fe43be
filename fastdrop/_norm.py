"""layer_norm(dropout(x) + residual) over the last `rank` dimensions: its two ops and their autograd Function.

x and its gradient have the Drop's strides, which are contiguous but for a swap of the first two of three dimensions.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop import _reference
from fastdrop._autograd import Grads, needs_reference
from fastdrop._dispatch import triton_kernels
from fastdrop._registry import dense, empty, op
from fastdrop._spec import Drop


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _empty_results(x: Tensor, residual: Tensor, rank: int, dtype: torch.dtype) -> list[Tensor]:
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return [x.new_empty(x.shape, dtype=dtype), total, x.new_empty((*x.shape[:-rank], 2), dtype=torch.float32)]


@op(
    "(Tensor key, Tensor x, Tensor residual, Tensor? weight, Tensor? bias, int rank, float eps, ScalarType dtype)"
    " -> Tensor[]",
    lambda drop, key, x, residual, weight, bias, rank, eps, dtype: _empty_results(x, residual, rank, dtype),
)
def add_norm(
    drop: Drop,
    key: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rank: int,
    eps: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """[the output, the total that was normalised, each row's mean and reciprocal deviation]."""
    results, x = _empty_results(x, residual, rank, dtype), dense(x, drop.strides, x.dtype)
    triton_kernels("norm", x.device).add_norm(drop, key, x, *_contiguous(residual, weight, bias), eps, *results)
    return results


def _empty_grads(drop: Drop, total: Tensor, moments: Tensor, dtype: torch.dtype) -> list[Tensor]:
    sums = total.new_empty((2, math.prod(total.shape[moments.dim() - 1 :])), dtype=torch.float32)
    return [empty(drop, total, dtype), total.new_empty(total.shape), sums]


@op(
    "(Tensor key, Tensor grad, Tensor total, Tensor moments, Tensor? weight, ScalarType dtype) -> Tensor[]",
    lambda drop, key, grad, total, moments, weight, dtype: _empty_grads(drop, total, moments, dtype),
)
def add_norm_backward(
    drop: Drop, key: Tensor, grad: Tensor, total: Tensor, moments: Tensor, weight: Tensor | None, dtype: torch.dtype
) -> list[Tensor]:
    """The gradients of [x, the residual, the flat weight and bias stacked in fp32]."""
    results, operands = _empty_grads(drop, total, moments, dtype), _contiguous(grad, total, moments, weight)
    triton_kernels("norm", total.device).add_norm_backward(drop, key, *operands, *results)
    return results


def _reference_backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None) -> list[Tensor]:
    total, moments, weight = ctx.saved_tensors
    rows = total.float().reshape(moments.numel() // 2, -1)
    grad = torch.zeros_like(rows) if grad is None else grad.float().reshape(rows.shape)
    rstd = (rows.var(1, correction=0, keepdim=True) + ctx.eps).rsqrt()
    normal, weighted = (rows - rows.mean(1, True)) * rstd, grad if weight is None else grad * weight
    through = ((weighted - weighted.mean(1, True) - normal * (weighted * normal).mean(1, True)) * rstd).view(
        total.shape
    )
    through = through if grad_total is None else through + grad_total
    grad_x = _reference.stream_backward(ctx.drop, ctx.key, through, None, None, ctx.dtype)
    return [grad_x, through, torch.stack([(grad * normal).sum(0), grad.sum(0)])]


class DropoutAddNorm(torch.autograd.Function):
    """Returns the total too, which backward keeps: only as an output does it have a history for second derivatives."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        key: Tensor,
        drop: Drop,
        rank: int,
        eps: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, ...]:
        out, total, moments = add_norm(drop, key, x, residual, weight, bias, rank, eps, dtype)
        ctx.key, ctx.drop, ctx.eps, ctx.dtype = key, drop, eps, x.dtype
        ctx.save_for_backward(total, moments, weight)
        if is_dynamo_compiling():  # which has no second derivatives
            return (out,)
        ctx.set_materialize_grads(False)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None = None) -> Grads:
        if grad is None or grad_total is not None or needs_reference(grad):
            grad_x, grad_residual, sums = _reference_backward(ctx, grad, grad_total)
        else:
            total, moments, weight = ctx.saved_tensors
            grad_x, grad_residual, sums = add_norm_backward(ctx.drop, ctx.key, grad, total, moments, weight, ctx.dtype)
        for_weight, for_bias = ctx.needs_input_grad[2:4]
        return grad_x, grad_residual, sums[0] if for_weight else None, sums[1] if for_bias else None, *[None] * 5
