"""dropout(activation(x + bias)) + residual."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import elementwise, reference, rule
from fastdrop.ops import checks, fusable
from fastdrop.ops.casting import cast
from fastdrop.ops.saving import stock_saves_input
from fastdrop.runtime import door, private, traced
from fastdrop.runtime.drop import DTYPES, Backend, Dims, Drop, memory_order, strides_in
from fastdrop.runtime.key import own_key
from fastdrop.runtime.library import sum_to_dim
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Op, Operand, Tensors, needs_of
from fastdrop.runtime.operands import Elementwise
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.recorder import empty


@traced.register
@dataclass
class Dropout(Op):
    input_dtype: torch.dtype
    output_dtype: torch.dtype
    # Where backward reads the activation's slope. ReLU's shows in "out" too, and in "dropped", a second output.
    slope_from: str | None = None
    sums_bias: bool = False  # whether backward's pass also sums the bias's gradient
    in_place: bool = False

    def forward(self, key: Tensor, x: Tensor, residual: Operand = None, bias: Operand = None) -> Tensors:
        if self.in_place:
            elementwise.launch(self.drop, key, Elementwise(x, out=x))
            return {"out": x}
        if self.slope_from == "dropped":
            return dict(zip(("out", "dropped"), elementwise.relu_twice(self.drop, key, x), strict=True))
        return {"out": elementwise.forward(self.drop, key, x, self.output_dtype, bias=bias, residual=residual)}

    def saved(self) -> dict[str, str]:
        return {} if self.slope_from is None else {"x": self.slope_from, "bias": "bias"}

    def backward(self, key: Tensor, grad: Tensor, x: Operand = None, bias: Operand = None) -> Tensors:
        if self.needs in ((), ("residual",)):
            return {}
        drop, dtype, reuses = self.drop, self.input_dtype, "residual" not in self.needs
        if self.sums_bias and "bias" in self.needs:
            grad_x, grad_bias = elementwise.backward_with_sum(drop, key, grad, dtype, x=x, bias=bias, reuses=reuses)
            return {"x": grad_x, "bias": grad_bias}
        grad_x = elementwise.backward(drop, key, grad, dtype, x=x, bias=bias, reuses=reuses)
        return {"x": grad_x, "bias": sum_to_dim(grad_x, drop.bias_dim) if "bias" in self.needs else None}

    def differentiable_backward(
        self, key: Tensor, grad: Tensor, second: Tensors, x: Operand = None, bias: Operand = None
    ) -> Tensors:
        x = x if x is None else reference.add_bias(x, bias, self.drop.bias_dim)
        grad_x = gradient_through(self.drop, key, grad, x, self.input_dtype)
        return {"x": grad_x, "bias": sum_to_dim(grad_x, self.drop.bias_dim) if "bias" in self.needs else None}

    def empty_results(self, x: Tensor, residual: Operand = None, bias: Operand = None) -> Tensors:
        return {name: empty(x, x.shape, self.output_dtype, self.drop.order) for name in self.results()}

    def empty_grads(self, grad: Tensor, x: Operand = None, bias: Operand = None) -> Tensors:
        dtype, channels = self.input_dtype, grad.shape[self.drop.bias_dim :][:1]
        return {"x": empty(grad, grad.shape, dtype, self.drop.order), "bias": empty(grad, channels, dtype)}


def _plan_same_mask(key: Tensor, p: float, x: Tensor, drop: Drop) -> Plan:
    drop = drop._replace(p=p)
    if private.is_transformed() or private.is_exporting() or not private.is_plain(x) or x.dtype not in DTYPES:
        return lambda key, p, x: reference.elementwise(drop._replace(p=p), key, x, None, None, x.dtype)
    return bind(Dropout(drop, needs_of(x=x), x.dtype, x.dtype), x)


def same_mask(drop: Drop, key: Tensor, x: Tensor) -> Tensor:
    """Applies an op's mask and scale to a tensor of any layout, differentiably."""
    return run(_plan_same_mask, key, drop.p, (x,), (drop._replace(p=0.0, activation=None),)) if drop.p else x


def gradient_through(drop: Drop, key: Tensor, grad: Tensor, x: Operand, dtype: torch.dtype) -> Tensor:
    """The gradient of dropout(activation(x)), differentiably. Only an activation needs to see x."""
    grad = grad if grad.dtype is dtype else grad.to(torch.promote_types(grad.dtype, dtype))
    if drop.activation is not None and x is not None:
        grad = reference.activate_backward(grad, cast(x, grad.dtype), drop.activation)
    return cast(same_mask(drop, key, grad), dtype)


def without_dropout(x: Tensor, activation: str | None, residual: Operand = None) -> Tensor:
    x = reference.activate(x, activation)
    return x if residual is None else x + residual


