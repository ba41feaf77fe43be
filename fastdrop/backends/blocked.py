"""A narrow Linear after an elementwise dropout on a CPU, a block of rows at a time.

The dropped block stays in cache between the elementwise pass and torch's GEMM, and no temporary is as large as x.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import native
from fastdrop.backends.library import Linear, rows
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.op import Operand, Operands

BLOCK = 2**19  # elements
_ALIGNMENT = 256  # of the kernel's first position


def _blocks(
    like: Tensor, weight_shape: Sequence[int], *tensors: Tensor
) -> Iterator[tuple[int, Tensor, tuple[Tensor, ...]]]:
    """Each block's first position, room for it once dropped, and its rows of each tensor."""
    outputs, width = weight_shape
    unit = _ALIGNMENT // math.gcd(_ALIGNMENT, width)
    count = math.ceil(max(BLOCK // width, 4 * outputs) / unit) * unit  # enough rows to pay for packing the weight
    room = like.new_empty((min(count, tensors[0].numel() // width), width))
    for index, parts in enumerate(zip(*(rows(tensor).split(count) for tensor in tensors), strict=True)):
        yield index * count * width, room[: len(parts[0])], parts


def dropout_layer(drop: Drop, _: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    drop = drop._replace(order=(0, 1))
    for first, dropped, (part, result) in _blocks(weight, weight.shape, x, out):
        native.elementwise(drop, key, native.Operands(part, out=dropped), first)
        if bias is None:
            torch.mm(dropped, weight.t(), out=result)
        else:
            torch.addmm(bias, dropped, weight.t(), out=result)


def dropout_layer_backward(
    drop: Drop, linear: Linear, key: Tensor, operands: Operands, grad_x: Any, grad_weight: Operand
) -> None:
    (grad, x, weight), drop = operands, drop._replace(order=(0, 1))
    shape = linear.operand_shapes(grad, x, weight)[1]
    total = grad.new_zeros(shape, dtype=torch.promote_types(grad.dtype, torch.float32))
    x = grad_x if x is None else x  # whose values then do not count
    for first, block, (part, incoming, result) in _blocks(grad, shape, x, grad, x if grad_x is None else grad_x):
        # The kernel reads each element of the block before it writes the dropped input there.
        dropped = None if grad_weight is None else block
        through, target = (None, None) if grad_x is None else (torch.mm(incoming, weight, out=block), result)
        native.elementwise(drop, key, native.Operands(part, grad=through, out=dropped, grad_x=target), first)
        if dropped is not None:
            total += incoming.t() @ dropped
    if grad_weight is not None:
        grad_weight.copy_(total)
