"""Launches the kernels of `gemm.py` for a Linear with the mask on an operand or on the result, which is S below."""

import struct
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch, tuning
from fastdrop.kernels.gemm import both_gradients_kernel, masked_input_kernel, masked_output_kernel
from fastdrop.kernels.launch import extent, mask_arguments, offset_type
from fastdrop.kernels.sums import add_terms
from fastdrop.runtime.drop import Drop, scale
from fastdrop.runtime.library import NARROW, Linear, rows
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.recorder import contiguous, empty

_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Gemm(NamedTuple):
    """The mask on S, which p=0 leaves out, and the arithmetic."""

    drop: Drop
    key: Tensor
    wide: torch.dtype  # S is multiplied in this dtype
    factor: float = 1.0  # on the result
    same_kernels: bool = False  # for any number of rows

    def constants(self, s: Tensor, b: Tensor, *extents: int) -> dict[str, Any]:
        found = mask_arguments(self.drop, s.shape, s.shape[-1])
        return found | {
            "scale_bits": struct.unpack("q", struct.pack("d", scale(self.drop.p) * self.factor))[0],
            "GROUPING": found["GROUPING"] if self.drop.p else None,
            "WIDE": _TYPES[self.wide],
            "TF32": self.wide is torch.float32 and Linear().uses_tf32(b),
            "OFFSET": offset_type(s.numel(), extent(b), *extents),
        }

    def split(self, length: int, step: int, programs: int, tile: tuning.Tile, rank: int) -> tuple[int, int]:
        """With `same_kernels`, the shortest split-K chunk is one whose fp32 partial sums add a quarter to the bytes."""
        return tuning.split(length, step, programs, tile, self.key.device, 16 * max(rank, 16) * self.same_kernels)


def masked_input(
    gemm: Gemm,
    s: Tensor,
    saved: Tensor | None,
    b: Tensor,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    transposed: bool = False,
    sums: Tensor | None = None,
    copy: Tensor | None = None,
) -> None:
    """out = S @ B + bias, or if `transposed` S.T @ B, and then `sums` gets S's column sums. out is a dense matrix.

    `copy` gets the bits of `s`. It has no say in the choice of tile, so it cannot change the order of a sum.
    """
    C, (R, N) = s.shape[-1], out.shape
    M, K = s.numel() // C, b.shape[0]
    constants = {"TRANSPOSED": transposed, **gemm.constants(s, b, R * N)}

    def run(tile: tuning.Tile) -> None:
        block_r, block_k = (tile.columns, tile.rows) if transposed else (tile.rows, tile.columns)
        tiles = tuning.cdiv(R, block_r) * tuning.cdiv(N, tile.other)
        parts, part_length = gemm.split(K, block_k, tiles, tile, N)
        results = terms = [out, sums]
        if parts > 1 or gemm.same_kernels:  # each part writes its own row, so the order of the sum is fixed
            terms = [None if r is None else empty(s, (parts, r.numel()), torch.float32) for r in results]
        arguments = saved, b, bias, *terms, copy, gemm.key, M, C, N, *b.stride(), *out.stride(), part_length
        launch.launch(masked_input_kernel, tiles * parts, s, *arguments, **constants, **tile.constants())
        for result, slices in zip(results, terms, strict=True):
            if result is not None and slices is not None and slices is not result:
                add_terms(slices, result.numel(), result, unit=0 if transposed else N)

    tuning.tuned("transposed" if transposed else "input", constants, (M, C, N), (s, saved, b), run)


def masked_output(
    gemm: Gemm,
    a: Tensor,
    b: Tensor,
    s: Tensor,
    saved: Tensor | None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    backward: bool = False,
) -> None:
    (M, N), C = a.shape, b.shape[1]
    constants = {"BACKWARD": backward, **gemm.constants(s, b, extent(a))}

    def run(tile: tuning.Tile) -> None:
        grid = tuning.cdiv(M, tile.rows) * tuning.cdiv(C, tile.columns)
        pointers, sizes = (a, b, bias, residual, saved, s, gemm.key), (M, C, N, *a.stride(), *b.stride())
        launch.launch(masked_output_kernel, grid, *pointers, *sizes, **constants, **tile.constants())

    tuning.tuned("output", constants, (M, C, N), (a, None, b), run)


def _both_gradients(gemm: Gemm, operands: Operands, grad_x: Tensor, grad_weight: Tensor, added: Operand) -> None:
    grad, x, weight = map(contiguous, operands)
    (N, C), M = weight.shape, x.numel() // weight.shape[1]
    constants = gemm.constants(x, weight, M * N)

    def run(tile: tuning.Tile) -> None:
        tiles = tuning.cdiv(C, tile.columns)
        parts, part_length = gemm.split(M, tile.rows, tiles, tile, N)
        terms = empty(x, (parts, N * C), torch.float32)
        arguments = x, grad, weight, added, grad_x, terms, gemm.key, M, C, N, part_length
        launch.launch(both_gradients_kernel, tiles * parts, *arguments, **constants, **tile.constants())
        add_terms(terms, N * C, grad_weight)

    tuning.tuned("both", constants, (M, C, N), (x, None, weight), run)


def masked_input_backward(
    gemm: Gemm, operands: Operands, grad_x: Operand, grad_weight: Operand, added: Operand = None
) -> None:
    """The gradients of S @ weight.T. `added` goes into grad_x, and may be grad_x."""
    grad, x, weight = operands
    if grad_x is not None and grad_weight is not None and weight.shape[0] <= NARROW:
        return _both_gradients(gemm, operands, grad_x, grad_weight, added)
    if grad_x is not None:
        saved = None if gemm.drop.activation is None else x
        masked_output(gemm, rows(grad), weight, grad_x, saved, residual=added, backward=True)
    if grad_weight is not None:
        masked_input(gemm, x, None, rows(grad), grad_weight.t(), transposed=True)


def dropout_layer(
    drop: Drop, _: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, out: Tensor, copy: Operand = None
) -> None:
    masked_input(Gemm(drop, key, out.dtype), x, None, weight.t(), rows(out), bias=bias, copy=copy)


def dropout_layer_backward(
    drop: Drop, _: Linear, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    dtype = operands[0].dtype
    masked_input_backward(Gemm(drop, key, dtype), operands, grad_x, grad_weight)


def layer_dropout(drop: Drop, _: Linear, key: Tensor, operands: Operands, out: Tensor, saved: Operand = None) -> None:
    x, weight, bias, residual = operands
    gemm = Gemm(drop, key, weight.dtype)
    masked_output(gemm, rows(x), weight.t(), out, saved, bias=bias, residual=residual)


def layer_dropout_backward(
    drop: Drop, _: Linear, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand, grad_bias: Operand
) -> None:
    grad, saved, x, weight = operands
    dtype = (weight if x is None else x).dtype
    gemm = Gemm(drop, key, dtype)
    if grad_x is not None:
        masked_input(gemm, grad, saved, weight, rows(grad_x))
    if grad_weight is not None:
        masked_input(gemm, grad, saved, rows(x), grad_weight, transposed=True, sums=grad_bias)
