"""What fixes one dropout besides its key, and the numbers that kernels derive from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Kernels know an activation or a dtype by its index here.
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Runs = tuple[tuple[int, int], ...]


class Drop(NamedTuple):
    """Forward builds this once, and backward reuses it."""

    p: float
    activation: str | None
    shared_dims: tuple[int, ...]  # non-negative
    strides: tuple[int, ...]  # dense; an element's offset under them decides its position in the mask
    bias_dim: int
    backend: str


def dense_strides(x: Tensor) -> tuple[int, ...]:
    """The strides that torch gives the result of an elementwise op on x."""
    return x.stride() if x.is_contiguous() else torch.empty_like(x, device="meta").stride()


def threshold(p: float) -> int:
    """An element is dropped when its 48-bit draw is below this."""
    return int(p * 2.0**48 + 0.5)


def scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def mask_runs(shape: Sequence[int], strides: Sequence[int], shared_dims: Sequence[int]) -> Runs:
    """(stride, size) of each stretch of unshared dimensions that is unbroken in memory, innermost first."""
    runs: list[tuple[int, int]] = []
    for stride, size in sorted((strides[d], n) for d, n in enumerate(shape) if n > 1 and d not in shared_dims):
        if runs and math.prod(runs[-1]) == stride:
            runs[-1] = (runs[-1][0], runs[-1][1] * size)
        else:
            runs.append((stride, size))
    return tuple(runs) or ((math.prod(shape), 1),)


def bias_runs(shape: Sequence[int], drop: Drop) -> Runs:
    """The same for a bias, which is shared along every dimension but its own."""
    return mask_runs(shape, drop.strides, [d for d in range(len(shape)) if d != drop.bias_dim])
