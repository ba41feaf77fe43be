"""base + scale * linear(linear(dropout(x), down), up, up_bias), where base is a residual or a frozen Linear of x.

A frozen Linear runs inside the node. Nobody else sees its output or its input gradient, so the branch adds into both.
"""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.backends import narrow, reference, rule, triton
from fastdrop.backends.branch import Branch, by_torch
from fastdrop.backends.library import Linear, rows
from fastdrop.ops import checks, linear
from fastdrop.ops.casting import autocast_dtype, cast
from fastdrop.ops.keeping import Keep, can_share, deciding_late, snapshot
from fastdrop.runtime import private
from fastdrop.runtime.drop import Backend, Dims, Drop
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.op import Grads, Op, Operand, named, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.private import surely
from fastdrop.runtime.recorder import conform, contiguous, empty, is_recording

UNMASKED_FROM = 2**18  # elements on a CPU; with no mask to fuse, fewer gain too little from a backward of ours


def _sum_into(own: Any, like: Tensor, shape: Dims, dtype: torch.dtype) -> Any:
    """Where a sum with a temporary of ours goes. Outside a program, a GPU's tiles are timed on the real operands."""
    in_place = own is not None and own.dtype is dtype and (is_recording(own) or not own.is_cuda)
    return own if in_place else empty(like, shape, dtype)


