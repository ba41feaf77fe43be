"""Lets a rule fuse across a child whose forward is only a row of steps, such as an MLP that ends in a dropout."""

from collections.abc import Callable
from typing import Any

from fastdrop.runtime.private import calls_are_intercepted
from fastdrop.sequential import FORWARDS, IDENTITY, kind_of

# By stock or converted class: the stock class, the proof of its rule, and what gives a module's steps.
_INLINED: dict[type, tuple[type, Any, Callable]] = {}


def set_steps(cls: Any, stock: type, proof: Any, steps: Callable | None) -> None:
    if steps is None:
        _INLINED.pop(cls, None)
    else:
        FORWARDS[cls], _INLINED[cls] = cls.forward, (stock, proof, steps)


def own_steps(module: Any, as_in_training: bool = False) -> tuple[Any, ...]:
    """The steps that the module's forward would run, if it has no hook and would do nothing else; otherwise none."""
    entry = _INLINED.get(type(module))
    if entry and (module.training or as_in_training) and kind_of(module, IDENTITY):
        stock, proof, steps = entry
        if proof.replaced_method(stock, module) is None:
            return steps(module)
    return ()


def steps_of(module: Any, as_in_training: bool = False) -> tuple[Any, ...]:
    """The steps that calling the module would run, if it would do nothing else; otherwise the module itself."""
    return (type(module) in _INLINED and not calls_are_intercepted() and own_steps(module, as_in_training)) or (module,)
