"""Kernels over torch's own ops. Use these only after `can_enable` has said yes."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import _C, Tensor

from fastdrop.runtime.private.names import ENABLE, KERNELS, REPEATS, WATCHING, find, has

_UNFORCED = find("cache_key_tag.env_value_force")


def can_enable() -> bool:
    return has(KERNELS) and has(ENABLE)


def has_kernel(op: Any, key: str) -> bool:
    """At exactly this key. The op's own method also counts the tracers' kernels, on which `_op_dk` would crash."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), getattr(_C.DispatchKey, key))


def add_kernel(library: Any, op: Any, key: str, kernel: Callable[..., Tensor]) -> None:
    """Library.impl with a keyset, except that it would make torch refuse a later library's kernel for the key."""
    library.m.impl(op.name(), key, kernel, True)


def destroy_library(library: Any) -> None:
    library._destroy()


def by_position(op: Any, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """A Python kernel is not given the arguments that have their defaults."""
    return *given, *[named.get(spec.name, spec.default_value) for spec in op._schema.arguments[len(given) :]]


def call_by_position(op: Any, kernel: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
    named = {spec.name: value for spec, value in zip(op._schema.arguments, arguments, strict=True) if spec.kwarg_only}
    with _C.DisableTorchFunction():  # __torch_function__ has seen this call already
        return kernel(*arguments[: len(arguments) - len(named)], **named)


def composite_kernel(op: Any) -> Callable[..., Tensor]:
    return partial(op._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def backend_kernel(op: Any, keys: Any) -> Callable[..., Tensor]:
    return partial(op.redispatch, keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect))


def autograd_kernel(op: Any) -> Callable[..., Tensor]:
    """What torch picks at autograd's keys for an op that has a backend's kernel: that for Autograd, or the fallback."""
    keys = _C.DispatchKey
    if has_python_dispatcher() and keys.Autograd in op.py_kernels:
        return op.py_kernels[keys.Autograd]
    return partial(op._op_dk, keys.Autograd if has_kernel(op, "Autograd") else keys.AutogradOther)


def has_python_dispatcher() -> bool:
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PythonDispatcher)


def forget_dispatch(op: Any) -> None:
    op._dispatch_cache.clear()


def can_watch() -> bool:
    return can_enable() and has(REPEATS) and has(WATCHING)


def watching(see: Callable[[Any, dict[str, Any]], None]) -> AbstractContextManager[Any]:
    """Shows `see` each op that runs inside, with all of its arguments by name. Ask `can_watch` first."""

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, op: Any, _types: Any, given: Any = (), named: Any = None) -> Any:
            if schema := getattr(op, "_schema", None):  # torch.cond and its like have none
                names = [spec.name for spec in schema.arguments]
                see(op, dict(zip(names, by_position(op, given, named or {}), strict=True)))
            return op(*given, **(named or {}))

    return Watcher()


def retag_compiled_graphs(tag: str | None) -> None:
    """Drops the graphs in memory, and adds the tag to the keys of those on disk. A plain assignment is thread-local."""
    setting = torch.compiler.config._config["cache_key_tag"]  # type: ignore[attr-defined]
    setting.env_value_force = _UNFORCED
    if tag is not None:
        setting.env_value_force = torch.compiler.config.cache_key_tag + tag
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
