"""Layers that skip dropped channels: torch's own, on each group's kept channels. The host must know the key.

A group is the pixels or rows that share a mask. Its kept channels are packed, and padded with zeros to a round number.
A CPU serves float32 and float64 with torch's indexing. A GPU serves one group of a Linear, with a Triton gather.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastdrop.backends import elementwise, reference, triton
from fastdrop.backends.library import Layer, Linear, rows
from fastdrop.runtime.drop import Backend, Drop, memory_order, scale
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.program import Key
from fastdrop.runtime.recorder import empty

# oneDNN works in blocks of 16 channels and compiles kernels for each number of them. cuBLAS needs a multiple of 8,
# and a larger one leaves the allocator few sizes to cache.
CPU_MULTIPLE, GPU_MULTIPLE = 16, 64


def _take(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """index_select, in the tensor's own memory order."""
    if tensor.stride(dim) != 1:
        return tensor.index_select(dim, index)
    last = tensor.movedim(dim, -1)
    return last.gather(-1, index.expand(*last.shape[:-1], -1)).movedim(-1, dim)


class _Indexing(NamedTuple):
    """Moves one group's kept channels with torch's ops. Only an input and its gradient come with the Drop."""

    kept: Tensor
    width: int

    def pack(self, tensor: Tensor, dim: int, dtype: torch.dtype, drop: Drop | None = None) -> Tensor:
        count = len(self.kept)
        packed = _take(tensor, dim, torch.constant_pad_nd(self.kept, (0, self.width - count))).to(dtype)
        packed.narrow(dim, count, self.width - count).zero_()
        return packed if drop is None else reference.activate(packed, drop.activation).mul_(scale(drop.p))

    def clear(self, out: Tensor) -> None:
        out.zero_()

    def spread(self, packed: Tensor, dim: int, out: Tensor, drop: Drop | None = None, x: Operand = None) -> None:
        """Adds to what was cleared."""
        packed = packed.narrow(dim, 0, len(self.kept))
        if drop is not None and drop.activation is not None and x is not None:
            packed = reference.activate_backward(packed, _take(x, dim, self.kept).to(packed.dtype), drop.activation)
        packed = (packed if drop is None else packed.mul_(scale(drop.p))).to(out.dtype)
        if out.stride(dim) != 1:
            out.index_add_(dim, self.kept, packed)
        else:
            last = packed.movedim(dim, -1)
            out.movedim(dim, -1).scatter_add_(-1, self.kept.expand(last.shape), last)


class _Gathering(NamedTuple):
    """The same in one kernel each. It holds the channel in each slot and the slot of each channel, or -1."""

    channels: Tensor
    slots: Tensor

    @property
    def width(self) -> int:
        return len(self.channels)

    def pack(self, tensor: Tensor, dim: int, dtype: torch.dtype, drop: Drop | None = None) -> Tensor:
        packed = tensor.new_empty((*tensor.shape[:-1], self.width), dtype=dtype)
        _gather(tensor, self.channels, packed, drop, None)
        return packed

    def clear(self, out: Tensor) -> None:
        """The only group writes every channel."""

    def spread(self, packed: Tensor, dim: int, out: Tensor, drop: Drop | None = None, x: Operand = None) -> None:
        _gather(packed, self.slots, out, drop, x)


def _gather(source: Tensor, index: Tensor, result: Tensor, drop: Drop | None, saved: Operand) -> None:
    factor, activation = (1.0, None) if drop is None else (scale(drop.p), drop.activation)
    triton.kernels("gather").gather(rows(source), index, rows(result), factor, activation, saved)


def _mover(keep: Tensor, drop: Drop, device: torch.device) -> _Indexing | _Gathering:
    kept, by_torch = keep.nonzero().squeeze(1), device.type == "cpu" and drop.backend is Backend.NATIVE
    count, multiple = len(kept), CPU_MULTIPLE if by_torch else GPU_MULTIPLE
    width = max(1, -(-count // multiple)) * multiple
    if by_torch:
        return _Indexing(kept, width)
    # From pinned memory the copy does not wait, and torch holds the block until the copy is done.
    both = torch.full((width + len(keep),), -1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    both[:count] = kept
    both[width:][kept] = torch.arange(count, dtype=torch.int32, device="cpu")
    return _Gathering(*both.to(device, non_blocking=True).split_with_sizes((width, len(keep))))


def _groups(drop: Drop, layer: Layer, key: Key, *tensors: Tensor) -> Iterator[tuple]:
    """What moves each group's channels, and its part of each tensor as a batch of one. The first is laid out as x."""
    grouped = [layer.grouped(tensor, drop.shared_dims) for tensor in tensors]
    shape = len(grouped[0]), grouped[0].shape[layer.channel_dim(grouped[0])]
    key = key if isinstance(key, Tensor) else torch.full((1,), key, device="cpu")
    # With the shared dimensions taken out, the mask is an elementwise one.
    ones = torch.ones(shape, dtype=torch.float32, device="cpu")
    keep = elementwise.forward(Drop(drop.p).over((0, 1), Backend.NATIVE), key, ones, ones.dtype)
    movers = (_mover(row, drop, tensors[0].device) for row in keep)
    return zip(movers, *(tensor.split(1) for tensor in grouped), strict=True)


def _linear(p: float, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    terms = x.shape[1]
    if x.is_cpu and x.dtype is torch.float32 and p > 0.5:
        # MKL sums about 192 terms at a time, zeros included. Chains with over twice its kept terms round too much.
        terms = max(16, int(2 * 192 * (1 - p)) // 16 * 16)
    first, *rest = zip(x.split(terms, 1), weight.t().split(terms), strict=True)
    if bias is None:
        torch.mm(*first, out=out)
    else:
        torch.addmm(bias, *first, out=out)
    for pair in rest:
        out.addmm_(*pair)


def dropout_layer(drop: Drop, layer: Layer, key: Key, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    for mover, part, result in _groups(drop, layer, key, x, out):
        packed = mover.pack(part, layer.channel_dim(part), weight.dtype, drop)
        weights = mover.pack(weight, 1, weight.dtype)
        if isinstance(layer, Linear):
            _linear(drop.p, packed[0], weights, bias, result[0])
        else:
            result.copy_(layer.forward(packed, weights, bias))


def dropout_layer_backward(
    drop: Drop, layer: Layer, key: Key, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    x = grad_x if x is None else x  # whose values then do not count
    assert x is not None
    order = None if grad_weight is None else memory_order(grad_weight)
    groups = _groups(drop, layer, key, x, grad, x if grad_x is None else grad_x)
    for index, (mover, part, incoming, result) in enumerate(groups):
        dim = layer.channel_dim(part)
        if grad_weight is not None:
            if index == 0:
                mover.clear(grad_weight)
            # A convolution takes the shape and layout from it. Anything not dense would be copied.
            like = empty(grad, (len(grad_weight), mover.width, *grad_weight.shape[2:]), grad.dtype, order)
            mover.spread(layer.grad_weight(incoming, mover.pack(part, dim, grad.dtype, drop), like), 1, grad_weight)
        if grad_x is not None:
            shape = (*part.shape[:dim], mover.width, *part.shape[dim + 1 :])
            through = layer.grad_input(incoming, mover.pack(weight, 1, weight.dtype), shape, memory_order(part))
            mover.clear(result)
            mover.spread(through, dim, result, drop, None if drop.activation is None else part)
