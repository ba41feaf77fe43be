"""Layers that skip dropped channels on a GPU.

Each group's kept channels are packed to the front, in the input and in a copy of the weight, and the convolution
kernels stop at the group's count. The count never leaves the device and no shape depends on it.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastdrop.backends.library import Layer, Linear
from fastdrop.kernels import conv, launch
from fastdrop.kernels.activation import activate
from fastdrop.kernels.launch import extent, kernel, offset_type
from fastdrop.kernels.mask import keep_at
from fastdrop.kernels.tuning import cdiv
from fastdrop.runtime.drop import Drop, threshold
from fastdrop.runtime.op import Operand, Operands

WIDEST_TILE = 256  # a packed tensor is padded with zeros to a multiple of it


@kernel
def index_kernel(
    key_ptr: tl.tensor,
    channel_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    count_ptr: tl.tensor,
    C: tl.tensor,
    threshold: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64)
    mask = (tl.load(key_ptr), threshold, ())
    count = 0
    for first in range(0, C, BLOCK):
        channels = first + tl.arange(0, BLOCK)
        keep = keep_at(mask, group * C + channels) & (channels < C)
        slots = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(slot_ptr + group * C + channels, tl.where(keep, slots, -1), channels < C)
        # Dropped channels fill the slots from the back, so that each slot is written once.
        targets = tl.where(keep, slots, C - channels + slots)
        tl.store(channel_ptr + group * C + targets, tl.where(keep, channels, -1), channels < C)
        count += tl.sum(keep.to(tl.int32))
    tl.store(count_ptr + group, count)


@kernel
def gather_kernel(
    source_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    result_ptr: tl.tensor,
    index_ptr: tl.tensor,
    count_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    source_strides: tl.tuple,
    result_strides: tl.tuple,
    terms: tl.tensor,
    parts: tl.tensor,
    ACTIVATION: tl.constexpr,
    PADDING: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """result[g, m, c] sums source[t, m, index[t // parts, c]] over its `terms` values of t. An index of -1 reads 0.

    The activation applies to the sum; with a saved tensor, its slope there does.
    """
    pid, tiles_c, tiles_m = tl.program_id(0).to(OFFSET), tl.cdiv(C, BLOCK_C), tl.cdiv(M, BLOCK_M)
    first_c, group = pid % tiles_c * BLOCK_C, pid // tiles_c // tiles_m
    if count_ptr is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if first_c // PADDING * PADDING >= tl.load(count_ptr + group):
            return
    offs_m = (pid // tiles_c % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    offs_c = (first_c + tl.arange(0, BLOCK_C))[None, :]
    value = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    index = tl.zeros((1, BLOCK_C), OFFSET)
    for term in range(terms):
        t = group * terms + term
        index = tl.load(index_ptr + t // parts * C + offs_c, offs_c < C, -1).to(OFFSET)
        # This puts a warp's lanes along the channels. With no known alignment it cannot widen the loads.
        index = tl.max_contiguous(index, (1, 2))
        offs = t * source_strides[0] + offs_m * source_strides[1] + index * source_strides[2]
        value += tl.load(source_ptr + offs, (offs_m < M) & (index >= 0), 0).to(tl.float32)
    offs = group * result_strides[0] + offs_m * result_strides[1] + offs_c * result_strides[2]
    inside = (offs_m < M) & (offs_c < C)
    if saved_ptr is not None:
        _, value = activate(tl.load(saved_ptr + offs, inside).to(tl.float32), value, ACTIVATION)
        value = tl.where(index >= 0, value, 0)  # a dropped NaN has a NaN slope
    else:
        value, _ = activate(value, value, ACTIVATION)
    tl.store(result_ptr + offs, value, inside)


class _Kept(NamedTuple):
    """For each group: the channel in each slot, the slot of each channel (-1 for none), and their number."""

    channels: Tensor
    slots: Tensor
    counts: Tensor


def _kept(drop: Drop, key: Tensor, groups: int, width: int) -> _Kept:
    kept = _Kept(*(key.new_empty(shape, dtype=torch.int32) for shape in ((groups, width), (groups, width), (groups,))))
    launch.launch(index_kernel, groups, key, *kept, width, threshold(drop.p), BLOCK=1024, num_warps=8)
    return kept


def _gather(
    source: Tensor,
    result: Tensor,
    index: Tensor,
    activation: str | None = None,
    *,
    saved: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    """On [groups, pixels, channels] tensors."""
    groups, pixels, width = result.shape
    block_c = 128 if width > 32 else 32
    block_m = 4096 // block_c
    grid = groups * cdiv(pixels, block_m) * cdiv(width, block_c)
    sizes = pixels, width, source.stride(), result.stride(), len(source) // groups, len(source) // len(index)
    constants = activation, WIDEST_TILE, offset_type(extent(source), extent(result))
    tile = {"BLOCK_M": block_m, "BLOCK_C": block_c, "num_warps": 8}
    launch.launch(gather_kernel, grid, source, saved, result, index, counts, *sizes, *constants, **tile)
    return result


def _images(drop: Drop, layer: Layer, tensor: Tensor) -> Tensor:
    """[groups, channels, *pixels]. A Linear is a 1-D convolution with one tap."""
    grouped = layer.grouped(tensor, drop.shared_dims)
    return grouped.transpose(1, 2) if isinstance(layer, Linear) else grouped


def _filter(weight: Tensor) -> Tensor:
    return weight.unsqueeze(2) if weight.dim() == 2 else weight


def _pixels(images: Tensor) -> Tensor:
    return images.flatten(2).transpose(1, 2)


def _channels_last(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty((len(like), *like.shape[2:], like.shape[1]), dtype=dtype).movedim(-1, 1)


def _packed_input(drop: Drop, x: Tensor, kept: _Kept, dtype: torch.dtype) -> Tensor:
    packed = _channels_last(x, dtype)
    _gather(_pixels(x), _pixels(packed), kept.channels, drop.activation, counts=kept.counts)
    return packed


def _packed_weights(weight: Tensor, kept: _Kept) -> tuple[Tensor, Tensor]:
    source = conv.taps_first(weight).expand(len(kept.counts), -1, -1, -1)
    packed = weight.new_empty(source.shape)
    _gather(source.flatten(1, 2), packed.flatten(1, 2), kept.channels, counts=kept.counts)
    return kept.counts, packed


def dropout_layer(
    drop: Drop, layer: Layer, key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    x, out, weight = _images(drop, layer, x), _images(drop, layer, out), _filter(weight)
    kept = _kept(drop, key, *x.shape[:2])
    packed = _packed_input(drop, x, kept, weight.dtype)
    conv.convolve(
        _scale_only(drop), layer, key, packed, weight, out, dropped=None, bias=bias, kept=_packed_weights(weight, kept)
    )


def _grad_input(
    drop: Drop, layer: Layer, key: Tensor, grad: Tensor, weight: Tensor, x: Tensor | None, grad_x: Tensor
) -> None:
    grad, grad_x, weight = _images(drop, layer, grad), _images(drop, layer, grad_x), _filter(weight)
    kept, packed = _kept(drop, key, *grad_x.shape[:2]), _channels_last(grad_x, grad_x.dtype)
    weights = _packed_weights(weight, kept)
    conv.convolve(_scale_only(drop), layer, key, grad, weight, packed, dropped=None, backward=True, kept=weights)
    saved = None if x is None else _images(drop, layer, x)
    _gather(_pixels(packed), _pixels(grad_x), kept.slots, drop.activation, saved=saved)


def _grad_weight(drop: Drop, layer: Layer, key: Tensor, grad: Tensor, x: Tensor, grad_weight: Tensor) -> None:
    grad, x, grad_weight = _images(drop, layer, grad), _images(drop, layer, x), _filter(grad_weight)
    kept = _kept(drop, key, *x.shape[:2])
    packed = _packed_input(drop, x, kept, grad_weight.dtype)
    parts, _ = conv.weight_parts(
        _scale_only(drop), layer, key, packed, grad, grad_weight, dropped=None, counts=kept.counts
    )
    total = conv.taps_first(grad_weight)
    _gather(parts.flatten(0, 1).flatten(1, 2), total.flatten(1, 2), kept.slots)
    if total.data_ptr() != grad_weight.data_ptr():
        conv.store_weight(grad_weight, total[0])


def _scale_only(drop: Drop) -> Drop:
    """What is left to the convolution once packing has applied the mask and the activation."""
    return drop._replace(activation=None, shared_dims=())


def dropout_layer_backward(
    drop: Drop, layer: Layer, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    if grad_x is not None:
        _grad_input(drop, layer, key, grad, weight, None if drop.activation is None else x, grad_x)
    if grad_weight is not None:
        _grad_weight(drop, layer, key, grad, x, grad_weight)
