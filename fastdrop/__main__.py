"""`python -m fastdrop`: prints versions and backends, and checks each backend against the reference."""

import importlib.metadata
import platform
import sys

import torch

from fastdrop import _native, functional, new_key, use_backend
from fastdrop._dispatch import why_not


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _check(backend: str, device: torch.device) -> None:
    """Raises unless a streaming pass and a dense layer agree with the reference, forward and backward."""
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in ((67, 96), (16, 96), (16,))]
    key, results = new_key(device), []
    for name in (backend, "reference"):
        with use_backend(name):
            hidden = functional.dropout(tensors[0], 0.2, activation="gelu", shared_dims=(0,), key=key)
            out = functional.dropout_linear(hidden, *tensors[1:], p=0.3, key=key)
        results.append([out, *torch.autograd.grad(out.sin().sum(), tensors)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def main() -> int:
    versions = {"fastdrop": _version("fastdrop-torch"), "torch": torch.__version__, "Triton": _version("triton")}
    print(
        ", ".join(f"{name} {version}" for name, version in versions.items()) + f", Python {platform.python_version()}"
    )
    torch.set_float32_matmul_precision("highest")
    failed = False
    for device in [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]:
        if device.type == "cuda":
            print(f"{device} ({torch.cuda.get_device_name(device)})")
        else:
            print("cpu" if _native.MISSING else f"cpu ({_native.instruction_set()}, {torch.get_num_threads()} threads)")
        for backend in ("native", "triton"):
            if reason := why_not(backend, device):
                print(f"  {backend}: not used: {reason}")
                continue
            try:
                _check(backend, device)
                print(f"  {backend}: matches the reference")
            except Exception as error:  # whatever broke, the other backends are still worth a report
                print(f"  {backend}: FAILED: {error}")
                failed = True
    if not torch.cuda.is_available():
        print(f"cuda: torch sees no GPU; fastdrop's CUDA kernels were {'' if _native.has_cuda() else 'not '}built")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
