"""The C++ and CUDA kernels. Every operand has the right size, layout and type by now."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdrop.backends.reference import Softmax
from fastdrop.runtime.drop import (
    ACTIVATIONS,
    DTYPES,
    Drop,
    bias_runs,
    broadcasting_strides,
    mask_runs,
    scale,
    threshold,
)
from fastdrop.runtime.extension import MISSING, C
from fastdrop.runtime.operands import Elementwise
from fastdrop.runtime.recorder import issue, layout_of


class AttentionOperands(NamedTuple):
    """Those of one pass of attention, as csrc/attention.h describes it. Each has four dimensions."""

    query: Tensor
    keys: Tensor
    value: Tensor
    attn_mask: Tensor | None
    out: Tensor | None
    logsumexp: Tensor
    grad_out: Tensor | None = None
    grad_query: Tensor | None = None
    grad_keys: Tensor | None = None
    grad_value: Tensor | None = None
    grad_mask: Tensor | None = None


def has_cuda() -> bool:
    return hasattr(C, "cuda_module")


@cache
def instruction_set() -> str:
    """The best build that torch would use too, so that ATEN_CPU_CAPABILITY sets both."""
    allowed = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}.get(torch.backends.cpu.get_cpu_capability(), ())
    return next((isa for isa in allowed if isa in C.elementwise), "portable")


def is_outrun_by_torch(dtype: torch.dtype) -> bool:
    """Whether torch's GEMM has wider instructions for this dtype than the CPU's kernels here."""
    has_amx = dtype.itemsize == 2 and torch.cpu.get_capabilities().get("amx_bf16", False)
    return has_amx or instruction_set() == "portable"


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
        C.cuda_elementwise(C.Job([False] * 6, 1, (0, 0, 0), (0, 1), (), (), False), _cuda_module(device.index))
    except RuntimeError as error:
        return f"the CUDA build does not load on this driver and GPU ({error})"
    return None


def elementwise(drop: Drop, key: Tensor, operands: Elementwise) -> None:
    layouts = [layout_of(operand) for operand in operands]
    x, other = operands.x, operands.out if operands.grad is None else operands.grad
    assert other is not None
    codes = DTYPES.index(x.dtype), DTYPES.index(other.dtype), ACTIVATIONS.index(drop.activation)
    runs = mask_runs(x.shape, drop), () if operands.bias is None else bias_runs(x.shape, drop)
    given, aligned = [bool(layout) for layout in layouts], all(layout.aligned for layout in layouts if layout)
    job = C.Job(given, x.numel(), codes, (threshold(drop.p), scale(drop.p)), *runs, aligned)
    launch = (
        C.cuda_elementwise(job, _cuda_module(x.device.index)) if x.is_cuda else C.elementwise[instruction_set()](job)
    )
    issue(launch, key, operands)


def attention(drop: Drop, key: Tensor, softmax: Softmax, operands: AttentionOperands) -> None:
    """On a CPU. It is the backward pass if there is a grad_out."""
    query, keys, value, mask = operands[:4]
    (batch, heads, queries, width), (_, kv_heads, length, _) = query.shape, keys.shape
    mask_kind = 0 if mask is None else 1 + (torch.bool, query.dtype, torch.float32).index(mask.dtype)
    job = C.AttentionJob(
        (batch, heads, kv_heads, queries, length, width, value.shape[3]),
        (DTYPES.index(query.dtype), mask_kind),
        softmax.is_causal,
        softmax.factor(width),
        (threshold(drop.p), scale(drop.p)),
        [[0] * 4 if operand is None else broadcasting_strides(operand) for operand in operands],
    )
    issue(C.attention[instruction_set()](job, operands.grad_out is not None), key, operands)
