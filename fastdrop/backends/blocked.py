"""A narrow Linear after an elementwise dropout on a CPU, and LoRA's second one, a block of rows at a time.

The dropped block stays in cache between the elementwise pass and torch's GEMM, and no temporary is as large as x.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import native
from fastdrop.backends.branch import Branch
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


def _dropped(drop: Drop, key: Tensor, part: Tensor, room: Tensor, first: int) -> Tensor:
    """The block as a GEMM takes it."""
    if not drop.p:
        return _cast(part, room)
    native.elementwise(drop, key, native.Operands(part, out=room), first)
    return room


def _cast(part: Tensor, room: Tensor) -> Tensor:
    return part if part.dtype is room.dtype else room.copy_(part)


def _zero_sums(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total += torch.mm(a, b, out=a.new_empty(total.shape))  # with `out`, autocast leaves it alone


def dropout_layer(drop: Drop, _: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    drop = drop._replace(order=(0, 1))
    for first, room, (part, result) in _blocks(weight, weight.shape, x, out):
        dropped = _dropped(drop, key, part, room, first)
        if bias is None:
            torch.mm(dropped, weight.t(), out=result)
        else:
            torch.addmm(bias, dropped, weight.t(), out=result)


def dropout_layer_backward(
    drop: Drop, linear: Linear, key: Tensor, operands: Operands, grad_x: Any, grad_weight: Operand, added: Any = None
) -> None:
    """`added` goes into grad_x, and may be grad_x."""
    (grad, x, weight), drop = operands, drop._replace(order=(0, 1))
    shape = linear.operand_shapes(grad, x, weight)[1]
    total, spare = _zero_sums(grad, shape), None
    x = grad_x if x is None else x  # whose values then do not count
    others = [x if tensor is None else tensor for tensor in (grad_x, added)]
    for first, block, (part, incoming, result, term) in _blocks(grad, shape, x, grad, *others):
        if grad_x is not None and drop.p:
            spare = torch.empty_like(result) if spare is None and added is not None else spare
            through, target = torch.mm(incoming, weight, out=block), result if spare is None else spare[: len(part)]
            # The kernel reads each element of the block before it writes the dropped input there.
            out = None if grad_weight is None else block
            native.elementwise(drop, key, native.Operands(part, grad=through, out=out, grad_x=target), first)
            if added is not None:
                torch.add(term, target, out=result)
        elif grad_x is not None:
            _expand(incoming, weight, None if added is None else term, result, block)
        if grad_weight is not None:
            dropped = block if grad_x is not None and drop.p else _dropped(drop, key, part, block, first)
            _add_product(total, incoming.t(), dropped)
    if grad_weight is not None:
        grad_weight.copy_(total)


def _expand(low: Tensor, weight: Tensor, added: Operand, out: Tensor, room: Tensor) -> None:
    """out = added + low @ weight, with the sum in the wider of the two dtypes."""
    target = out if out.dtype is room.dtype else room
    if added is None:
        torch.mm(low, weight, out=target)
    elif added.itemsize > room.itemsize:
        target = torch.add(added, torch.mm(low, weight, out=room), out=out)
    else:
        torch.addmm(_cast(added, target), low, weight, out=target)
    if target is not out:
        out.copy_(target)


def lora(branch: Branch, key: Tensor, operands: Operands, low: Tensor, out: Tensor) -> None:
    x, down, up, bias, added = operands
    dropout_layer(branch.drop, Linear(), key, x, down.to(branch.thin), None, low)
    up = up.to(branch.thin)
    low *= branch.scale
    if bias is not None:  # as one more rank, it costs no pass and no rounding
        low, up = F.pad(low, (0, 1), value=1), torch.cat([up, bias.to(up.dtype)[:, None]], 1)
    for _, room, (result, part, term) in _blocks(up, up.shape[::-1], out, low, out if added is None else added):
        _expand(part, up.t(), None if added is None else term, result, room)


def lora_up_backward(branch: Branch, key: Tensor, operands: Operands, results: Operands) -> None:
    (grad, low, up), (grad_low, grad_up, grad_bias) = operands, results
    up = up if grad_low is None else up.to(branch.thin)
    thin = [tensor for tensor in (low, grad_low) if tensor is not None] or [grad.new_empty(0, dtype=branch.thin)]
    shape = thin[0].shape[-1], grad.shape[-1]
    total, sums = _zero_sums(thin[0], shape), _zero_sums(thin[0], shape[1:])
    others = [grad if tensor is None else tensor for tensor in (low, grad_low)]
    for _, room, (incoming, part, result) in _blocks(thin[0], shape, grad, *others):
        incoming = _cast(incoming, room)
        if grad_low is not None:
            torch.mm(incoming, up, out=result)
        if grad_up is not None:
            _add_product(total, part.t(), incoming)
        if grad_bias is not None:
            sums += incoming.sum(0, dtype=sums.dtype)
    for result, value in ((grad_up, total.t()), (grad_bias, sums)):
        if result is not None:
            result.copy_(value)


def lora_down_backward(branch: Branch, key: Tensor, operands: Operands, results: Operands, added: Operand) -> None:
    grad_low, x, down = operands
    operands = grad_low.mul_(branch.scale), x, None if down is None else down.to(branch.thin)
    dropout_layer_backward(branch.drop, Linear(), key, operands, results[0], results[1], added)
