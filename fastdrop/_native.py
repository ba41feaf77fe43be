"""Calls the C++ and CUDA kernels. `_ops` has made every operand dense and of the right size and type."""

from collections.abc import Callable
from functools import cache, lru_cache

import torch
from torch import Tensor

from fastdrop._spec import ACTIVATIONS, DTYPES, Drop, bias_runs, mask_runs, scale, threshold

try:
    import fastdrop._C as _C
except ImportError as error:
    MISSING: str | None = f"the compiled extension did not load ({error}); reinstall with a C++17 compiler"
else:
    MISSING = None


def has_cuda() -> bool:
    return not MISSING and hasattr(_C, "stream_cuda")


def instruction_sets() -> list[str]:
    """The CPU builds that this processor can run, best first."""
    return [isa for isa in ("avx512", "avx2", "portable") if hasattr(_C, f"stream_{isa}")]


@cache
def instruction_set() -> str:
    """The best build that torch would use too, so that ATEN_CPU_CAPABILITY sets both."""
    allowed = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}.get(torch.backends.cpu.get_cpu_capability(), ())
    return next((isa for isa in instruction_sets() if isa in allowed), "portable")


@cache
def why_not(device: torch.device) -> str | None:
    """Why these kernels cannot serve a CPU or CUDA device, or None if they can."""
    if MISSING or device.type == "cpu":
        return MISSING
    if not has_cuda():
        return "fastdrop was built without nvcc"
    with torch.cuda.device(device):
        error = _C.cuda_load_error()
    return error and f"the CUDA build does not load on this driver and GPU ({error})"


@lru_cache(maxsize=1024)
def _plan(drop: Drop, shape: torch.Size, in_type: torch.dtype, out_type: torch.dtype) -> object:
    codes = DTYPES.index(in_type), DTYPES.index(out_type), ACTIVATIONS.index(drop.activation)
    runs = mask_runs(shape, drop.strides, drop.shared_dims), bias_runs(shape, drop)
    return _C.Plan(shape.numel(), *codes, threshold(drop.p), scale(drop.p), *runs)


@cache
def _launcher(device: torch.device) -> Callable[[tuple[object, ...], int], None]:
    """Runs a job, which is a plan and addresses, from a first position."""
    if device.type == "cpu":
        kernel = getattr(_C, f"stream_{instruction_set()}")
        return lambda job, first: kernel(*job, torch.get_num_threads(), first)

    def on_gpu(job: tuple[object, ...], _first: int) -> None:
        with torch.cuda._DeviceGuard(device.index):
            _C.stream_cuda(*job, torch._C._cuda_getCurrentRawStream(device.index))

    return on_gpu


def stream(
    drop: Drop,
    key: Tensor,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    grad: Tensor | None,
    out: Tensor | None,
    grad_x: Tensor | None,
    dtype: torch.dtype,
    first: int = 0,
) -> None:
    """One pass, as csrc/job.h describes it. `dtype` is that of residual, grad and out. Only a CPU takes `first`."""
    job = (
        _plan(drop, x.shape, x.dtype, dtype),
        key.data_ptr(),
        x.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if residual is None else residual.data_ptr(),
        0 if grad is None else grad.data_ptr(),
        0 if out is None else out.data_ptr(),
        0 if grad_x is None else grad_x.data_ptr(),
    )
    _launcher(x.device)(job, first)
