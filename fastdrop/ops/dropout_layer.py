"""layer(dropout(activation(x)), weight, bias), for a Linear or a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.backends import elementwise, rule
from fastdrop.backends.library import Conv, Layer
from fastdrop.backends.rule import Method
from fastdrop.ops import dropout
from fastdrop.ops.casting import Casts, cast, with_cast_parameters
from fastdrop.ops.keeping import Keep, can_share, deciding_late, snapshot, stock_keeps_input
from fastdrop.runtime import private
from fastdrop.runtime.drop import Backend, Dims, Drop, memory_order
from fastdrop.runtime.node import HostKeyOp, bind
from fastdrop.runtime.op import Grads, Operand, named, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.program import Key
from fastdrop.runtime.recorder import conform, contiguous, dense, empty


@named
@dataclass
class DropoutLayer(HostKeyOp):
    """It runs in the weight's dtype. With no method it is an elementwise pass beside torch's own layer."""

    layer: Layer
    method: Method | None
    keep: Keep
    source: torch.dtype
    orders: tuple[Dims, Dims]  # of the output and the weight
    adds_bias: bool = False  # in a pass of its own, in place of torch's

    def is_recordable(self, device: torch.device) -> bool:
        return super().is_recordable(device) and self.method in (None, Method.GEMM, Method.NARROW)

    def takes_host_key(self) -> bool:
        return self.method is Method.SKIP

    def _method_for(self, key: Key) -> Method | None:
        """Skipping gives way to the elementwise pass if the key is on a GPU. Both keep the same tensors."""
        return None if self.method is Method.SKIP and isinstance(key, Tensor) and key.is_cuda else self.method

    def forward(self, key: Tensor, x: Tensor, weight: Tensor, bias: Operand) -> list[Tensor]:
        drop, layer, shape = self.drop, self.layer, self.layer.output_shape(x, weight)
        if (method := self._method_for(key)) is None:
            dropped = elementwise.forward(drop, key, x, weight.dtype)
            out = layer.forward(dropped, weight, None if self.adds_bias else bias)
            out = conform(out, shape, self.orders[0], weight.dtype)
            if self.adds_bias and bias is not None:
                elementwise.add_bias_(drop._replace(order=self.orders[0], bias_dim=1), key, out, bias)
            if self.keep is Keep.DROPPED:
                return [out, dropped]
        else:
            out = empty(x, shape, weight.dtype, self.orders[0])
            if drop.backend is not Backend.SHAPES:
                method.kernels().dropout_layer(drop, layer, key, dense(x, drop.order), weight, contiguous(bias), out)
        return [out, *snapshot(drop, self.keep, x)]

    def kept(self) -> Dims:
        x = -1 if self.keep is Keep.NOTHING else 0 if self.keep is Keep.INPUT else 4
        return x, 1 if self.needs[0] or isinstance(self.layer, Conv) else -1

    def backward(self, key: Tensor, grads: Sequence[Any], x: Any, weight: Any) -> Grads:
        grad, (for_x, for_weight, for_bias) = grads[0], self.needs
        grad_x = grad_weight = None
        if self._method_for(key) is not None and self.drop.backend is not Backend.REFERENCE and (for_x or for_weight):
            grad_x, grad_weight = self._by_kernels(key, grad, x, weight)
        elif for_x or for_weight:
            grad_x, grad_weight = self._by_library(key, grads, x, weight)
        return grad_x, grad_weight, self.layer.grad_bias(grad) if for_bias else None

    def _by_kernels(self, key: Tensor, grad: Tensor, x: Any, weight: Any) -> tuple[Operand, Operand]:
        drop, shapes = self.drop, self.layer.operand_shapes(grad, x, weight)
        grad_x = empty(grad, shapes[0], self.source, drop.order) if self.needs[0] else None
        grad_weight = empty(grad, shapes[1], grad.dtype, self.orders[1]) if self.needs[1] else None
        if self.method is not None and drop.backend is not Backend.SHAPES:
            operands = grad, dense(x, drop.order), weight
            self.method.kernels().dropout_layer_backward(drop, self.layer, key, operands, grad_x, grad_weight)
        return grad_x, grad_weight

    def _by_library(self, key: Tensor, grads: Sequence[Any], x: Any, weight: Any) -> tuple[Operand, Operand]:
        drop, layer, (for_x, for_weight, _) = self.drop, self.layer, self.needs
        grad, second_order = grads[0], (*grads, None)[1]  # the second is the gradient of the kept tensor
        shapes, has_dropped = layer.operand_shapes(grad, x, weight), self.keep is Keep.DROPPED

        def weight_gradient(dropped: Tensor) -> Tensor:
            return conform(layer.grad_weight(grad, dropped, weight), shapes[1], self.orders[1], grad.dtype)

        # First, so that the dropped tensor can be freed before x's gradient is allocated.
        grad_weight = weight_gradient(x) if for_weight and has_dropped else None
        grad_x = dropped = None
        if for_x:
            through = layer.grad_input(grad, weight, shapes[0], drop.order)
            if has_dropped and second_order is not None:
                through = through + second_order
            if for_weight and not has_dropped:
                grad_x, dropped = elementwise.both(drop, key, through, x)
            else:
                grad_x = elementwise.backward(drop, key, through, self.source, x=x)
            if not has_dropped and second_order is not None:
                grad_x = grad_x + second_order
        if for_weight and not has_dropped:
            grad_weight = weight_gradient(elementwise.forward(drop, key, x, grad.dtype) if dropped is None else dropped)
        return grad_x, grad_weight


def _beside_torch(key: Operand, x: Tensor, layer: Layer, drop: Drop, casts: Casts) -> Plan:
    """Torch's own layer, which keeps the dropped tensor. ReLU reads its slope from that."""
    if drop.backend in rule.UNFUSED or not rule.converts(x.dtype, casts.dtype):
        wide = torch.promote_types(x.dtype, casts.dtype)

        def dropped(key: Operand, x: Tensor) -> Tensor:
            return cast(run(dropout.plan_checked, (key, cast(x, wide)), (drop, False)), casts.dtype)

    else:
        needs, source = needs_of(x), x.dtype
        keep = Keep.NOTHING if drop.activation is None else Keep.INPUT if stock_keeps_input(drop, x) else Keep.DROPPED
        if keep is Keep.DROPPED and source is not casts.dtype and needs[0]:  # the cast might round a slope to zero
            dropped = deciding_late(
                lambda x: Keep.LAZY if can_share(x) else Keep.COPY,
                lambda keep: dropout.Dropout(drop, needs, source, casts.dtype, keep),
            )
        else:
            dropped = bind(dropout.Dropout(drop, needs, source, casts.dtype, keep), x)
    apply = layer.apply
    return with_cast_parameters(lambda key, x, weight, bias: apply(dropped(key, x), weight, bias), casts.for_torch)


