"""The elementwise pass's backward, which also sums the input's gradient for a bias while it has it in registers.

The tensor is [outer, channels, inner] in memory. A tile's row is BLOCK_C neighbours: channels where inner is 1, and
else eight elements of one channel. Each program writes its own terms of the sum, so no atomic is needed.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch
from fastdrop.kernels.activation import activate
from fastdrop.kernels.launch import kernel, mask_arguments, offset_type, unpack_scale
from fastdrop.kernels.mask import drop_tile, read_key
from fastdrop.kernels.sums import add_terms
from fastdrop.kernels.tile import zero_sums
from fastdrop.kernels.tuning import cdiv
from fastdrop.runtime.drop import Drop, strides_in
from fastdrop.runtime.op import Operands
from fastdrop.runtime.recorder import empty

BLOCK = 2048
FEWEST_STEPS, MOST_PARTS = 4, 1024  # so the terms are small beside the tensor, and quick to add up


@kernel
def bias_backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    eighths: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PLANES: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """The innermost dimension has 8 * eighths elements. Counted so, the compiler sees that loads can be wide."""
    tiles = C if PLANES else tl.cdiv(C, BLOCK_C)
    tile, part = tl.program_id(0).to(OFFSET) % tiles, tl.program_id(0).to(OFFSET) // tiles
    offs_c = tl.arange(0, BLOCK_C)[None, :]
    channels = tile + tl.zeros((1, 1), OFFSET) if PLANES else tile * BLOCK_C + offs_c
    in_c = channels < (C if PLANES else eighths * 8)
    mask, scale = (read_key(key_ptr, key_value), threshold, runs), unpack_scale(scale_bits, tl.float32)
    bias = 0.0
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + channels, in_c, 0).to(tl.float32)
    sums = zero_sums(BLOCK_M, BLOCK_C, grad_x_ptr.dtype.element_ty)
    for first in range(part * BLOCK_M, M, tl.num_programs(0) // tiles * BLOCK_M):
        offs_m = first + tl.arange(0, BLOCK_M).to(OFFSET)
        if PLANES:
            rows = ((offs_m // eighths * C + tile) * eighths + offs_m % eighths) * 8
        else:
            rows = offs_m * eighths * 8 + tile * BLOCK_C
        offs, inside = rows[:, None] + offs_c, (offs_m < M)[:, None] & in_c
        grad = tl.load(grad_ptr + offs, inside, 0).to(tl.float32)
        if ACTIVATION is not None:
            _, grad = activate(tl.load(x_ptr + offs, inside, 0).to(tl.float32) + bias, grad, ACTIVATION)
            grad = tl.where((offs_m < M)[:, None], grad, 0)  # an infinite bias has a NaN slope
        grad = drop_tile((grad * scale).to(grad_x_ptr.dtype.element_ty), mask, rows, 1, GROUPING)
        tl.store(grad_x_ptr + offs, grad, inside)
        sums += grad.to(sums.dtype)
    if PLANES:
        tl.store(terms_ptr + part * C + tile, tl.sum(sums))
    else:
        tl.store(terms_ptr + part * C + channels, tl.sum(sums, 0)[None, :], in_c)


def backward(drop: Drop, key: Tensor, operands: Operands, grad_x: Tensor, grad_bias: Tensor) -> None:
    """From the gradient, over which grad_x may lie, and for an activation x and any bias that x lacks."""
    grad = operands[0]
    channels, inner = grad_bias.numel(), strides_in(drop.order, grad.shape)[drop.bias_dim]
    if planes := inner > 1:
        block_c, tiles, rows = 8, channels, grad.numel() // channels // 8
    else:
        block_c = min(128, 1 << (channels - 1).bit_length())
        tiles, rows = cdiv(channels, block_c), grad.numel() // channels
    parts = min(MOST_PARTS, cdiv(rows, FEWEST_STEPS * BLOCK // block_c))
    terms = empty(grad, (parts, channels), torch.float32)
    arguments = *operands[1:], grad_x, terms, key, rows, channels, (inner if planes else channels) // 8
    constants = {"PLANES": planes, "OFFSET": offset_type(grad.numel()), **mask_arguments(drop, grad.shape, 8)}
    launch.launch(
        bias_backward_kernel, tiles * parts, grad, *arguments, **constants, BLOCK_M=BLOCK // block_c, BLOCK_C=block_c
    )
    add_terms(terms, channels, grad_bias, tall=True)
