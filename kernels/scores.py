"""What attention's three kernels share: which tiles of the scores they visit, and each tile's scores and dropout.

An operand is a tensor of four dimensions, as `strided` gives it. `head` is (batch, head), and `lengths` is (queries,
keys). `masks` is (flags, bits, attn_mask, bias), each an operand or None. `survey` makes the first two.

The tensor cores give a thread two of each eight neighbouring scores, and one Philox block decides eight. So the keys of
a tile are interleaved: in each 32, column 8g + 2t + e holds key 8t + 2g + e, and each thread then has whole blocks.
"""

from typing import Any

import triton
import triton.language as tl

from fastdrop.kernels.mask import drop_held_blocks
from fastdrop.runtime.drop import broadcasting_strides

SQUARE = tl.constexpr(64)  # a tile has this many queries by this many keys, and one flag
SHOWS, ALTERS = tl.constexpr(1), tl.constexpr(2)  # the mask lets some score through; it changes some score
SET = tl.constexpr(32)  # tiles that are chosen at once, as the bits of a word
LOG2_E = tl.constexpr(1.4426950408889634)


def strided(tensor: Any) -> tuple[Any, ...] | None:
    """The tensor, its outer strides in bytes, its last stride, and a row's length in bytes.

    Triton compiles anew unless an integer stays a multiple of 16, and for aligned rows these do at every length.
    """
    if tensor is None:
        return None
    *outer, last = broadcasting_strides(tensor)
    return tensor, *[stride * tensor.itemsize for stride in outer], last, tensor.shape[3] * tensor.itemsize


@triton.constexpr_function
def padded(width: int) -> int:
    """A width that the tensor cores take."""
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _widened(number: tl.tensor) -> tl.tensor:
    """It is not negative. Known to be so, a product of two takes one instruction."""
    number = number + tl.zeros((), tl.int32)
    return number.to(tl.uint32).to(tl.int64) if number.dtype == tl.int32 else number


