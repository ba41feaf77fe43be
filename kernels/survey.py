"""Reads attention's mask once, and flags each square of it, so that the kernels can skip those that it hides.

A boolean mask is also packed at one bit for each score.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch
from fastdrop.kernels.scores import ALTERS, SHOWS, SQUARE, pointers, strided
from fastdrop.kernels.tuning import cdiv
from fastdrop.runtime.drop import broadcasting_strides
from fastdrop.runtime.recorder import empty

# Libraries hide a score by adding the lowest float, which is -65,504 in float16. Such a score counts for nothing,
# provided that its row has one that the mask leaves alone.
HIDING, HARMLESS = tl.constexpr(-65000.0), tl.constexpr(-1000.0)


@triton.jit
def _any(condition: tl.tensor) -> tl.tensor:
    return tl.max(condition.to(tl.int32)) != 0


@triton.jit
def _is_harmless(entries: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(entries, inside, 0).to(tl.float32) > HARMLESS


@triton.jit(do_not_specialize=["stride_b", "stride_h", "stride_m", "heads", "Q", "K"])
def survey_kernel(
    mask_ptr: tl.tensor,
    flags: tl.tuple,
    bits: tl.tuple,
    stride_b: tl.int64,
    stride_h: tl.int64,
    stride_m: tl.int64,
    stride_n: tl.tensor,
    heads: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    UNIT: tl.constexpr,
    SKIPS_LOWEST: tl.constexpr,
) -> None:
    """One program for each square. The outer strides, and the rows in memory, are multiples of UNIT elements."""
    across, down = tl.cdiv(K, SQUARE), tl.cdiv(Q, SQUARE)
    pid = tl.program_id(0)
    square_n, square_m, matrix = pid % across, pid // across % down, pid // across // down
    head = (matrix // heads, matrix % heads)
    rows, steps = square_m * SQUARE + tl.arange(0, SQUARE)[:, None], tl.arange(0, SQUARE)[None, :]
    starts = mask_ptr + (head[0] * stride_b + head[1] * stride_h + rows * stride_m) * UNIT
    columns, end = square_n * SQUARE + steps, tl.cdiv(K, UNIT) * UNIT
    values = tl.load(starts + columns.to(tl.int64) * stride_n, (rows < Q) & (columns < end), 0)
    inside = (rows < Q) & (columns < K)
    if bits is not None:
        words = tl.sum(tl.reshape((values != 0).to(tl.int32) << steps % 32, (SQUARE, SQUARE // 32, 32)), 2)
        offs_word = square_n * (SQUARE // 32) + tl.arange(0, SQUARE // 32)[None, :]
        tl.store(pointers(bits, head, rows, offs_word), words, rows < Q)
        shows, alters = _any(words != 0), _any(inside & (values == 0))
    else:
        values = values.to(tl.float32)
        is_hidden = values <= (HIDING if SKIPS_LOWEST else float("-inf"))
        shows, alters = _any(inside & ~is_hidden), _any(inside & (values != 0))
        if not shows:  # look for a harmless entry where a usual row has one: at both ends and on the diagonal
            diagonal = tl.minimum(rows + tl.maximum(K - Q, 0), K - 1)
            has_one = _is_harmless(starts, rows < Q) | _is_harmless(starts + diagonal.to(tl.int64) * stride_n, rows < Q)
            has_one |= _is_harmless(starts + (K - 1).to(tl.int64) * stride_n, rows < Q)
            shows = _any(inside & (values != float("-inf")) & ~has_one)
    tl.store(pointers(flags, head, square_m, square_n), tl.where(shows, SHOWS, 0) | tl.where(alters, ALTERS, 0))


def empty_results(attn_mask: Tensor, keys: int) -> tuple[Tensor, Tensor | None]:
    """The flags, and a boolean mask's bits. Their rows are padded to 16 bytes, as `strided` wants."""
    batch, heads, queries, _ = attn_mask.shape
    squares = (queries + SQUARE.value - 1) // SQUARE.value, (keys + 16 * SQUARE.value - 1) // (16 * SQUARE.value) * 16
    flags = empty(attn_mask, (batch, heads, *squares), torch.int8)
    if attn_mask.dtype is not torch.bool:
        return flags, None
    return flags, empty(attn_mask, (batch, heads, queries, (keys + 127) // 128 * 4), torch.int32)


def survey(attn_mask: Tensor, keys: int, flags: Tensor, bits: Tensor | None, skips_lowest: bool) -> None:
    batch, heads, queries, length = attn_mask.shape
    *outer, last = broadcasting_strides(attn_mask)
    unit = 8 if bits is None and all(n % 8 == 0 for n in (*outer, length)) else 1
    grid = batch * heads * flags.shape[2] * cdiv(keys, SQUARE.value)
    tensors, strides = (attn_mask, strided(flags), strided(bits)), (*[stride // unit for stride in outer], last)
    launch.launch(survey_kernel, grid, *tensors, *strides, heads, queries, keys, unit, skips_lowest)
