"""Products that skip dropped channels on a CPU: torch's own, on each group's kept channels alone."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastdrop import _ops, _reference
from fastdrop._products import Product
from fastdrop._spec import Drop, dense_strides, scale


def _groups(drop: Drop, product: Product, key: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each group's kept channels, and its part of each tensor as a batch of one. The first is laid out as x."""
    grouped = [product.grouped(tensor, drop.shared_dims) for tensor in tensors]
    ones = torch.ones(len(grouped[0]), grouped[0].shape[product.channel_dim(grouped[0])], device=key.device)
    # With the shared dimensions taken out, the mask is an elementwise one.
    keep = _ops.stream(Drop(drop.p, None, (), ones.stride(), 0, drop.backend), key, ones, None, None, ones.dtype)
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


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _packed_input(drop: Drop, product: Product, x: Tensor, kept: Tensor, dtype: torch.dtype) -> Tensor:
    packed = _wide(_take(x, product.channel_dim(x), kept))
    return _reference.activate(packed, drop.activation).mul_(scale(drop.p)).to(dtype)


def dropout_product(
    drop: Drop, product: Product, key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    for kept, part, result in _groups(drop, product, key, x, out):
        if len(kept):
            result.copy_(
                product.forward(_packed_input(drop, product, part, kept, weight.dtype), _take(weight, 1, kept), bias)
            )
        else:
            result.copy_(_reference.add_bias(result.zero_(), bias, product.channel_dim(result)))


def dropout_product_grad_input(
    drop: Drop, product: Product, key: Tensor, grad: Tensor, weight: Tensor, x: Tensor | None, grad_x: Tensor
) -> None:
    for kept, result, incoming, part in _groups(drop, product, key, grad_x.zero_(), grad, grad_x if x is None else x):
        if len(kept):
            dim = product.channel_dim(result)
            like = torch.empty_like(result.narrow(dim, 0, len(kept)), device="meta")
            packed = _wide(product.grad_input(incoming, _take(weight, 1, kept), like.shape, dense_strides(like)))
            if drop.activation is not None:
                packed = _reference.activate_backward(packed, _wide(_take(part, dim, kept)), drop.activation)
            _spread(packed.mul_(scale(drop.p)).to(result.dtype), dim, kept, result)


def dropout_product_grad_weight(
    drop: Drop, product: Product, key: Tensor, grad: Tensor, x: Tensor, grad_weight: Tensor
) -> None:
    total = _wide(grad_weight.zero_())
    for kept, part, incoming in _groups(drop, product, key, x, grad):
        if len(kept):
            packed = _packed_input(drop, product, part, kept, grad_weight.dtype)
            _spread(_wide(product.grad_weight(incoming, packed, grad_weight[:, : len(kept)])), 1, kept, total)
    grad_weight.copy_(total)
