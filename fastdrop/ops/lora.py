"""base + scale * linear(linear(dropout(x), down), up, up_bias), where base is a residual or a frozen Linear of x.

A frozen Linear runs inside the node. Nobody else sees its output or its input gradient, so the branch adds into both.
"""

import numbers
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import branch, rule
from fastdrop.ops import checks, dropout, fusable, linear, saving
from fastdrop.ops.casting import autocast_dtype, cast
from fastdrop.runtime import door, private, traced
from fastdrop.runtime.drop import Dims
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.library import Linear, rows
from fastdrop.runtime.node import at_first_call
from fastdrop.runtime.op import Op, Operand, Tensors, needs_of
from fastdrop.runtime.operands import Branch
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.recorder import conform, contiguous, empty, is_recording

COMPILED_FROM = 2**22  # elements; with fewer, a compiled graph's calls of our ops take the host longer than a GPU gains


def _accumulator(own: Any, like: Tensor, shape: Dims, dtype: torch.dtype) -> Any:
    """Accumulate in place when the buffer is ours, unless tiles may be timed on it, which would add many times."""
    in_place = own is not None and own.dtype is dtype and (is_recording(own) or not own.is_cuda)
    return own if in_place else empty(like, shape, dtype)


@traced.register
@dataclass
class Lora(Op):
    """`low` is scale * linear(dropout(x), down). `up_bias` has the scale in it. `weight` and `bias` are the base's."""

    scale: float
    input_dtype: torch.dtype
    adapter_dtype: torch.dtype

    def _branch(self) -> Branch:
        return Branch(self.drop, self.scale, self.input_dtype, self.adapter_dtype)

    def forward(
        self,
        key: Tensor,
        x: Tensor,
        down: Tensor,
        up: Tensor,
        residual: Operand,
        up_bias: Operand,
        weight: Operand,
        bias: Operand,
        shared: Operand = None,
    ) -> Tensors:
        shape, dtype = (*x.shape[:-1], up.shape[0]), self.input_dtype if residual is None else residual.dtype
        reading, base = saving.read(x, self.drop.order, bool(self.copies), shared), None
        if weight is not None:
            base = conform(Linear().forward(reading.source, weight, bias), shape, self.drop.order, dtype)
        out, added = _accumulator(base, x, shape, dtype), contiguous(residual if base is None else base)
        if self.drop.p:
            low = self._empty_low(x, down)
            operands = reading.source, *map(contiguous, (down, up, up_bias)), added
            branch.kernels(self.drop, x.device).lora(self._branch(), key, operands, low, out, reading.unwritten)
        else:
            reading.write()
            low = branch.by_torch(self._branch(), (reading.source, down, up, added), out)
        return {"out": out, "low": low, "x_copy": reading.copy}

    def saved(self) -> dict[str, str]:
        read_by = {"x": ("down", "up", "weight"), "down": ("x", "up"), "up": ("low",)}  # each gradient
        return {name: name for need in self.needs for name in read_by.get(need, ())}

    def backward(
        self,
        key: Tensor,
        grad: Tensor,
        x: Any = None,
        down: Any = None,
        up: Any = None,
        weight: Any = None,
        low: Any = None,
    ) -> Tensors:
        kernels, grads = branch.kernels(self.drop, grad.device), self._empty_adapter_grads(grad, x, up, low)
        grad, x, down, up, low = map(contiguous, (grad, x, down, up, low))
        grad_low = self._empty_low(grad, up.t()) if "x" in self.needs or "down" in self.needs else None
        kernels.lora_up_backward(self._branch(), key, (grad, low, up), (grad_low, grads["up"], grads["up_bias"]))
        through_base = grad_x = None
        if "x" in self.needs:
            shape = *grad.shape[:-1], down.shape[1]
            through_base = None if weight is None else Linear().grad_input(grad, weight, shape, self.drop.order)
            grad_x = _accumulator(through_base, grad, shape, self.input_dtype)
        if grad_low is not None:
            kernels.lora_down_backward(self._branch(), key, (grad_low, x, down), (grad_x, grads["down"]), through_base)
        return grads | {"x": grad_x}

    def differentiable_backward(
        self,
        key: Tensor,
        grad: Tensor,
        second: Tensors,
        x: Any = None,
        down: Any = None,
        up: Any = None,
        weight: Any = None,
        low: Any = None,
    ) -> Tensors:
        incoming, grads = rows(grad).to(self.adapter_dtype), {}
        if "x" in self.needs or "down" in self.needs:
            grad_low = (incoming @ up + second["low"] if "low" in second else incoming @ up) * self.scale
        if "x" in self.needs:
            through = (grad_low @ down).reshape(*grad.shape[:-1], -1)
            through = dropout.gradient_through(self.drop, key, through, None, self.input_dtype)
            grads["x"] = through if weight is None else through + grad @ weight
        if "down" in self.needs:
            grads["down"] = grad_low.t() @ rows(dropout.same_mask(self.drop, key, x.to(self.adapter_dtype)))
        if "up" in self.needs:
            grads["up"] = incoming.t() @ low
        return grads | {"up_bias": incoming.sum(0) if "up_bias" in self.needs else None}

    def empty_results(self, x: Tensor, down: Tensor, up: Tensor, residual: Operand, *unread: Operand) -> Tensors:
        out = empty(x, (*x.shape[:-1], up.shape[0]), self.input_dtype if residual is None else residual.dtype)
        return {"out": out, "low": self._empty_low(x, down)}

    def empty_grads(self, grad: Tensor, x: Any, down: Any, up: Any, weight: Any, low: Any) -> Tensors:
        grad_x = empty(grad, (*grad.shape[:-1], down.shape[1]), self.input_dtype) if "x" in self.needs else None
        return self._empty_adapter_grads(grad, x, up, low) | {"x": grad_x}

    def _empty_low(self, wide: Tensor, weight: Tensor) -> Tensor:
        """For linear(wide, weight), as rows."""
        return empty(wide, (wide.numel() // weight.shape[1], weight.shape[0]), self.adapter_dtype)

    def _empty_adapter_grads(self, grad: Tensor, x: Any, up: Any, low: Any) -> Tensors:
        outputs, dtype = grad.shape[-1], self.adapter_dtype
        return {
            "down": empty(grad, (up.shape[1], x.shape[-1]), dtype) if "down" in self.needs else None,
            # The bias's gradient is summed beside up's.
            "up": empty(grad, (outputs, low.shape[1]), dtype) if {"up", "up_bias"} & {*self.needs} else None,
            "up_bias": empty(grad, (outputs,), dtype) if "up_bias" in self.needs else None,
        }


def _in_steps(scale: Any, drops: bool, dtype: torch.dtype) -> Plan:
    """Only the dropout and the first Linear are fused. With no dropout these are PEFT's own operations."""
    # A compiler fuses the scale into the sum, where it needs no launch.
    scales_low = drops and isinstance(scale, (float, numbers.Real)) and not private.is_compiling()

    def plan(
        key: Operand, p: float, x: Tensor, down: Tensor, up: Tensor, base: Any, up_bias: Any, weight: Any, bias: Any
    ) -> Tensor:
        base = base if weight is None else F.linear(x, weight, bias)
        if not drops and x.dtype is down.dtype:  # a second plan would make a small call slower than torch's
            low = F.linear(x, down)
        else:
            compute_dtype = down.dtype if down.is_floating_point() else None
            low = linear.call_before(key, p, True, (x, down, None), (compute_dtype, None, ()))
        out = F.linear(low * scale, up) if scales_low and up_bias is None else F.linear(low, up, up_bias) * scale
        return cast(out if base is None else base + out, dtype)

    return plan


def _with_casts(op: Lora) -> Plan:
    """The node, after whatever brings its inputs to its dtypes."""
    bind_to = partial(saving.bind_saving, op, shares="x")
    node, input_dtype, adapter_dtype = at_first_call(bind_to), op.input_dtype, op.adapter_dtype

    def plan(
        key: Operand, p: float, x: Tensor, down: Tensor, up: Tensor, residual: Any, up_bias: Any, weight: Any, bias: Any
    ) -> Tensor:
        if p == 0:  # a node that is given no key draws one
            key = x.new_empty(1, dtype=torch.int64)
        up_bias = up_bias if up_bias is None else cast(up_bias * op.scale, adapter_dtype)
        adapter = cast(down, adapter_dtype), cast(up, adapter_dtype), residual, up_bias
        return node(key, p, cast(x, input_dtype), *adapter, cast(weight, input_dtype), cast(bias, input_dtype))

    return plan


def _is_frozen_linear(x: Tensor, up: Tensor, weight: Tensor, bias: Operand) -> bool:
    """Whether the base layer can run inside the node."""
    dtypes = {autocast_dtype(x, tensor) or tensor.dtype for tensor in (x, weight, bias) if tensor is not None}
    fits = weight.shape == (up.shape[0], x.shape[-1]) and (bias is None or bias.shape == weight.shape[:1])
    return fits and len(dtypes) == 1 and not needs_of(weight=weight, bias=bias)


def plan(
    key: Operand,
    p: float,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    residual: Operand,
    up_bias: Operand,
    weight: Operand,
    bias: Operand,
    scale: Any,
    training: bool,
) -> Plan:
    drop = checks.options(key, p, x)
    checks.lora(x, down, up, residual, scale)
    automatic = autocast_dtype(x, down)
    input_dtype, adapter_dtype = automatic or x.dtype, automatic or down.dtype
    output_dtype = input_dtype if residual is None else torch.promote_types(input_dtype, residual.dtype)
    # The kernels take one dtype throughout, or a 16-bit one with float32 for some of the operands.
    dtypes = (input_dtype, torch.float32) if input_dtype.itemsize == 2 else (input_dtype,)
    inputs = x, down, up, residual, up_bias, weight, bias
    fuses = (
        training
        and isinstance(scale, (float, numbers.Real))
        and (backend := rule.backend_for(drop, key, *inputs)) not in rule.UNFUSED
        and not rule.needs_torch_products(x)
        and x.numel() > 0
        and not (private.example_size(x.numel()) < COMPILED_FROM and fusable.pays(x, ()))
        and up.numel() > 0
        and x.is_contiguous()
        and (residual is None or (residual.is_contiguous() and residual.dtype is output_dtype))
        and all(tensor is None or tensor.dtype is down.dtype for tensor in (up, up_bias))
        and all(dtype in dtypes for dtype in (x.dtype, down.dtype, output_dtype))
        and input_dtype in (adapter_dtype, output_dtype)
        # The bias's gradient is summed beside up's. The bias is scaled first, which at p=0 would change PEFT's bits.
        and (up_bias is None or (p > 0 and needs_of(up=up, up_bias=up_bias) != ("up_bias",)))
        and not _casts_too_much(x, down, up, adapter_dtype)
        and rule.fuses_lora(drop.over((), backend), x, down, input_dtype, adapter_dtype)
    )
    if not fuses:
        return _in_steps(scale, p > 0, output_dtype)
    if weight is not None and not _is_frozen_linear(x, up, weight, bias):
        return lambda key, p, x, down, up, _, up_bias, weight, bias: run(
            plan, key, p, (x, down, up, F.linear(x, weight, bias), up_bias, None, None), (scale, training)
        )
    needs = needs_of(x=x, down=down, up=up, residual=residual, up_bias=up_bias)
    # Under autocast the node is given a cast of x, which is ours. With no dropout and no cast, PEFT saves x itself.
    may_save_x = x.dtype is not input_dtype or (p == 0 and x.dtype is down.dtype is adapter_dtype)
    copies = ("x",) if "down" in needs and not may_save_x else ()
    drop = drop.over(tuple(range(x.dim())), backend)
    op = Lora(drop, needs, float(scale), input_dtype, adapter_dtype, copies=copies)
    if p > 0 and automatic is None and up_bias is None:
        return saving.bind_saving(op, *inputs, shares="x")
    return _with_casts(op)


def _casts_too_much(x: Tensor, down: Tensor, up: Tensor, adapter_dtype: torch.dtype) -> bool:
    """The node casts the adapter at each call, where autocast would keep one cast of it for all of them.

    So that cast must be no larger than the mask that the node does not keep. A compiler shares casts itself.
    """
    if down.dtype is adapter_dtype or not needs_of(down=down, up=up) or forced() or private.is_compiling():
        return False
    return 2 * (down.numel() + up.numel()) > x.numel()


call = door.define(
    "dropout_lora",
    plan,
    "Tensor x, Tensor down, Tensor up, Tensor? residual, Tensor? up_bias, Tensor? weight, Tensor? bias, "
    "float scale, bool training",
)
