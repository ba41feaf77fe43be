"""What the CPU's and the GPU's kernels are both told of an elementwise pass, a LoRA branch and a drop path."""

from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from fastdrop.runtime.drop import Drop


class Elementwise(NamedTuple):
    """The operands of one pass, as csrc/job.h describes it."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    grad: Tensor | None = None
    out: Tensor | None = None
    grad_x: Tensor | None = None


class Branch(NamedTuple):
    drop: Drop
    scale: float
    input_dtype: torch.dtype  # what x and the output's gradient are multiplied as: x's dtype, or autocast's
    adapter_dtype: torch.dtype  # and the adapter and low: the same, or float32 beside a 16-bit x


class Pass(Enum):
    """As in csrc/samples.h, like the two below."""

    TAKE = 0
    PUT = 1
    TABLE = 2


class Weights(Enum):
    ONES = 0
    KEPT = 1
    SCALED = 2


class Samples(NamedTuple):
    source: Tensor | None
    gamma: Tensor | None
    other: Tensor | None
    out: Tensor
    grad_gamma: Tensor | None = None
    drawn: Tensor | None = None
