"""The subclasses that `convert` gives to modules. Pickles refer to them as attributes of this module.

Each has its stock class's `__name__`. Its `__qualname__` spells where the stock class lives, so that `__getattr__` can
build it again in another process.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import reduce
from typing import Any

from torch import nn

from fastdrop.conversion._table import Match, find_match
from fastdrop.sequential import Sequential

_subclasses: dict[type, Any] = {}


def is_plain_sequential(cls: Any) -> bool:
    stock = nn.Sequential
    return issubclass(cls, stock) and cls.forward is stock.forward and cls.__iter__ is stock.__iter__


def stock_of(cls: type) -> type:
    """The class that this one was made from, or itself."""
    return cls.__base__ if cls.__base__ is not None and _subclasses.get(cls.__base__) is cls else cls


def _ruled_forward(stock: Any) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        rule, proof = self._fastdrop_match
        if self.training and proof.covers(args, kwargs) and proof.replaced_method(stock, self) is None:
            result = rule(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return stock.forward(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return forward


def subclass(stock: type, match: Match | None) -> type:
    """The one converted class of `stock`. It follows `match`, or runs as a Sequential if that is None."""
    if stock not in _subclasses:
        namespace = {
            "__module__": __name__,
            "__qualname__": f"{stock.__module__}:{stock.__qualname__}".replace(".", "/"),
            "__doc__": stock.__doc__,
            "forward": Sequential.forward if match is None else _ruled_forward(stock),
        }
        _subclasses[stock] = type(stock.__name__, (stock,), namespace)
    _subclasses[stock]._fastdrop_match = match
    return _subclasses[stock]


def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, path = name.replace("/", ".").split(":")
    stock: Any = reduce(getattr, path.split("."), importlib.import_module(module))
    if stock in _subclasses:
        return _subclasses[stock]
    if is_plain_sequential(stock):
        return subclass(stock, None)
    match = find_match(stock)  # this process may have another version of the library, or lack a user's rule
    return subclass(stock, match) if isinstance(match, Match) else stock
