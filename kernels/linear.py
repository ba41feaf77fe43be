"""Matrix products with the mask on one operand or on the result, which is S below.

S is [M, C] and contiguous, so an element's offset in it gives its decision. N is the product's third dimension.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastdrop._products import Linear, rows
from fastdrop._spec import Drop
from fastdrop.kernels import launch, tuning
from fastdrop.kernels.launch import kernel, mask_arguments, offset_type, unpack_scale
from fastdrop.kernels.mask import drop_tile
from fastdrop.kernels.tile import activate_output, dot, load_activated, store_dropped


@kernel
def masked_input_kernel(
    s_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    N: tl.tensor,
    stride_bk: tl.tensor,
    stride_bn: tl.tensor,
    stride_or: tl.tensor,
    stride_on: tl.tensor,
    part_length: tl.tensor,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TF32: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out[part] = S @ B + bias, or S.T @ B with S's column sums, over one part of the summed dimension."""
    BLOCK_R: tl.constexpr = BLOCK_C if TRANSPOSED else BLOCK_M
    BLOCK_K: tl.constexpr = BLOCK_M if TRANSPOSED else BLOCK_C
    R, K = (C, M) if TRANSPOSED else (M, C)
    pid = tl.program_id(0).to(OFFSET)
    tiles_n, tiles_r = tl.cdiv(N, BLOCK_N), tl.cdiv(R, BLOCK_R)
    first_n, first_r, part = pid % tiles_n * BLOCK_N, pid // tiles_n % tiles_r * BLOCK_R, pid // tiles_n // tiles_r
    offs_n = first_n + tl.arange(0, BLOCK_N)
    mask = (tl.load(key_ptr), threshold, runs)

    acc = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for step in range(tl.cdiv(tl.minimum(part_length, K - part * part_length), BLOCK_K)):
        first_k = part * part_length + step * BLOCK_K
        first_m, first_c = (first_k, first_r) if TRANSPOSED else (first_r, first_k)
        offs_m, offs_c = first_m + tl.arange(0, BLOCK_M), first_c + tl.arange(0, BLOCK_C)
        offs, inside = offs_m[:, None] * C + offs_c[None, :], (offs_m < M)[:, None] & (offs_c < C)[None, :]
        s = load_activated(s_ptr, saved_ptr, offs, inside, ACTIVATION, b_ptr.dtype.element_ty)
        s = drop_tile(s, mask, offs_m * C + first_c, 1, GROUPING)
        if sums_ptr is not None:
            sums += s.to(tl.float32)
        offs_k = first_k + tl.arange(0, BLOCK_K)
        b_inside = (offs_k < K)[:, None] & (offs_n < N)[None, :]
        b = tl.load(b_ptr + offs_k[:, None] * stride_bk + offs_n[None, :] * stride_bn, b_inside, 0)
        acc = dot(tl.trans(s) if TRANSPOSED else s, b, acc, TF32)

    scale = unpack_scale(scale_bits, tl.float32)
    acc *= scale
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, (offs_n < N) & (part == 0), 0).to(tl.float32)[None, :]
    offs_r = first_r + tl.arange(0, BLOCK_R)
    out_ptr += part * R * N + offs_r[:, None] * stride_or + offs_n[None, :] * stride_on
    tl.store(out_ptr, acc, (offs_r < R)[:, None] & (offs_n < N)[None, :])
    if sums_ptr is not None:
        totals = tl.sum(tl.sum(tl.reshape(sums, (BLOCK_M // 8, 8, BLOCK_C)), 0), 0)  # two short sums round less
        tl.store(sums_ptr + part * R + offs_r, totals * scale, (offs_r < R) & (first_n == 0))


@kernel
def masked_output_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    s_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    N: tl.tensor,
    stride_am: tl.tensor,
    stride_an: tl.tensor,
    stride_bn: tl.tensor,
    stride_bc: tl.tensor,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BACKWARD: tl.constexpr,
    TF32: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """S = A @ B + bias, then masked."""
    pid, tiles_c = tl.program_id(0).to(OFFSET), tl.cdiv(C, BLOCK_C)
    first_c = pid % tiles_c * BLOCK_C
    offs_m, offs_c = pid // tiles_c * BLOCK_M + tl.arange(0, BLOCK_M), first_c + tl.arange(0, BLOCK_C)
    in_m, in_c = (offs_m < M)[:, None], (offs_c < C)[None, :]

    acc = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for first_n in range(0, N, BLOCK_N):
        offs_n = first_n + tl.arange(0, BLOCK_N).to(OFFSET)
        a = tl.load(a_ptr + offs_m[:, None] * stride_am + offs_n[None, :] * stride_an, in_m & (offs_n < N)[None, :], 0)
        b = tl.load(b_ptr + offs_n[:, None] * stride_bn + offs_c[None, :] * stride_bc, (offs_n < N)[:, None] & in_c, 0)
        acc = dot(a, b, acc, TF32)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_c[None, :], in_c).to(tl.float32)

    offs, inside = offs_m[:, None] * C + offs_c[None, :], in_m & in_c
    acc = activate_output(acc, saved_ptr, offs, inside, ACTIVATION, BACKWARD) * unpack_scale(scale_bits, tl.float32)
    mask = (tl.load(key_ptr), threshold, runs)
    store_dropped(acc, s_ptr, residual_ptr, offs, inside, mask, offs_m * C + first_c, 1, GROUPING)


def _extent(matrix: Tensor) -> int:
    return matrix.shape[0] * matrix.stride(0) + matrix.shape[1] * matrix.stride(1)


def _constants(drop: Drop, s: Tensor, b: Tensor, *extents: int) -> dict[str, Any]:
    tf32 = b.dtype is torch.float32 and b.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    offset = offset_type(s.numel(), 256 * s.shape[-1], _extent(b), *extents)
    return {"TF32": tf32, "OFFSET": offset, **mask_arguments(drop, s.shape, s.shape[-1])}


def _masked_input(
    drop: Drop,
    key: Tensor,
    s: Tensor,
    saved: Tensor | None,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
    by_column: bool = False,
    with_sums: bool = False,
) -> list[Tensor]:
    """[S @ B + bias], or if `transposed` [S.T @ B] and S's column sums. `by_column` transposes the result."""
    C, N = s.shape[-1], b.shape[1]
    M = s.numel() // C
    R, K = (C, M) if transposed else (M, C)
    constants = {"TRANSPOSED": transposed, **_constants(drop, s, b, R * N)}
    shape, out_strides = ((N, R), (1, R)) if by_column else ((R, N), (N, 1))

    def run(tile: tuning.Tile) -> list[Tensor]:
        block_r, block_k = (tile.columns, tile.rows) if transposed else (tile.rows, tile.columns)
        tiles = tuning.cdiv(R, block_r) * tuning.cdiv(N, tile.other)
        parts, part_length = tuning.split(K, block_k, tiles, s.device)
        # Each part writes its own slice and torch adds them up, so the order of the sum is fixed.
        lead, dtype = ((), b.dtype) if parts == 1 else ((parts,), torch.float32)
        results = [s.new_empty(lead + size, dtype=dtype) for size in ([shape, (R,)] if with_sums else [shape])]
        pointers = s, saved, b, bias, results[0], results[1] if with_sums else None, key
        sizes = M, C, N, *b.stride(), *out_strides, part_length
        launch.launch(masked_input_kernel, tiles * parts, *pointers, *sizes, **constants, **tile.constants())
        return results if parts == 1 else [result.sum(0).to(b.dtype) for result in results]

    role = "transposed" if transposed else "input"
    case = role, M.bit_length(), C, N, s.dtype, b.dtype, drop.activation, constants["GROUPING"], with_sums
    return tuning.tuned(case, tuning.tiles(role, N, max(s.itemsize, b.itemsize)), run, s.device)


def _masked_output(
    drop: Drop,
    key: Tensor,
    a: Tensor,
    b: Tensor,
    s: Tensor,
    saved: Tensor | None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    backward: bool = False,
) -> None:
    (M, N), C = a.shape, b.shape[1]
    constants = {"BACKWARD": backward, **_constants(drop, s, b, _extent(a))}

    def run(tile: tuning.Tile) -> None:
        grid = tuning.cdiv(M, tile.rows) * tuning.cdiv(C, tile.columns)
        pointers, sizes = (a, b, bias, residual, saved, s, key), (M, C, N, *a.stride(), *b.stride())
        launch.launch(masked_output_kernel, grid, *pointers, *sizes, **constants, **tile.constants())

    case = "output", M.bit_length(), C, N, s.dtype, b.dtype, drop.activation, constants["GROUPING"], backward
    tuning.tuned(case, tuning.tiles("output", N, b.itemsize), run, s.device)


# The six products, as `_fused_ops` declares them.


def dropout_product(drop: Drop, _: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _masked_input(drop, key, x, None, weight.t(), bias)[0].view(*x.shape[:-1], weight.shape[0])


def dropout_product_grad_input(
    drop: Drop, _: Linear, key: Tensor, grad: Tensor, weight: Tensor, x: Tensor | None, grad_x: Tensor
) -> None:
    _masked_output(drop, key, rows(grad), weight, grad_x, x, backward=True)


def dropout_product_grad_weight(drop: Drop, _: Linear, key: Tensor, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return _masked_input(drop, key, x, None, rows(grad), transposed=True, by_column=True)[0]


def product_dropout(
    drop: Drop,
    _: Linear,
    key: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    saved: Tensor | None,
) -> None:
    _masked_output(drop, key, rows(x), weight.t(), out, saved, bias, residual)


def product_dropout_grad_input(
    drop: Drop, _: Linear, key: Tensor, grad: Tensor, saved: Tensor | None, x: Tensor, weight: Tensor
) -> Tensor:
    return _masked_input(drop, key, grad, saved, weight)[0].view(x.shape)


def product_dropout_grad_weight(
    drop: Drop, _: Linear, key: Tensor, grad: Tensor, saved: Tensor | None, x: Tensor, weight: Tensor, with_bias: bool
) -> list[Tensor]:
    return _masked_input(drop, key, grad, saved, rows(x), transposed=True, with_sums=with_bias)
