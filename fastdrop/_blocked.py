"""A narrow Linear after an elementwise dropout on a CPU, a block of rows at a time.

The dropped block stays in cache between the streaming kernel and torch's GEMM, and no temporary is as large as x.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastdrop import _native
from fastdrop._products import Linear, rows
from fastdrop._spec import Drop

BLOCK = 2**19  # elements
_ALIGNMENT = 256  # of the kernel's first position


def _blocks(weight: Tensor, *tensors: Tensor) -> Iterator[tuple[int, Tensor, tuple[Tensor, ...]]]:
    """Each block's first position, room for it once dropped, and its rows of each tensor."""
    outputs, width = weight.shape
    unit = _ALIGNMENT // math.gcd(_ALIGNMENT, width)
    count = math.ceil(max(BLOCK // width, 4 * outputs) / unit) * unit  # enough rows to pay for packing the weight
    room = weight.new_empty((min(count, tensors[0].numel() // width), width))
    for index, parts in enumerate(zip(*(rows(tensor).split(count) for tensor in tensors), strict=True)):
        yield index * count * width, room[: len(parts[0])], parts


def dropout_product(
    drop: Drop, _: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    drop = drop._replace(strides=rows(x).stride())
    for first, dropped, (part, result) in _blocks(weight, x, out):
        _native.stream(drop, key, part, None, None, None, dropped, None, weight.dtype, first)
        if bias is None:
            torch.mm(dropped, weight.t(), out=result)
        else:
            torch.addmm(bias, dropped, weight.t(), out=result)


def dropout_product_grads(
    drop: Drop,
    _: Linear,
    key: Tensor,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    drop = drop._replace(strides=rows(x).stride())
    total = weight.new_zeros(weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32))
    for first, block, (part, incoming, result) in _blocks(weight, x, grad, x if grad_x is None else grad_x):
        grads = (None, None) if grad_x is None else (torch.mm(incoming, weight, out=block), result)
        # The kernel reads each element of the block before it writes the dropped input there.
        dropped = None if grad_weight is None else block
        _native.stream(drop, key, part, None, None, grads[0], dropped, grads[1], weight.dtype, first)
        if dropped is not None:
            total += incoming.t() @ dropped
    if grad_weight is not None:
        grad_weight.copy_(total)


def dropout_product_grad_input(
    drop: Drop, linear: Linear, key: Tensor, grad: Tensor, weight: Tensor, x: Tensor | None, grad_x: Tensor
) -> None:
    # With no activation, the kernel ignores the values of x.
    dropout_product_grads(drop, linear, key, grad, grad_x if x is None else x, weight, grad_x, None)


def dropout_product_grad_weight(
    drop: Drop, linear: Linear, key: Tensor, grad: Tensor, x: Tensor, grad_weight: Tensor
) -> None:
    dropout_product_grads(drop, linear, key, grad, x, grad_weight, None, grad_weight)
