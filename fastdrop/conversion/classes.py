"""The subclasses that `convert` gives to modules. They can be imported from this module.

Each has its stock class's `__name__`. Its `__qualname__` spells where the stock class lives, so that `__getattr__` can
build it again in another process.
"""

import copyreg
import importlib
from collections.abc import Callable
from functools import reduce
from typing import Any, SupportsIndex

from torch import nn

from fastdrop._fusion import FORWARDS
from fastdrop.conversion._table import Match, find_match
from fastdrop.sequential import Sequential

_subclasses: dict[type, Any] = {}


class _Converted:
    """The first base of every converted class. The stock class is the second."""

    def __init_subclass__(cls) -> None:
        """Hides the stock class's hook, which may want arguments or register this class in its place."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Names the stock class, which cloudpickle has to carry by value if a script or a notebook defines it."""
        reduced, stock = super().__reduce_ex__(protocol), stock_of(type(self))
        if stock is not type(self) and reduced[:2] == (copyreg.__newobj__, (type(self),)):  # type: ignore[attr-defined]
            return _new_module, (stock,), *reduced[2:]
        return reduced


def is_plain_sequential(cls: Any) -> bool:
    stock = nn.Sequential
    return issubclass(cls, stock) and cls.forward is FORWARDS[stock] and cls.__iter__ is stock.__iter__


def stock_of(cls: type) -> type:
    """The class that this one was made from, or itself."""
    return cls.__bases__[1] if cls.__bases__[0] is _Converted else cls


# A wrapper that was put around one of these forwards still calls it after `revert`, hence their tests for _Converted.
def _sequential_forward(stock: Any) -> Callable:
    def forward(self: Any, input: Any) -> Any:
        if isinstance(self, _Converted) and stock.forward is FORWARDS[nn.Sequential]:
            return Sequential.forward(self, input)  # type: ignore[arg-type]
        return stock.forward(self, input)

    return forward


def _ruled_forward(stock: Any) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training and isinstance(self, _Converted):
            rule, proof = self._fastdrop_match  # type: ignore[attr-defined]
            if proof.covers(args, kwargs) and proof.replaced_method(stock, self) is None:
                result = rule(self, *args, **kwargs)
                if result is not NotImplemented:
                    return result
        return stock.forward(self, *args, **kwargs)

    forward.__wrapped__ = stock.forward  # type: ignore[attr-defined]  # for inspect.signature and torch.fx
    return forward


def subclass(stock: type, match: Match | None) -> type:
    """The one converted class of `stock`. It follows `match`, or runs as a Sequential if that is None."""
    if stock not in _subclasses:
        namespace = {
            "__module__": __name__,
            "__qualname__": f"{stock.__module__}:{stock.__qualname__}".replace(".", "/"),
            "__doc__": stock.__doc__,
            "forward": _sequential_forward(stock) if match is None else _ruled_forward(stock),
        }
        _subclasses[stock] = type(stock.__name__, (_Converted, stock), namespace)
    _subclasses[stock]._fastdrop_match = match
    return _subclasses[stock]


def _class_to_load(stock: type) -> Any:
    if stock in _subclasses:
        return _subclasses[stock]
    if is_plain_sequential(stock):
        return subclass(stock, None)
    match = find_match(stock)  # this process may have another version of the library, or lack a user's rule
    return subclass(stock, match) if isinstance(match, Match) else stock


def _new_module(stock: type) -> nn.Module:
    cls = _class_to_load(stock)
    return cls.__new__(cls)


def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, path = name.replace("/", ".").split(":")
    stock: Any = reduce(getattr, path.split("."), importlib.import_module(module))
    return _class_to_load(stock)
