"""Layers that skip dropped channels on a CPU, in float32 or float64: torch's own, on each group's kept channels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastdrop.backends import elementwise, reference
from fastdrop.backends.library import Layer
from fastdrop.runtime.drop import Drop, memory_order, scale
from fastdrop.runtime.op import Operand, Operands


def _groups(drop: Drop, layer: Layer, key: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each group's kept channels, and its part of each tensor as a batch of one. The first is laid out as x."""
    grouped = [layer.grouped(tensor, drop.shared_dims) for tensor in tensors]
    ones = torch.ones(len(grouped[0]), grouped[0].shape[layer.channel_dim(grouped[0])], device=key.device)
    # With the shared dimensions taken out, the mask is an elementwise one.
    keep = elementwise.forward(Drop(drop.p).over((0, 1), drop.backend), key, ones, ones.dtype)
    return zip((row.nonzero().squeeze(1) for row in keep), *(tensor.split(1) for tensor in grouped), strict=True)


def _take(tensor: Tensor, dim: int, kept: Tensor) -> Tensor:
    """index_select, in the tensor's own memory order."""
    if tensor.stride(dim) != 1:
        return tensor.index_select(dim, kept)
    rows = tensor.movedim(dim, -1)
    return rows.gather(-1, kept.expand(*rows.shape[:-1], -1)).movedim(-1, dim)


def _spread(packed: Tensor, dim: int, kept: Tensor, out: Tensor) -> Tensor:
    """Adds packed to the kept channels of out."""
    if out.stride(dim) != 1:
        return out.index_add_(dim, kept, packed)
    rows = packed.movedim(dim, -1)
    return out.movedim(dim, -1).scatter_add_(-1, kept.expand(rows.shape), rows)


def _packed_input(drop: Drop, layer: Layer, x: Tensor, kept: Tensor) -> Tensor:
    return reference.activate(_take(x, layer.channel_dim(x), kept), drop.activation).mul_(scale(drop.p))


def dropout_layer(
    drop: Drop, layer: Layer, key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    for kept, part, result in _groups(drop, layer, key, x, out):
        if len(kept):
            result.copy_(
                layer.forward(_packed_input(drop, layer, part.to(weight.dtype), kept), _take(weight, 1, kept), bias)
            )
        else:
            result.copy_(reference.add_bias(result.zero_(), bias, layer.channel_dim(result)))


def _grad_input(
    drop: Drop, layer: Layer, key: Tensor, grad: Tensor, weight: Tensor, x: Tensor | None, grad_x: Tensor
) -> None:
    for kept, result, incoming, part in _groups(drop, layer, key, grad_x.zero_(), grad, grad_x if x is None else x):
        if len(kept):
            dim = layer.channel_dim(result)
            like = torch.empty_like(result.narrow(dim, 0, len(kept)), device="meta")
            packed = layer.grad_input(incoming, _take(weight, 1, kept), like.shape, memory_order(like))
            if drop.activation is not None:
                packed = reference.activate_backward(packed, _take(part, dim, kept).to(packed.dtype), drop.activation)
            _spread(packed.mul_(scale(drop.p)).to(result.dtype), dim, kept, result)


def _grad_weight(drop: Drop, layer: Layer, key: Tensor, grad: Tensor, x: Tensor, grad_weight: Tensor) -> None:
    grad_weight.zero_()
    for kept, part, incoming in _groups(drop, layer, key, x, grad):
        if len(kept):
            packed = _packed_input(drop, layer, part.to(grad.dtype), kept)
            _spread(layer.grad_weight(incoming, packed, grad_weight[:, : len(kept)]), 1, kept, grad_weight)


def dropout_layer_backward(
    drop: Drop, layer: Layer, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    if grad_x is not None:
        _grad_input(drop, layer, key, grad, weight, None if drop.activation is None else x, grad_x)
    if grad_weight is not None:
        _grad_weight(drop, layer, key, grad, x, grad_weight)
