"""Swaps the classes of a model's modules, underneath whatever FSDP2, replicate or parametrize has put on top."""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from fastdrop.conversion._table import Match, find_match
from fastdrop.conversion.classes import is_plain_sequential, stock_of, subclass
from fastdrop.dropouts import TWINS

Model = TypeVar("Model", bound=nn.Module)

_MARK = "_fastdrop_converted"  # tells a dropout that was converted from one that was written as fastdrop's
_STOCK_DROPOUTS = {twin: stock for stock, twin in TWINS.items()}
_MADE_BY_TYPE = ("__dict__", "__weakref__", "__abstractmethods__", "_abc_impl")


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")


def _is_wrapper(cls: type) -> bool:
    """Whether torch made this class at run time around its last base, and left the computation to that."""
    names = [prefix + cls.__bases__[-1].__name__ for prefix in ("FSDP", "Replicate", "DDP", "Parametrized")]
    return cls.__name__ in names and ("__deepcopy__" in vars(cls) or "__getstate__" in vars(cls))


def own_class(module: nn.Module) -> type:
    """The module's class without such wrappers."""
    cls: type = type(module)
    while _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def _swapper() -> Callable[[nn.Module, Any], None]:
    """Sets a module's own class. Modules that shared a wrapper class still share one afterwards."""

    @cache
    def rebased(cls: type, own: type) -> type:
        if not _is_wrapper(cls):
            return own
        namespace = {name: value for name, value in vars(cls).items() if name not in _MADE_BY_TYPE}
        return type(cls.__name__, (*cls.__bases__[:-1], rebased(cls.__bases__[-1], own)), namespace)

    def swap(module: nn.Module, own: Any) -> None:
        old: Any = own_class(module)
        if old is own:
            return
        module.__class__ = rebased(type(module), own)  # type: ignore[arg-type]
        for name in ("forward", "_old_forward"):  # where accelerate's hooks leave the method that they found
            if vars(module).get(name) == MethodType(old.forward, module):
                vars(module)[name] = MethodType(own.forward, module)

    return swap


def convert(model: Model) -> Model:
    """Makes the model's dropouts run in fastdrop's kernels, fused where possible. Changes it in place and returns it.

    Only classes change. The tree of modules, the state_dict, the Parameters and the generators stay as they are.
    """
    check_model(model)
    swap, match_of = _swapper(), cache(find_match)
    for module in model.modules():
        stock = stock_of(own_class(module))
        if stock in TWINS:
            swap(module, TWINS[stock])
            vars(module)[_MARK] = True
        elif is_plain_sequential(stock):
            if any(isinstance(child, tuple(TWINS)) for child in module.children()):
                swap(module, subclass(stock, None))
        else:
            match = match_of(stock)
            swap(module, subclass(stock, match) if isinstance(match, Match) else stock)
    return model


def revert(model: Model) -> Model:
    """Gives every module that `convert` changed its stock class again. Changes the model in place and returns it."""
    check_model(model)
    swap = _swapper()
    for module in model.modules():
        cls = own_class(module)
        swap(module, _STOCK_DROPOUTS.get(cls, cls) if vars(module).pop(_MARK, False) else stock_of(cls))
    return model
