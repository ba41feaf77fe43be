"""Draws a mask at one bit for each decision, in a launch that Inductor makes itself.

Eight Philox blocks fill eight bytes: a position's byte is `position // 64 * 8 + position % 8`, and its bit is
`position // 8 % 8`. Neighbours so lie in neighbouring bytes, which a kernel that unpacks them loads as one vector.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from fastdrop.kernels.mask import BLOCKS, drop_tile

BLOCK = 1024  # bytes


@triton.jit
def bits_kernel(bits_ptr: tl.tensor, key_ptr: tl.tensor, high: tl.tensor, low: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The threshold comes in two halves, because Inductor in torch 2.11 cannot pass more than 32 bits."""
    groups = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    mask = (tl.load(key_ptr), tl.cast(high, tl.int64) * 2**24 + low, ())
    bits = tl.zeros((BLOCK // 8, 8), tl.int16)
    for bit in tl.static_range(8):
        bits |= drop_tile(tl.full(bits.shape, 1 << bit, tl.int16), mask, groups * 64 + bit * 8, 1, BLOCKS)
    tl.store(bits_ptr + groups[:, None] * 8 + tl.arange(0, 8)[None, :], bits.to(tl.uint8))


@triton_op("fastdrop::draw_bits", mutates_args=())
def draw_bits(key: Tensor, count: int, threshold: int) -> Tensor:
    """At least `count` decisions. Whole blocks need no bounds, and a spare one serves a count that may be zero."""
    grid = count // (8 * BLOCK) + 1
    bits = key.new_empty(grid * BLOCK, dtype=torch.uint8)
    wrap_triton(bits_kernel)[(grid,)](bits, key, *divmod(threshold, 2**24), BLOCK=BLOCK)
    return bits


def unpack(bits: Tensor) -> Tensor:
    """The decisions in row-major order, in few ops: Inductor splits a long chain, and then reuses less memory."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return ((bits.view(-1, 1, 8) >> shifts[:, None]) & 1).bool()
