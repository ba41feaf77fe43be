"""What every launcher needs: the mask's arguments, the width of offsets, and the launch itself."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdrop._spec import Drop, mask_runs, scale, threshold
from fastdrop.kernels.mask import BLOCKS, REPEATED, SCATTERED

NARROW_OFFSETS = 2**30  # below this 32 bits do, with room for a tile that overhangs the tensor

# A new p must not mean a new compilation, and neither must a new number of rows.
kernel = triton.jit(do_not_specialize=["threshold", "scale_bits", "M"])


@triton.jit
def unpack_scale(scale_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return scale_bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)


@lru_cache(maxsize=1024)
def mask_arguments(drop: Drop, shape: Sequence[int], row_multiple: int) -> dict[str, Any]:
    """For a kernel whose tile rows start at multiples of `row_multiple` and run along memory."""
    runs = mask_runs(shape, drop.strides, drop.shared_dims) if drop.shared_dims else ((1, math.prod(shape)),)
    stride, size = runs[0]
    elementwise = size == math.prod(shape)
    if row_multiple % 8 or not (elementwise or (size if stride == 1 else stride) % 8 == 0):
        grouping = SCATTERED
    else:
        grouping = BLOCKS if stride == 1 else REPEATED
    return {
        "threshold": threshold(drop.p),
        "scale_bits": struct.unpack("q", struct.pack("d", scale(drop.p)))[0],  # Triton would round a float to fp32
        "runs": () if elementwise else runs,
        "GROUPING": grouping.value,
        "ACTIVATION": drop.activation,
    }


def extent(tensor: Tensor) -> int:
    """A bound on the offsets in a tensor."""
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def offset_type(*extents: int) -> tl.dtype:
    return tl.int32 if max(extents) < NARROW_OFFSETS else tl.int64


def launch(function: Any, grid: int, first: Tensor, /, *arguments: Any, **named: Any) -> None:
    """Launches on the device of `first`. Only a grid's first axis may exceed 65,535, so there is no other."""
    with torch.cuda._DeviceGuard(first.get_device()):  # torch.cuda.device, without microseconds of argument parsing
        function[(grid,)](first, *arguments, **named)
