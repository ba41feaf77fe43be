"""The elementwise pass of csrc/job.h in Triton, for GPUs that have no CUDA build."""

import triton.language as tl
from torch import Tensor

from fastdrop.kernels import launch
from fastdrop.kernels.activation import activate
from fastdrop.kernels.launch import kernel, mask_arguments, offset_type, unpack_scale
from fastdrop.kernels.mask import position, read_key
from fastdrop.kernels.tile import store_dropped
from fastdrop.kernels.tuning import cdiv
from fastdrop.runtime.drop import Drop, bias_runs
from fastdrop.runtime.operands import Elementwise

BLOCK = 2048


@kernel
def elementwise_kernel(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    key_ptr: tl.tensor,
    size: tl.tensor,
    bias_layout: tl.tuple,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wide: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    rows = tl.program_id(0).to(OFFSET) * BLOCK + tl.arange(0, BLOCK // 8) * 8
    offs = rows[:, None] + tl.arange(0, 8)[None, :]
    inside = offs < size
    value = tl.load(x_ptr + offs, inside).to(wide)
    grad = value
    if grad_ptr is not None:
        grad = tl.load(grad_ptr + offs, inside).to(wide)
    if bias_ptr is not None:
        value += tl.load(bias_ptr + position(offs, bias_layout)).to(wide)

    mask = (read_key(key_ptr, key_value), threshold, runs)
    scale = unpack_scale(scale_bits, wide)
    value, grad = activate(value, grad, ACTIVATION)
    if grad_ptr is not None:
        store_dropped(grad * scale, grad_x_ptr, None, offs, inside, mask, rows, 1, GROUPING)
    if out_ptr is not None:
        store_dropped(value * scale, out_ptr, residual_ptr, offs, inside, mask, rows, 1, GROUPING)


def elementwise(drop: Drop, key: Tensor, operands: Elementwise) -> None:
    shape, size = operands.x.shape, operands.x.numel()
    layout = () if operands.bias is None else bias_runs(shape, drop)
    constants = {"OFFSET": offset_type(size), "BLOCK": BLOCK, **mask_arguments(drop, shape, 8)}
    launch.launch(elementwise_kernel, cdiv(size, BLOCK), *operands, key, size, layout, **constants)
