"""A convolution that leaves out each sample's dropped channels, on the CPU kernel that csrc/skip.h describes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import elementwise, native
from fastdrop.runtime.drop import ACTIVATIONS, DTYPES, Dims, Drop
from fastdrop.runtime.extension import C
from fastdrop.runtime.library import Conv
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.recorder import dense, issue

_OPERANDS = "x", "weight", "bias", "keep", "sources", "grad", "out", "grad_x", "grad_weight"


def _sources(conv: Conv, x: Tensor, weight: Tensor) -> Tensor:
    """[pixels, taps]: the input pixel under each tap, or -1."""
    pixels = torch.arange(math.prod(x.shape[2:]), dtype=torch.int32, device="cpu").view(x.shape[2:])
    pixels = F.pad(pixels, [pad for pad in reversed(conv.padding) for _ in range(2)], value=-1)
    for axis, (taps, stride, step) in enumerate(zip(weight.shape[2:], conv.stride, conv.dilation, strict=True)):
        pixels = pixels.unfold(axis, step * (taps - 1) + 1, stride)[..., ::step]
    return pixels.reshape(-1, math.prod(weight.shape[2:])).contiguous()


def _order(weight: Tensor) -> Dims:
    """The kernel takes a weight that is contiguous or has its channels last."""
    dims = range(weight.dim())
    return (0, *dims[2:], 1) if weight.movedim(1, -1).is_contiguous() else tuple(dims)


def _run(drop: Drop, conv: Conv, key: Tensor, x: Tensor, weight: Tensor, **others: Operand) -> None:
    """`others` has the bias and `out`, or `grad` and some gradients."""
    keep, sources = elementwise.shared_mask(drop.p, key, x.shape[:2], x.dtype), _sources(conv, x, weight)
    operands: dict[str, Any] = {
        "x": x,
        "weight": dense(weight, _order(weight)),
        "keep": keep,
        "sources": sources,
        **others,
    }
    slabs = math.prod(x.shape[3:]), math.prod(conv.output_shape(x, weight)[3:])
    outermost = *slabs, conv.dilation[0] * (weight.shape[2] - 1) + 1, conv.stride[0]
    x, out = (operands[name].flatten(2) for name in ("x", "out" if "out" in others else "grad"))
    (pixels, taps), channels = sources.shape, x.shape[1]
    job = C.SkipJob(
        (len(x), channels, len(weight), taps, x.shape[2], pixels, int(keep.count_nonzero(1).max()), *outermost),
        (DTYPES.index(x.dtype), ACTIVATIONS.index(drop.activation)),
        (1, channels) if _order(weight)[-1] == 1 else (taps, 1),
        x.mT.stride(),
        out.mT.stride(),
    )
    issue(C.skip[native.instruction_set()](job), key, [operands.get(name) for name in _OPERANDS])


def dropout_layer(drop: Drop, conv: Conv, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    _run(drop, conv, key, x, weight, bias=bias, out=out)


def dropout_layer_backward(
    drop: Drop, conv: Conv, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    grad, sums = grad.flatten(2), dense(grad_weight, _order(weight))  # each is a copy if it lies another way
    _run(drop, conv, key, x, weight, grad=grad, grad_x=grad_x, grad_weight=sums)
    if grad_weight is not None and sums is not grad_weight:
        grad_weight.copy_(sums)
