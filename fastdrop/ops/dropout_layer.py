"""layer(dropout(activation(x)), weight, bias), for a Linear or a convolution."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import elementwise, reference, rule
from fastdrop.backends.method import Method
from fastdrop.ops import dropout, fusable, saving
from fastdrop.ops.casting import Casts, cast, with_cast_parameters
from fastdrop.runtime import traced
from fastdrop.runtime.drop import Dims, Drop, memory_order
from fastdrop.runtime.library import Conv, Layer
from fastdrop.runtime.node import at_first_call, bind
from fastdrop.runtime.op import Op, Operand, Tensors, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.private import example_size
from fastdrop.runtime.recorder import conform, contiguous, dense, empty


@traced.register
@dataclass
class DropoutLayer(Op):
    """It runs in the weight's dtype."""

    layer: Layer
    method: Method
    saves: str | None  # "x" or "dropped", whichever backward reads
    input_dtype: torch.dtype
    output_order: Dims
    weight_order: Dims
    adds_bias: bool  # in a pass of its own, in place of torch's

    def is_recordable(self, device: torch.device) -> bool:
        return super().is_recordable(device) and self.method.is_recordable()

    def forward(self, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, shared: Operand = None) -> Tensors:
        drop, layer, shape = self.drop, self.layer, self.layer.output_shape(x, weight)
        if self.method is Method.LIBRARY:
            reading = saving.read(x, drop.order, True, shared) if self.copies else saving.Reading(x)
            reading.write()
            dropped = elementwise.forward(drop, key, reading.source, weight.dtype)
            out = layer.forward(dropped, weight, None if self.adds_bias else bias)
            out = conform(out, shape, self.output_order, weight.dtype)
            if self.adds_bias and bias is not None:
                elementwise.add_bias_(drop._replace(order=self.output_order, bias_dim=1), key, out, bias)
            return {"out": out, "dropped": dropped, "x_copy": reading.copy}
        reading = saving.read(x, drop.order, bool(self.copies), shared)
        out = empty(x, shape, weight.dtype, self.output_order)
        operands = drop, layer, key, reading.source, weight, contiguous(bias), out
        if self.method.writes_copy():
            self.method.kernels().dropout_layer(*operands, reading.unwritten)
        else:
            reading.write()
            self.method.kernels().dropout_layer(*operands)
        return {"out": out, "x_copy": reading.copy}

    def saved(self) -> dict[str, str]:
        names = self.saves, "weight" if "x" in self.needs or isinstance(self.layer, Conv) else None
        return {name: name for name in names if name is not None}

    def backward(self, key: Tensor, grad: Tensor, x: Any = None, dropped: Any = None, weight: Any = None) -> Tensors:
        if "x" not in self.needs and "weight" not in self.needs:
            grads = {}
        elif self.method is Method.LIBRARY:
            grads = self._by_library(key, grad, x, dropped, weight)
        else:
            grads, operands = self._empty_operand_grads(grad, x, weight), (grad, dense(x, self.drop.order), weight)
            kernels = self.method.kernels()
            kernels.dropout_layer_backward(self.drop, self.layer, key, operands, grads["x"], grads["weight"])
        return grads | {"bias": self.layer.grad_bias(grad) if "bias" in self.needs else None}

    def _by_library(self, key: Tensor, grad: Tensor, x: Any, dropped: Any, weight: Any) -> Tensors:
        drop, layer, grads = self.drop, self.layer, {}
        slope_source = dropped if x is None else x
        x_shape, weight_shape = layer.operand_shapes(grad, slope_source, weight)

        def weight_gradient(dropped: Tensor) -> Tensor:
            return conform(layer.grad_weight(grad, dropped, weight), weight_shape, self.weight_order, grad.dtype)

        redraws = "weight" in self.needs and dropped is None
        if "weight" in self.needs and not redraws:  # first, so that the dropped tensor is freed before x's gradient
            grads["weight"] = weight_gradient(dropped)
        if "x" in self.needs:
            through = layer.grad_input(grad, weight, x_shape, drop.order)
            if redraws:
                grads["x"], dropped = elementwise.both(drop, key, through, x)
            else:
                grads["x"] = elementwise.backward(drop, key, through, self.input_dtype, x=slope_source)
        elif redraws:
            dropped = elementwise.forward(drop, key, x, grad.dtype)
        if redraws:
            grads["weight"] = weight_gradient(dropped)
        return grads

    def differentiable_backward(
        self, key: Tensor, grad: Tensor, second: Tensors, x: Any = None, dropped: Any = None, weight: Any = None
    ) -> Tensors:
        drop, layer, slope_source = self.drop, self.layer, dropped if x is None else x
        grads = {"bias": layer.grad_bias(grad)} if "bias" in self.needs else {}
        if "x" in self.needs:
            through = layer.grad_input(grad, weight, layer.operand_shapes(grad, slope_source, weight)[0], drop.order)
            through = through + second["dropped"] if "dropped" in second else through
            grads["x"] = dropout.gradient_through(drop, key, through, slope_source, self.input_dtype)
        if "weight" in self.needs:
            if dropped is None:
                activated = reference.activate(x.to(torch.promote_types(x.dtype, grad.dtype)), drop.activation)
                dropped = dropout.same_mask(drop, key, activated).to(grad.dtype)
            grads["weight"] = layer.grad_weight(grad, dropped, weight)
        return grads

    def empty_results(self, x: Tensor, weight: Tensor, bias: Operand, shared: Operand = None) -> Tensors:
        out = empty(x, self.layer.output_shape(x, weight), weight.dtype, self.output_order)
        return {"out": out, "dropped": empty(x, x.shape, weight.dtype, self.drop.order)}

    def empty_grads(self, grad: Tensor, x: Any = None, dropped: Any = None, weight: Any = None) -> Tensors:
        grads = {} if self.needs == ("bias",) else self._empty_operand_grads(grad, dropped if x is None else x, weight)
        return grads | {"bias": empty(grad, (grad.shape[self.layer.channel_dim(grad)],), grad.dtype)}

    def _empty_operand_grads(self, grad: Tensor, x: Any, weight: Any) -> Tensors:
        x_shape, weight_shape = self.layer.operand_shapes(grad, x, weight)
        return {
            "x": empty(grad, x_shape, self.input_dtype, self.drop.order) if "x" in self.needs else None,
            "weight": empty(grad, weight_shape, grad.dtype, self.weight_order) if "weight" in self.needs else None,
        }


