"""Finds in a forward's bytecode the dropouts that are no modules of their own, for `explain`."""

import dis
import inspect
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

_OWNERS = ("F", "functional", "torch")
_FUNCTIONS = ("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d")
_ATTENTION_RATES = ("dropout", "attention_dropout", "dropout_prob")
_FILLERS = ("PUSH_NULL", "EXTENDED_ARG")  # where they stand depends on the version of Python


@lru_cache(256)
def _pairs(code: CodeType | None) -> list[tuple[Any, Any]]:
    values = [step.argval for step in dis.get_instructions(code) if step.opname not in _FILLERS] if code else []
    return list(pairwise(name for value in values for name in (value if isinstance(value, tuple) else (value,))))


def _names(cls: Any) -> list[tuple[Any, Any]]:
    """Each name in the class's forward, with the one after it."""
    return _pairs(getattr(inspect.unwrap(getattr(cls, "forward", cls)), "__code__", None))


def _rate(module: Any, name: Any) -> float | None:
    value = vars(module).get(name)
    return value if type(value) in (int, float) else None


def reads_p(cls: type, child: str) -> bool:
    """Whether the forward takes `p` from this child, as attention layers do for their kernels."""
    return (child, "p") in _names(cls)


def direct_calls(cls: type, module: Any) -> list[float | None]:
    """For each call of F.dropout that the forward itself makes, its p if that is an attribute of the module."""
    pairs, rates = _names(cls), []
    for at, (owner, name) in enumerate(pairs):
        if owner in _OWNERS and name in _FUNCTIONS:
            rates.append(next((_rate(module, b) for a, b in pairs[at : at + 5] if a == "self"), None))
    return rates


def attention_rate(cls: type, module: Any) -> float | None:
    """The p that an attention layer holds as a number and reads in its forward."""
    names = [name for name in _ATTENTION_RATES if "Attention" in cls.__name__ and ("self", name) in _names(cls)]
    return next((p for name in names if (p := _rate(module, name)) is not None), None)
