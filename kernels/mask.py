"""The mask as Triton device functions. docs/mask.md is the specification.

A `mask` argument is (key, threshold, runs), with the runs of `drop.mask_runs`, or none for an elementwise mask.
"""

import triton
import triton.language as tl

# How the decisions lie along a tile's rows, as `launch.mask_arguments` finds it.
BLOCKS = tl.constexpr(0)  # each eight neighbours are one Philox block, so no output is wasted
REPEATED = tl.constexpr(1)  # each eight neighbours share one decision
SCATTERED = tl.constexpr(2)  # anything: one Philox call for each element

_LOW, _HIGH = tl.constexpr(0x0001), tl.constexpr(0x0100)  # the factors with which dp2a picks a word's lane
_HAS_ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)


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
def read_key(key_ptr: tl.tensor, key_value: tl.tensor) -> tl.tensor:
    """A key that the host knows is not negative and comes by value. Any other is read from memory."""
    return tl.load(key_ptr, key_value < 0, key_value.to(tl.int64))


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
def _word_of(lane: tl.tensor, w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor) -> tl.tensor:
    return tl.where(lane < 4, tl.where(lane < 2, w0, w1), tl.where(lane < 6, w2, w3))


@triton.jit
def keep_at(mask: tl.tuple, positions: tl.tensor) -> tl.tensor:
    """The decisions at any positions."""
    w0, w1, w2, w3, threshold = _draw(mask, positions >> 3)
    lane = positions.to(tl.uint32) & 7
    return (_word_of(lane, w0, w1, w2, w3) >> (lane % 2 * 16)) & 0xFFFF >= threshold


@triton.jit
def _drop_pairs(tile: tl.tensor, words: tl.tensor, picks: tl.tensor, minus: tl.tensor) -> tl.tensor:
    """Masks 16-bit values two at a time. The integer pipe is what limits these kernels, and this uses it twice a pair.

    dp2a picks a lane and subtracts the threshold. A lane below it borrows, which sets the difference's upper half.
    """
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 first, second;
        dp2a.lo.u32.u32 first, $2, $4, $6;
        dp2a.lo.u32.u32 second, $3, $5, $7;
        prmt.b32 first, first, second, 0x7632;
        lop3.b32 $0, $1, first, 0, 0x30;
        }""",
        "=r,r,r,r,r,r,r,r",
        [tile, words, picks, minus],
        tile.dtype,
        is_pure=True,
        pack=2,
    )


@triton.jit
def drop_held_blocks(tile: tl.tensor, mask: tl.tuple, blocks: tl.tensor) -> tl.tensor:
    """For a tile of which each thread holds whole blocks: element [i, j] is in blocks[i, j // 8].

    The lanes are then constants, and each thread draws its own blocks. After a tl.join, the draws would change threads.
    """
    w0, w1, w2, w3, threshold = _draw(mask, blocks[:, :, None])
    eights, lane = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 8)), tl.arange(0, 8)[None, None, :]
    words = _word_of(lane, w0, w1, w2, w3)
    if tile.dtype.primitive_bitwidth == 16 and _HAS_ASSEMBLY:
        eights = _drop_pairs(eights, words, tl.where(lane % 2 == 0, _LOW, _HIGH), -threshold.to(tl.int32))
    else:
        eights = tl.where(tl.where(lane % 2 == 0, words & 0xFFFF, words >> 16) >= threshold, eights, 0)
    return tl.reshape(eights, tile.shape)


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
        if tile.dtype.primitive_bitwidth == 16 and _HAS_ASSEMBLY:
            picks = tl.join(tl.full(words.shape, _LOW, tl.uint32), tl.full(words.shape, _HIGH, tl.uint32))
            minus = tl.broadcast_to((-threshold.to(tl.int32))[:, :, None, None, None], picks.shape)
            words, picks = tl.reshape(tl.join(words, words), tile.shape), tl.reshape(picks, tile.shape)
            tile = _drop_pairs(tile, words, picks, tl.reshape(minus, tile.shape))
        else:
            keep = tl.join(words & 0xFFFF, words >> 16) >= threshold[:, :, None, None, None]
            tile = tl.where(tl.reshape(keep, tile.shape), tile, 0)
    return tile


@triton.jit
def drop_both(
    loaded: tl.tensor, product: tl.tensor, mask: tl.tuple, rows: tl.tensor, GROUPING: tl.constexpr
) -> tl.tuple:
    """`drop_tile` for a tile from memory and one from the tensor cores, whose elements lie in other threads."""
    if loaded.dtype.primitive_bitwidth == 16 and product.dtype.primitive_bitwidth == 16 and _HAS_ASSEMBLY:
        # Tied to `loaded`, the flags are drawn in its layout, and they change threads at 2 bytes each.
        ones = tl.inline_asm_elementwise("mov.b32 $0, -1;", "=r,r", [loaded], tl.int16, is_pure=True, pack=2)
        flags = drop_tile(ones, mask, rows, 1, GROUPING)
        loaded, product = _and(loaded, flags), _and(product, flags)
    else:
        loaded, product = drop_tile(loaded, mask, rows, 1, GROUPING), drop_tile(product, mask, rows, 1, GROUPING)
    return loaded, product


@triton.jit
def _and(tile: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [tile, flags], tile.dtype, is_pure=True, pack=2)
