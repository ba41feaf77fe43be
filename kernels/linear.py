"""Launches the kernels of `gemm.py` for a Linear with the mask on an operand or on the result, which is S below."""

from typing import Any

import torch
from torch import Tensor

from fastdrop._products import Linear, rows
from fastdrop._spec import Drop
from fastdrop.kernels import launch, tuning
from fastdrop.kernels.gemm import both_gradients_kernel, masked_input_kernel, masked_output_kernel
from fastdrop.kernels.launch import extent, mask_arguments, offset_type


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
    M, K = s.numel() // C, len(b)
    constants = {"TRANSPOSED": transposed, **_constants(drop, s, b, R * N)}

    def run(tile: tuning.Tile) -> None:
        block_r, block_k = (tile.columns, tile.rows) if transposed else (tile.rows, tile.columns)
        tiles = tuning.cdiv(R, block_r) * tuning.cdiv(N, tile.other)
        parts, part_length = tuning.split(K, block_k, tiles, tile, s.device)
        results = terms = [out, sums]
        if parts > 1:  # each part writes its own slice and torch adds them up, so the order of the sum is fixed
            terms = [None if r is None else _slices(r, parts) for r in results]
        sizes = M, C, N, *b.stride(), *out.stride(), part_length
        launch.launch(
            masked_input_kernel, tiles * parts, s, saved, b, bias, *terms, key, *sizes, **constants, **tile.constants()
        )
        for result, slices in zip(results, terms, strict=True):
            if result is not None and slices is not None and parts > 1:
                result.copy_(slices.sum(0))

    tuning.tuned("transposed" if transposed else "input", constants, (M, C, N), (s, saved, b), run)


def _slices(like: Tensor, count: int) -> Tensor:
    return like.new_empty_strided((count, *like.shape), (like.numel(), *like.stride()), dtype=torch.float32)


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
    constants = {"BACKWARD": backward, **_constants(drop, s, b, extent(a))}

    def run(tile: tuning.Tile) -> None:
        grid = tuning.cdiv(M, tile.rows) * tuning.cdiv(C, tile.columns)
        pointers, sizes = (a, b, bias, residual, saved, s, key), (M, C, N, *a.stride(), *b.stride())
        launch.launch(masked_output_kernel, grid, *pointers, *sizes, **constants, **tile.constants())

    tuning.tuned("output", constants, (M, C, N), (a, None, b), run)


# The products, as `_fused_ops` declares them.


def dropout_product(
    drop: Drop, _: Linear, key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    _masked_input(drop, key, x, None, weight.t(), rows(out), bias=bias)


def dropout_product_grad_input(
    drop: Drop, _: Linear, key: Tensor, grad: Tensor, weight: Tensor, x: Tensor | None, grad_x: Tensor
) -> None:
    _masked_output(drop, key, rows(grad), weight, grad_x, x, backward=True)


def dropout_product_grad_weight(
    drop: Drop, _: Linear, key: Tensor, grad: Tensor, x: Tensor, grad_weight: Tensor
) -> None:
    _masked_input(drop, key, x, None, rows(grad), grad_weight.t(), transposed=True)


def dropout_product_grads(
    drop: Drop, _: Linear, key: Tensor, grad: Tensor, x: Tensor, weight: Tensor, grad_x: Tensor, grad_weight: Tensor
) -> None:
    grad, weight = grad.contiguous(), weight.contiguous()
    (N, C), M = weight.shape, x.numel() // weight.shape[1]
    constants = _constants(drop, x, weight, M * N)

    def run(tile: tuning.Tile) -> None:
        tiles = tuning.cdiv(C, tile.columns)
        parts, part_length = tuning.split(M, tile.rows, tiles, tile, x.device)
        slices = _slices(grad_weight, parts)
        arguments = x, grad, weight, grad_x, slices, key, M, C, N, part_length
        launch.launch(both_gradients_kernel, tiles * parts, *arguments, **constants, **tile.constants())
        grad_weight.copy_(slices.sum(0))

    tuning.tuned("both", constants, (M, C, N), (x, None, weight), run)


def product_dropout(
    drop: Drop,
    _: Linear,
    key: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    saved: Tensor | None = None,
) -> None:
    _masked_output(drop, key, rows(x), weight.t(), out, saved, bias, residual)


def product_dropout_grad_input(
    drop: Drop, _: Linear, key: Tensor, grad: Tensor, saved: Tensor | None, weight: Tensor, grad_x: Tensor
) -> None:
    _masked_input(drop, key, grad, saved, weight, rows(grad_x))


def product_dropout_grad_weight(
    drop: Drop,
    _: Linear,
    key: Tensor,
    grad: Tensor,
    saved: Tensor | None,
    x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor | None = None,
) -> None:
    _masked_input(drop, key, grad, saved, rows(x), grad_weight, transposed=True, sums=grad_bias)