def _beside_torch(x: Tensor, layer: Layer, drop: Drop, casts: Casts) -> Plan:
    """A dropout, and then torch's own layer, which saves the dropped tensor."""
    has_kernel = drop.backend not in rule.UNFUSED and not fusable.pays(x, drop.shared_dims)
    if has_kernel and rule.converts(x.dtype, casts.dtype):
        needs = needs_of(x=x)
        slope_from = None if drop.activation is None else "x" if saving.stock_saves_input(drop, x) else "out"
        # A downcast may underflow, which would lose ReLU's slope.
        dtype = x.dtype if slope_from == "out" and needs else casts.dtype
        dropped = bind(dropout.Dropout(drop, needs, x.dtype, dtype, slope_from), x)
    else:
        dtype = torch.promote_types(x.dtype, casts.dtype)

        def dropped(key: Operand, p: float, x: Tensor) -> Tensor:
            return run(dropout.plan_checked, key, p, (cast(x, dtype), None, None), (drop, False))

    def plan(key: Operand, p: float, x: Tensor, weight: Tensor, bias: Operand) -> Tensor:
        return layer.apply(cast(dropped(key, p, x), casts.dtype), weight, bias)

    return with_cast_parameters(plan, casts.for_torch)


def plan(key: Operand, x: Tensor, weight: Tensor, bias: Operand, layer: Layer, drop: Drop, casts: Casts) -> Plan:
    backend, dtype = rule.backend_for(drop, key, x, weight, bias), casts.dtype
    if backend in rule.UNFUSED:
        return _beside_torch(x, layer, drop.over((), backend), casts)
    drop, needs = drop.over(memory_order(x), backend), needs_of(x=x, weight=weight, bias=bias)
    if rule.needs_torch_products(x):
        return _beside_torch(x, layer, drop, casts)
    is_conv, output_order = isinstance(layer, Conv), layer.output_order(x, weight)
    if (
        not rule.converts(x.dtype, dtype)
        or (bias is not None and bias.shape != weight.shape[:1])
        or output_order == (0, 2, 3, 4, 1)  # torch keeps this layout on some of its backends only
    ):
        return _beside_torch(x, layer, drop, casts)

    if x.is_cuda and fusable.pays(x, drop.shared_dims):  # before the rule, which may wait for a kernel's check
        return _beside_torch(x, layer, drop, casts)
    method, saves_input = rule.before(drop, layer, x, weight, dtype), saving.stock_saves_input(drop, x)
    can_save_dropped = not saves_input and (drop.activation is None or x.dtype is dtype or "x" not in needs)
    adds_bias = method is Method.LIBRARY and bias is not None and rule.adds_bias_alone(layer, x, weight)
    # One node saves the host's time on a narrow layer, and after GELU or SiLU it saves one tensor instead of two.
    # Torch's Linear has the better way with rows that lie out of order.
    rows_in_order = is_conv or x.dim() < 3 or drop.order == tuple(range(x.dim()))
    one_node_pays = rule.is_narrow(layer, weight) or (saves_input and "x" in needs and "weight" in needs)
    pays = method is not Method.LIBRARY or (rows_in_order and one_node_pays) or (adds_bias and can_save_dropped)
    # The node casts the weight at each call, where autocast would cast it once for all of them.
    recasts = casts.is_cached and 4 * example_size(weight.numel()) > example_size(x.numel())
    if (
        not pays
        or (recasts and method in (Method.LIBRARY, Method.NARROW))
        or (method not in (Method.SKIP, Method.SKIP_CONV) and fusable.pays(x, drop.shared_dims))
    ):
        return _beside_torch(x, layer, drop, casts)

    if not needs or not (is_conv or "weight" in needs or ("x" in needs and drop.activation is not None)):
        saves = None
    else:
        saves = "dropped" if method is Method.LIBRARY and can_save_dropped and not casts.shares_input else "x"
    weight_order = memory_order(weight) if is_conv else (0, 1)
    copies = ("x",) if saves == "x" and not saves_input else ()
    op = DropoutLayer(drop, needs, layer, method, saves, x.dtype, output_order, weight_order, adds_bias, copies=copies)
    shares = "x" if casts.shares_input else None
    if casts.for_kernels is None:
        return saving.bind_saving(op, x, weight, bias, shares=shares)
    return with_cast_parameters(at_first_call(partial(saving.bind_saving, op, shares=shares)), casts.for_kernels)
