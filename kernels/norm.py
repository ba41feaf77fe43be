"""layer_norm(dropout(x) + residual) over the rows of contiguous [M, C] tensors, as one kernel each way.

The rows of x and of its gradient may come in another order: that of a transposed [M / inner, inner] matrix of rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch, tuning
from fastdrop.kernels.launch import kernel, mask_arguments, offset_type, unpack_scale
from fastdrop.kernels.mask import drop_tile, read_key
from fastdrop.kernels.sums import add_terms
from fastdrop.kernels.tile import store_dropped
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.op import Operands
from fastdrop.runtime.recorder import empty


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
    key_value: tl.int64,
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
    mask = (read_key(key_ptr, key_value), threshold, ())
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
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    GROUPING: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """sums[program] holds the weight's and the bias's gradient from that program's rows, so no atomic is needed.

    A row is read whole before it is written, so a gradient may lie over an operand whose rows are in the same order.
    """
    pid, offs_c = tl.program_id(0).to(OFFSET), tl.arange(0, BLOCK_C)[None, :]
    mask, scale = (read_key(key_ptr, key_value), threshold, ()), unpack_scale(scale_bits, tl.float32)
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
        if grad_total_ptr is not None:
            tl.store(grad_total_ptr + offs, grad, inside)
        if grad_x_ptr is not None:
            starts = _starts_in_x(offs_m, M, C, inner)
            store_dropped(grad * scale, grad_x_ptr, None, starts[:, None] + offs_c, inside, mask, starts, 1, GROUPING)
    if sums_ptr is not None:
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
        "inner": x.shape[1] if drop.order == (1, 0, 2) else 1,
        **{name: mask[name] for name in ("key_value", "threshold", "scale_bits", "GROUPING")},
        "OFFSET": offset_type(x.numel()),
        "BLOCK_M": max(1, 1024 // block),
        "BLOCK_C": block,
        "num_warps": max(4, block // 512),
    }


def add_norm(drop: Drop, key: Tensor, operands: Operands, eps: float, results: Operands) -> None:
    """From x, the residual, the weight and the bias to the output, the total and the moments."""
    named = _arguments(drop, operands[0], results[2])
    launch.launch(norm_kernel, tuning.cdiv(named["M"], named["BLOCK_M"]), *operands, *results, key, eps=eps, **named)


def add_norm_backward(drop: Drop, key: Tensor, operands: Operands, results: Operands) -> None:
    """From the gradient, the total, the moments and the weight to the gradients of forward's operands."""
    grad, named = operands[0], _arguments(drop, operands[1], operands[2])
    resident = tuning.chip(grad.device).multiprocessors * (8192 // max(1024, named["BLOCK_C"]))
    programs, terms = min(resident, tuning.cdiv(named["M"], named["BLOCK_M"])), None
    if results[2] is not None or results[3] is not None:
        programs = min(programs, tuning.cdiv(named["M"], 10))  # so the terms take less memory than torch's mask
        terms = empty(grad, (programs, 2 * named["C"]), torch.float32)
    launch.launch(norm_backward_kernel, programs, *operands, *results[:2], terms, key, **named)
    if terms is not None:
        add_terms(terms, named["C"], results[2], results[3], tall=True)
