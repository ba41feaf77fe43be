"""Launches the kernels of `gemm.py` for a Linear with the mask on an operand or on the result, which is S below."""

from typing import Any

import torch
from torch import Tensor

from fastdrop.backends.library import NARROW, Linear, rows
from fastdrop.kernels import launch, tuning
from fastdrop.kernels.gemm import both_gradients_kernel, masked_input_kernel, masked_output_kernel
from fastdrop.kernels.launch import extent, mask_arguments, offset_type
from fastdrop.kernels.sums import add_terms
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.recorder import contiguous, empty


def _constants(drop: Drop, s: Tensor, b: Tensor, *extents: int) -> dict[str, Any]:
    offset = offset_type(s.numel(), extent(b), *extents)
    return {"TF32": Linear().uses_tf32(b), "OFFSET": offset, **mask_arguments(drop, s.shape, s.shape[-1])}


def _masked_input(
    drop: Drop,
    key: Tensor,
    s: Tensor,
    saved: Tensor | None,
    b: Tensor,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    transposed: bool = False,
    sums: Tensor | None = None,
) -> None:
    """out = S @ B + bias, or if `transposed` S.T @ B, and then `sums` gets S's column sums. out is a dense matrix."""
    C, (R, N) = s.shape[-1], out.shape
    M, K = s.numel() // C, b.shape[0]
    constants = {"TRANSPOSED": transposed, **_constants(drop, s, b, R * N)}

    def run(tile: tuning.Tile) -> None:
        block_r, block_k = (tile.columns, tile.rows) if transposed else (tile.rows, tile.columns)
        tiles = tuning.cdiv(R, block_r) * tuning.cdiv(N, tile.other)
        parts, part_length = tuning.split(K, block_k, tiles, tile, s.device)
        results = terms = [out, sums]
        if parts > 1:  # each part writes its own row, so the order of the sum is fixed
            terms = [None if r is None else empty(s, (parts, r.numel()), torch.float32) for r in results]
        sizes = M, C, N, *b.stride(), *out.stride(), part_length
        launch.launch(
            masked_input_kernel, tiles * parts, s, saved, b, bias, *terms, key, *sizes, **constants, **tile.constants()
        )
        for result, slices in zip(results, terms, strict=True):
            if result is not None and slices is not None and parts > 1:
                add_terms(slices, result.numel(), result)

    tuning.tuned("transposed" if transposed else "input", constants, (M, C, N), (s, saved, b), run)


def _masked_output(
    drop: Drop,
    key: Tensor,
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
    constants = {"BACKWARD": backward, **_constants(drop, s, b, extent(a))}

    def run(tile: tuning.Tile) -> None:
        grid = tuning.cdiv(M, tile.rows) * tuning.cdiv(C, tile.columns)
        pointers, sizes = (a, b, bias, residual, saved, s, key), (M, C, N, *a.stride(), *b.stride())
        launch.launch(masked_output_kernel, grid, *pointers, *sizes, **constants, **tile.constants())

    tuning.tuned("output", constants, (M, C, N), (a, None, b), run)


def _both_gradients(drop: Drop, key: Tensor, operands: Operands, grad_x: Tensor, grad_weight: Tensor) -> None:
    grad, x, weight = map(contiguous, operands)
    (N, C), M = weight.shape, x.numel() // weight.shape[1]
    constants = _constants(drop, x, weight, M * N)

    def run(tile: tuning.Tile) -> None:
        tiles = tuning.cdiv(C, tile.columns)
        parts, part_length = tuning.split(M, tile.rows, tiles, tile, x.device)
        terms = empty(x, (parts, N * C), torch.float32)
        arguments = x, grad, weight, grad_x, terms, key, M, C, N, part_length
        launch.launch(both_gradients_kernel, tiles * parts, *arguments, **constants, **tile.constants())
        add_terms(terms, N * C, grad_weight)

    tuning.tuned("both", constants, (M, C, N), (x, None, weight), run)


def dropout_layer(drop: Drop, _: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Operand, out: Tensor) -> None:
    _masked_input(drop, key, x, None, weight.t(), rows(out), bias=bias)


def dropout_layer_backward(
    drop: Drop, _: Linear, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand
) -> None:
    grad, x, weight = operands
    if grad_x is not None and grad_weight is not None and weight.shape[0] <= NARROW:
        return _both_gradients(drop, key, operands, grad_x, grad_weight)
    if grad_x is not None:
        _masked_output(drop, key, rows(grad), weight, grad_x, None if drop.activation is None else x, backward=True)
    if grad_weight is not None:
        _masked_input(drop, key, x, None, rows(grad), grad_weight.t(), transposed=True)


def layer_dropout(drop: Drop, _: Linear, key: Tensor, operands: Operands, out: Tensor, saved: Operand = None) -> None:
    x, weight, bias, residual = operands
    _masked_output(drop, key, rows(x), weight.t(), out, saved, bias=bias, residual=residual)


def layer_dropout_backward(
    drop: Drop, _: Linear, key: Tensor, operands: Operands, grad_x: Operand, grad_weight: Operand, grad_bias: Operand
) -> None:
    grad, saved, x, weight = operands
    if grad_x is not None:
        _masked_input(drop, key, grad, saved, weight, rows(grad_x))
    if grad_weight is not None:
        _masked_input(drop, key, grad, saved, rows(x), grad_weight, transposed=True, sums=grad_bias)