def plan(key: Operand, x: Tensor, weight: Tensor, bias: Operand, layer: Layer, drop: Drop, casts: Casts) -> Plan:
    backend, dtype = rule.backend_for(drop, key, x, weight, bias), casts.dtype
    if backend in rule.UNFUSED:
        return _beside_torch(key, x, layer, drop.over((), backend), casts)
    drop, needs = drop.over(memory_order(x), backend), needs_of(x, weight, bias)
    if not rule.converts(x.dtype, dtype) or (bias is not None and bias.shape != weight.shape[:1]):
        return _beside_torch(key, x, layer, drop, casts)
    orders = layer.output_order(x, weight), memory_order(weight) if isinstance(layer, Conv) else (0, 1)
    if orders[0] == (0, 2, 3, 4, 1):  # torch keeps this layout on some of its backends only
        return _beside_torch(key, x, layer, drop, casts)
    method, narrow = rule.before(drop, layer, key, x, weight, dtype), rule.is_narrow(layer, weight)
    keeps_input = stock_keeps_input(drop, x)
    # One node saves the host's time on a narrow layer, and after GELU or SiLU it keeps one tensor instead of two.
    # Torch's Linear has the better way with rows that lie out of order.
    in_order = isinstance(layer, Conv) or x.dim() < 3 or drop.order == tuple(range(x.dim()))
    pays = in_order and (narrow or (keeps_input and needs[0] and needs[1]))
    adds_bias = method is None and bias is not None and rule.adds_bias_alone(layer, x, weight)
    # This keeps what torch's layer would. After an activation, only with no cast: that might round a slope to zero.
    as_torch = adds_bias and needs[1] and (drop.activation is None or (drop.activation == "relu" and x.dtype is dtype))
    # It casts the weight at each call, where autocast would cast it once for all of them.
    recasts = casts.is_cached and not private.surely(4 * weight.numel() <= x.numel())
    if (recasts and method in (None, Method.NARROW)) or (method is None and not (pays or as_torch)):
        return _beside_torch(key, x, layer, drop, casts)

    source, reads_x = x.dtype, needs[1] or (needs[0] and drop.activation is not None) or isinstance(layer, Conv)
    may_keep_dropped = method is None and (drop.activation is None or source is dtype or not needs[0])

    def choose(x: Tensor) -> Keep:
        if may_keep_dropped and dtype.itemsize < source.itemsize and not casts.shares_input:
            return Keep.DROPPED
        if is_dynamo_compiling():
            shares = casts.shares_input and private.is_made_in_graph(x)
            return Keep.INPUT if shares else Keep.DROPPED if may_keep_dropped else Keep.COPY
        if can_share(x):
            return Keep.LAZY
        # A checkpoint hands over what a second call kept, whose x may have another owner. So both must keep x.
        return Keep.DROPPED if may_keep_dropped and private.saved_tensor_hook_owner() is None else Keep.COPY

    fixed = Keep.NOTHING if not (reads_x and any(needs)) else Keep.INPUT if keeps_input else None
    fixed = Keep.DROPPED if as_torch else fixed
    node = deciding_late(
        choose if fixed is None else lambda x: fixed,
        lambda keep: DropoutLayer(drop, needs, layer, method, keep, source, orders, adds_bias),
    )
    return with_cast_parameters(node, casts.for_kernels)
