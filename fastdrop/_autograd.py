"""The autograd Functions. Each keeps the key and draws the mask again in backward.

The key is an attribute, not a saved tensor, because a hook that compresses saved tensors would change it.

They are plain `forward(ctx, ...)` Functions: setup_context, jvp and vmap rules cost host time on every call and
break compilation, so torch.func and forward-mode AD go to the reference instead.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop import _fused_ops, _ops, _reference
from fastdrop._dispatch import is_plain, is_transformed
from fastdrop._products import Product, sum_to_dim
from fastdrop._registry import first_order_only, is_watched
from fastdrop._rule import NARROW
from fastdrop._spec import Drop, dense_strides

Grads = tuple[Tensor | None, ...]


def apply(function: Any, tensors: tuple[Tensor | None, ...], *rest: Any) -> Any:
    if not is_dynamo_compiling():
        # Function.apply itself only looks for torch.func, which has been sent elsewhere.
        return super(torch.autograd.Function, function).apply(*tensors, *rest)
    # Dynamo refuses to pass a Function one tensor twice, as `residual=x` would.
    seen = [any(tensor is earlier for earlier in tensors[:i]) for i, tensor in enumerate(tensors)]
    distinct = [t.view_as(t) if t is not None and again else t for t, again in zip(tensors, seen, strict=True)]
    result = function.apply(*distinct, *rest)
    first_order_only(result[0] if isinstance(result, tuple) else result)
    return result


def needs_reference(grad: Tensor) -> bool:
    """Whether this backward is itself being differentiated or batched, which no kernel supports."""
    return not is_dynamo_compiling() and (torch.is_grad_enabled() or is_transformed() or not is_plain(grad))


def _grad_x(drop: Drop, key: Tensor, grad: Tensor, x: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if needs_reference(grad):
        return _reference.stream_backward(drop, key, grad, x, bias, dtype)
    if x is None or drop.activation is None:
        return _ops.stream(drop, key, grad, None, None, dtype)
    return _ops.stream_backward(drop, key, grad, x, bias, False, False)[0]


class Dropout(torch.autograd.Function):
    """dropout(activation(x + bias)) + residual.

    With `keep_output`, ReLU reads its slope from the output, which the next layer keeps anyway.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        key: Tensor,
        drop: Drop,
        dtype: torch.dtype,
        keep_output: bool,
    ) -> Tensor:
        out = _ops.stream(drop, key, x, bias, residual, dtype)
        ctx.key, ctx.drop, ctx.dtype = key, drop, x.dtype
        if drop.activation is not None:
            ctx.save_for_backward(out if keep_output else x, bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, bias = (None, None) if ctx.drop.activation is None else ctx.saved_tensors
        for_x, for_bias, for_residual = ctx.needs_input_grad[:3]
        grad_x = _grad_x(ctx.drop, ctx.key, grad, x, bias, ctx.dtype) if for_x or for_bias else None
        grad_bias = sum_to_dim(grad_x, ctx.drop.bias_dim) if grad_x is not None and for_bias else None
        return grad_x if for_x else None, grad_bias, grad if for_residual else None, None, None, None, None


class _MarkDropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Tensor, drop: Drop) -> Tensor:
        ctx.key, ctx.drop = key, drop
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return _grad_x(ctx.drop, ctx.key, grad, None, None, grad.dtype), None, None


def dropout_in_place(x: Tensor, key: Tensor, drop: Drop) -> Tensor:
    # Autograd refuses a leaf only after forward has run, so nothing is written until it has agreed.
    x = _MarkDropped.apply(x, key, drop)
    _ops.stream_in_place(drop, key, x)
    return x


class DropoutProduct(torch.autograd.Function):
    """product(dropout(activation(x)), weight, bias), in weight's dtype. It keeps x, not the dropped tensor.

    `method` names the kernels that make the mask inside the products. Without one, it streams beside torch's.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor, drop: Drop, product: Product, method: str
    ) -> Tensor:
        ctx.key, ctx.drop, ctx.product, ctx.method = key, drop, product, method
        ctx.save_for_backward(x, weight)
        if method:
            return _fused_ops.dropout_product(drop, method, product.geometry(), key, x, weight, bias)
        out = product.forward(_ops.stream(drop, key, x, None, None, weight.dtype), weight, bias)
        return out.detach()  # it may be a view, which autograd would not let the caller change

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, weight = ctx.saved_tensors
        key, drop, product, by_reference = ctx.key, ctx.drop, ctx.product, needs_reference(grad)
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = None
        if ctx.method and not by_reference:
            operands = drop, ctx.method, product.geometry(), key, grad, x, weight
            if for_x and for_weight and ctx.method in ("linear", "blocked") and weight.shape[0] <= NARROW:
                grad_x, grad_weight = _fused_ops.dropout_product_grads(*operands)
            else:
                grad_x = _fused_ops.dropout_product_grad_input(*operands) if for_x else None
                grad_weight = _fused_ops.dropout_product_grad_weight(*operands) if for_weight else None
        elif for_x and for_weight and not by_reference:
            grad_dropped = product.grad_input(grad, weight, x.shape, drop.strides)
            grad_x, dropped = _ops.stream_backward(drop, key, grad_dropped, x, None, True, not is_watched())
            grad_weight = product.grad_weight(grad, dropped, weight)
        else:
            if for_x:
                grad_x = _grad_x(drop, key, product.grad_input(grad, weight, x.shape, drop.strides), x, None, x.dtype)
            if for_weight:
                dropped = (_reference if by_reference else _ops).stream(drop, key, x, None, None, weight.dtype)
                grad_weight = product.grad_weight(grad, dropped, weight)
        grad_bias = sum_to_dim(grad, product.channel_dim(grad)) if for_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None


class ProductDropout(torch.autograd.Function):
    """dropout(activation(product(x, weight, bias))) + residual, with the mask made inside each product."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        key: Tensor,
        drop: Drop,
        product: Product,
        method: str,
    ) -> Tensor:
        results = _fused_ops.product_dropout(drop, method, product.geometry(), key, x, weight, bias, residual)
        ctx.key, ctx.drop, ctx.product, ctx.method = key, drop, product, method
        ctx.save_for_backward(x, weight, bias, None if drop.activation is None else results[1])
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, weight, bias, saved = ctx.saved_tensors
        key, drop, product, by_reference = ctx.key, ctx.drop, ctx.product, needs_reference(grad)
        for_x, for_weight, for_bias, for_residual = ctx.needs_input_grad[:4]
        grad_x = grad_weight = grad_bias = None
        if by_reference and saved is not None:  # it has no history, and second derivatives run through it
            saved = product.forward(x, weight, bias)
        if by_reference or (for_bias and not for_weight):
            masked = _grad_x(drop, key, grad, saved, None, x.dtype)
            grad_x = product.grad_input(masked, weight, x.shape, dense_strides(x)) if for_x else None
            grad_weight = product.grad_weight(masked, x, weight) if for_weight else None
            grad_bias = sum_to_dim(masked, drop.bias_dim) if for_bias else None
        else:
            operands = drop, ctx.method, product.geometry(), key, grad, saved, x, weight
            grad_x = _fused_ops.product_dropout_grad_input(*operands) if for_x else None
            if for_weight:
                grads = _fused_ops.product_dropout_grad_weight(*operands, for_bias)
                grad_weight, grad_bias = grads[0], grads[1] if for_bias else None
        return grad_x, grad_weight, grad_bias, grad if for_residual else None, None, None, None, None
