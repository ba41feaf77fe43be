"""Launching and timing on a GPU."""

import torch

from fastdrop.runtime.private.names import OTHER_DRIVERS, RAW_STREAM, TILE_TIMING, find, has


def _public_stream(device_index: int) -> int:
    has(RAW_STREAM)
    return torch.cuda.current_stream(device_index).cuda_stream


current_stream = find("torch._C._cuda_getCurrentRawStream", _public_stream)


def keep_gpu_busy(cycles: int) -> None:
    if has(TILE_TIMING):
        torch.cuda._sleep(cycles)


def triton_driver() -> object:
    """None until one is chosen. Triton's public `active` would look for a GPU."""
    return find("triton.runtime.driver._active") if has(OTHER_DRIVERS) else None