@named
@dataclass
class Lora(Op):
    """Its inputs are x, down, up, the residual, up's bias times the scale, and the frozen Linear's weight and bias."""

    scale: float
    wide: torch.dtype
    thin: torch.dtype
    keep: Keep

    residual: ClassVar[int | None] = 3

    def _kernels(self, device: torch.device) -> tuple[Any, Branch]:
        kernels = narrow if device.type == "cpu" and self.drop.backend is Backend.NATIVE else triton.kernels("lora")
        return kernels, Branch(self.drop, self.scale, self.wide, self.thin)

    def forward(self, key: Tensor, x: Tensor, down: Tensor, up: Tensor, *others: Any) -> list[Tensor]:
        residual, up_bias, weight, bias = others
        shape, dtype = (*x.shape[:-1], up.shape[0]), self.wide if residual is None else residual.dtype
        low_shape = x.numel() // x.shape[-1], down.shape[0]
        if self.drop.backend is Backend.SHAPES:
            return [empty(x, shape, dtype), empty(x, low_shape, self.thin), *snapshot(self.drop, self.keep, x)]
        source = contiguous(x)
        own = None if weight is None else conform(Linear().forward(source, weight, bias), shape, self.drop.order, dtype)
        out, (kernels, branch) = _sum_into(own, x, shape, dtype), self._kernels(x.device)
        added = contiguous(residual if own is None else own)
        if self.drop.p:
            low = empty(x, low_shape, self.thin)
            kernels.lora(branch, key, (source, *map(contiguous, (down, up, up_bias)), added), low, out)
        else:
            low = by_torch(branch, (source, down, up, added), out)
        return [out, low, *snapshot(self.drop, self.keep, x)]

    def kept(self) -> Dims:
        for_x, for_down, for_up = self.needs[:3]
        x = -1 if self.keep is Keep.NOTHING else 0 if self.keep is Keep.INPUT else 9
        return x, 1 if for_x else -1, 2 if for_x or for_down else -1, 5 if for_x else -1, 8 if for_up else -1

    def backward(self, key: Tensor, grads: Sequence[Any], *kept: Any) -> Grads:
        if self.drop.backend is Backend.REFERENCE:
            grad_x, grad_down, grad_up, grad_bias = self._by_reference(key, grads, *kept)
        else:
            grad_x, grad_down, grad_up, grad_bias = self._by_kernels(key, contiguous(grads[0]), *kept)
        return grad_x, grad_down, grad_up, grads[0] if self.needs[3] else None, grad_bias, None, None

    def _by_kernels(self, key: Tensor, grad: Tensor, x: Any, down: Any, up: Any, weight: Any, low: Any) -> Grads:
        (for_x, for_down, for_up, _, for_bias), source, thin = self.needs[:5], self.wide, self.thin
        shape, outputs = (*grad.shape[:-1], down.shape[1]) if for_x else (), grad.shape[-1]
        grad_down = empty(grad, (up.shape[1], x.shape[-1]), thin) if for_down else None
        grad_up = empty(grad, (outputs, low.shape[1]), thin) if for_up else None
        grad_bias = empty(grad, (outputs,), thin) if for_bias else None
        if self.drop.backend is Backend.SHAPES:
            return empty(grad, shape, source) if for_x else None, grad_down, grad_up, grad_bias
        (kernels, branch), (x, down, up, low) = self._kernels(grad.device), map(contiguous, (x, down, up, low))
        grad_low = empty(grad, (grad.numel() // outputs, up.shape[1]), thin) if for_x or for_down else None
        kernels.lora_up_backward(branch, key, (grad, low, up), (grad_low, grad_up, grad_bias))
        own = None if weight is None else Linear().grad_input(grad, weight, shape, self.drop.order)
        grad_x = _sum_into(own, grad, shape, source) if for_x else None
        if grad_low is not None:
            kernels.lora_down_backward(branch, key, (grad_low, x, down), (grad_x, grad_down), own)
        return grad_x, grad_down, grad_up, grad_bias

    def _by_reference(self, key: Tensor, grads: Sequence[Any], *kept: Any) -> Grads:
        """The second and third gradients are those of low and of the kept clone of x."""
        (x, down, up, weight, low), grad, (through_low, through_x) = kept, grads[0], (*grads, None, None)[1:3]
        for_x, for_down, for_up, _, for_bias = self.needs[:5]
        source, thin = self.wide, self.thin
        incoming, grad_x, grad_down = rows(grad).to(thin), None, None
        if for_x or for_down:
            grad_low = incoming @ up
            grad_low = (grad_low if through_low is None else grad_low + through_low) * self.scale
        if for_x:
            through = (grad_low @ down).reshape(*grad.shape[:-1], -1)
            grad_x = reference.elementwise_backward(self.drop, key, through, None, None, source)
            grad_x = grad_x if weight is None else grad_x + grad @ weight
            grad_x = grad_x if through_x is None else grad_x + through_x
        if for_down:
            grad_down = grad_low.t() @ rows(reference.elementwise(self.drop, key, x, None, None, thin))
        grad_up = incoming.t() @ low if for_up else None
        return grad_x, grad_down, grad_up, incoming.sum(0) if for_bias else None


def _check(x: Tensor, down: Tensor, up: Tensor, residual: Operand, scale: Any) -> None:
    checks.droppable(x)
    for name, value in (("down", down), ("up", up)):
        checks.tensor(name, value, x)
        if not (value.is_floating_point() or value.is_complex()):
            raise TypeError(f"{name} must have a floating-point dtype, not {value.dtype}")
    if down.dim() != 2 or x.dim() == 0 or x.size(-1) != down.shape[1]:
        raise ValueError(f"down must be [rank, x.shape[-1]], not {tuple(down.shape)} for x {tuple(x.shape)}")
    if up.dim() != 2 or up.shape[1] != down.shape[0]:
        raise ValueError(f"up must be [outputs, rank], not {tuple(up.shape)} for down {tuple(down.shape)}")
    if up.dtype != down.dtype and autocast_dtype(x, down) is None:
        raise TypeError(f"up has dtype {up.dtype}, but down has {down.dtype}")
    if not isinstance(scale, (float, numbers.Real, Tensor)):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if residual is not None:
        checks.residual(residual, x, up.shape[0])


def _in_steps(scale: Any, p: float, dtype: torch.dtype) -> Plan:
    """Only the dropout and the first Linear are fused. With p=0 these are PEFT's own operations."""
    scales_low = p > 0 and not isinstance(scale, Tensor)

    def plan(key: Operand, x: Tensor, down: Tensor, up: Tensor, *others: Any) -> Tensor:
        residual, up_bias, weight, bias = others
        base = residual if weight is None else F.linear(x, weight, bias)
        if p == 0 and x.dtype is down.dtype:  # a second plan would make a small call slower than torch's
            low = F.linear(x, down)
        else:
            chosen = down.dtype if down.is_floating_point() else None
            low = run(linear.plan_before, (key, x, down, None), (chosen, p, True))
        out = F.linear(low * scale, up) if scales_low and up_bias is None else F.linear(low, up, up_bias) * scale
        return cast(out if base is None else base + out, dtype)

    return plan


def _has_kernels(drop: Drop, x: Tensor, down: Tensor, wide: torch.dtype, thin: torch.dtype) -> bool:
    if x.is_cpu and drop.backend is Backend.NATIVE:
        return rule.cpu_multiplies(down.shape[0], thin) and (drop.p > 0 or surely(x.numel() >= UNMASKED_FROM))
    pays = forced() is Backend.TRITON or (wide.itemsize == 2 and x.shape[-1] % 8 == 0)
    return pays and rule.has_lora_kernels(x, down, wide, thin)


def _keep(x: Tensor) -> Keep:
    if is_dynamo_compiling():
        return Keep.INPUT if private.is_made_in_graph(x) else Keep.COPY
    return Keep.LAZY if can_share(x) else Keep.COPY


def _around_base(scale: Any, p: float) -> Plan:
    """The base layer as a node of its own."""

    def steps(key: Operand, x: Tensor, down: Tensor, up: Tensor, *others: Any) -> Tensor:
        _, up_bias, weight, bias = others
        return run(plan, (key, x, down, up, F.linear(x, weight, bias), up_bias, None, None), (scale, p, True))

    return steps


def plan(key: Operand, x: Tensor, down: Tensor, up: Tensor, *rest: Any) -> Plan:
    """`rest` is a residual, up's bias, a base layer's weight and bias, and then scale, p and training."""
    residual, up_bias, weight, bias, scale, p, training = rest
    drop = checks.options(key, x, p, training)
    _check(x, down, up, residual, scale)
    automatic, adapter, source = autocast_dtype(x, down), down.dtype, x.dtype
    wide, thin = automatic or source, automatic or adapter
    dtype = wide if residual is None else torch.promote_types(wide, residual.dtype)
    in_steps = _in_steps(scale, drop.p, dtype)
    if not training or isinstance(scale, Tensor):
        return in_steps

    backend, needs = rule.backend_for(drop, key, x, down, up, *rest[:4]), needs_of(x, down, up, *rest[:4])
    drop = drop.over(tuple(range(x.dim())), backend)
    is_empty = not surely(x.numel() > 0) or up.numel() == 0
    if backend in rule.UNFUSED or is_empty or not _has_kernels(drop, x, down, wide, thin):
        return in_steps
    if not x.is_contiguous() or not (residual is None or (residual.is_contiguous() and residual.dtype is dtype)):
        return in_steps
    # The kernels take one dtype throughout, or a 16-bit one with float32 for some of the operands.
    allowed = (wide, torch.float32) if wide.itemsize == 2 else (wide,)
    is_uniform = up.dtype is adapter and (up_bias is None or up_bias.dtype is adapter)
    if not is_uniform or any(other not in allowed for other in (source, adapter, dtype)) or wide not in (thin, dtype):
        return in_steps
    # The bias's gradient is summed beside up's, and the bias is scaled first, which at p=0 would change the bits.
    if (needs[4] and not needs[2]) or (up_bias is not None and drop.p == 0):
        return in_steps
    if weight is not None:
        fits = weight.shape == (up.shape[0], x.shape[-1]) and (bias is None or bias.shape == weight.shape[:1])
        casts = [t.dtype for t in (weight, bias) if t is not None and t.dtype is not wide]
        if needs[5] or needs[6] or not fits or (casts and (automatic is None or torch.float64 in casts)):
            return _around_base(scale, drop.p)

    # This casts the adapter at each call, where autocast would keep one cast of it for all of them. So the cast
    # must be no larger than the mask that it does not keep. A compiler shares casts itself.
    recasts = adapter is not thin and (needs[1] or needs[2]) and forced() is None and not is_dynamo_compiling()
    if recasts and 2 * (down.numel() + up.numel()) > x.numel():
        return in_steps

    factor = float(scale)
    # Under autocast the op is given a cast of x, which is ours to keep, and is all that PEFT would keep.
    may_keep_x = source is not wide or (drop.p == 0 and source is adapter is thin)
    fixed = Keep.NOTHING if not needs[1] else Keep.INPUT if may_keep_x else None
    node = deciding_late(
        _keep if fixed is None else lambda x: fixed,
        lambda keep: Lora(drop, needs, factor, wide, thin, keep),
    )
    if drop.p > 0 and source is wide and adapter is thin and up_bias is None and (weight is None or not casts):
        return node

    def prepared(key: Operand, x: Tensor, down: Tensor, up: Tensor, *others: Any) -> Tensor:
        residual, up_bias, *base = others
        if drop.p == 0:  # a node that is given no key draws one
            key = x.new_empty(1, dtype=torch.int64)
        base = [tensor if tensor is None else cast(tensor, wide) for tensor in base]
        up_bias = up_bias if up_bias is None else cast(up_bias * factor, thin)
        return node(key, cast(x, wide), cast(down, thin), cast(up, thin), residual, up_bias, *base)

    return prepared
