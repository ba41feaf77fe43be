"""dropout(activation(layer(x, weight, bias))) + residual, for a Linear or a convolution."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import elementwise, rule
from fastdrop.backends.method import Method
from fastdrop.ops import dropout, fusable
from fastdrop.ops.casting import Casts, cast
from fastdrop.runtime import private, traced
from fastdrop.runtime.drop import Dims, Drop, memory_order
from fastdrop.runtime.library import Conv, Layer, Linear
from fastdrop.runtime.node import at_first_call, bind
from fastdrop.runtime.op import Op, Operand, Tensors, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.recorder import conform, contiguous, dense, empty


@traced.register
@dataclass
class LayerDropout(Op):
    """`linear` is the layer's output, which an activation's backward reads.

    With the library's method, torch's layer runs with its bias, and the elementwise pass after it sums the bias's
    gradient. With any other, each of the layer's three kernels makes the mask.
    """

    layer: Layer
    method: Method
    dtype: torch.dtype
    input_order: Dims
    weight_order: Dims

    def is_recordable(self, device: torch.device) -> bool:
        return super().is_recordable(device) and self.method.is_recordable()

    def forward(self, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, residual: Operand) -> Tensors:
        drop, layer = self.drop, self.layer
        if self.method is Method.LIBRARY:
            linear = conform(layer.forward(x, weight, bias), layer.output_shape(x, weight), drop.order, self.dtype)
            dtype = self._output_dtype(residual)
            out = elementwise.forward(drop, key, linear, dtype, residual=residual, reuses=not drop.activation)
            return {"out": out, "linear": linear}
        results = self.empty_results(x, weight, bias, residual)
        operands = x, weight, contiguous(bias), dense(residual, drop.order)
        self.method.kernels().layer_dropout(drop, layer, key, operands, results["out"], results.get("linear"))
        return results

    def _output_dtype(self, residual: Operand) -> torch.dtype:
        return self.dtype if residual is None else torch.promote_types(self.dtype, residual.dtype)

    def saved(self) -> dict[str, str]:
        is_conv = isinstance(self.layer, Conv)
        wanted = {"x": is_conv or "weight" in self.needs, "weight": is_conv or "x" in self.needs}
        return {name: name for name, is_wanted in (wanted | {"linear": self.drop.activation}).items() if is_wanted}

    def backward(self, key: Tensor, grad: Tensor, x: Any = None, weight: Any = None, linear: Any = None) -> Tensors:
        drop, needs, reuses = self.drop, self.needs, "residual" not in self.needs
        if self.needs in ((), ("residual",)):
            return {}
        # The weight's kernel sums the bias's gradient.
        if self.method is not Method.LIBRARY and ("weight" in needs or "bias" not in needs):
            grads = self.empty_grads(grad, x, weight)
            operands = dense(grad, drop.order), dense(linear, drop.order), x, weight
            self.method.kernels().layer_dropout_backward(
                drop, self.layer, key, operands, grads["x"], grads["weight"], grads["bias"]
            )
            return grads
        if self.method is Method.LIBRARY and "bias" in needs:
            masked, sums = elementwise.backward_with_sum(
                drop, key, grad, self.dtype, x=linear, bias=None, reuses=reuses
            )
            return self._through_layer(masked, x, weight, sums)
        return self._through_layer(
            elementwise.backward(drop, key, grad, self.dtype, x=linear, reuses=reuses), x, weight
        )

    def _through_layer(self, grad: Tensor, x: Any, weight: Any, grad_bias: Operand = None) -> Tensors:
        layer, grads = self.layer, {}
        if "x" in self.needs:
            grads["x"] = layer.grad_input(grad, weight, layer.operand_shapes(grad, x, weight)[0], self.input_order)
        if "weight" in self.needs:
            shape = layer.operand_shapes(grad, x, weight)[1]
            grads["weight"] = conform(layer.grad_weight(grad, x, weight), shape, self.weight_order, self.dtype)
        if "bias" in self.needs:
            grads["bias"] = layer.grad_bias(grad) if grad_bias is None else grad_bias
        return grads

    def differentiable_backward(
        self, key: Tensor, grad: Tensor, second: Tensors, x: Any = None, weight: Any = None, linear: Any = None
    ) -> Tensors:
        masked = dropout.gradient_through(self.drop, key, grad, linear, self.dtype)
        return self._through_layer(masked + second["linear"] if "linear" in second else masked, x, weight)

    def empty_results(self, x: Tensor, weight: Tensor, bias: Operand, residual: Operand) -> Tensors:
        shape, dtypes = self.layer.output_shape(x, weight), {"out": self._output_dtype(residual)}
        dtypes |= {"linear": self.dtype} if self.drop.activation else {}
        return {name: empty(x, shape, dtype, self.drop.order) for name, dtype in dtypes.items()}

    def empty_grads(self, grad: Tensor, x: Any = None, weight: Any = None, linear: Any = None) -> Tensors:
        x_shape, weight_shape = ((), ()) if x is None and weight is None else self.layer.operand_shapes(grad, x, weight)
        return {
            "x": empty(grad, x_shape, self.dtype, self.input_order) if "x" in self.needs else None,
            "weight": empty(grad, weight_shape, self.dtype, self.weight_order) if "weight" in self.needs else None,
            "bias": empty(grad, (grad.shape[self.drop.bias_dim],), self.dtype) if "bias" in self.needs else None,
        }


def _beside_torch(layer: Layer, drop: Drop, dtype: torch.dtype, adds_bias: bool = False) -> Plan:
    """Torch's own layer, and then a dropout, which may add the bias."""
    options = drop, True

    def plan(key: Operand, p: float, x: Tensor, weight: Tensor, bias: Any, residual: Operand = None) -> Tensor:
        if not adds_bias:
            return run(dropout.plan_checked, key, p, (layer.apply(x, weight, bias), residual, None), options)
        # An activation's backward reads the bias, which stock layers let the caller change.
        own = bias.clone() if drop.activation is not None and bias.dtype is dtype else cast(bias, dtype)
        return run(dropout.plan_checked, key, p, (layer.apply(x, weight, None), residual, own), options)

    return plan


