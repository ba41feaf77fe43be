"""layer_norm(dropout(x) + residual) over the rows of contiguous [M, C] tensors, as one kernel each way.

The rows of x and of its gradient may come in another order: that of a transposed [M / inner, inner] matrix of rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdrop._spec import Drop
from fastdrop.kernels import launch, tuning
from fastdrop.kernels.launch import kernel, mask_arguments, offset_type, unpack_scale
from fastdrop.kernels.mask import drop_tile
from fastdrop.kernels.tile import store_dropped


@triton.jit
def _starts_in_x(offs_m: tl.tensor, M: tl.tensor, C: tl.tensor, inner: tl.tensor) -> tl.tensor:
    return (offs_m % inner * (M // inner) + offs_m // inner) * C


@kernel
def norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    inner: tl.tensor,
    eps: tl.tensor,
    threshold: tl.int64,
    scale_bits: tl.int64,
    GROUPING: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Also writes the total that it normalises, and each row's mean and reciprocal deviation."""
    offs_m, offs_c = tl.program_id(0).to(OFFSET) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_C)[None, :]
    offs, inside = offs_m[:, None] * C + offs_c, (offs_m < M)[:, None] & (offs_c < C)
    mask = (tl.load(key_ptr), threshold, ())
    starts = _starts_in_x(offs_m, M, C, inner)
    x, residual = tl.load(x_ptr + starts[:, None] + offs_c, inside, 0), tl.load(residual_ptr + offs, inside, 0)
    total = drop_tile(x, mask, starts, 1, GROUPING).to(tl.float32) * unpack_scale(scale_bits, tl.float32)
    total = (total + residual.to(tl.float32)).to(total_ptr.dtype.element_ty)  # backward must see the same values
    tl.store(total_ptr + offs, total, inside)

    mean = tl.sum(total.to(tl.float32), 1) / C
    centred = tl.where(inside, total.to(tl.float32) - mean[:, None], 0)
    rstd = 1 / tl.sqrt_rn(tl.sum(centred * centred, 1) / C + tl.cast(eps, tl.float32))
    tl.store(moments_ptr + 2 * offs_m, mean, offs_m < M)
    tl.store(moments_ptr + 2 * offs_m + 1, rstd, offs_m < M)
    out = centred * rstd[:, None]
    if weight_ptr is not None:
        out *= tl.load(weight_ptr + offs_c, offs_c < C).to(tl.float32)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + offs_c, offs_c < C).to(tl.float32)
    tl.store(out_ptr + offs, out, inside)


@kernel
def norm_backward_kernel(
    grad_ptr: tl.tensor,
    total_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    inner: tl.tensor,
    threshold: tl.int64,
    scale_bits: tl.int64,
    GROUPING: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """sums[program] holds the weight's and the bias's gradient from that program's rows, so no atomic is needed."""
    pid, offs_c = tl.program_id(0).to(OFFSET), tl.arange(0, BLOCK_C)[None, :]
    mask, scale = (tl.load(key_ptr), threshold, ()), unpack_scale(scale_bits, tl.float32)
    weight = 1.0
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + offs_c, offs_c < C, 0).to(tl.float32)
    for_weight, for_bias = tl.zeros((BLOCK_M, BLOCK_C), tl.float32), tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for first in range(pid * BLOCK_M, M, tl.num_programs(0) * BLOCK_M):
        offs_m = first + tl.arange(0, BLOCK_M).to(OFFSET)
        offs, inside = offs_m[:, None] * C + offs_c, (offs_m < M)[:, None] & (offs_c < C)
        grad, total = tl.load(grad_ptr + offs, inside, 0).to(tl.float32), tl.load(total_ptr + offs, inside, 0)
        mean = tl.load(moments_ptr + 2 * offs_m, offs_m < M, 0)[:, None]
        rstd = tl.load(moments_ptr + 2 * offs_m + 1, offs_m < M, 0)[:, None]
        normal = (total.to(tl.float32) - mean) * rstd
        for_weight += grad * normal
        for_bias += grad
        grad *= weight
        grad = (grad - (tl.sum(grad, 1)[:, None] + normal * tl.sum(grad * normal, 1)[:, None]) / C) * rstd
        tl.store(grad_total_ptr + offs, grad, inside)
        starts = _starts_in_x(offs_m, M, C, inner)
        store_dropped(grad * scale, grad_x_ptr, None, starts[:, None] + offs_c, inside, mask, starts, 1, GROUPING)
    tl.store(sums_ptr + 2 * pid * C + offs_c, tl.sum(for_weight, 0)[None, :], offs_c < C)
    tl.store(sums_ptr + (2 * pid + 1) * C + offs_c, tl.sum(for_bias, 0)[None, :], offs_c < C)


def _arguments(drop: Drop, x: Tensor, moments: Tensor) -> dict[str, Any]:
    rows = moments.numel() // 2
    width = x.numel() // rows
    block = max(8, 1 << (width - 1).bit_length())
    mask = mask_arguments(drop, x.shape, width)
    return {
        "M": rows,
        "C": width,
        "inner": 1 if x.is_contiguous() else x.shape[1],
        **{name: mask[name] for name in ("threshold", "scale_bits", "GROUPING")},
        "OFFSET": offset_type(x.numel()),
        "BLOCK_M": max(1, 1024 // block),
        "BLOCK_C": block,
        "num_warps": max(4, block // 512),
    }


def add_norm(
    drop: Drop,
    key: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out: Tensor,
    total: Tensor,
    moments: Tensor,
) -> None:
    named = _arguments(drop, x, moments)
    pointers = x, residual, weight, bias, out, total, moments, key
    launch.launch(norm_kernel, tuning.cdiv(named["M"], named["BLOCK_M"]), *pointers, eps=float(eps), **named)


def add_norm_backward(
    drop: Drop,
    key: Tensor,
    grad: Tensor,
    total: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    grad_x: Tensor,
    grad_total: Tensor,
    sums: Tensor,
) -> None:
    named = _arguments(drop, grad_x, moments)
    resident = tuning.chip(total.device).multiprocessors * (8192 // max(1024, named["BLOCK_C"]))
    programs = min(resident, tuning.cdiv(named["M"], named["BLOCK_M"]))
    parts = sums.new_empty((programs, *sums.shape))
    launch.launch(norm_backward_kernel, programs, grad, total, moments, weight, grad_x, grad_total, parts, key, **named)
    torch.sum(parts, 0, out=sums)
