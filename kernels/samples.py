"""The passes of csrc/samples.h in Triton. Each program works out its own sample's row from the key.

A sample is cut into lines of `width` elements, along which gamma runs. A program has a few tiles of one column.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch
from fastdrop.kernels.launch import offset_type, rate_arguments, unpack_scale
from fastdrop.kernels.mask import philox, read_key
from fastdrop.kernels.sums import add_terms
from fastdrop.kernels.tuning import cdiv
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.operands import Pass, Samples, Weights
from fastdrop.runtime.recorder import empty

TILE, WIDEST = 2048, 128
MOST_STEPS = 4  # tiles for each program, which repay its shuffle
ONES, SCALED = tl.constexpr(Weights.ONES.value), tl.constexpr(Weights.SCALED.value)

_kernel = triton.jit(do_not_specialize=["key_ptr", "key_value", "threshold", "scale_bits", "N", "rows", "parts"])


@triton.jit
def _below(word: tl.tensor, count: tl.tensor) -> tl.tensor:
    return ((word.to(tl.uint64) * count.to(tl.uint64)) >> 32).to(tl.uint32)


@triton.jit
def _swap_or_not(place: tl.tensor, word: tl.tensor, count: tl.tensor) -> tl.tensor:
    partner = _below(word, count) + (count - place)
    partner = tl.where(partner < count, partner, tl.sub(partner, count, sanitize_overflow=False))
    mixed = tl.mul(tl.maximum(place, partner) ^ word, 0x9E3779B9, sanitize_overflow=False)
    return tl.where(tl.mul(mixed ^ (mixed >> 16), 0xD2511F53, sanitize_overflow=False) >> 31 != 0, partner, place)


@triton.jit
def _decide(key: tl.tensor, threshold: tl.tensor, sample: tl.tensor, N: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The sample's row, and whether it is kept."""
    count, low, high = N.to(tl.uint32), key.to(tl.uint32), (key >> 32).to(tl.uint32)
    zero = tl.zeros_like(low)
    w0, w1, w2, w3 = philox(zero, zero, zero, zero, low, high)
    dropped = (count.to(tl.uint64) * ((threshold.to(tl.uint64) + 0xFFFF) >> 16) + w0.to(tl.uint64)) >> 32
    place = sample.to(tl.uint32) + _below(w1, count)
    place = tl.where(place < count, place, tl.sub(place, count, sanitize_overflow=False))
    place = _swap_or_not(_swap_or_not(place, w2, count), w3, count)
    for block in tl.static_range(1, 4):
        w0, w1, w2, w3 = philox(zero + block, zero, zero, zero, low, high)
        place = _swap_or_not(_swap_or_not(place, w0, count), w1, count)
        place = _swap_or_not(_swap_or_not(place, w2, count), w3, count)
    return tl.where(rows == N, sample, place.to(tl.int32)), place < count - dropped.to(tl.uint32)


