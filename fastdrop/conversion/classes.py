"""The subclasses that `convert` gives to modules, and the methods that it gives to dropouts.

Each subclass has its stock class's `__name__`. Its `__qualname__` spells where the stock class lives, so that
`__getattr__` can build it again in another process. Stored models name `_new_module` and `_new_dropout`.
"""

import copyreg
import importlib
from collections.abc import Callable
from functools import reduce
from types import MethodType
from typing import Any, NoReturn, SupportsIndex

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastdrop.conversion import _apart
from fastdrop.conversion._checkpointing import add_checkpointing, is_checkpointing
from fastdrop.conversion._inlining import set_steps
from fastdrop.conversion._table import Match, try_rules
from fastdrop.dropouts import converted_forward
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.private import MODULES, REPLICATE, children, is_known
from fastdrop.sequential import FORWARDS, chain, chain_in_eval, with_own_code

_subclasses: dict[type, Any] = {}


def _refuse_script(self: Any) -> NoReturn:
    raise RuntimeError(f"torch.jit.script cannot compile a converted {type(self).__name__}: call fastdrop.revert first")


class _Converted:
    """The first base of every converted class. The stock class is the second."""

    __prepare_scriptable__ = _refuse_script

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


def _compiler_fuses(x: Any, compiled_from: int | None) -> bool:
    """Whether Inductor would take the fused calls on this input apart. Finding them would only cost Dynamo guards."""
    if not isinstance(x, Tensor) or not x.is_cuda or x.is_nested or forced() is not None:
        return False
    return compiled_from is None or is_known(x.numel() < compiled_from)


# A wrapper that was put around one of these forwards still calls it after `revert`, hence their tests for _Converted.
def _sequential_forward(stock: Any) -> Callable:
    plain = FORWARDS[nn.Sequential]

    def forward(self: Any, input: Any) -> Any:
        if isinstance(self, _Converted) and stock.forward is plain:
            steps = (getattr(self, MODULES, None) or children(self)).values()  # type: ignore[arg-type]
            return chain(input, *steps) if self.training else chain_in_eval(input, steps)  # type: ignore[attr-defined]
        return stock.forward(self, input)

    return with_own_code(forward)


def _ruled_forward(stock: Any) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training and isinstance(self, _Converted):
            rule, proof, _, compiled_from, _ = self._fastdrop_match  # type: ignore[attr-defined]
            if is_dynamo_compiling() and _compiler_fuses([*args, *kwargs.values(), None][0], compiled_from):
                return stock.forward(self, *args, **kwargs)
            if proof.covers(args, kwargs) and proof.replaced_method(stock, self) is None:
                result = rule(self, *args, **kwargs)
                if result is not NotImplemented:
                    return result
        return stock.forward(self, *args, **kwargs)

    own = with_own_code(forward)
    own.__wrapped__ = stock.forward  # type: ignore[attr-defined]  # for inspect.signature and torch.fx
    return own


def subclass(stock: Any, match: Match | None) -> type:
    """The one converted class of `stock`. It follows `match`, or runs as a Sequential if that is None."""
    if stock not in _subclasses:
        namespace = {
            "__module__": __name__,
            "__qualname__": f"{stock.__module__}:{stock.__qualname__}".replace(".", "/"),
            "__doc__": stock.__doc__,
            "forward": _sequential_forward(stock) if match is None else _ruled_forward(stock),
        }
        _subclasses[stock] = type(stock.__name__, (_Converted, stock), namespace)
        if is_checkpointing(stock.forward):
            add_checkpointing(_subclasses[stock])
    _subclasses[stock]._fastdrop_match = match
    if match:
        set_steps(_subclasses[stock], stock, match.proof, match.steps)
    _apart.admit(_subclasses[stock], stock)
    return _subclasses[stock]


def _class_to_load(stock: type) -> Any:
    if stock in _subclasses:
        return _subclasses[stock]
    if is_plain_sequential(stock):
        return subclass(stock, None)
    match = try_rules(stock)[0]  # this process may have another version of the library, or lack a user's rule
    return subclass(stock, match) if match else stock


def _new_module(stock: type) -> nn.Module:
    cls = _class_to_load(stock)
    return keep_home(cls.__new__(cls), cls)


def keep_home(module: nn.Module, own: type) -> nn.Module:
    """Lets a converted module give its stock class's `__module__`, by which torch.fx knows what not to trace into."""
    if stock_of(own) is own:
        vars(module).pop("__module__", None)
    else:
        vars(module)["__module__"] = stock_of(own).__module__
    return module


# A dropout keeps its class, as tools look for exactly that, and gets these methods on the instance instead. A copy of
# its __dict__ would still be bound to the original, so each of torch's and Python's ways to copy binds them anew.
def _reduce_dropout(self: Any, protocol: SupportsIndex) -> Any:
    return _new_dropout, (type(self),), _without_methods(self.__getstate__())


def _replicate_dropout(self: Any) -> nn.Module:
    replica = getattr(type(self), REPLICATE)(self)
    return convert_dropout(revert_dropout(replica))


_DROPOUT_METHODS: dict[str, Callable] = {
    "forward": converted_forward,
    "__reduce_ex__": _reduce_dropout,
    REPLICATE: _replicate_dropout,
    "__prepare_scriptable__": _refuse_script,
}


def _without_methods(state: dict[str, Any]) -> dict[str, Any]:
    ours = [name for name, method in _DROPOUT_METHODS.items() if getattr(state.get(name), "__func__", None) is method]
    return {name: value for name, value in state.items() if name not in ours}


def convert_dropout(module: nn.Module) -> nn.Module:
    for name, method in _DROPOUT_METHODS.items():
        vars(module).setdefault(name, MethodType(method, module))
    return module


def revert_dropout(module: nn.Module) -> nn.Module:
    for name in vars(module).keys() - _without_methods(vars(module)).keys():
        del vars(module)[name]
    return module


def is_converted_dropout(module: nn.Module) -> bool:
    return getattr(vars(module).get("__reduce_ex__"), "__func__", None) is _reduce_dropout


def _new_dropout(cls: Any) -> nn.Module:
    return convert_dropout(cls.__new__(cls))


def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, path = name.replace("/", ".").split(":")
    stock: Any = reduce(getattr, path.split("."), importlib.import_module(module))
    return _class_to_load(stock)
