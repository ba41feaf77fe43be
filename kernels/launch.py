"""What every launcher needs: the mask's arguments, the width of offsets, and the launch itself."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.driver import GPUDriver

from fastdrop.kernels.binding import record
from fastdrop.kernels.mask import BLOCKS, REPEATED, SCATTERED
from fastdrop.runtime.drop import Drop, mask_runs, scale, threshold
from fastdrop.runtime.private import triton_driver
from fastdrop.runtime.recorder import is_recording

NARROW_OFFSETS = 2**30  # below this 32 bits do, with room for a tile that overhangs the tensor

# A new p must not mean a new compilation, and neither must a new number of rows.
kernel = triton.jit(do_not_specialize=["key_ptr", "key_value", "threshold", "scale_bits", "M"])
OPTIONS = {"enable_fp_fusion": True}  # left unsaid, Triton 3.9 warns that its default will change


@triton.jit
def unpack_scale(scale_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return scale_bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)


def rate_arguments(drop: Drop) -> dict[str, Any]:
    return {
        "key_value": -1,  # a plan puts the key here where the host knows it
        "threshold": threshold(drop.p),
        "scale_bits": struct.unpack("q", struct.pack("d", scale(drop.p)))[0],  # Triton would round a float to fp32
    }


def mask_arguments(drop: Drop, shape: Sequence[int], row_multiple: int) -> dict[str, Any]:
    """For a kernel whose tile rows start at multiples of `row_multiple` and run along memory."""
    runs = mask_runs(shape, drop) if drop.shared_dims else ((1, math.prod(shape)),)
    stride, size = runs[0]
    elementwise = size == math.prod(shape)
    if row_multiple % 8 or not (elementwise or (size if stride == 1 else stride) % 8 == 0):
        grouping = SCATTERED
    else:
        grouping = BLOCKS if stride == 1 else REPEATED
    return {
        **rate_arguments(drop),
        "runs": () if elementwise else runs,
        "GROUPING": grouping.value,
        "ACTIVATION": drop.activation,
    }


def extent(tensor: Tensor) -> int:
    """A bound on the offsets in a tensor."""
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def offset_type(*extents: int) -> tl.dtype:
    return tl.int32 if max(extents) < NARROW_OFFSETS else tl.int64


def has_other_driver() -> bool:
    """Whether Triton's launches go to something other than a GPU, such as a simulator."""
    active = triton_driver()
    return active is not None and not isinstance(active, GPUDriver)


def launch(function: Any, grid: int, first: Tensor, /, *arguments: Any, **named: Any) -> None:
    """Launches on the device of `first`. Only a grid's first axis may exceed 65,535, so there is no other."""
    named |= OPTIONS
    with torch.cuda.device(first.device.index if first.is_cuda else -1):
        if is_recording(first):
            record(function, grid, first, dict(zip(function.arg_names, (first, *arguments), strict=False)) | named)
        else:
            function[(grid,)](first, *arguments, **named)