@_kernel
def samples_kernel(
    source_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    other_ptr: tl.tensor,
    out_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    drawn_ptr: tl.tensor,
    key_ptr: tl.tensor,
    N: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    TAKES: tl.constexpr,
    WEIGHTS: tl.constexpr,
    UNIT: tl.constexpr,
    OFFSET: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    wide: tl.constexpr = tl.float64 if out_ptr.dtype.element_ty == tl.float64 else tl.float32
    size, width = (
        tl.cast(size, OFFSET) * UNIT,
        tl.cast(width, OFFSET) * UNIT,
    )  # counted so, the compiler sees that loads can be wide
    tiles, program = tl.cdiv(width, BLOCK_C), tl.program_id(0)
    tile, part, sample = program % tiles, program // tiles % parts, program // tiles // parts
    key = read_key(key_ptr, key_value)
    if drawn_ptr is not None:
        tl.store(drawn_ptr, key, program == 0)
    row, counts = _decide(key, threshold, sample.to(tl.int32), N, rows)
    if WEIGHTS == ONES:
        counts = row < rows
    if not TAKES or row < rows:
        offs_c = tile * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        in_batch, in_rows = sample.to(OFFSET) * size, row.to(OFFSET) * size
        weight = unpack_scale(scale_bits, wide) if WEIGHTS == SCALED else 1.0
        gamma = 1.0 if gamma_ptr is None else tl.load(gamma_ptr + offs_c, offs_c < width, 0).to(wide)
        sums = tl.zeros((BLOCK_M, BLOCK_C), wide)
        for step in tl.static_range(STEPS):
            offs = ((part.to(OFFSET) * STEPS + step) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]) * width + offs_c
            inside = (offs < size) & (offs_c < width)
            is_read = tl.where(counts, inside, False)
            value = tl.load(source_ptr + (in_batch if TAKES else in_rows) + offs, is_read, 0).to(wide) * weight
            if terms_ptr is not None:
                sums += value * tl.load(other_ptr + in_rows + offs, is_read, 0).to(wide)
            if gamma_ptr is not None:
                value = tl.where(counts, value * gamma, 0)
            if not TAKES and other_ptr is not None:
                value += tl.load(other_ptr + in_batch + offs, inside).to(wide)
            tl.store(out_ptr + (in_rows if TAKES else in_batch) + offs, value, inside)
        if terms_ptr is not None:
            offs_t = (row.to(OFFSET) * parts + part) * width + offs_c
            tl.store(terms_ptr + offs_t, tl.sum(sums, 0)[None, :], offs_c < width)


@_kernel
def table_kernel(
    table_ptr: tl.tensor,
    key_ptr: tl.tensor,
    N: tl.tensor,
    rows: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, count = sample < N, N.to(tl.int64)
    row, is_kept = _decide(read_key(key_ptr, key_value), threshold, tl.minimum(sample, N - 1), N, rows)
    tl.store(table_ptr + sample, row, inside)
    tl.store(table_ptr + count + row, sample, inside)
    tl.store(table_ptr + 2 * count + sample, is_kept.to(tl.int64), inside)


def move(drop: Drop, key: Tensor, kind: Pass, weights: Weights, operands: Samples) -> None:
    source, gamma, other, out, grad_gamma, drawn = operands
    assert source is not None
    rows, batch = (out, source) if kind is Pass.TAKE else (source, out)
    size, width = math.prod(batch.shape[1:]), WIDEST if gamma is None else gamma.numel()
    unit, exact = math.gcd(size, width, 8), math.gcd(width, WIDEST)
    block_c = exact if exact >= 32 else min(WIDEST, triton.next_power_of_2(width))
    is_small = size <= TILE // 4  # one warp is enough
    block_m = TILE // (4 if is_small else 1) // block_c
    steps = MOST_STEPS if size >= 4 * MOST_STEPS * TILE else 1
    parts = cdiv(cdiv(size, width), steps * block_m)
    terms = None if grad_gamma is None else empty(out, (rows.shape[0] * parts, width), torch.float32)
    sizes = batch.shape[0], rows.shape[0], parts, size // unit, width // unit
    constants: dict[str, Any] = {"TAKES": kind is Pass.TAKE, "WEIGHTS": weights.value, "UNIT": unit, "STEPS": steps}
    constants |= {"OFFSET": offset_type(batch.numel(), steps * block_m * width), "BLOCK_M": block_m, "BLOCK_C": block_c}
    constants |= {"num_warps": 1 if is_small else 4, **rate_arguments(drop)}
    grid = batch.shape[0] * parts * cdiv(width, block_c)
    launch.launch(samples_kernel, grid, source, gamma, other, out, terms, drawn, key, *sizes, **constants)
    if terms is not None:
        add_terms(terms, width, grad_gamma, tall=True)


def write_table(drop: Drop, key: Tensor, rows: int, table: Tensor) -> None:
    samples = table.shape[1]
    launch.launch(table_kernel, cdiv(samples, 128), table, key, samples, rows, **rate_arguments(drop), BLOCK=128)
