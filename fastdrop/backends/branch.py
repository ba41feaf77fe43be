"""The kernels of a LoRA branch. The CPU's and the GPU's offer the same three functions.

`lora` writes low = scale * dropout(x) @ down.T and out = added + low @ up.T + bias. `lora_up_backward` writes the
gradients of low, up and the bias, and `lora_down_backward` those of x and down. What is added may be the result itself.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import narrow
from fastdrop.runtime.drop import Backend, Drop
from fastdrop.runtime.library import COPY_, Linear, rows
from fastdrop.runtime.op import Operands
from fastdrop.runtime.operands import Branch
from fastdrop.runtime.program import Function
from fastdrop.runtime.recorder import call, conform, contiguous

_ADD_INTO = Function(lambda a, b, alpha, out: torch.add(a, b, alpha=alpha, out=out), "add", "out")
_MUL = Function(torch.mul, "mul", "Scalar")


def kernels(drop: Drop, device: torch.device) -> Any:
    if device.type == "cpu" and drop.backend is Backend.NATIVE:
        return narrow
    from fastdrop.kernels import lora  # Triton takes long to import

    return lora


def by_torch(branch: Branch, operands: Operands, out: Tensor) -> Tensor:
    """`lora` with no dropout and no bias, which returns low. It rounds where PEFT does, and so gives PEFT's bits."""
    (x, down, up, added), scale, dtype = operands, branch.scale, branch.adapter_dtype

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        out = Linear().forward(x, weight, None)
        return conform(out, Linear().output_shape(x, weight), range(x.dim()), dtype)

    low = linear(contiguous(x, dtype), down)
    # A power of two rounds nothing, so it needs no pass of its own. In float16 it could leave the range.
    is_exact = scale == 1 or (added is not None and math.frexp(scale)[0] == 0.5 and dtype is not torch.float16)
    term = linear(low, up) if is_exact else call(_MUL, linear(low, up), scale)
    if added is None:
        call(COPY_, out, term)
    else:
        call(_ADD_INTO, added, term, scale if is_exact else 1, out)
    return conform(call(_MUL, rows(low), scale), rows(low).shape, (0, 1), dtype)
