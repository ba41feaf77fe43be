"""Flash attention with dropout: a kernel for forward, one for the query's gradient, and one for the keys' and value's.

Each result has one writer, so no atomic is needed, and every run gives the same gradients. `scores.py` explains the
arguments. `moments` holds each query's highest score, and the binary logarithm of its sum of weights.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdrop.backends.reference import Softmax
from fastdrop.kernels import launch, tuning
from fastdrop.kernels.launch import mask_arguments, offset_type, unpack_scale
from fastdrop.kernels.mask import read_key
from fastdrop.kernels.scores import (
    SET,
    SQUARE,
    choose_tiles,
    dropped,
    interleave,
    interleaved_keys,
    load_rows,
    next_tile,
    padded,
    pointers,
    row_length,
    scores_of,
    store_rows,
    strided,
    weights_of,
)
from fastdrop.kernels.tile import wait_for
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.op import Operand
from fastdrop.runtime.recorder import empty

kernel = triton.jit(do_not_specialize=["key_ptr", "key_value", "threshold", "scale_bits", "heads", "group", "Q", "K"])


@triton.jit
def _own_queries(heads: tl.tensor, Q: tl.tensor, OFFSET: tl.constexpr) -> tl.tuple:
    """This program's head, first query, and rows among those of all heads. The longest causal rows come first."""
    tiles = tl.cdiv(Q, SQUARE)
    matrix, start_m = tl.program_id(0) // tiles, (tiles - 1 - tl.program_id(0) % tiles) * SQUARE
    return (matrix // heads, matrix % heads), start_m, matrix.to(OFFSET) * Q + start_m + tl.arange(0, SQUARE)


@kernel
def attention_kernel(
    moments_ptr: tl.tensor,
    query: tl.tuple,
    keys: tl.tuple,
    value: tl.tuple,
    flags: tl.tuple,
    bits: tl.tuple,
    attn_mask: tl.tuple,
    bias: tl.tuple,
    out: tl.tuple,
    key_ptr: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    factor: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    SCALED: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    head, start_m, rows = _own_queries(heads, Q, OFFSET)
    offs_m, shared_head = start_m + tl.arange(0, SQUARE), (head[0], head[1] // group)
    masks = flags, bits, attn_mask, bias
    mask, factor = (read_key(key_ptr, key_value), threshold, ()), tl.cast(factor, tl.float32)
    q = load_rows(query, head, offs_m, Q, WIDTH)
    highest, total = tl.full((SQUARE,), float("-inf"), tl.float32), tl.zeros((SQUARE,), tl.float32)
    acc = tl.zeros((SQUARE, padded(VALUE_WIDTH)), tl.float32)
    for first in range(0, K, SET * SQUARE):
        starts = first + tl.arange(0, SET) * SQUARE
        count, remaining, masked = choose_tiles(masks, head, (Q, K), start_m, starts, CAUSAL)
        for _ in range(count):
            tile, is_masked, remaining = next_tile(remaining, masked)
            start_n = first + tile * SQUARE
            offs_n = start_n + interleaved_keys(SQUARE)
            k = load_rows(keys, shared_head, offs_n, K, WIDTH)
            scores = scores_of(q, k, masks, head, (Q, K), offs_m, start_n, is_masked, factor, CAUSAL, SCALED)
            earlier, highest = highest, tl.maximum(highest, tl.max(scores, 1))
            peak = tl.where(highest == float("-inf"), 0, highest)
            weights = weights_of(scores, peak[:, None], 0, factor, SCALED)
            shrink = weights_of(earlier - peak, 0, 0, factor, SCALED)
            total = total * shrink + tl.sum(weights, 1)
            v = load_rows(value, shared_head, offs_n, K, VALUE_WIDTH)
            # Reading the product here does the work of `wait_for`.
            acc = tl.fma(acc, shrink[:, None], tl.dot(dropped(weights.to(v.dtype), mask, rows, start_n, K), v))
    is_hidden = highest == float("-inf")  # such a row gives zeros, as in torch
    total = tl.where(total == 0, 1, total)
    store_rows(acc * (unpack_scale(scale_bits, tl.float32) / total)[:, None], out, head, offs_m, Q, VALUE_WIDTH)
    tl.store(moments_ptr + 2 * rows, tl.where(is_hidden, 0, highest), offs_m < Q)
    tl.store(moments_ptr + 2 * rows + 1, tl.log2(total), offs_m < Q)


@triton.jit
def _load_moments(moments_ptr: tl.tensor, rows: tl.tensor, inside: tl.tensor) -> tl.tuple:
    return tl.load(moments_ptr + 2 * rows, inside, 0)[:, None], tl.load(moments_ptr + 2 * rows + 1, inside, 0)[:, None]


@triton.jit
def _store_scores(
    tile: tl.tensor, operand: tl.tuple, head: tl.tuple, offs_m: tl.tensor, start_n: tl.tensor, Q: tl.tensor
) -> None:
    rows, columns = offs_m[:, None], start_n + tl.arange(0, tile.shape[1])[None, :]
    tl.store(pointers(operand, head, rows, columns), tile, (rows < Q) & (columns < row_length(operand)))


@kernel
def attention_query_kernel(
    moments_ptr: tl.tensor,
    query: tl.tuple,
    keys: tl.tuple,
    value: tl.tuple,
    flags: tl.tuple,
    bits: tl.tuple,
    attn_mask: tl.tuple,
    bias: tl.tuple,
    out: tl.tuple,
    grad: tl.tuple,
    means_ptr: tl.tensor,
    grad_query: tl.tuple,
    grad_scores: tl.tuple,
    key_ptr: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    factor: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    SCALED: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """Also writes `means`: each row's weighted mean of its weights' gradients. Dropout's scale is left for the end."""
    head, start_m, rows = _own_queries(heads, Q, OFFSET)
    offs_m, shared_head = start_m + tl.arange(0, SQUARE), (head[0], head[1] // group)
    masks = flags, bits, attn_mask, bias
    mask, factor = (read_key(key_ptr, key_value), threshold, ()), tl.cast(factor, tl.float32)
    scale = unpack_scale(scale_bits, tl.float32)
    g = load_rows(grad, head, offs_m, Q, VALUE_WIDTH)
    products = g.to(tl.float32) * load_rows(out, head, offs_m, Q, VALUE_WIDTH).to(tl.float32)
    mean = tl.sum(products, 1) / tl.maximum(scale, 1)  # at p = 1 the scale is 0, and so is the output
    tl.store(means_ptr + rows, mean, offs_m < Q)
    if grad_query is not None or grad_scores is not None:
        q = load_rows(query, head, offs_m, Q, WIDTH)
        peak, log_sum = _load_moments(moments_ptr, rows, offs_m < Q)
        acc = tl.zeros(q.shape, tl.float32)
        for first in range(0, K, SET * SQUARE):
            starts = first + tl.arange(0, SET) * SQUARE
            count, visible, masked = choose_tiles(masks, head, (Q, K), start_m, starts, CAUSAL)
            remaining = visible
            for _ in range(count):
                tile, is_masked, remaining = next_tile(remaining, masked)
                start_n = first + tile * SQUARE
                offs_n = start_n + interleaved_keys(SQUARE)
                k = load_rows(keys, shared_head, offs_n, K, WIDTH)
                v = load_rows(value, shared_head, offs_n, K, VALUE_WIDTH)
                scores = scores_of(q, k, masks, head, (Q, K), offs_m, start_n, is_masked, factor, CAUSAL, SCALED)
                weights = weights_of(scores, peak, log_sum, factor, SCALED)
                slopes = dropped(weights, mask, rows, start_n, K) * tl.dot(g, tl.trans(v)) - weights * mean[:, None]
                acc = wait_for(tl.dot(slopes.to(k.dtype), k, acc))
                if grad_scores is not None:
                    _store_scores(interleave(slopes * scale), grad_scores, head, offs_m, start_n, Q)
            if grad_scores is not None:  # the skipped tiles have a gradient of 0
                for start_n in range(first, tl.minimum(first + SET * SQUARE, K), SQUARE):
                    if visible >> tl.cast((start_n - first) // SQUARE, tl.uint32) & 1 == 0:
                        _store_scores(tl.zeros((SQUARE, SQUARE), tl.float32), grad_scores, head, offs_m, start_n, Q)
        if grad_query is not None:
            store_rows(acc * (factor * scale), grad_query, head, offs_m, Q, WIDTH)


@kernel
def attention_keys_kernel(
    moments_ptr: tl.tensor,
    query: tl.tuple,
    keys: tl.tuple,
    value: tl.tuple,
    flags: tl.tuple,
    bits: tl.tuple,
    attn_mask: tl.tuple,
    bias: tl.tuple,
    grad: tl.tuple,
    means_ptr: tl.tensor,
    grad_keys: tl.tuple,
    grad_value: tl.tuple,
    key_ptr: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    factor: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    SCALED: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """A program owns a tile of keys, and goes down the queries of each head that shares them."""
    tiles, shared_heads = tl.cdiv(K, SQUARE), heads // group
    matrix, start_n = tl.program_id(0) // tiles, tl.program_id(0) % tiles * SQUARE
    shared_head, offs_n = (matrix // shared_heads, matrix % shared_heads), start_n + interleaved_keys(SQUARE)
    masks = flags, bits, attn_mask, bias
    mask, factor = (read_key(key_ptr, key_value), threshold, ()), tl.cast(factor, tl.float32)
    k, v = load_rows(keys, shared_head, offs_n, K, WIDTH), load_rows(value, shared_head, offs_n, K, VALUE_WIDTH)
    for_keys, for_value = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    sets = tl.cdiv(Q, SET * SQUARE)
    for step in range(group * sets):
        member, first = step // sets, step % sets * (SET * SQUARE)
        head, starts = (shared_head[0], shared_head[1] * group + member), first + tl.arange(0, SET) * SQUARE
        count, remaining, masked = choose_tiles(masks, head, (Q, K), starts, start_n, CAUSAL)
        for _ in range(count):
            tile, is_masked, remaining = next_tile(remaining, masked)
            offs_m = first + tile * SQUARE + tl.arange(0, SQUARE)
            rows = (matrix * group + member).to(OFFSET) * Q + offs_m
            q, g = load_rows(query, head, offs_m, Q, WIDTH), load_rows(grad, head, offs_m, Q, VALUE_WIDTH)
            peak, log_sum = _load_moments(moments_ptr, rows, offs_m < Q)
            mean = tl.load(means_ptr + rows, offs_m < Q, 0)
            scores = scores_of(q, k, masks, head, (Q, K), offs_m, start_n, is_masked, factor, CAUSAL, SCALED)
            weights = weights_of(scores, peak, log_sum, factor, SCALED)
            kept = dropped(weights, mask, rows, start_n, K)
            slopes = kept * tl.dot(g, tl.trans(v)) - weights * mean[:, None]
            for_value = wait_for(tl.dot(tl.trans(kept.to(g.dtype)), g, for_value))
            for_keys = wait_for(tl.dot(tl.trans(slopes.to(q.dtype)), q, for_keys))
    scale = unpack_scale(scale_bits, tl.float32)
    if grad_keys is not None:
        store_rows(for_keys * (factor * scale), grad_keys, shared_head, offs_n, K, WIDTH)
    if grad_value is not None:
        store_rows(for_value * scale, grad_value, shared_head, offs_n, K, VALUE_WIDTH)


class Problem(NamedTuple):
    """What both passes read. The tensors have four dimensions."""

    query: Tensor
    keys: Tensor
    value: Tensor
    attn_mask: Operand  # if it is additive
    bias: Operand
    out: Tensor
    moments: Tensor
    flags: Operand
    bits: Operand


def _stages(problem: Problem) -> int:
    """A third stage hides the loads, but beyond a small step its shared memory costs more in resident programs."""
    step = SQUARE.value * 2 * (padded(problem.query.shape[3]) + padded(problem.value.shape[3]))
    step += sum(SQUARE.value**2 * term.itemsize for term in (problem.attn_mask, problem.bias) if term is not None)
    has_room = step + 48 * 1024 <= tuning.chip(problem.query.device).shared_bytes
    return 3 if step <= 24 * 1024 else 2 if has_room else 1


def _launch(function: Any, drop: Drop, key: Tensor, softmax: Softmax, problem: Problem, **results: Any) -> None:
    (batch, heads, queries, width), (_, shared_heads, length, value_width) = problem.query.shape, problem.value.shape
    mask, factor = mask_arguments(drop, (), 8), float(softmax.factor(width))
    owners, rows = (shared_heads, length) if function is attention_keys_kernel else (heads, queries)
    # One by one, because Triton 3.6 loses the types of nested tuples.
    operands = ("query", "keys", "value", "flags", "bits", "attn_mask", "bias")
    launch.launch(
        function,
        batch * owners * tuning.cdiv(rows, SQUARE.value),
        problem.moments,
        **{name: strided(getattr(problem, name)) for name in operands},
        **results,
        **{name: mask[name] for name in ("key_value", "threshold", "scale_bits")},
        key_ptr=key,
        heads=heads,
        group=heads // shared_heads,
        Q=queries,
        K=length,
        factor=factor,
        WIDTH=width,
        VALUE_WIDTH=value_width,
        CAUSAL=softmax.is_causal,
        SCALED=problem.attn_mask is not None or problem.bias is not None or not factor > 0,
        OFFSET=offset_type(batch * heads * queries * tuning.cdiv(length, 8)),
        num_warps=4,
        num_stages=_stages(problem),
    )


def forward(drop: Drop, key: Tensor, softmax: Softmax, problem: Problem) -> None:
    _launch(attention_kernel, drop, key, softmax, problem, out=strided(problem.out))


def backward(drop: Drop, key: Tensor, softmax: Softmax, problem: Problem, grad: Tensor, **grads: Operand) -> None:
    """Fills whichever it is given of the gradients of `query`, `keys`, `value` and `scores`."""
    given = {name: strided(grads.get(name)) for name in ("query", "keys", "value", "scores")}
    both = {"grad": strided(grad), "means_ptr": empty(grad, grad.shape[:3], torch.float32)}
    results = {"grad_query": given["query"], "grad_scores": given["scores"]}
    _launch(attention_query_kernel, drop, key, softmax, problem, out=strided(problem.out), **both, **results)
    if given["keys"] or given["value"]:
        _launch(
            attention_keys_kernel,
            drop,
            key,
            softmax,
            problem,
            **both,
            grad_keys=given["keys"],
            grad_value=given["value"],
        )