def plan(
    key: Operand, x: Tensor, weight: Tensor, bias: Operand, residual: Operand, layer: Layer, drop: Drop, casts: Casts
) -> Plan:
    backend, dtype = rule.backend_for(drop, key, x, weight, bias, residual), casts.dtype
    broadcasts = bias is not None and bias.shape != weight.shape[:1]
    if backend in rule.UNFUSED or broadcasts or rule.needs_torch_products(x):
        return _beside_torch(layer, drop, dtype)
    drop = drop._replace(bias_dim=layer.channel_dim(x)).over(layer.output_order(x, weight), backend)
    if x.is_cuda and fusable.pays(x, drop.shared_dims):
        return _beside_torch(layer, drop, dtype)
    needs, shape = needs_of(x=x, weight=weight, bias=bias, residual=residual), layer.output_shape(x, weight)
    method = rule.after(drop, layer, x, weight, dtype)
    # cuBLAS adds a Linear's bias for free and before it rounds, which leaves only the sum to us. A compiler should see
    # the GEMM, and autocast casts the weight once for all calls, where this node would at each.
    sums_bias = (
        isinstance(layer, Linear)
        and not private.is_compiling()
        and x.is_contiguous()
        and "bias" in needs
        and not (casts.is_cached and 4 * weight.numel() > math.prod(shape))
        and rule.sums_bias(drop, x, shape, dtype)
    )
    if (method is Method.LIBRARY and not sums_bias) or (residual is not None and residual.dtype is torch.float64):
        return _beside_torch(layer, drop, dtype, bias is not None and rule.adds_bias(drop, layer, x, dtype))

    orders = (memory_order(x), memory_order(weight)) if isinstance(layer, Conv) else (drop.order, (0, 1))
    node = at_first_call(partial(bind, LayerDropout(drop, needs, layer, method, dtype, *orders)))

    def cast_first(
        key: Operand, p: float, x: Tensor, weight: Tensor, bias: Operand, residual: Operand = None
    ) -> Tensor:
        return node(key, p, cast(x, dtype), cast(weight, dtype), cast(bias, dtype), residual)

    return cast_first
