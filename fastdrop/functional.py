"""Dropout, alone and fused with the layer beside it.

Every function takes these options:

- `activation`: "relu", "gelu", "gelu_tanh" or "silu", applied just before the dropout.
- `shared_dims`: dimensions of the dropped tensor along which one decision is repeated.
- `key`: a key from `new_key`, which fixes the mask. By default each call draws its own.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop import _checks, _compose, _reference
from fastdrop._products import Conv, Linear
from fastdrop._spec import Drop, dense_strides

__all__ = [
    "conv_dropout",
    "dropout",
    "dropout_add_layer_norm",
    "dropout_conv",
    "dropout_linear",
    "keep_mask",
    "linear_dropout",
]

_Size = int | Sequence[int]
_LINEAR = Linear()


def keep_mask(like: Tensor, p: float, key: Tensor, shared_dims: Sequence[int] = ()) -> Tensor:
    """The bool mask that `key` gives a tensor with the shape and memory order of `like`."""
    _checks.tensor("like", like)
    _checks.tensor("key", key)
    dims = _checks.options(like, None, shared_dims, key)
    drop = Drop(_checks.probability(p), None, dims, dense_strides(like), 0, "reference")
    return torch.ones_like(like, dtype=torch.bool) & _reference.keep(drop, key, like.shape)


def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """dropout(activation(x)) + residual."""
    p, dims = _checks.probability(p), _checks.options(x, activation, shared_dims, key)
    if residual is not None:
        _checks.residual(residual, x)
    if training and p > 0:
        return (_compose.dropout_in_place if inplace else _compose.dropout)(x, p, activation, dims, key, residual)
    if inplace and (activation is not None or residual is not None):
        return x.copy_(_compose.plain(x.clone(), activation, residual))
    return _compose.plain(x, activation, residual)


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: _Size,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    p: float = 0.5,
    training: bool = True,
    key: Tensor | None = None,
) -> Tensor:
    """layer_norm(dropout(x) + residual, normalized_shape, weight, bias, eps)."""
    p = _checks.probability(p)
    _checks.options(x, None, (), key)
    _checks.residual(residual, x)
    shape = _checks.norm(x, residual, normalized_shape, weight, bias, eps)
    if training and p > 0:
        return _compose.dropout_add_norm(x, residual, shape, weight, bias, eps, p, key)
    return F.layer_norm(x + residual, shape, weight, bias, eps)


def _autocast_dtype(x: Tensor, weight: Tensor, cast: torch.dtype | None = None) -> torch.dtype | None:
    """The dtype in which autocast would run a product of these, once they have been cast, if it would."""
    _checks.tensor("weight", weight, x)
    device = "cpu" if x.is_cpu else x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return None
    castable = x.is_floating_point() and torch.float64 not in (cast or x.dtype, cast or weight.dtype)
    return torch.get_autocast_dtype(device) if castable else None


def dropout_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    p: float = 0.5,
    training: bool = True,
    compute_dtype: torch.dtype | None = None,
    activation: str | None = None,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """linear(dropout(activation(x)), weight, bias).

    `compute_dtype` casts inside the op and keeps x as it is for backward, so that several layers can share it.
    """
    p, dims = _checks.probability(p), _checks.options(x, activation, shared_dims, key)
    if compute_dtype is not None:
        _checks.compute_dtype(compute_dtype)
    cast = _autocast_dtype(x, weight, compute_dtype) or compute_dtype
    _checks.linear(x, weight, bias, None if cast else x.dtype)
    if training and p > 0:
        return _compose.dropout_product(_LINEAR, x, weight, bias, p, activation, dims, key, cast or x.dtype)
    if compute_dtype is None:
        return F.linear(_reference.activate(x, activation), weight, bias)
    x = _reference.activate(x.to(torch.promote_types(x.dtype, compute_dtype)), activation)
    return F.linear(x.to(compute_dtype), weight.to(compute_dtype), None if bias is None else bias.to(compute_dtype))


def linear_dropout(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    p: float = 0.5,
    training: bool = True,
    residual: Tensor | None = None,
    activation: str | None = None,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """dropout(activation(linear(x, weight, bias))) + residual."""
    p, dims = _checks.probability(p), _checks.options(x, activation, shared_dims, key)
    cast = _autocast_dtype(x, weight)
    _checks.linear(x, weight, bias, None if cast else x.dtype)
    if residual is not None:
        _checks.residual(residual, x, weight.shape[0])
    if training and p > 0:
        return _compose.product_dropout(_LINEAR, x, weight, bias, p, activation, dims, key, cast or x.dtype, residual)
    return _compose.plain(F.linear(x, weight, bias), activation, residual)


def _geometry(
    x: Tensor, weight: Tensor, stride: _Size, padding: _Size | str, dilation: _Size, groups: int, padding_mode: str
) -> tuple[Conv, list[int]]:
    """The convolution, and F.pad's argument for the padding that it cannot do itself. The split is nn.ConvNd's."""
    axes = weight.dim() - 2
    stride, dilation = _checks.per_axis("stride", stride, axes, 1), _checks.per_axis("dilation", dilation, axes, 1)
    if padding_mode not in _checks.PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {_checks.PADDING_MODES}, not {padding_mode!r}")
    if padding == "same":
        if stride != (1,) * axes:
            raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
        spans = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        before, after = tuple(span // 2 for span in spans), tuple(span - span // 2 for span in spans)
    else:
        before = after = _checks.per_axis("padding", 0 if padding == "valid" else padding, axes, 0)
    _checks.window(x, weight, [a + b for a, b in zip(before, after, strict=True)], dilation)
    inside = before if padding_mode == "zeros" else (0,) * axes
    outside = [side[axis] - inside[axis] for axis in reversed(range(axes)) for side in (before, after)]
    return Conv(stride, inside, dilation, groups), outside if any(outside) else []


def _pad(x: Tensor, amounts: list[int], padding_mode: str) -> Tensor:
    return F.pad(x, amounts, "constant" if padding_mode == "zeros" else padding_mode) if amounts else x


def _convolve(
    dropout_first: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[_Size, _Size | str, _Size, int, str],
    p: float,
    training: bool,
    activation: str | None,
    shared_dims: Sequence[int],
    key: Tensor | None,
) -> Tensor:
    p, dims = _checks.probability(p), _checks.options(x, activation, shared_dims, key)
    cast, mode = _autocast_dtype(x, weight), geometry[4]
    _checks.conv(x, weight, bias, geometry[3], None if cast else x.dtype)
    conv, pad = _geometry(x, weight, *geometry)
    unbatched = x.dim() < weight.dim()
    if unbatched:
        x, dims = x.unsqueeze(0), tuple(dim + 1 for dim in dims)

    if not training or p == 0 or weight.shape[1] == 0:  # with no input channels, torch gives no output channels
        x = _reference.activate(x, activation if dropout_first else None)
        out = _reference.activate(conv.forward(_pad(x, pad, mode), weight, bias), None if dropout_first else activation)
    elif not dropout_first:
        out = _compose.product_dropout(
            conv, _pad(x, pad, mode), weight, bias, p, activation, dims, key, cast or x.dtype
        )
    elif pad:
        out = conv.forward(_pad(_compose.dropout(x, p, activation, dims, key), pad, mode), weight, bias)
    else:
        out = _compose.dropout_product(conv, x, weight, bias, p, activation, dims, key, cast or x.dtype)
    return out.squeeze(0) if unbatched else out


def dropout_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
    *,
    p: float = 0.5,
    training: bool = True,
    padding_mode: str = "zeros",
    activation: str | None = None,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """conv(pad(dropout(activation(x))), weight, bias), in as many dimensions as weight has beyond two."""
    geometry = stride, padding, dilation, groups, padding_mode
    return _convolve(True, x, weight, bias, geometry, p, training, activation, shared_dims, key)


def conv_dropout(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
    *,
    p: float = 0.5,
    training: bool = True,
    padding_mode: str = "zeros",
    activation: str | None = None,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
) -> Tensor:
    """dropout(activation(conv(pad(x), weight, bias))), in as many dimensions as weight has beyond two."""
    geometry = stride, padding, dilation, groups, padding_mode
    return _convolve(False, x, weight, bias, geometry, p, training, activation, shared_dims, key)
