"""A Linear that skips dropped features: torch's GEMM, on each group's kept ones. The host must know the key.

A group is the rows that share a mask. Its kept features are packed, and padded with zeros to a round number.
A CPU serves float32 and float64 with torch's indexing. A GPU serves one group, with a Triton gather.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastdrop.backends import elementwise, reference, triton
from fastdrop.backends.library import Linear
from fastdrop.runtime.drop import Backend, Drop, scale
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.program import Key

# A CPU's GEMM works in vectors. cuBLAS needs a multiple of 8, and a larger one leaves the allocator few sizes to cache.
CPU_MULTIPLE, GPU_MULTIPLE = 16, 64


def _columns(matrix: Tensor, index: Tensor) -> Tensor:
    """index_select, in the matrix's own memory order."""
    if matrix.stride(1) != 1:
        return matrix.index_select(1, index)
    return matrix.gather(1, index.expand(len(matrix), -1))


class _Indexing(NamedTuple):
    """Moves a matrix's kept columns with torch's ops. Only an input and its gradient come with the Drop."""

    kept: Tensor
    width: int

    def pack(self, matrix: Tensor, dtype: torch.dtype, drop: Drop | None = None) -> Tensor:
        count = len(self.kept)
        packed = _columns(matrix, torch.constant_pad_nd(self.kept, (0, self.width - count))).to(dtype)
        packed[:, count:].zero_()
        return packed if drop is None else reference.activate(packed, drop.activation).mul_(scale(drop.p))

    def clear(self, out: Tensor) -> None:
        out.zero_()

    def spread(self, packed: Tensor, out: Tensor, drop: Drop | None = None, x: Operand = None) -> None:
        """Adds to what was cleared."""
        packed = packed[:, : len(self.kept)]
        if drop is not None and drop.activation is not None and x is not None:
            packed = reference.activate_backward(packed, _columns(x, self.kept).to(packed.dtype), drop.activation)
        packed = (packed if drop is None else packed.mul_(scale(drop.p))).to(out.dtype)
        if out.stride(1) != 1:
            out.index_add_(1, self.kept, packed)
        else:
            out.scatter_add_(1, self.kept.expand(packed.shape), packed)


class _Gathering(NamedTuple):
    """The same in one kernel each. It holds the channel in each slot and the slot of each channel, or -1."""

    channels: Tensor
    slots: Tensor

    @property
    def width(self) -> int:
        return len(self.channels)

    def pack(self, matrix: Tensor, dtype: torch.dtype, drop: Drop | None = None) -> Tensor:
        packed = matrix.new_empty((len(matrix), self.width), dtype=dtype)
        _gather(matrix, self.channels, packed, drop, None)
        return packed

    def clear(self, out: Tensor) -> None:
        """The only group writes every channel."""

    def spread(self, packed: Tensor, out: Tensor, drop: Drop | None = None, x: Operand = None) -> None:
        _gather(packed, self.slots, out, drop, x)


def _gather(source: Tensor, index: Tensor, result: Tensor, drop: Drop | None, saved: Operand) -> None:
    factor, activation = (1.0, None) if drop is None else (scale(drop.p), drop.activation)
    triton.kernels("gather").gather(source, index, result, factor, activation, saved)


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


def _groups(drop: Drop, layer: Linear, key: Key, *tensors: Tensor) -> Iterator[tuple]:
    """What moves each group's features, and its rows of each tensor. The first is laid out as x."""
    grouped = [layer.grouped(tensor, drop.shared_dims) for tensor in tensors]
    key = key if isinstance(key, Tensor) else torch.full((1,), key, device="cpu")
    keep = elementwise.shared_mask(drop.p, key, grouped[0].shape[::2], torch.float32)
    return zip((_mover(row, drop, tensors[0].device) for row in keep), *grouped, strict=True)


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


def dropout_layer(drop: Drop, layer: Linear, key: Key, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    for mover, part, result in _groups(drop, layer, key, x, out):
        _linear(drop.p, mover.pack(part, weight.dtype, drop), mover.pack(weight, weight.dtype), bias, result)


def dropout_layer_backward(
    drop: Drop, layer: Linear, key: Key, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    x = grad_x if x is None else x  # whose values then do not count
    assert x is not None
    groups = _groups(drop, layer, key, x, grad, x if grad_x is None else grad_x)
    for index, (mover, part, incoming, result) in enumerate(groups):
        if grad_weight is not None:
            if index == 0:
                mover.clear(grad_weight)
            mover.spread(layer.grad_weight(incoming, mover.pack(part, grad.dtype, drop), None), grad_weight)
        if grad_x is not None:
            through = layer.grad_input(incoming, mover.pack(weight, weight.dtype), (len(part), mover.width), (0, 1))
            mover.clear(result)
            mover.spread(through, result, drop, None if drop.activation is None else part)
