"""What the runtime knows of an op, and its text, by which a compiled graph names it."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime.drop import Backend, Dims, Drop

Operand = Tensor | None
Operands = Sequence[Any]  # tensors, of which those that a call lacks or does not need are None
Grads = Sequence[Operand]

_NAMES: dict[str, Any] = {"torch": torch, "inf": math.inf, "nan": math.nan, "Backend": Backend, "Drop": Drop}


def named[Item](cls: type[Item]) -> type[Item]:
    """Lets this class appear in an op's text."""
    _NAMES[cls.__name__] = cls
    return cls


@dataclass
class Op:
    """Every decision about one autograd node but those that depend on exact sizes.

    `forward` and `backward` are written for tensors, and move data only through the functions of `recorder`.
    """

    drop: Drop
    needs: tuple[bool, ...]  # whether each input gets a gradient

    in_place: ClassVar[bool] = False  # the output is the first input
    residual: ClassVar[int | None] = None  # the input whose gradient is the output's

    def forward(self, key: Tensor, *inputs: Any) -> list[Tensor]:
        """The output, and then any tensors that are made for backward to keep."""
        raise NotImplementedError

    def kept(self) -> Dims:
        """What backward is given, counted over the inputs and then forward's results. -1 stands for None."""
        raise NotImplementedError

    def backward(self, key: Tensor, grads: Sequence[Any], *kept: Any) -> Grads:
        """Each input's gradient. Only the reference is given gradients for more than the output."""
        raise NotImplementedError

    def is_recordable(self, device: torch.device) -> bool:
        return self.drop.backend is Backend.NATIVE or device.type == "cuda"

    def using(self, backend: Backend) -> "Op":
        other = copy.copy(self)
        other.drop = self.drop.over(self.drop.order, backend)
        return other


def needs_of(*inputs: Operand) -> tuple[bool, ...]:
    return tuple([torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs])


def describe(value: Any) -> str:
    """An expression for the value. Dynamo can trace this, and specialises on each number."""
    if isinstance(value, (Op, tuple)):
        fields = value if isinstance(value, tuple) else [getattr(value, name) for name in value.__match_args__]
        name = "" if type(value) is tuple else type(value).__name__
        return name + "(" + "".join([describe(field) + "," for field in fields]) + ")"
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, (int, float)) and is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        value = guard_scalar(value)
    return f"'{value}'" if isinstance(value, str) else f"{value}"


@lru_cache(maxsize=1024)
def parse(text: str) -> Op:
    return eval(text, {"__builtins__": {}}, _NAMES)
