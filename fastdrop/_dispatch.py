"""Decides which backend serves a call."""

import importlib
import importlib.util
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fastdrop import _native
from fastdrop._spec import DTYPES

BACKENDS = ("reference", "native", "triton")
HAS_TRITON = importlib.util.find_spec("triton") is not None
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Any other key marks a tensor whose values are not simply in its memory: sparse, batched, lazily negated...
_PLAIN_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_OTHER_KEYS = ~reduce(operator.or_, (DispatchKeySet(getattr(DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS))

Function = TypeVar("Function", bound=Callable[..., Any])
_forced: str | None = None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Serves every call in this process with one backend, and raises where that backend cannot."""
    global _forced
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {BACKENDS}, not {name!r}")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read this tensor's memory."""
    if type(tensor) not in _PLAIN_TYPES:
        return False
    if is_dynamo_compiling():
        return (tensor.is_cpu or tensor.is_cuda) and tensor.layout == torch.strided and not tensor.is_nested
    return not torch._C._dispatch_keys(tensor).raw_repr() & _OTHER_KEYS


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active. Only the reference carries those through."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def why_not(backend: str, device: torch.device) -> str | None:
    """Why a backend cannot serve a CPU or CUDA device, or None if it can."""
    if backend == "native":
        return _native.why_not(device)
    if backend == "triton" and not HAS_TRITON:
        return "Triton is not installed"
    if backend == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return "Triton runs CPU tensors only under TRITON_INTERPRET=1"
    return None


def constant(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@cache
def _capability(index: int) -> int:
    return torch.cuda.get_device_capability(index)[0]


@constant
def has_tensor_cores(index: int) -> bool:
    """Whether the Triton products can serve this GPU. Their tiles are sized for NVIDIA's, from Ampere on."""
    return HAS_TRITON and torch.version.hip is None and _capability(index) >= 8


def _obstacle(x: Tensor, others: tuple[Tensor | None, ...], shared: int) -> str | None:
    """Why no kernel of any backend takes these tensors."""
    if not is_plain(x):
        return "x is not a plain, strided CPU or CUDA tensor"
    for other in others:
        if other is not None and not is_plain(other):
            return "an operand is not a plain, strided CPU or CUDA tensor"
    if x.dtype not in DTYPES:
        return f"there is no kernel for {x.dtype}"
    if shared > 2 and x.dim() > max(6, shared + 3):
        return "shared_dims may cut the dimensions into more than three stretches"
    # In torch 2.11, Dynamo takes is_exporting() for true in any compilation.
    if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
        return "an exported or traced graph holds only stock ops"
    return None


def choose(key: Tensor | None, shared_dims: tuple[int, ...], x: Tensor, *others: Tensor | None) -> str:
    """One of "stock", "reference", a forced backend, or "auto" for the best kernels on the device."""
    if _forced == "reference" or (_forced is None and is_transformed()):
        return "reference"
    obstacle = _obstacle(x, (key, *others), len(shared_dims))
    if _forced is not None:
        if is_transformed():
            obstacle = "torch.func and forward-mode AD need the reference backend"
        if obstacle:
            raise RuntimeError(f"the {_forced} backend cannot serve this call: {obstacle}")
        return _forced
    if obstacle is None:
        if _native.MISSING is None if x.is_cpu else HAS_TRITON or _native.why_not(x.device) is None:
            return "auto"
        if not is_dynamo_compiling():
            _warn_once(x.device)
    return "stock" if key is None else "reference"


@cache
def _warn_once(device: torch.device) -> None:
    lost = "dropout there runs stock torch ops, with their time and memory"
    warnings.warn(f"fastdrop has no kernels for {device}, so {lost}: {_native.why_not(device)}", stacklevel=2)


@cache
def streamer(backend: str, device: torch.device) -> ModuleType:
    """The module whose `stream` serves a kernel backend on this device."""
    if backend == "auto":
        backend = "triton" if _native.why_not(device) else "native"
    if reason := why_not(backend, device):
        raise RuntimeError(f"the {backend} backend cannot serve {device}: {reason}")
    return _native if backend == "native" else importlib.import_module("fastdrop.kernels.stream")


@cache
def triton_kernels(name: str, device: torch.device) -> ModuleType:
    """The Triton module of this name. It is imported here, on first use, because Triton takes long to import."""
    streamer("triton", device)
    return importlib.import_module(f"fastdrop.kernels.{name}")
