"""Runs calls of the public functions on a backend, and compares their results with the float64 reference on the CPU."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from fastdrop.runtime import plans
from fastdrop.runtime.drop import Backend
from fastdrop.runtime.forcing import use_backend
from fastdrop.runtime.key import new_key

Call = partial[Tensor]  # with every argument but the key given by name, and its tensors on the CPU
Results = dict[str, Tensor]
Operands = Callable[..., Tensor]  # `operand`, with a generator and a default dtype
Calls = Callable[[Operands], Iterable[Call]]

TF32 = 2.0**-10  # its epsilon
FINEST = 2.0**-18  # torch's own float32 sum of a few thousand terms uses a quarter of what this allows


def operand(*shape: int, generator: torch.Generator, dtype: torch.dtype, trained: bool = True) -> Tensor:
    """Random values of magnitude 1 to 2, so that each term of a sum counts. Every dtype holds them exactly."""
    magnitudes = torch.randint(128, 256, shape, generator=generator) / 128
    signs = 2 * torch.randint(2, shape, generator=generator) - 1
    return (signs * magnitudes).to(dtype).requires_grad_(trained)


def _results(call: Call, backend: Backend, move: Callable[[Tensor], Tensor], key: Tensor | None) -> Results:
    given = {name: value for name, value in call.keywords.items() if isinstance(value, Tensor)}
    tensors = {name: move(tensor.detach()).requires_grad_(tensor.requires_grad) for name, tensor in given.items()}
    trained = {f"the gradient of {name}": tensor for name, tensor in tensors.items() if tensor.requires_grad}
    with use_backend(backend.name.lower()):
        out = call(**tensors, key=key)
        grad = operand(*out.shape, generator=torch.Generator().manual_seed(1), dtype=out.dtype, trained=False)
        grads = torch.autograd.grad(out, list(trained.values()), grad.to(out.device))
    return {"the output": out.detach(), **dict(zip(trained, grads, strict=True))}


def excess(actual: Tensor, exact: Tensor, epsilon: float) -> float:
    """The largest error, as a multiple of what rounding allows.

    An element rounds in proportion to itself, and its terms in proportion to a typical element. One wrong mask bit
    moves a sum of n kept terms by 1 / sqrt(n) of a typical element, so in bfloat16 n must stay under about 200.
    """
    allowed = epsilon * (exact.abs() + 4 * exact[exact != 0].square().mean().sqrt())
    return ((actual.cpu().double() - exact).abs() / allowed).max().item()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _seed(device: torch.device) -> None:
    (torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator).manual_seed(2)


@contextmanager
def _pinned(tile: int) -> Iterator[None]:
    """Makes each Triton launcher take this one of its tile candidates."""
    from fastdrop.kernels import tuning

    tuning.pinned = tile
    plans.forget()
    try:
        yield
    finally:
        tuning.pinned = None
        plans.forget()


def _tiles(backend: Backend) -> list[AbstractContextManager[None]]:
    """Timing could choose any candidate, so each has a turn."""
    if backend is not Backend.TRITON:
        return [nullcontext()]
    from fastdrop.kernels import tuning

    return [_pinned(tile) for tile in range(tuning.MOST_CANDIDATES)]


def verify(calls: Calls, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless each call's output and gradients are right, with a given key and with one that it draws itself."""
    may_be_tf32 = device.type == "cuda" and dtype is torch.float32
    epsilon = max(torch.finfo(dtype).eps, TF32 if may_be_tf32 else FINEST)
    with torch.random.fork_rng([device.index] if device.type == "cuda" else []):
        _seed(device)
        key = new_key(device)
        for call in calls(partial(operand, generator=torch.Generator().manual_seed(0), dtype=dtype)):
            expected = _results(call, Backend.REFERENCE, _widened, key.cpu())
            for tile in _tiles(backend):
                with tile:
                    for given in (key, None):
                        _seed(device)
                        found = _results(call, backend, lambda tensor: tensor.to(device), given)
                        if wrong := [name for name in found if not excess(found[name], expected[name], epsilon) <= 1]:
                            raise AssertionError(f"{_describe(call, given)} is wrong in {', '.join(wrong)}")


def _describe(call: Call, key: Tensor | None) -> str:
    def brief(value: object) -> str:
        return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)

    arguments = call.keywords | {"key": key}
    return f"{call.func.__name__}({', '.join(f'{name}={brief(value)}' for name, value in arguments.items())})"
