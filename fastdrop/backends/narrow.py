"""A narrow Linear after an elementwise dropout, and a LoRA branch, on the CPU kernel that csrc/narrow.h describes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdrop.backends import native
from fastdrop.runtime.drop import ACTIVATIONS, DTYPES, Drop, scale, threshold
from fastdrop.runtime.extension import C
from fastdrop.runtime.library import Linear
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.operands import Branch
from fastdrop.runtime.recorder import contiguous, issue

_NO_DROP = Drop(0.0)


class _Pass(NamedTuple):
    """The weights are [rank, columns]. All else is contiguous."""

    wide: Any = None
    weight: Any = None
    low: Any = None
    bias: Any = None
    added: Any = None
    low_out: Any = None
    wide_out: Any = None
    grad_weight: Any = None
    grad_bias: Any = None
    copy: Any = None

    def run(self, drop: Drop, key: Tensor, dtype: torch.dtype, factor: float = 1.0) -> None:
        """`dtype` is that of the products' operands."""
        weights = self.weight, self.grad_weight
        rank, columns = (self.grad_weight if self.weight is None else self.weight).shape
        job = C.NarrowJob(
            ((self.wide_out if self.wide is None else self.wide).numel() // columns, columns, rank),
            (DTYPES.index(dtype), ACTIVATIONS.index(drop.activation)),
            threshold(drop.p),
            scale(drop.p) * factor,
            [0 if operand is None else DTYPES.index(operand.dtype) for operand in self],
            *[(0, 0) if weight is None else weight.stride() for weight in weights],
        )
        issue(C.narrow[native.instruction_set()](job), key, self)


def _transposed(weight: Operand) -> Operand:
    return None if weight is None else weight.t()


def dropout_layer(
    drop: Drop, _: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, out: Tensor, copy: Operand = None
) -> None:
    _Pass(x, weight, bias=bias, low_out=out, copy=copy).run(drop, key, out.dtype)


def dropout_layer_backward(
    drop: Drop, _: Linear, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    _Pass(x, weight, contiguous(grad), wide_out=grad_x, grad_weight=grad_weight).run(drop, key, grad.dtype)


def lora(branch: Branch, key: Tensor, operands: Operands, low: Tensor, out: Tensor, copy: Operand = None) -> None:
    x, down, up, bias, added = operands
    _Pass(x, down, low_out=low, copy=copy).run(branch.drop, key, branch.adapter_dtype, branch.scale)
    _Pass(None, up.t(), low, bias, added, wide_out=out).run(_NO_DROP, key, branch.adapter_dtype)


def lora_up_backward(branch: Branch, key: Tensor, operands: Operands, results: Operands) -> None:
    (grad, low, up), (grad_low, grad_up, grad_bias) = operands, results
    if grad_low is not None or grad_up is not None:
        gradients = {"low_out": grad_low, "grad_weight": _transposed(grad_up), "grad_bias": grad_bias}
        _Pass(grad, _transposed(up), low, **gradients).run(_NO_DROP, key, branch.adapter_dtype)


def lora_down_backward(branch: Branch, key: Tensor, operands: Operands, results: Operands, added: Operand) -> None:
    (grad_low, x, down), (grad_x, grad_down) = operands, results
    gradients = {"wide_out": grad_x, "grad_weight": grad_down}
    _Pass(x, down, grad_low, added=added, **gradients).run(branch.drop, key, branch.adapter_dtype, branch.scale)
