"""A LoRA branch, as backends/branch.py describes it, on the kernels of `gemm.py` and one of its own."""

import torch
import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch, tuning
from fastdrop.kernels.launch import kernel
from fastdrop.kernels.linear import Gemm, masked_input, masked_input_backward, masked_output
from fastdrop.kernels.sums import add_terms
from fastdrop.kernels.tile import dot
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.library import rows
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.operands import Branch
from fastdrop.runtime.program import Function
from fastdrop.runtime.recorder import call, empty

ONE_READ_RANK = 16  # above it, the terms of low's gradient are more bytes than a second read of the output's
_MM_INTO = Function(lambda a, b, out: torch.mm(a, b, out=out), "mm", "out")


@kernel
def up_gradients_kernel(
    grad_ptr: tl.tensor,
    low_ptr: tl.tensor,
    up_ptr: tl.tensor,
    low_terms_ptr: tl.tensor,
    up_terms_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    N: tl.tensor,
    part_length: tl.tensor,
    WIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Both gradients of low @ up.T for N <= BLOCK_N, from one read of the [M, C] grad. All is contiguous.

    low_terms[tile] is low's gradient from one tile of columns, and up_terms[part] is up's from one part of the rows.
    """
    pid, tiles_c = tl.program_id(0).to(OFFSET), tl.cdiv(C, BLOCK_C)
    tile, part = pid % tiles_c, pid // tiles_c
    offs_c, offs_n = tile * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_N)[None, :]
    offs_up, in_up = offs_c[:, None] * N + offs_n, (offs_c < C)[:, None] & (offs_n < N)
    up = tl.load(up_ptr + offs_up, in_up, 0)

    acc = tl.zeros((BLOCK_C, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(tl.minimum(part_length, M - part * part_length), BLOCK_M)):
        offs_m = (part * part_length + step * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        offs_low, in_low = offs_m * N + offs_n, (offs_m < M) & (offs_n < N)
        grad = tl.load(grad_ptr + offs_m * C + offs_c[None, :], (offs_m < M) & (offs_c < C)[None, :], 0).to(WIDE)
        low = tl.load(low_ptr + offs_low, in_low, 0)
        grad_low = dot(grad, up, tl.zeros((BLOCK_M, BLOCK_N), tl.float32), False)
        tl.store(low_terms_ptr + tile * M * N + offs_low, grad_low, in_low)
        acc = dot(tl.trans(grad), low, acc, False)
    tl.store(up_terms_ptr + part * C * N + offs_up, acc, in_up)


def _up_gradients(gemm: Gemm, operands: Operands, grad_low: Tensor, grad_up: Tensor) -> None:
    grad, low, up = operands
    M, (C, N) = low.shape[0], up.shape
    constants = gemm.constants(grad, up, M * N)
    types = {name: constants[name] for name in ("WIDE", "OFFSET")}

    def run(tile: tuning.Tile) -> None:
        tiles = tuning.cdiv(C, tile.columns)
        parts, part_length = gemm.split(M, tile.rows, tiles, tile, N)
        low_terms, up_terms = empty(grad, (tiles, M * N), torch.float32), empty(grad, (parts, C * N), torch.float32)
        arguments = grad, low, up, low_terms, up_terms, M, C, N, part_length
        launch.launch(up_gradients_kernel, tiles * parts, *arguments, **types, **tile.constants())
        add_terms(low_terms, M * N, grad_low, unit=N)
        add_terms(up_terms, C * N, grad_up)

    tuning.tuned("unmasked_both", constants, (M, C, N), (grad, None, up), run)


def _down(branch: Branch, key: Tensor) -> Gemm:
    return Gemm(branch.drop, key, branch.input_dtype, branch.scale, same_kernels=True)


def _up(branch: Branch, key: Tensor) -> Gemm:
    return Gemm(Drop(0.0), key, branch.input_dtype, same_kernels=True)


def lora(branch: Branch, key: Tensor, operands: Operands, low: Tensor, out: Tensor, copy: Operand = None) -> None:
    x, down, up, bias, added = operands
    masked_input(_down(branch, key), x, None, down.t(), low, copy=copy)
    masked_output(_up(branch, key), low, up.t(), out, None, bias=bias, residual=added)


def lora_up_backward(branch: Branch, key: Tensor, operands: Operands, results: Operands) -> None:
    (grad, low, up), (grad_low, grad_up, grad_bias), gemm = operands, results, _up(branch, key)
    has_both = grad_low is not None and grad_up is not None and grad_bias is None
    if has_both and up.shape[1] <= ONE_READ_RANK and branch.input_dtype.itemsize == 2:
        return _up_gradients(gemm, operands, grad_low, grad_up)
    # With one dtype throughout, torch's GEMM does as well in one launch.
    if grad_low is not None and grad.dtype is up.dtype is grad_low.dtype:
        call(_MM_INTO, rows(grad), up, grad_low)
    elif grad_low is not None:
        masked_input(gemm, grad, None, up, grad_low)
    if grad_up is not None and grad_bias is None and grad.dtype is low.dtype is grad_up.dtype:
        call(_MM_INTO, rows(grad).t(), low, grad_up)
    elif grad_up is not None:
        masked_input(gemm, grad, None, low, grad_up, transposed=True, sums=grad_bias)


def lora_down_backward(branch: Branch, key: Tensor, operands: Operands, results: Operands, added: Operand) -> None:
    masked_input_backward(_down(branch, key), operands, results[0], results[1], added)
