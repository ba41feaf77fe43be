"""Whether the Triton kernels can run. Triton takes long to import, so nothing here does that until it must."""

import importlib
import importlib.util
from functools import cache

import torch


def is_interpreting() -> bool:
    return importlib.import_module("triton").knobs.runtime.interpret


@cache
def _why_not_on_gpu(device: torch.device) -> str | None:
    if torch.version.hip is not None:
        return "its kernels hold inline PTX, which is for NVIDIA's GPUs"
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs sm_70 or newer"
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # it compiles a C module here, and can fail in many ways
        return f"Triton cannot start ({error})"
    # Before 3.8 it leaves out a fence and a barrier that these chips' tensor cores need (its PRs 9610 and 9615).
    version = tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))
    if torch.cuda.get_device_capability(device)[0] in (10, 11) and version < (3, 8):
        return "sm_100 to sm_110 need Triton 3.8 or newer"
    return None


def why_not(device: torch.device) -> str | None:
    """Why these kernels cannot serve a CPU or CUDA device, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda":
        return _why_not_on_gpu(device)
    from fastdrop.kernels import launch

    if is_interpreting() or launch.has_other_driver():
        return None
    return "Triton runs CPU tensors only under TRITON_INTERPRET=1, or with a driver that takes them"


@cache
def has_tensor_cores(device: torch.device) -> bool:
    """Whether the layer and norm kernels can serve this GPU. Their tiles are sized for Ampere and later."""
    return torch.cuda.get_device_capability(device) >= (8, 0) and why_not(device) is None
