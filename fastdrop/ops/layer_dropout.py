"""dropout(activation(layer(x, weight, bias))) + residual, for a Linear or a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastdrop.backends import elementwise, rule
from fastdrop.backends.library import Conv, Layer
from fastdrop.backends.rule import Method
from fastdrop.ops import dropout
from fastdrop.ops.casting import cast
from fastdrop.ops.keeping import Keep, deciding_late
from fastdrop.runtime.drop import Backend, Dims, Drop, memory_order
from fastdrop.runtime.op import Grads, Op, Operand, named, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.recorder import contiguous, dense, empty


@named
@dataclass
class LayerDropout(Op):
    """Each of the layer's three kernels makes the mask. With an activation, the second result is its input."""

    layer: Layer
    method: Method
    dtype: torch.dtype
    orders: tuple[Dims, Dims]  # of x and the weight

    residual: ClassVar[int | None] = 3

    def is_recordable(self, device: torch.device) -> bool:
        return super().is_recordable(device) and self.method is Method.GEMM

    def forward(self, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, residual: Operand) -> list[Tensor]:
        drop, shape = self.drop, self.layer.output_shape(x, weight)
        dtypes = [x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype), x.dtype]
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
        grad_x = grad_weight = grad_bias = None
        if drop.backend is Backend.REFERENCE or not (for_weight or (for_x and not for_bias)):
            masked = elementwise.backward(drop, key, grad, self.dtype, x=saved, reuses=False)
            masked = masked if second_order is None else masked + second_order
            grad_x = layer.grad_input(masked, weight, shapes[0], self.orders[0]) if for_x else None
            grad_weight = layer.grad_weight(masked, x, weight) if for_weight else None
            grad_bias = layer.grad_bias(masked) if for_bias else None
        else:
            grad_x = empty(grad, shapes[0], self.dtype, self.orders[0]) if for_x else None
            grad_weight = empty(grad, shapes[1], self.dtype, self.orders[1]) if for_weight else None
            grad_bias = empty(grad, shapes[1][:1], self.dtype) if for_bias else None
            if drop.backend is not Backend.SHAPES:
                operands = dense(grad, drop.order), dense(saved, drop.order), x, weight
                self.method.kernels().layer_dropout_backward(drop, layer, key, operands, grad_x, grad_weight, grad_bias)
        return grad_x, grad_weight, grad_bias, grad if for_residual else None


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
    drop = drop._replace(bias_dim=layer.channel_dim(x))
    method = rule.after(drop, layer, x, weight, dtype)
    if method is None or (residual is not None and residual.dtype is torch.float64):
        return _beside_torch(layer, drop, dtype, is_vector and rule.adds_bias(layer, x, dtype))

    drop, needs = drop.over(layer.output_order(x, weight), backend), needs_of(x, weight, bias, residual)
    orders = (memory_order(x), memory_order(weight)) if isinstance(layer, Conv) else (drop.order, (0, 1))
    node = deciding_late(lambda x: Keep.INPUT, lambda keep: LayerDropout(drop, needs, layer, method, dtype, orders))

    def cast_first(key: Operand, x: Tensor, weight: Tensor, bias: Operand, residual: Operand = None) -> Tensor:
        return node(key, cast(x, dtype), cast(weight, dtype), bias if bias is None else cast(bias, dtype), residual)

    return cast_first
