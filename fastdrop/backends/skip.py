"""A Linear that skips dropped features on a CPU, in float32 and float64: torch's GEMM, on each group's kept ones.

A group is the rows that share a mask. Its kept features are packed, and padded with zeros to a round number.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastdrop.backends import elementwise, reference
from fastdrop.runtime.drop import Drop, scale
from fastdrop.runtime.library import Linear
from fastdrop.runtime.op import Operand, Operands

MULTIPLE = 16  # the GEMM works in vectors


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

    def spread(self, packed: Tensor, out: Tensor, drop: Drop | None = None, x: Operand = None) -> None:
        """Adds to `out`."""
        packed = packed[:, : len(self.kept)]
        if drop is not None and drop.activation is not None and x is not None:
            packed = reference.activate_backward(packed, _columns(x, self.kept).to(packed.dtype), drop.activation)
        packed = (packed if drop is None else packed.mul_(scale(drop.p))).to(out.dtype)
        if out.stride(1) != 1:
            out.index_add_(1, self.kept, packed)
        else:
            out.scatter_add_(1, self.kept.expand(packed.shape), packed)


def _mover(keep: Tensor) -> _Indexing:
    kept = keep.nonzero().squeeze(1)
    return _Indexing(kept, max(1, -(-len(kept) // MULTIPLE)) * MULTIPLE)


def _groups(drop: Drop, layer: Linear, key: Tensor, *tensors: Tensor) -> Iterator[tuple]:
    """What moves each group's features, and its rows of each tensor. The first is laid out as x."""
    grouped = [layer.grouped(tensor, drop.shared_dims) for tensor in tensors]
    keep = elementwise.shared_mask(drop.p, key, grouped[0].shape[::2], torch.float32)
    return zip(map(_mover, keep), *grouped, strict=True)


def _linear(p: float, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    terms = x.shape[1]
    if x.dtype is torch.float32 and p > 0.5:
        # MKL sums about 192 terms at a time, zeros included. Chains with over twice its kept terms round too much.
        terms = max(16, int(2 * 192 * (1 - p)) // 16 * 16)
    first, *rest = zip(x.split(terms, 1), weight.t().split(terms), strict=True)
    if bias is None:
        torch.mm(*first, out=out)
    else:
        torch.addmm(bias, *first, out=out)
    for pair in rest:
        out.addmm_(*pair)


def dropout_layer(
    drop: Drop, layer: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, out: Tensor
) -> None:
    for mover, part, result in _groups(drop, layer, key, x, out):
        _linear(drop.p, mover.pack(part, weight.dtype, drop), mover.pack(weight, weight.dtype), bias, result)


def dropout_layer_backward(
    drop: Drop, layer: Linear, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    x = grad_x if x is None else x  # whose values then do not count
    assert x is not None
    groups = _groups(drop, layer, key, x, grad, x if grad_x is None else grad_x)
    for index, (mover, part, incoming, result) in enumerate(groups):
        if grad_weight is not None:
            if index == 0:
                grad_weight.zero_()
            mover.spread(layer.grad_weight(incoming, mover.pack(part, grad.dtype, drop), None), grad_weight)
        if grad_x is not None:
            through = layer.grad_input(incoming, mover.pack(weight, weight.dtype), (len(part), mover.width), (0, 1))
            result.zero_()
            mover.spread(through, result, drop, None if drop.activation is None else part)
