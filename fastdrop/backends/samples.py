"""Moves whole samples between a batch and the rows that a branch runs on, as csrc/samples.h describes.

Operands may have any strides. Results are dense in the Drop's order, which has the batch first and any gamma's
channels last.
"""

import math

import torch
from torch import Tensor

from fastdrop.backends import native
from fastdrop.backends.reference import accumulator
from fastdrop.runtime.drop import DTYPES, Backend, Drop, scale, threshold
from fastdrop.runtime.extension import C
from fastdrop.runtime.operands import Pass, Samples, Weights
from fastdrop.runtime.recorder import contiguous, dense, issue


def _on_cpu(drop: Drop, key: Tensor, sizes: tuple[int, ...], codes: tuple[int, ...], operands: Samples) -> None:
    job = C.SamplesJob(sizes, codes, (threshold(drop.p), scale(drop.p)))
    issue(C.samples[native.instruction_set()](job), key, operands)


def gamma_dtype(drop: Drop, gamma: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a pass over tensors of `dtype` reads gamma, and writes its gradient."""
    return gamma.dtype if drop.backend is Backend.TRITON else accumulator(dtype)


def move(drop: Drop, key: Tensor, kind: Pass, weights: Weights, operands: Samples) -> None:
    source, gamma, other, out = dense(operands.source, drop.order), *operands[1:4]
    gamma = gamma if gamma is None else contiguous(gamma, gamma_dtype(drop, gamma, out.dtype))
    other = dense(other, drop.order, None if drop.backend is Backend.TRITON else out.dtype)
    operands = operands._replace(source=source, gamma=gamma, other=other)
    if drop.backend is Backend.TRITON:
        from fastdrop.kernels import samples  # Triton takes long to import

        samples.move(drop, key, kind, weights, operands)
    else:
        rows, batch = (out, source) if kind is Pass.TAKE else (source, out)
        sizes = batch.shape[0], rows.shape[0], math.prod(batch.shape[1:]), 0 if gamma is None else gamma.numel()
        codes = kind.value, weights.value, DTYPES.index(rows.dtype), DTYPES.index(batch.dtype)
        _on_cpu(drop, key, sizes, codes, operands)


def write_table(drop: Drop, key: Tensor, rows: int, table: Tensor) -> None:
    if drop.backend is Backend.TRITON:
        from fastdrop.kernels import samples

        samples.write_table(drop, key, rows, table)
    else:
        _on_cpu(drop, key, (table.shape[1], rows, 0, 0), (Pass.TABLE.value, 0, 0, 0), Samples(None, None, None, table))