@triton.jit
def pointers(operand: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    ptr, stride_b, stride_h, stride_m, stride_n, _ = operand
    b, h = head
    start = ptr.to(tl.pointer_type(tl.int8)) + b.to(tl.int64) * stride_b + h.to(tl.int64) * stride_h
    return (start + _widened(rows) * _widened(stride_m)).to(ptr.dtype) + columns.to(tl.int64) * stride_n


@triton.jit
def row_length(operand: tl.tuple) -> tl.tensor:
    ptr, _, _, _, _, row_bytes = operand
    return row_bytes // (ptr.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _inside(rows: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    columns = tl.arange(0, padded(WIDTH))[None, :]
    return columns, (rows < count)[:, None] & (columns < WIDTH)


@triton.jit
def load_rows(operand: tl.tuple, head: tl.tuple, rows: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns, inside = _inside(rows, count, WIDTH)
    return tl.load(pointers(operand, head, rows[:, None], columns), inside, 0)


@triton.jit
def store_rows(
    tile: tl.tensor, operand: tl.tuple, head: tl.tuple, rows: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> None:
    columns, inside = _inside(rows, count, WIDTH)
    tl.store(pointers(operand, head, rows[:, None], columns), tile, inside)


@triton.jit
def interleaved_keys(COUNT: tl.constexpr) -> tl.tensor:
    """The key that each column holds."""
    column = tl.arange(0, COUNT)
    return (column & ~0b11110) | (column >> 2 & 0b110) | (column << 2 & 0b11000)


@triton.jit
def interleave(tile: tl.tensor) -> tl.tensor:
    """From the keys' own order to the interleaved one, or back. It only renames registers."""
    parts = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 32, 4, 4, 2))
    return tl.reshape(tl.permute(parts, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def choose_tiles(
    masks: tl.tuple,
    head: tl.tuple,
    lengths: tl.tuple,
    start_m: tl.tensor,
    start_n: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Of the SET tiles that start here: how many are visible, which ones, and which ones need masking."""
    flags, _, _, _ = masks
    Q, K = lengths
    start_m, start_n = tl.broadcast(start_m, start_n)
    is_visible, is_masked = (start_m < Q) & (start_n < K), start_n + SQUARE > K
    if CAUSAL:
        is_visible &= start_n <= start_m
        is_masked |= start_n == start_m
    if flags is not None:
        found = tl.load(pointers(flags, head, start_m // SQUARE, start_n // SQUARE), is_visible, 0)
        is_visible &= found & SHOWS != 0
        is_masked |= found & ALTERS != 0
    bit = tl.full((SET,), 1, tl.uint32) << tl.arange(0, SET).to(tl.uint32)
    return tl.sum(is_visible.to(tl.int32)), tl.sum(tl.where(is_visible, bit, 0)), tl.sum(tl.where(is_masked, bit, 0))


@triton.jit
def next_tile(remaining: tl.tensor, masked: tl.tensor) -> tl.tuple:
    """The first tile of a set, whether it needs masking, and the rest. A loop over these can still be pipelined."""
    rest = remaining & (remaining - 1)
    lowest = remaining ^ rest
    exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return exponent, masked & lowest != 0, rest


@triton.jit
def _term(operand: tl.tuple, head: tl.tuple, rows: tl.tensor, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    inside = (rows < count) & (columns < row_length(operand))
    return interleave(tl.load(pointers(operand, head, rows, columns), inside, 0)).to(tl.float32)


@triton.jit
def scores_of(
    query: tl.tensor,
    keys: tl.tensor,
    masks: tl.tuple,
    head: tl.tuple,
    lengths: tl.tuple,
    offs_m: tl.tensor,
    start_n: tl.tensor,
    is_masked: tl.tensor,
    factor: tl.tensor,
    CAUSAL: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """Unless they are SCALED, `weights_of` multiplies them by the factor, which there costs nothing."""
    _, bits, attn_mask, bias = masks
    Q, K = lengths
    rows, columns = offs_m[:, None], start_n + tl.arange(0, SQUARE)[None, :]
    scores = tl.dot(query, tl.trans(keys))
    if SCALED:
        scores *= factor
    if bias is not None:
        scores += _term(bias, head, rows, columns, Q)
    if attn_mask is not None:
        scores += _term(attn_mask, head, rows, columns, tl.where(is_masked, Q, 0))
    masked = scores
    if is_masked:
        if bits is not None:
            words = start_n // 32 + tl.arange(0, SQUARE // 32)[None, :]
            shown = tl.load(pointers(bits, head, rows, words), (rows < Q) & (words * 32 < K), 0)
            shown = shown[:, :, None] >> interleaved_keys(32)[None, None, :]
            is_shown = tl.reshape(shown & 1 != 0, (SQUARE, SQUARE))
        else:
            ends = tl.minimum(rows + 1, K) if CAUSAL else K
            is_shown = interleaved_keys(SQUARE)[None, :] < ends - start_n
        masked = tl.where(is_shown, scores, float("-inf"))
    # This costs nothing. Through the branch alone Triton would not see that one product feeds the next.
    return tl.where(is_masked, masked, scores)


@triton.jit
def weights_of(
    scores: tl.tensor, peak: tl.tensor, log_sum: tl.tensor, factor: tl.tensor, SCALED: tl.constexpr
) -> tl.tensor:
    """exp(scores - peak) / 2**log_sum. They stay apart, as a peak at the lowest float would swallow the logarithm."""
    if SCALED:
        return tl.exp2((scores - peak) * LOG2_E - log_sum)
    else:
        return tl.exp2(scores * (factor * LOG2_E) - (peak * (factor * LOG2_E) + log_sum))


@triton.jit
def dropped(weights: tl.tensor, mask: tl.tuple, rows: tl.tensor, start_n: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`rows` counts the queries of all heads."""
    blocks = (rows * tl.cdiv(keys, 8) + start_n // 8)[:, None] + tl.arange(0, weights.shape[1] // 8)[None, :]
    return interleave(drop_held_blocks(interleave(weights), mask, blocks))
