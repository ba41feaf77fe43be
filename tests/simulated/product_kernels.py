"""Plain tensor-core kernels for test_simulator.py: matmuls and a flash attention."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def tiled_matmul_kernel(
    a_ptr, b_ptr, out_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, ABS: tl.constexpr,
):  # fmt: skip
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):
        offs_k = first + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + offs_m * stride_am + offs_k[None] * stride_ak, (offs_m < M) & (offs_k[None] < K), 0)
        b = tl.load(b_ptr + offs_k[:, None] * stride_bk + offs_n * stride_bn, (offs_k[:, None] < K) & (offs_n < N), 0)
        acc = tl.dot(tl.abs(a) if ABS else a, b, acc)  # a computed operand stays in registers
    tl.store(out_ptr + offs_m * N + offs_n, acc, (offs_m < M) & (offs_n < N))


def matmul(a: Tensor, b: Tensor, tile: tuple[int, int, int], **options: Any) -> Tensor:
    (M, K), N = a.shape, b.shape[1]
    out, grid = a.new_full((M, N), torch.nan), (triton.cdiv(M, tile[0]), triton.cdiv(N, tile[1]))
    tiled_matmul_kernel[grid](a, b, out, M, N, K, *a.stride(), *b.stride(), *tile, **options)
    return out


@triton.jit
def chained_kernel(a_ptr, b_ptr, c_ptr, out_ptr, N: tl.constexpr):
    offs = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None]
    c = tl.load(c_ptr + offs)
    product = tl.dot(tl.load(a_ptr + offs), tl.load(b_ptr + offs)).to(c.dtype)
    tl.store(out_ptr + offs, tl.dot(tl.trans(product), c))
    tl.store(out_ptr + N * N + offs, tl.dot(c, product))
    tl.store(out_ptr + 2 * N * N + offs, tl.dot(c, tl.trans(product)))
    tl.store(out_ptr + 3 * N * N + offs, tl.trans(product))


@triton.jit
def _rows(ptr, offs, length, D: tl.constexpr):
    """The pointers to these rows of this program's head, and which of them exist."""
    return ptr + (tl.program_id(1) * length + offs[:, None]) * D + tl.arange(0, D)[None], offs[:, None] < length


@triton.jit
def _load(ptr, offs, length, D: tl.constexpr):
    pointers, inside = _rows(ptr, offs, length, D)
    return tl.load(pointers, inside, 0)


@triton.jit
def _store(ptr, offs, length, values):
    pointers, inside = _rows(ptr, offs, length, values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def _scores(products, queries, keys, length, scale, CAUSAL: tl.constexpr):
    """In base 2."""
    return tl.where(keys <= queries if CAUSAL else keys < length, products * (scale * LOG2_E), -float("inf"))


@triton.jit
def forward_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, length, scale,
    D: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    offs_m = tl.program_id(0) * OWN + tl.arange(0, OWN)
    q, acc = _load(q_ptr, offs_m, length, D), tl.zeros((OWN, D), tl.float32)
    top, total = tl.full((OWN,), -float("inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    for first in range(0, tl.minimum(length, (tl.program_id(0) + 1) * OWN) if CAUSAL else length, STEP):
        offs_n = first + tl.arange(0, STEP)
        k, v = _load(k_ptr, offs_n, length, D), _load(v_ptr, offs_n, length, D)
        scores = _scores(tl.dot(q, tl.trans(k)), offs_m[:, None], offs_n[None], length, scale, CAUSAL)
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
        top, total = new_top, total * shrink + tl.sum(p, 1)
    _store(out_ptr, offs_m, length, acc / total[:, None])
    tl.store(lse_ptr + tl.program_id(1) * length + offs_m, top + tl.log2(total), offs_m < length)


@triton.jit
def query_gradient_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, grad_ptr, lse_ptr, delta_ptr, dq_ptr, length, scale,
    D: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    offs_m, head = tl.program_id(0) * OWN + tl.arange(0, OWN), tl.program_id(1) * length
    q, grad = _load(q_ptr, offs_m, length, D), _load(grad_ptr, offs_m, length, D)
    delta = tl.sum(grad.to(tl.float32) * _load(out_ptr, offs_m, length, D), 1)
    tl.store(delta_ptr + head + offs_m, delta, offs_m < length)
    lse, dq = tl.load(lse_ptr + head + offs_m, offs_m < length, 0), tl.zeros((OWN, D), tl.float32)
    for first in range(0, length, STEP):
        offs_n = first + tl.arange(0, STEP)
        k, v = _load(k_ptr, offs_n, length, D), _load(v_ptr, offs_n, length, D)
        scores = _scores(tl.dot(q, tl.trans(k)), offs_m[:, None], offs_n[None], length, scale, CAUSAL)
        ds = tl.exp2(scores - lse[:, None]) * (tl.dot(grad, tl.trans(v)) - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq)
    _store(dq_ptr, offs_m, length, dq * scale)


@triton.jit
def key_gradients_kernel(
    q_ptr, k_ptr, v_ptr, grad_ptr, lse_ptr, delta_ptr, dk_ptr, dv_ptr, length, scale,
    D: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Works on transposed scores, so that both gradients take their first operand from registers."""
    offs_n, head = tl.program_id(0) * OWN + tl.arange(0, OWN), tl.program_id(1) * length
    k, v = _load(k_ptr, offs_n, length, D), _load(v_ptr, offs_n, length, D)
    dk, dv = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for first in range(0, length, STEP):
        offs_m = first + tl.arange(0, STEP)
        q, grad = _load(q_ptr, offs_m, length, D), _load(grad_ptr, offs_m, length, D)
        lse = tl.load(lse_ptr + head + offs_m, offs_m < length, 0)
        delta = tl.load(delta_ptr + head + offs_m, offs_m < length, 0)
        p = tl.exp2(_scores(tl.dot(k, tl.trans(q)), offs_m[None], offs_n[:, None], length, scale, CAUSAL) - lse[None])
        dv = tl.dot(p.to(q.dtype), grad, dv)
        dk = tl.dot((p * (tl.dot(v, tl.trans(grad)) - delta[None])).to(q.dtype), q, dk)
    _store(dk_ptr, offs_n, length, dk * scale)
    _store(dv_ptr, offs_n, length, dv)


def attention(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, own: int, **options: Any) -> tuple[Tensor, ...]:
    """The output and the three gradients, all [heads, length, D]. Each program has `own` rows."""
    heads, length, size = q.shape
    out, dq, dk, dv = torch.full((4, *q.shape), torch.nan, dtype=q.dtype)
    lse, delta = (torch.full((heads, length), torch.nan) for _ in range(2))
    grid, options = (triton.cdiv(length, own), heads), options | {"D": size, "OWN": own}
    forward_kernel[grid](q, k, v, out, lse, length, size**-0.5, **options)
    query_gradient_kernel[grid](q, k, v, out, grad, lse, delta, dq, length, size**-0.5, **options)
    key_gradients_kernel[grid](q, k, v, grad, lse, delta, dk, dv, length, size**-0.5, **options)
    return out, dq, dk, dv
