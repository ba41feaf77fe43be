"""dropout(activation(layer(x, weight, bias))) + residual, for a Linear or a convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.backends import elementwise, rule
from fastdrop.backends.library import Conv, Layer, Linear
from fastdrop.backends.rule import Method
from fastdrop.ops import dropout
from fastdrop.ops.casting import cast
from fastdrop.ops.keeping import Keep, deciding_late
from fastdrop.runtime.drop import Backend, Dims, Drop, memory_order
from fastdrop.runtime.op import Grads, Op, Operand, named, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.recorder import conform, contiguous, dense, empty


@named
@dataclass
class LayerDropout(Op):
    """With an activation, the second result is its input.

    With a method, each of the layer's three kernels makes the mask. With none, torch's layer runs with its bias, and
    the elementwise pass after it sums the bias's gradient.
    """

    layer: Layer
    method: Method | None
    dtype: torch.dtype
    orders: tuple[Dims, Dims]  # of x and the weight

    residual: ClassVar[int | None] = 3

    def is_recordable(self, device: torch.device) -> bool:
        return super().is_recordable(device) and self.method in (None, Method.GEMM)

    def forward(self, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, residual: Operand) -> list[Tensor]:
        drop, shape = self.drop, self.layer.output_shape(x, weight)
        dtypes = [x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype), x.dtype]
        if self.method is None:
            saved = conform(self.layer.forward(x, weight, bias), shape, drop.order, x.dtype)
            out = elementwise.forward(drop, key, saved, dtypes[0], residual=residual, reuses=not drop.activation)
            return [out, saved] if drop.activation else [out]
        results = [empty(x, shape, dtype, drop.order) for dtype in dtypes[: 2 if drop.activation else 1]]
        if drop.backend is not Backend.SHAPES:
            operands = x, weight, contiguous(bias), dense(residual, drop.order)
            self.method.kernels().layer_dropout(drop, self.layer, key, operands, *results)
        return results

    def kept(self) -> Dims:
        both = isinstance(self.layer, Conv)
        return 0 if self.needs[1] or both else -1, 1 if self.needs[0] or both else -1, 5 if self.drop.activation else -1

    def backward(self, key: Tensor, grads: Sequence[Any], x: Any, weight: Any, saved: Operand) -> Grads:
        drop, layer, (for_x, for_weight, for_bias, for_residual) = self.drop, self.layer, self.needs
        grad, second_order = grads[0], (*grads, None)[1]
        shapes: Any = layer.operand_shapes(grad, x, weight) if for_x or for_weight else None
        if self.method is None or drop.backend is Backend.REFERENCE or not (for_weight or (for_x and not for_bias)):
            masked, grad_bias = self._masked(key, grad, saved, second_order)
            grad_x = layer.grad_input(masked, weight, shapes[0], self.orders[0]) if for_x else None
            grad_weight = layer.grad_weight(masked, x, weight) if for_weight else None
        else:
            grad_x = empty(grad, shapes[0], self.dtype, self.orders[0]) if for_x else None
            grad_weight = empty(grad, shapes[1], self.dtype, self.orders[1]) if for_weight else None
            grad_bias = empty(grad, shapes[1][:1], self.dtype) if for_bias else None
            if drop.backend is not Backend.SHAPES:
                operands = dense(grad, drop.order), dense(saved, drop.order), x, weight
                self.method.kernels().layer_dropout_backward(drop, layer, key, operands, grad_x, grad_weight, grad_bias)
        return grad_x, grad_weight, grad_bias, grad if for_residual else None

    def _masked(self, key: Tensor, grad: Tensor, saved: Operand, second_order: Operand) -> tuple[Tensor, Operand]:
        """The gradients of the layer's output and of its bias."""
        drop, reuses = self.drop, not self.needs[3]
        if self.method is None and drop.backend is not Backend.REFERENCE:
            return elementwise.backward_with_sum(drop, key, grad, self.dtype, x=saved, bias=None, reuses=reuses)
        masked = elementwise.backward(drop, key, grad, self.dtype, x=saved, reuses=reuses)
        masked = masked if second_order is None else masked + second_order
        return masked, self.layer.grad_bias(masked) if self.needs[2] else None


def _beside_torch(layer: Layer, drop: Drop, dtype: torch.dtype, adds_bias: bool) -> Plan:
    apply, options = layer.apply, (drop._replace(order=None, backend=None), True)  # type: ignore[arg-type]

    def plan(key: Operand, x: Tensor, weight: Tensor, bias: Any, residual: Operand = None) -> Tensor:
        if not adds_bias:
            return run(dropout.plan_checked, (key, apply(x, weight, bias), residual), options)
        # An activation's backward reads the bias, which stock layers let the caller change.
        own = bias.clone() if drop.activation is not None and bias.dtype is dtype else cast(bias, dtype)
        return run(dropout.plan_checked, (key, apply(x, weight, None), residual, own), options)

    return plan


def plan(key: Operand, x: Tensor, weight: Tensor, bias: Operand, residual: Operand, *options: Any) -> Plan:
    """The options are the layer, the Drop and the Casts."""
    layer, drop, casts = options
    backend, dtype = rule.backend_for(drop, key, x, weight, bias, residual), casts.dtype
    is_vector = bias is not None and bias.shape == weight.shape[:1]
    if backend in rule.UNFUSED or (bias is not None and not is_vector):
        return _beside_torch(layer, drop, dtype, False)
    drop = drop._replace(bias_dim=layer.channel_dim(x)).over(layer.output_order(x, weight), backend)
    needs = needs_of(x, weight, bias, residual)
    method = rule.after(drop, layer, x, weight, dtype)
    # cuBLAS adds a Linear's bias for free and before it rounds, which leaves only the sum to us. A compiler should see
    # the GEMM, and autocast casts the weight once for all calls, where this node would at each.
    shape = layer.output_shape(x, weight)
    is_free = isinstance(layer, Linear) and x.is_contiguous() and not is_dynamo_compiling()
    sums = is_free and needs[2] and rule.sums_bias(drop, x, shape, dtype)
    sums = sums and not (casts.is_cached and 4 * weight.numel() > math.prod(shape))
    if (method is None and not sums) or (residual is not None and residual.dtype is torch.float64):
        return _beside_torch(layer, drop, dtype, is_vector and rule.adds_bias(drop, layer, x, dtype))

    orders = (memory_order(x), memory_order(weight)) if isinstance(layer, Conv) else (drop.order, (0, 1))
    node = deciding_late(lambda x: Keep.INPUT, lambda keep: LayerDropout(drop, needs, layer, method, dtype, orders))

    def cast_first(key: Operand, x: Tensor, weight: Tensor, bias: Operand, residual: Operand = None) -> Tensor:
        return node(key, cast(x, dtype), cast(weight, dtype), bias if bias is None else cast(bias, dtype), residual)

    return cast_first
