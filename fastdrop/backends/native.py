"""The C++ and CUDA kernels. Every operand is dense and of the right size and type by now."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdrop.runtime.drop import ACTIVATIONS, DTYPES, Drop, bias_runs, mask_runs, scale, threshold
from fastdrop.runtime.extension import MISSING, C
from fastdrop.runtime.recorder import issue, layout_of


class Operands(NamedTuple):
    """Those of one elementwise pass, as csrc/job.h describes it."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    grad: Tensor | None = None
    out: Tensor | None = None
    grad_x: Tensor | None = None


def has_cuda() -> bool:
    return hasattr(C, "cuda_module")


@cache
def instruction_set() -> str:
    """The best build that torch would use too, so that ATEN_CPU_CAPABILITY sets both."""
    allowed = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}.get(torch.backends.cpu.get_cpu_capability(), ())
    return next((isa for isa in allowed if isa in C.elementwise), "portable")


@cache
def _cuda_module(index: int) -> Any:
    return C.cuda_module(index)


@cache
def why_not(device: torch.device) -> str | None:
    """Why these kernels cannot serve a CPU or CUDA device, or None if they can."""
    if MISSING or device.type == "cpu":
        return MISSING
    if torch.version.hip is not None:
        return "its kernels are for NVIDIA's GPUs"
    if not has_cuda():
        return "fastdrop was built without nvcc"
    try:
        # The driver loads lazily, so only a kernel shows whether the machine code suits the chip.
        C.cuda_elementwise(C.Job([False] * 6, 1, (0, 0, 0), (0, 1), (), (), 0, False), _cuda_module(device.index))
    except RuntimeError as error:
        return f"the CUDA build does not load on this driver and GPU ({error})"
    return None


def elementwise(drop: Drop, key: Tensor, operands: Operands, first: int = 0) -> None:
    """Only a CPU takes `first`, the position of the first element."""
    layouts = [layout_of(operand) for operand in operands]
    x, other = operands.x, layouts[3] or layouts[4]
    assert other is not None
    codes = DTYPES.index(x.dtype), DTYPES.index(other.dtype), ACTIVATIONS.index(drop.activation)
    runs = mask_runs(x.shape, drop), () if operands.bias is None else bias_runs(x.shape, drop)
    given, aligned = [bool(layout) for layout in layouts], all(layout.aligned for layout in layouts if layout)
    job = C.Job(given, x.numel(), codes, (threshold(drop.p), scale(drop.p)), *runs, first, aligned)
    launch = (
        C.cuda_elementwise(job, _cuda_module(x.device.index)) if x.is_cuda else C.elementwise[instruction_set()](job)
    )
    issue(launch, key, operands)
