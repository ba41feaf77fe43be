"""What fixes one dropout besides its key, and the numbers that kernels derive from it."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from fastdrop.runtime import private

# Kernels know an activation or a dtype by its index here.
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# The rate in a recorded launch, for which each call then gives its own. csrc/launch.h knows it by its threshold.
AT_CALL, _THRESHOLD_AT_CALL = math.inf, 2**62

Dims = tuple[int, ...]
Runs = tuple[tuple[int, int], ...]


class Backend(Enum):
    """What makes the mask."""

    STOCK = auto()  # torch's own dropout, with torch's mask
    REFERENCE = auto()
    NATIVE = auto()
    TRITON = auto()


class Drop(NamedTuple):
    """It holds no size, so that one compiled graph serves them all."""

    p: float
    activation: str | None = None
    shared_dims: Dims = ()  # non-negative
    order: Dims = ()  # of the dimensions in memory, outermost first. It decides each element's position in the mask
    backend: Backend = Backend.REFERENCE
    bias_dim: int = 0

    def over(self, order: Dims, backend: Backend) -> "Drop":
        return Drop(self.p, self.activation, self.shared_dims, order, backend, self.bias_dim)


def memory_order(x: Tensor) -> Dims:
    """The order that torch gives the result of an elementwise op on x."""
    if private.has_unknown_size(x):
        return x.dim_order()
    if x.is_contiguous():
        return tuple(range(x.dim()))
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return 0, 2, 3, 1
    strides = torch.empty_like(x, device="meta").stride()
    order: list[int] = []
    for dim, stride in enumerate(strides):  # Dynamo cannot sort symbolic strides
        outer = [d for d in order if strides[d] > stride or (strides[d] == stride and x.shape[dim] == 1)]
        order.insert(len(outer), dim)
    return tuple(order)


def row_order(tensor: Tensor, rank: int) -> Dims:
    """The tensor's memory order, with any dimensions that it lacks outermost, and with contiguous rows."""
    added = rank - tensor.dim()
    return *range(added), *[added + dim for dim in memory_order(tensor) if added + dim != rank - 1], rank - 1


def dense_in(x: Tensor, order: Dims, change: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """change(x), dense in this order. `change` sees the dimensions in that order too."""
    return change(x.permute(order)).contiguous().permute([order.index(dim) for dim in range(len(order))])


def broadcasting_strides(tensor: Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def distinct_part(tensor: Tensor) -> tuple[slice, ...] | None:
    """The index that leaves out an expanded tensor's repeats, if it has any."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    repeats = [private.is_known(stride == 0) and size > 1 for size, stride in sizes]
    return tuple(slice(1 if is_repeated else None) for is_repeated in repeats) if any(repeats) else None


def strides_in(order: Sequence[int], shape: Sequence[int]) -> Dims:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        size = shape[dim]
        strides[dim], step = step, step * (max(size, 1) if type(size) is int else size)
    return tuple(strides)


def probability(p: float, name: str = "p") -> float:
    try:
        valid = 0 <= p <= 1
    except (TypeError, RuntimeError):
        raise TypeError(f"{name} must be a number, not {type(p).__name__}") from None
    if not valid:
        raise ValueError(f"{name} must be between 0 and 1, not {p}")
    return float(p)


def threshold(p: float) -> int:
    """An element is dropped when its 48-bit draw is below this."""
    return _THRESHOLD_AT_CALL if p == AT_CALL else int(p * 2.0**48 + 0.5)


def sample_threshold(p: float) -> int:
    """p * 2**32, rounded up so that a tenth of ten samples is a whole one."""
    return (threshold(p) + 0xFFFF) >> 16


def most_kept(samples: int, p: float) -> int:
    """At least one, so that a branch always runs and its parameters get a gradient."""
    share = sample_threshold(p)
    return 1 if share == 2**32 else samples - samples * share // 2**32


def scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 1.0 if p == AT_CALL else 0.0


def _runs(shape: Sequence[int], order: Dims, shared_dims: Sequence[int]) -> Runs:
    runs: list[tuple[int, int]] = []
    stride = 1
    for dim in reversed(order):
        if shape[dim] > 1 and dim not in shared_dims:
            start, size = runs.pop() if runs and math.prod(runs[-1]) == stride else (stride, 1)
            runs.append((start, size * shape[dim]))
        stride *= shape[dim]
    return tuple(runs) or ((stride, 1),)


def mask_runs(shape: Sequence[int], drop: Drop) -> Runs:
    """(stride, size) of each stretch of unshared dimensions that is unbroken in memory, innermost first."""
    return _runs(shape, drop.order, drop.shared_dims)


def bias_runs(shape: Sequence[int], drop: Drop) -> Runs:
    """The same for a bias, which is shared along every dimension but its own."""
    return _runs(shape, drop.order, [dim for dim in drop.order if dim != drop.bias_dim])
