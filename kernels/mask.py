"""The mask as Triton device functions. docs/mask.md is the specification.

A `mask` argument is (key, threshold, runs), with the runs of `_spec.mask_runs`, or none for an elementwise mask.
"""

import triton
import triton.language as tl

# How the decisions lie along a tile's rows, as `launch.grouping` finds it.
BLOCKS = tl.constexpr(0)  # each eight neighbours are one Philox block, so no output is wasted
REPEATED = tl.constexpr(1)  # each eight neighbours share one decision
SCATTERED = tl.constexpr(2)  # anything: one Philox call for each element


@triton.jit
def philox(c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, c3: tl.tensor, k0: tl.tensor, k1: tl.tensor) -> tl.tuple:
    """Philox4x32-10. One wide multiply gives both halves of a product, where tl.philox spends two."""
    for _ in tl.static_range(10):
        first = c0.to(tl.uint64) * 0xD2511F53
        second = c2.to(tl.uint64) * 0xCD9E8D57
        c0 = (second >> 32).to(tl.uint32) ^ c1 ^ k0
        c2 = (first >> 32).to(tl.uint32) ^ c3 ^ k1
        c1 = second.to(tl.uint32)
        c3 = first.to(tl.uint32)
        k0 = tl.add(k0, 0x9E3779B9, sanitize_overflow=False)
        k1 = tl.add(k1, 0xBB67AE85, sanitize_overflow=False)
    return c0, c1, c2, c3


@triton.jit
def position(offsets: tl.tensor, runs: tl.tuple) -> tl.tensor:
    """Where the elements at these offsets fall in something that broadcasts against them."""
    if len(runs) == 0:
        result = offsets
    else:
        result = tl.zeros_like(offsets)
        for r in tl.static_range(len(runs) - 1, -1, -1):
            result = result * runs[r][1] + offsets // runs[r][0] % runs[r][1]
    return result


@triton.jit
def _draw(mask: tl.tuple, blocks: tl.tensor) -> tl.tuple:
    """Each block's four words and its 16-bit threshold."""
    key, threshold = mask[0], mask[1].to(tl.uint64)
    low, k0 = blocks.to(tl.uint32), key.to(tl.uint32)
    zero = tl.zeros_like(low)
    high = zero
    if blocks.dtype.primitive_bitwidth == 64:
        high = (blocks >> 32).to(tl.uint32)
    w0, w1, w2, w3 = philox(low, high, zero, zero, k0, (key >> 32).to(tl.uint32))
    dither = tl.add(tl.mul(low, 0x9E3779B9, sanitize_overflow=False), k0, sanitize_overflow=False)
    return w0, w1, w2, w3, (threshold >> 32).to(tl.uint32) + (dither < threshold.to(tl.uint32)).to(tl.uint32)


@triton.jit
def keep_at(mask: tl.tuple, positions: tl.tensor) -> tl.tensor:
    """The decisions at any positions."""
    w0, w1, w2, w3, threshold = _draw(mask, positions >> 3)
    lane = positions.to(tl.uint32) & 7
    word = tl.where(lane < 4, tl.where(lane < 2, w0, w1), tl.where(lane < 6, w2, w3))
    return (word >> (lane % 2 * 16)) & 0xFFFF >= threshold


@triton.jit
def _drop_pairs(tile: tl.tensor, words: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Masks 16-bit values two at a time, in half the instructions that a compare and a select for each would take."""
    WIDTH: tl.constexpr = tile.shape[1]
    low, high = tl.split(tl.reshape(tile.to(tl.uint16, bitcast=True), (tile.shape[0], WIDTH // 8, 2, 2, 2)))
    # A lane below the threshold borrows, which sets the upper half of the difference.
    low_dropped = tl.sub(words & 0xFFFF, threshold, sanitize_overflow=False)
    high_dropped = tl.sub(words >> 16, threshold, sanitize_overflow=False)
    dropped = (low_dropped >> 16) | (high_dropped & 0xFFFF0000)
    pairs = (low.to(tl.uint32) | (high.to(tl.uint32) << 16)) & (dropped ^ 0xFFFFFFFF)
    return tl.reshape(tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)), tile.shape).to(
        tile.dtype, bitcast=True
    )


@triton.jit
def drop_tile(tile: tl.tensor, mask: tl.tuple, rows: tl.tensor, step: tl.tensor, GROUPING: tl.constexpr) -> tl.tensor:
    """Zeroes what is dropped of a tile whose element [i, j] has offset rows[i] + j * step.

    Only SCATTERED takes a step other than 1. Two calls for one tile share their Philox: the compiler merges them.
    """
    WIDTH: tl.constexpr = tile.shape[1]
    eighths = tl.arange(0, WIDTH // 8)[None, :]
    if GROUPING == SCATTERED:
        offsets = rows[:, None] + tl.arange(0, WIDTH).to(rows.dtype)[None, :] * step
        tile = tl.where(keep_at(mask, position(offsets, mask[2])), tile, 0)
    elif GROUPING == REPEATED:
        keep = keep_at(mask, position(rows[:, None] + eighths * 8, mask[2]))
        tile = tl.reshape(tl.where(keep[:, :, None], tl.reshape(tile, (tile.shape[0], WIDTH // 8, 8)), 0), tile.shape)
    else:
        if len(mask[2]) == 0:
            blocks = (rows >> 3)[:, None] + eighths
        else:
            blocks = position(rows[:, None] + eighths * 8, mask[2]) >> 3
        w0, w1, w2, w3, threshold = _draw(mask, blocks)
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3))  # the last join is the fastest axis
        if tile.dtype.primitive_bitwidth == 16:
            tile = _drop_pairs(tile, words, threshold[:, :, None, None])
        else:
            keep = tl.join(words & 0xFFFF, words >> 16) >= threshold[:, :, None, None, None]
            tile = tl.where(tl.reshape(keep, tile.shape), tile, 0)
    return tile
