"""Adds up the fp32 terms of a split sum, in a fixed order, and stores the result in its own dtype."""

import math

import triton
import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch
from fastdrop.kernels.launch import offset_type
from fastdrop.kernels.tuning import cdiv


@triton.jit(do_not_specialize=["M", "C", "size"])
def sum_kernel(
    terms_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    size: tl.tensor,
    UNIT: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """terms is [M, C]. Its first `size` columns add up to the first result, and the rest to the second."""
    C, size = C // UNIT * UNIT, size // UNIT * UNIT  # no change, but loads can then be as wide as UNIT
    offs_c = tl.program_id(0).to(OFFSET) * BLOCK_C + tl.arange(0, BLOCK_C)
    acc = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for first in range(0, M, BLOCK_M):
        offs_m = first + tl.arange(0, BLOCK_M).to(OFFSET)[:, None]
        acc += tl.load(terms_ptr + offs_m * C + offs_c[None, :], (offs_m < M) & (offs_c < C)[None, :], 0)
    total = tl.sum(acc, 0)
    if first_ptr is not None:
        tl.store(first_ptr + offs_c, total, offs_c < size)
    if second_ptr is not None:
        tl.store(second_ptr + offs_c - size, total, (offs_c >= size) & (offs_c < C))


def add_terms(
    terms: Tensor, size: int, first: Tensor | None, second: Tensor | None = None, tall: bool = False, unit: int = 0
) -> None:
    """The results are dense, and each row of `terms` lies as they do. `tall` is for hundreds of short rows.

    Where their size varies from call to call, one kernel serves every multiple of `unit`.
    """
    (count, width), (block_m, block_c) = terms.shape, (256, 16) if tall else (16, 128)
    constants = math.gcd(width, size, unit, 16), offset_type(count * width), block_m, block_c
    launch.launch(sum_kernel, cdiv(width, block_c), terms, first, second, count, width, size, *constants)
