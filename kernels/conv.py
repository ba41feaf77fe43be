"""Launches the kernels of `window.py` for 1-D and 2-D convolutions with the mask on an operand or on the result."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch, tuning
from fastdrop.kernels.launch import extent, mask_arguments, offset_type
from fastdrop.kernels.window import conv_kernel, conv_weight_kernel
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.library import Conv
from fastdrop.runtime.op import Operand, Operands

_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def _image(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A 1-D image is a 2-D one of height 1."""
    (_, channels, *sizes), (by_sample, by_channel, *strides) = tensor.shape, tensor.stride()
    return (channels, *[1, *sizes][-2:]), (by_sample, by_channel, *[0, *strides][-2:])


def _geometry(layer: Conv) -> tuple[tuple[int, ...], ...]:
    axes = zip(layer.stride, layer.padding, layer.dilation, strict=True)
    return ((1, 0, 1), *axes)[-2:]


def _constants(drop: Drop, layer: Conv, dropped: Tensor, weight: Tensor) -> dict[str, Any]:
    _, height, width = _image(weight)[0]
    mask = mask_arguments(drop, dropped.shape, dropped.shape[1] if dropped.stride(1) == 1 else 1)
    return {"TAPS_H": height, "TAPS_W": width, "TF32": layer.uses_tf32(weight), **mask}


def convolve(
    drop: Drop,
    layer: Conv,
    key: Tensor,
    source: Tensor,
    weight: Tensor,
    result: Tensor,
    *,
    dropped: str,
    backward: bool = False,
    bias: Tensor | None = None,
    saved: Tensor | None = None,
) -> None:
    weights = weight.flatten(2).transpose(1, 2).contiguous()  # [K, taps, C], as a channels-last weight already is
    by_output, by_tap, by_input = weights.stride()
    strides = (by_input, by_output, by_tap) if backward else (by_output, by_input, by_tap)
    channels = result.shape[1]
    pixels = result.numel() // channels
    constants = _constants(drop, layer, source if dropped == "source" else result, weight)
    constants |= {
        "DROPPED": dropped,
        "BACKWARD": backward,
        "OFFSET": offset_type(*map(extent, (source, result, weights))),
    }
    arguments = source, saved, weights, bias, result, key
    layout = pixels, _image(source), _image(result), strides, _geometry(layer)

    def run(tile: tuning.Tile) -> None:
        width = tile.other if dropped == "source" else tile.columns
        grid = tuning.cdiv(pixels, tile.rows) * tuning.cdiv(channels, width)
        launch.launch(conv_kernel, grid, *arguments, *layout, **constants, **tile.constants())

    role = "input" if dropped == "source" else "window"
    widths = (source.shape[1], channels) if dropped == "source" else (channels, source.shape[1])
    tuning.tuned(role, constants, (pixels, *widths), (source, saved if dropped == "source" else None, weights), run)


def weight_parts(
    drop: Drop,
    layer: Conv,
    key: Tensor,
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    *,
    dropped: str,
    saved: Tensor | None = None,
    with_sums: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """fp32 terms of the weight's gradient as [parts, K, taps, C], and of the bias's as [parts, K]."""
    (outputs, channels), taps = weight.shape[:2], weight.shape[2:].numel()
    pixels = grad.numel() // outputs
    constants = _constants(drop, layer, grad if dropped == "grad" else x, weight)
    constants |= {"DROPPED": dropped, "DTYPE": _TYPES[weight.dtype]}
    layout = pixels, _image(x), _image(grad), _geometry(layer)

    def run(tile: tuning.Tile) -> tuple[Tensor, Tensor | None]:
        widths = (tile.other, tile.columns) if dropped == "grad" else (tile.columns, tile.other)
        tiles = taps * tuning.cdiv(channels, widths[0]) * tuning.cdiv(outputs, widths[1])
        parts, part_length = tuning.split(pixels, tile.rows, tiles, tile, x.device)
        out = x.new_empty((parts, outputs, taps, channels), dtype=torch.float32)
        sums = out.new_empty((parts, outputs)) if with_sums else None
        arguments = x, grad, saved, out, sums, key, *layout, part_length
        offset = offset_type(extent(x), extent(grad), out.numel())
        launch.launch(conv_weight_kernel, tiles * parts, *arguments, OFFSET=offset, **constants, **tile.constants())
        return out, sums

    sizes = pixels, *((outputs, channels) if dropped == "grad" else (channels, outputs))
    return tuning.tuned("window_transposed", constants, sizes, (x, saved, grad), run)


def store_weight(grad_weight: Tensor, by_tap: Tensor) -> None:
    """Copies [K, taps, C] into the weight's own shape."""
    grad_weight.copy_(by_tap.transpose(1, 2).unflatten(2, grad_weight.shape[2:]))


def dropout_layer(drop: Drop, conv: Conv, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    convolve(drop, conv, key, x, weight, out, dropped="source", bias=bias)


def dropout_layer_backward(
    drop: Drop, conv: Conv, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    if grad_x is not None:
        saved = None if drop.activation is None else x
        convolve(drop, conv, key, grad, weight, grad_x, dropped="result", backward=True, saved=saved)
    if grad_weight is not None:
        store_weight(grad_weight, weight_parts(drop, conv, key, x, grad, grad_weight, dropped="x")[0].sum(0))


def layer_dropout(drop: Drop, conv: Conv, key: Tensor, operands: Operands, out: Tensor, saved: Operand = None) -> None:
    x, weight, bias, _ = operands
    convolve(drop, conv, key, x, weight, out, dropped="result", bias=bias, saved=saved)


def layer_dropout_backward(
    drop: Drop, conv: Conv, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand, grad_bias: Operand
) -> None:
    grad, saved, x, weight = operands
    if grad_x is not None:
        convolve(drop, conv, key, grad, weight, grad_x, dropped="source", backward=True, saved=saved)
    if grad_weight is not None:
        options = {"dropped": "grad", "saved": saved, "with_sums": grad_bias is not None}
        parts, sums = weight_parts(drop, conv, key, x, grad, grad_weight, **options)
        store_weight(grad_weight, parts.sum(0))
        if grad_bias is not None and sums is not None:
            grad_bias.copy_(sums.sum(0))