def stock(x: Tensor, p: float, shared_dims: Dims, inplace: bool = False) -> Tensor:
    if not shared_dims:
        return F.dropout(x, p, True, inplace)
    noise = F.dropout(x.new_ones([1 if dim in shared_dims else size for dim, size in enumerate(x.shape)]), p)
    return x.mul_(noise) if inplace else x * noise


def _in_torch_ops(drop: Drop, dtype: torch.dtype) -> Plan:
    """With torch's own mask, with the reference, or else for Inductor to fuse."""

    def plan(key: Operand, p: float, x: Tensor, residual: Operand = None, bias: Operand = None) -> Tensor:
        if drop.backend is Backend.REFERENCE:
            return reference.elementwise(drop._replace(p=p), own_key(key, x.device), x, bias, residual, dtype)
        x = reference.activate(reference.add_bias(x, bias, drop.bias_dim), drop.activation)
        if drop.backend is Backend.STOCK:
            x = stock(x, p, drop.shared_dims)
        else:
            x = fusable.dropout(x, own_key(key, x.device), p, drop.shared_dims, drop.order)
        return x if residual is None else x + residual

    return plan


def plan_checked(key: Operand, p: float, x: Tensor, residual: Operand, bias: Operand, drop: Drop, is_own: bool) -> Plan:
    """`is_own` says that nobody else can change x and the bias, as must hold of any bias."""
    backend = rule.backend_for(drop, key, x, residual, bias)
    input_dtype = x.dtype
    output_dtype = input_dtype if residual is None else torch.promote_types(input_dtype, residual.dtype)
    drop = drop.over(() if backend is Backend.STOCK else memory_order(x), backend)
    if backend in rule.UNFUSED or fusable.pays(x, drop.shared_dims):
        checks.droppable(x)
        return _in_torch_ops(drop, output_dtype)
    if not rule.converts(input_dtype, output_dtype):
        return lambda key, p, x, residual, bias=None: run(
            plan_checked, key, p, (x.to(output_dtype), residual, bias), (drop, True)
        )

    needs = needs_of(x=x, residual=residual, bias=bias)
    reads_slope = drop.activation is not None and ("x" in needs or "bias" in needs)
    if reads_slope and not (is_own or stock_saves_input(drop, x)):
        alone = bind(Dropout(drop, ("x",), input_dtype, input_dtype, "dropped"), x)
        return alone if residual is None else lambda key, p, x, residual, bias=None: alone(key, p, x) + residual
    sums_bias = "bias" in needs and rule.sums_bias(drop, x, x.shape, input_dtype)
    op = Dropout(drop, needs, input_dtype, output_dtype, "x" if reads_slope else None, sums_bias)
    return bind(op, x, residual, bias)


def plan(key: Operand, p: float, x: Tensor, residual: Operand, activation: str | None, shared_dims: Dims) -> Plan:
    drop = checks.options(key, p, x, activation, shared_dims)
    if residual is not None:
        checks.residual(residual, x)
    if p == 0:
        return lambda key, p, x, residual: without_dropout(x, activation, residual)
    return plan_checked(key, p, x, residual, None, drop, False)


def plan_in_place(
    key: Operand, p: float, x: Tensor, residual: Operand, activation: str | None, shared_dims: Dims
) -> Plan:
    drop = checks.options(key, p, x, activation, shared_dims)
    if residual is not None:
        checks.residual(residual, x)
    if activation is None and residual is None:
        if p == 0 or private.is_known(x.numel() == 0):  # as in torch, an empty x does not count as changed
            return lambda key, p, x, residual: x
        backend = rule.backend_for(drop, key, x)
        if backend is Backend.STOCK:
            checks.droppable(x)
            return lambda key, p, x, residual: stock(x, p, drop.shared_dims, inplace=True)
        order = memory_order(x)
        if backend is not Backend.REFERENCE and not private.is_traced() and x.stride() == strides_in(order, x.shape):
            return bind(Dropout(drop.over(order, backend), needs_of(x=x), x.dtype, x.dtype, in_place=True), x)

    def through_a_copy(key: Operand, p: float, x: Tensor, residual: Operand) -> Tensor:
        source = x if activation is None else x.clone()  # its backward needs what is about to be overwritten
        if p == 0:
            return x.copy_(without_dropout(source, activation, residual))
        return x.copy_(run(plan_checked, key, p, (source, residual, None), (drop, True)))

    return through_a_copy


_PARAMETERS = "x, Tensor? residual, str? activation, int[] shared_dims"
call = door.define("dropout", plan, f"Tensor {_PARAMETERS}")
call_in_place = door.define("dropout_", plan_in_place, f"Tensor(a!) {_PARAMETERS}", "Tensor(a!)")
