"""Prints versions and backends, builds the C++ runtime, and checks each backend against the reference."""

import importlib.metadata
import platform

import torch
from torch import Tensor

from fastdrop import functional, new_key, use_backend
from fastdrop.backends import native, rule, triton
from fastdrop.runtime import extension, loader
from fastdrop.runtime.forcing import BACKENDS

_SHAPES = (67, 96), (67, 96), (96,), (16, 96), (16,)


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _results(backend: str, tensors: list[Tensor], keys: list[Tensor] | list[None]) -> list[Tensor]:
    x, residual, gain, weight, bias = tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    with use_backend(backend):
        hidden = functional.dropout(x, 0.2, activation="gelu", shared_dims=(0,), key=keys[0])
        hidden = functional.dropout_add_layer_norm(hidden, residual, 96, gain, p=0.1, key=keys[1])
        out = functional.dropout_linear(hidden, weight / 8, bias, p=0.3, key=keys[2])
    return [out, *torch.autograd.grad(out.square().sum(), tensors)]


def _check(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless three ops agree with the float64 reference, forward and backward, on keys that they draw."""
    tensors = [torch.randn(shape, device=device).to(dtype) for shape in _SHAPES]
    with torch.random.fork_rng([device.index] if device.type == "cuda" else []):
        keys = [new_key(device) for _ in range(3)]
    # Matrix work may be in TF32, which is as exact as float16.
    rounding = torch.finfo(torch.float16 if dtype is torch.float32 and device.type == "cuda" else dtype).eps
    expected = _results("reference", [tensor.double() for tensor in tensors], keys)
    for actual, exact in zip(_results(backend, tensors, [None] * 3), expected, strict=True):
        torch.testing.assert_close(actual.double(), exact, rtol=0, atol=8 * rounding * exact.abs().max().item())


def _report(name: str, device: torch.device) -> bool:
    """Whether nothing failed."""
    if reason := rule.why_not(BACKENDS[name], device):
        print(f"  {name}: not used: {reason}")
        return True
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    if name == "triton" and triton.is_interpreting():
        dtypes.pop()  # the interpreter does not round to bfloat16
    for dtype in dtypes:
        try:
            _check(name, device, dtype)
        except Exception as error:  # whatever broke, the other backends are still worth a report
            print(f"  {name}: FAILED in {dtype}: {error}")
            return False
    print(f"  {name}: matches the reference in {', '.join(str(dtype).removeprefix('torch.') for dtype in dtypes)}")
    return True


def main() -> int:
    versions = {"fastdrop": _version("fastdrop-torch"), "torch": torch.__version__, "Triton": _version("triton")}
    print(*(f"{name} {version}" for name, version in versions.items()), f"Python {platform.python_version()}", sep=", ")
    try:
        print(f"Plans run in the C++ runtime, {loader.load(again=True).__file__}")
    except loader.Unavailable as reason:
        print(f"Plans run in Python, without the C++ runtime: {reason}")
    passed = []
    for device in [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]:
        if device.type == "cuda":
            print(f"{device} ({torch.cuda.get_device_name(device)})")
        else:
            print(
                "cpu" if extension.MISSING else f"cpu ({native.instruction_set()}, {torch.get_num_threads()} threads)"
            )
        passed += [_report(name, device) for name in ("native", "triton")]
    if not torch.cuda.is_available():
        print(f"cuda: torch sees no GPU; fastdrop's CUDA kernels were {'' if native.has_cuda() else 'not '}built")
    return int(not all(passed))
