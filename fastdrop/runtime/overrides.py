"""Registers kernels over torch's own ops: from the C++ runtime (overrides.h), and else from Python.

Each op is a composite of others, so its kernels sit at autograd's keys. Inference mode skips those, and is met at
BackendSelect: a kernel for a backend's own key would stop tracers from decomposing the op.

Another library's kernel comes first. One at a key of ours keeps that key, or takes it later. One at a backend's key is
looked for at each call.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdrop.runtime import loader, private


class Override(NamedTuple):
    """Its functions take all of the op's arguments by position."""

    op: Any
    drops: Callable[..., bool]  # whether to call `serve`. overrides.h has these tests too
    serve: Callable[..., Tensor | None]  # None leaves the call to torch

    def decompose(self, *arguments: Any) -> Tensor:
        """What torch gives a tracer, which for dropout is not what it runs eagerly."""
        return private.call_by_position(self.op, self.op.decompose, arguments)

    def give_way(self, *arguments: Any) -> Tensor:
        """Goes from autograd's keys to another library's kernel, as torch would."""
        return private.call_by_position(self.op, private.autograd_kernel(self.op), arguments)


class _Thread(threading.local):
    is_inside = (
        False  # then it gets torch's kernels: a fallback must not call itself, nor torch's attention our dropout
    )


_thread = _Thread()


def _is_taken(op: Any, x: Tensor) -> bool:
    """Whether another library has a kernel for this device."""
    return private.has_kernel(op, "CUDA" if x.is_cuda else "CPU") or private.has_kernel(op, "CompositeExplicitAutograd")


@private.never_compiled
def _kernel(override: Override, is_at_autograd: bool, keys: Any, *given: Any, **named: Any) -> Tensor:
    op, arguments = override.op, private.by_position(override.op, given, named)
    is_nested, _thread.is_inside = _thread.is_inside, True
    try:
        if _is_taken(op, arguments[0]):
            if is_at_autograd:
                return override.give_way(*arguments)
        elif not is_nested and override.drops(*arguments) and (out := override.serve(*arguments)) is not None:
            return out
        if is_at_autograd and private.has_python_dispatcher():
            return override.decompose(*arguments)
        stock = private.composite_kernel(op) if is_at_autograd else private.backend_kernel(op, keys)
        return private.call_by_position(op, stock, arguments)
    finally:
        _thread.is_inside = is_nested


def _register_in_python(overrides: Sequence[Override]) -> Callable[[], None]:
    library = torch.library.Library("aten", "IMPL")
    for override in overrides:
        for key in ("AutogradCPU", "AutogradCUDA", "BackendSelect"):
            if not private.has_kernel(override.op, key):
                private.add_kernel(library, override.op, key, partial(_kernel, override, key != "BackendSelect"))
    return partial(private.destroy_library, library)


def register(overrides: Sequence[Override]) -> Callable[[], None]:
    """Returns the function that removes them again."""
    if runtime := loader.runtime():
        remove = runtime.override_ops({override.op.name(): override for override in overrides})
    else:
        remove = _register_in_python(overrides)

    def refresh() -> None:
        for override in overrides:
            private.forget_dispatch(override.op)

    def unregister() -> None:
        remove()
        refresh()

    refresh()
    return unregister
