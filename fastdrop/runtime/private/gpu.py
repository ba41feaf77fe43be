"""Launching, timing and torch's choice of kernels on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdrop.runtime.private.compiler import example_size
from fastdrop.runtime.private.names import ATTENTION, OTHER_DRIVERS, RAW_STREAM, TILE_TIMING, find, has, needs
from fastdrop.runtime.private.state import is_traced, without_modes


def _public_stream(device_index: int) -> int:
    has(RAW_STREAM)
    return torch.cuda.current_stream(device_index).cuda_stream


current_stream = find("torch._C._cuda_getCurrentRawStream", _public_stream)


def keep_gpu_busy(cycles: int) -> None:
    if has(TILE_TIMING):
        torch.cuda._sleep(cycles)


def _real_twin(tensor: Tensor | None) -> Tensor | None:
    """A real tensor with all that torch's choice depends on, and one row's memory."""
    if tensor is None or tensor.dim() == 0:
        return None if tensor is None else torch.empty((), dtype=tensor.dtype, device=tensor.device)
    *outer, length = map(example_size, tensor.shape)
    step = min(example_size(tensor.stride(-1)), 2)
    row = torch.empty_strided((length,), (step,), dtype=tensor.dtype, device=tensor.device)
    return row.requires_grad_(tensor.requires_grad).expand(*outer, length)


@needs(ATTENTION, otherwise=None)
def attention_backend(inputs: Sequence[Any], p: float, is_causal: bool, enable_gqa: bool) -> int | None:
    """The number of the SDPBackend that torch would give this call of its attention. A tracer sees nothing of this."""
    choose: Any = torch._fused_sdp_choice
    if not is_traced():
        return choose(*inputs, p, is_causal, enable_gqa=enable_gqa)
    with without_modes():
        return choose(*map(_real_twin, inputs), p, is_causal, enable_gqa=enable_gqa)


def triton_driver() -> object:
    """None until one is chosen. Triton's public `active` would look for a GPU."""
    return find("triton.runtime.driver._active") if has(OTHER_DRIVERS) else None
