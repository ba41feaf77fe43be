"""Dropout, alone and fused with the layer beside it.

Every function takes these options:

- `activation`: "relu", "gelu", "gelu_tanh" or "silu", applied just before the dropout.
- `shared_dims`: dimensions of the dropped tensor along which one decision is repeated.
- `key`: a key from `new_key`, which fixes the mask. By default each call draws its own.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdrop.backends import reference
from fastdrop.ops import attention, checks, conv, drop_path, linear, lora, norm
from fastdrop.ops.dropout import call as _dropout
from fastdrop.ops.dropout import call_in_place as _dropout_in_place
from fastdrop.runtime.drop import Backend, memory_order, probability

__all__ = [
    "conv_dropout",
    "dropout",
    "dropout_add_layer_norm",
    "dropout_conv",
    "dropout_linear",
    "dropout_lora",
    "keep_mask",
    "linear_dropout",
    "residual_drop_path",
    "scaled_dot_product_attention",
]

_Size = int | Sequence[int]


def keep_mask(like: Tensor, p: float, key: Tensor, shared_dims: Sequence[int] = ()) -> Tensor:
    """The bool mask that `key` gives a tensor with the shape and memory order of `like`."""
    checks.tensor("like", like)
    checks.tensor("key", key)
    drop = checks.options(key, probability(p), like, None, shared_dims).over(memory_order(like), Backend.REFERENCE)
    return torch.ones_like(like, dtype=torch.bool) & reference.keep(drop, key, like.shape)


def dropout(
    x: Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    shared_dims: Sequence[int] = (),
    key: Tensor | None = None,
    input: Tensor | None = None,
) -> Tensor:
    """dropout(activation(x)) + residual. `input` is torch's name for x."""
    if input is not None:
        if x is not None:
            raise TypeError("give x or input, not both")
        x = input
    return (_dropout_in_place if inplace else _dropout)(key, p, training, (x, residual), (activation, shared_dims))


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
    return norm.call(key, p, training, (x, residual, weight, bias), (normalized_shape, eps))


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

    `compute_dtype` casts inside the op. Backward then gets x in its own dtype, in one copy for all layers that read it.
    """
    return linear.call_before(key, p, training, (x, weight, bias), (compute_dtype, activation, shared_dims))


def dropout_lora(
    x: Tensor,
    down: Tensor,
    up: Tensor,
    *,
    p: float = 0.5,
    scale: float = 1.0,
    training: bool = True,
    residual: Tensor | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """residual + scale * linear(linear(dropout(x), down), up).

    `down` and `up` may have another dtype than x. The matmuls then run in theirs, and the result has x's.
    """
    return lora.call(key, p, training, (x, down, up, residual, None, None, None), (scale, bool(training)))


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
    return linear.call_after(key, p, training, (x, weight, bias, residual), (activation, shared_dims))


def residual_drop_path(
    branch: Callable[..., Tensor],
    x: Tensor,
    *per_sample: Tensor | None,
    p: float = 0.1,
    training: bool = True,
    key: Tensor | None = None,
) -> Tensor:
    """x + drop_path(branch(x, *per_sample)), where `branch` runs only on the samples that may be kept.

    It must treat samples apart, and leave its input as it is. Each of `per_sample` is None, or has the samples along
    its first dimension, as x has.
    """
    checks.branch(branch)
    p = probability(p)
    p = p if training else 0.0
    rows, residual, key = drop_path.split(key, p, x)
    for index, values in enumerate(per_sample):
        if values is not None:
            checks.per_sample(f"per_sample[{index}]", values, x)
    version = checks.version(rows) if p else None
    y = branch(rows, *[None if values is None else drop_path.take(key, p, values, rows) for values in per_sample])
    checks.branch_result(y, rows, version)
    return drop_path.merge(key, p, y, residual)


def _padding(padding: _Size | str) -> tuple[_Size, str | None]:
    """No type in a schema holds both sizes and a name."""
    return (0, padding) if isinstance(padding, str) else (padding, None)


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
    options = True, stride, *_padding(padding), dilation, groups, padding_mode, activation, shared_dims
    return conv.call(key, p, training, (x, weight, bias), options)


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
    options = False, stride, *_padding(padding), dilation, groups, padding_mode, activation, shared_dims
    return conv.call(key, p, training, (x, weight, bias), options)


def scaled_dot_product_attention(
    query: Tensor,
    keys: Tensor | None = None,
    value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key: Tensor | None = None,
) -> Tensor:
    """dropout(softmax(scale * query @ keys^T + attn_mask)) @ value, with torch's arguments.

    `key` is torch's name for the keys, and is the dropout's key only if they are given as well.
    """
    if keys is None:
        keys, key = key, None
    p = probability(dropout_p, "dropout_p")
    return attention.call(key, p, True, (query, keys, value, attn_mask), (is_causal, scale, enable_gqa))
