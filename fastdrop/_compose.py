"""Builds each op from checked arguments: picks the backend, draws the key and applies the Function."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop import _autograd, _checks, _norm, _reference, _rule
from fastdrop._dispatch import choose
from fastdrop._key import new_key
from fastdrop._products import Conv, Linear, Product, output_strides
from fastdrop._registry import is_watched
from fastdrop._spec import Drop, dense_strides

Dims = tuple[int, ...]
_UNFUSED = ("stock", "reference")


def _has_kernel(source: torch.dtype, target: torch.dtype) -> bool:
    """Kernels convert between float32 and the 16-bit types only."""
    return source is target or source.itemsize + target.itemsize == 6


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # a needless `to` costs a microsecond


def _own_key(x: Tensor, key: Tensor | None) -> Tensor:
    """A key that the caller cannot change before backward."""
    return new_key(x.device) if key is None else key.clone()


def _stock(x: Tensor, p: float, dims: Dims, inplace: bool = False) -> Tensor:
    _checks.droppable(x)
    if not dims:
        return F.dropout(x, p, True, inplace)
    noise = F.dropout(x.new_ones([1 if dim in dims else size for dim, size in enumerate(x.shape)]), p)
    return x.mul_(noise) if inplace else x * noise


def plain(x: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    """What is left of `dropout` at p = 0."""
    x = _reference.activate(x, activation)
    return x if residual is None else x + residual


def dropout(
    x: Tensor,
    p: float,
    activation: str | None,
    dims: Dims,
    key: Tensor | None,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    bias_dim: int = 0,
) -> Tensor:
    backend = choose(key, dims, x, residual)
    if backend == "stock":
        x = _stock(_reference.activate(_reference.add_bias(x, bias, bias_dim), activation), p, dims)
        return x if residual is None else x + residual
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    drop = Drop(p, activation, dims, dense_strides(x), bias_dim, backend)
    if backend == "reference":
        _checks.droppable(x)
        return _reference.stream(drop, _own_key(x, key), x, bias, residual, dtype)
    if residual is not None and not _has_kernel(x.dtype, dtype):
        x = x.to(dtype)
    key = _own_key(x, key)
    return _autograd.apply(_autograd.Dropout, (x, bias, residual), key, drop, dtype, False)


def dropout_in_place(
    x: Tensor, p: float, activation: str | None, dims: Dims, key: Tensor | None, residual: Tensor | None
) -> Tensor:
    if activation is None and residual is None:
        backend = choose(key, dims, x)
        if backend == "stock":
            return _stock(x, p, dims, inplace=True)
        if backend != "reference" and not is_watched() and x.stride() == dense_strides(x):
            drop = Drop(p, None, dims, x.stride(), 0, backend)
            return _autograd.dropout_in_place(x, _own_key(x, key), drop)
    # An activation's backward needs the values that are about to be overwritten.
    return x.copy_(dropout(x if activation is None else x.clone(), p, activation, dims, key, residual))


def _over_pixels(x: Tensor, weight: Tensor, dims: Dims) -> tuple[Tensor, Tensor, Dims]:
    """A channels-last 1x1 convolution's arguments as a Linear's. Memory order, and so the mask, stays."""
    return x.movedim(1, -1), weight.flatten(1), tuple(sorted((0, 3, 1, 2)[dim] for dim in dims))


def dropout_product(
    product: Product,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    p: float,
    activation: str | None,
    dims: Dims,
    key: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The product runs in `dtype`."""
    weight, bias = _cast(weight, dtype), bias if bias is None else _cast(bias, dtype)
    backend = choose(key, dims, x, weight, bias)
    if backend in _UNFUSED or not _has_kernel(x.dtype, dtype):
        x = _cast(x, torch.promote_types(x.dtype, dtype))
        return product.forward(_cast(dropout(x, p, activation, dims, key), dtype), weight, bias)

    if _rule.is_dense(backend, product, x, weight, dtype):
        x, weight, dims = _over_pixels(x, weight, dims)
        return dropout_product(Linear(), x, weight, bias, p, activation, dims, key, dtype).movedim(-1, 1)

    key = _own_key(x, key)
    drop = Drop(p, activation, dims, dense_strides(x), 0, backend)
    method = _rule.before(drop, product, x, weight)
    if activation in (None, "relu"):  # stock layers keep a tensor of their own, so x may change before backward
        if not method and (activation is None or x.dtype is dtype):
            dropped = _autograd.apply(_autograd.Dropout, (x, None, None), key, drop, dtype, True)
            return product.forward(dropped, weight, bias)
        x = x.clone()
    return _autograd.apply(_autograd.DropoutProduct, (x, weight, bias), key, drop, product, method)


def product_dropout(
    product: Product,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    p: float,
    activation: str | None,
    dims: Dims,
    key: Tensor | None,
    dtype: torch.dtype,
    residual: Tensor | None = None,
) -> Tensor:
    backend = choose(key, dims, x, weight, bias, residual)
    if backend in _UNFUSED:
        return dropout(product.forward(x, weight, bias), p, activation, dims, key, residual)
    if _rule.is_dense(backend, product, x, weight, dtype):
        x, weight, dims = _over_pixels(x, weight, dims)
        return product_dropout(Linear(), x, weight, bias, p, activation, dims, key, dtype).movedim(-1, 1)
    bias, bias_dim = bias if bias is None else _cast(bias, dtype), product.channel_dim(x)
    method = _rule.after(backend, activation, product, x, weight, dtype)
    if not method or (residual is not None and residual.dtype is torch.float64):
        # The stream adds the bias where torch would spend a pass on it, and would round no less often.
        if x.is_cuda and product.groups == 1 if isinstance(product, Conv) else dtype.itemsize > 2:
            return dropout(product.forward(x, weight, None), p, activation, dims, key, residual, bias, bias_dim)
        return dropout(product.forward(x, weight, bias), p, activation, dims, key, residual)
    key = _own_key(x, key)
    drop = Drop(p, activation, dims, output_strides(product, x, weight), bias_dim, backend)
    tensors = _cast(x, dtype), _cast(weight, dtype), bias, residual
    return _autograd.apply(_autograd.ProductDropout, tensors, key, drop, product, method)


def dropout_add_norm(
    x: Tensor,
    residual: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    p: float,
    key: Tensor | None,
) -> Tensor:
    backend, width = choose(key, (), x, residual, weight, bias), math.prod(shape)
    dtype = torch.promote_types(x.dtype, residual.dtype)
    # Attention hands over a [batch, time, width] tensor that lies time first in memory.
    swapped = not x.is_contiguous() and x.dim() == 3 and len(shape) == 1 and x.transpose(0, 1).is_contiguous()
    if not _rule.fuses_norm(backend, x, dtype, width) or not (swapped or x.is_contiguous()):
        total = residual + dropout(x, p, None, (), key) if swapped else dropout(x, p, None, (), key, residual)
        return F.layer_norm(total, shape, weight, bias, eps)
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32
    vectors = [vector if vector is None or len(shape) == 1 else vector.flatten() for vector in (weight, bias)]
    key, drop = _own_key(x, key), Drop(p, None, (), dense_strides(x), 0, backend)
    return _autograd.apply(_norm.DropoutAddNorm, (x, residual, *vectors), key, drop, len(shape), eps, dtype)[0]
