"""Gathers a matrix's columns, which packs the kept features for a smaller GEMM and spreads its gradients out again."""

import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch
from fastdrop.kernels.activation import activate
from fastdrop.kernels.launch import extent, kernel, offset_type
from fastdrop.kernels.tuning import cdiv

BLOCK_M, BLOCK_C = 32, 128


@kernel
def gather_kernel(
    source_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    result_ptr: tl.tensor,
    index_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    source_strides: tl.tuple,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    pid, tiles_c = tl.program_id(0).to(OFFSET), tl.cdiv(C, BLOCK_C)
    offs_m = (pid // tiles_c * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    offs_c = (pid % tiles_c * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    # This puts a warp's lanes along the columns. With no known alignment it cannot widen the loads.
    index = tl.max_contiguous(tl.load(index_ptr + offs_c, offs_c < C, -1).to(OFFSET), (1, 2))
    source_ptr += offs_m * source_strides[0] + index * source_strides[1]
    value = tl.load(source_ptr, (offs_m < M) & (index >= 0), 0).to(tl.float32)
    offs, inside = offs_m * C + offs_c, (offs_m < M) & (offs_c < C)
    if saved_ptr is not None:
        _, value = activate(tl.load(saved_ptr + offs, inside).to(tl.float32), value, ACTIVATION)
        value = tl.where(index >= 0, value, 0)  # a dropped NaN has a NaN slope
    else:
        value, _ = activate(value, value, ACTIVATION)
    tl.store(result_ptr + offs, value * scale, inside)


def gather(
    source: Tensor, index: Tensor, result: Tensor, scale: float, activation: str | None, saved: Tensor | None = None
) -> None:
    """result[m, c] = scale * activation(source[m, index[c]]), or 0 for an index of -1. The result is contiguous.

    With a saved tensor, laid out as the result, the activation's slope there applies instead.
    """
    rows, width = result.shape
    arguments = source, saved, result, index, rows, width, source.stride(), scale, activation
    constants = {"OFFSET": offset_type(extent(source), extent(result)), "BLOCK_M": BLOCK_M, "BLOCK_C": BLOCK_C}
    launch.launch(gather_kernel, cdiv(rows, BLOCK_M) * cdiv(width, BLOCK_C), *arguments, **constants, num_warps=8)
