"""Swaps the classes of a model's modules, underneath whatever FSDP2, replicate or parametrize has put on top."""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import cache
from types import CellType, MethodType
from typing import Any
from weakref import WeakSet

from torch import nn

from fastdrop.conversion import classes
from fastdrop.conversion._checkpointing import is_checkpointing
from fastdrop.conversion._table import Lookalike, try_rules
from fastdrop.conversion.classes import stock_of, subclass
from fastdrop.dropouts import TWINS, converted_forward

_MARK = "_fastdrop_converted"  # a stored model may hold a converted dropout as fastdrop's twin with this mark
_MADE_BY_TYPE = ("__dict__", "__weakref__", "__abstractmethods__", "_abc_impl")
_warned: WeakSet[type] = WeakSet()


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


def has_own_forward(module: nn.Module) -> bool:
    """Whether a forward on the instance takes the place of the class's. Accelerate's hooks and wrappers pass on."""

    def is_inherited(function: Any) -> bool:
        inherited = getattr(type(module), "forward", None)  # a script module's class has none
        return getattr(function, "__func__", function) in (inherited, converted_forward)

    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return forward is not None and not is_inherited(inspect.unwrap(forward, stop=is_inherited))


def _redirect(module: nn.Module, old: Callable, new: Callable, converting: bool) -> None:
    """Makes what was put on the instance around the forward `old`, as by accelerate, call `new`."""
    state, bound = vars(module), MethodType(old, module)
    wrapper: Any
    for name in ("forward", "_old_forward", "_original_forward"):
        wrapper, seen = state.get(name), []
        if wrapper == bound:
            state[name] = MethodType(new, module)
            continue
        wrapper = getattr(wrapper, "__func__", wrapper)
        while wrapper not in seen and wrapper is not old and wrapper is not new and hasattr(wrapper, "__wrapped__"):
            seen.append(wrapper)
            inner = wrapper.__wrapped__
            # Copies of the model share an unbound wrapper, so it stays on our forward, which serves stock modules too.
            if inner == bound or (inner is old and converting):
                wrapper.__wrapped__ = new if inner is old else MethodType(new, module)
                for cell in getattr(wrapper, "__closure__", None) or ():
                    if cell == CellType(inner):
                        cell.cell_contents = wrapper.__wrapped__
                break
            wrapper = getattr(inner, "__func__", inner)


def _swapper() -> Callable[[nn.Module, Any], None]:
    """Sets a module's own class. Modules that shared a wrapper class still share one afterwards."""

    @cache
    def rebased(cls: type, own: type) -> type:
        if not _is_wrapper(cls):
            return own
        namespace = {name: value for name, value in vars(cls).items() if name not in _MADE_BY_TYPE}
        if is_checkpointing(namespace.get("forward")):  # it wraps the old base's
            del namespace["forward"]
        return type(cls.__name__, (*cls.__bases__[:-1], rebased(cls.__bases__[-1], own)), namespace)

    def swap(module: nn.Module, own: Any) -> None:
        old: Any = own_class(module)
        if old is not own:
            module.__class__ = rebased(type(module), own)  # type: ignore[arg-type]
            classes.keep_home(module, own)
            _redirect(module, old.forward, own.forward, converting=stock_of(own) is not own)

    return swap


def _stock_class(module: nn.Module) -> Any:
    cls = own_class(module)
    return cls.__bases__[0] if vars(module).pop(_MARK, False) and cls in TWINS.values() else stock_of(cls)


def _converted_class(module: nn.Module, stock: Any, rules: Callable) -> type:
    """The class that `convert` gives a module. `rules` is `try_rules`, cached."""
    if classes.is_plain_sequential(stock):
        has_dropout = any(isinstance(child, tuple(TWINS)) for child in module.children())
        return subclass(stock, None) if has_dropout else own_class(module)
    if is_checkpointing(getattr(stock, "forward", None)) and has_own_forward(module):
        return own_class(module)  # that may call the stock forward, which checkpoints only for the stock class
    match = rules(stock)[0]
    return subclass(stock, match) if match else stock


def _convert_dropout(module: nn.Module, stock: Any) -> None:
    _redirect(module, stock.forward, converted_forward, converting=True)
    classes.convert_dropout(module)


def _warn_of_refusals(model: nn.Module, rules: Callable) -> None:
    """One warning for all the classes that have lost their rule, and that no earlier one has named."""
    lines = []
    for stock in dict.fromkeys(stock_of(own_class(module)) for module in model.modules()):
        match, refusals = rules(stock)
        refusals = [refusal for refusal in refusals if not isinstance(refusal, Lookalike)]
        if refusals and not match and stock not in _warned:
            _warned.add(stock)
            package = stock.__module__.partition(".")[0]
            version = getattr(sys.modules.get(package), "__version__", None)
            lines.append(f"  {stock.__name__}{f' of {package} {version}' if version else ''}: {refusals[0]}")
    if lines:
        problem = "fastdrop.convert leaves these classes unfused, as they differ from what their rules assume."
        advice = "That costs only speed and memory. Upgrading fastdrop or their library may mend it."
        warnings.warn("\n".join([f"{problem} {advice}", *lines]), stacklevel=3)


def convert[Model: nn.Module](model: Model) -> Model:
    """Makes the model's dropouts run in fastdrop's kernels, fused where possible. Changes it in place and returns it.

    The tree of modules, the class of each dropout, the state_dict, the Parameters and the generators stay as they are.
    Warns once of a class that differs from what its rule assumes, as after a library upgrade.
    """
    check_model(model)
    swap, rules = _swapper(), cache(try_rules)
    for module in model.modules():
        stock = _stock_class(module)
        if stock in TWINS:
            swap(module, stock)
            _convert_dropout(module, stock)
        else:
            swap(module, _converted_class(module, stock, rules))
    _warn_of_refusals(model, rules)
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """Undoes `convert`. Changes the model in place and returns it."""
    check_model(model)
    swap = _swapper()
    for module in model.modules():
        swap(module, _stock_class(module))
        if classes.is_converted_dropout(module):
            _redirect(classes.revert_dropout(module), converted_forward, type(module).forward, converting=False)
    return model


def remember_classes(model: nn.Module) -> Callable[[], None]:
    """Returns a function that converts just the modules that are converted now, and reverts the others."""
    found = [(each, type(each), own_class(each), classes.is_converted_dropout(each)) for each in model.modules()]

    def undo() -> None:
        revert(model)
        swap = _swapper()
        for module, outermost, own, is_converted_dropout in found:
            swap(module, own)
            module.__class__ = outermost  # `swap` makes wrapper classes anew
            if is_converted_dropout:
                _convert_dropout(module, own)

    return undo
