"""Runs a forward on symbols.

`self`, the arguments and everything that the code takes from other files (torch included) are symbols. Methods and
properties of the class, and functions of the same file, are followed. What no symbol would notice raises Unseen.
"""

import builtins
import inspect
import sys
from collections.abc import Callable, Mapping
from enum import EnumMeta
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from fastdrop.conversion._bytecode import Unseen, instructions, scan
from fastdrop.conversion._symbols import ANY_KEYWORD, ANYONE, CONSTANTS, LENGTHS, SELF, Log, Symbol, real, show

__all__ = ["LENGTHS", "Symbol", "Trace", "real", "signature"]

# Builtins that reach a symbol only through its methods. Types, such as tuple and the exceptions, do too.
_TRANSPARENT = (all, any, iter, max, min, next, repr, setattr, sorted, sum)
_INTROSPECTIVE = (dir, eval, exec, globals, id, locals, super, vars)
_QUERIES = (
    torch.backends.mha.get_fastpath_enabled,
    torch.compiler.is_compiling,
    torch.is_autocast_enabled,
    torch.is_grad_enabled,
    torch.jit.is_scripting,
    torch.jit.is_tracing,
)
# Functions of other files that are followed, because they call a method that they are given.
_FOLLOWED = (("transformers.pytorch_utils", "apply_chunking_to_forward"),)
_IGNORED = (("torchvision.utils", "_log_api_usage_once"),)  # they compute nothing

signature: Callable[[Callable], inspect.Signature] = inspect.signature
if sys.version_info >= (3, 14):  # annotations are evaluated on demand, and may name what only a type checker imports
    from annotationlib import Format

    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)


class _Self(Symbol):
    """A module in training mode."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        trace = self.log_
        member = next((vars(base)[name] for base in trace.cls.__mro__ if name in vars(base)), None)
        if isinstance(member, FunctionType):
            trace.methods[name] = member
            if not trace.follows_methods:
                method = super().__getattr__(name)
                assigns = any(step.opname == "STORE_ATTR" for step in instructions(member.__code__).values())
                return partial(method, self) if assigns else method
            return _Outside(trace, member, partial(trace.follow, member, self))
        if isinstance(member, property) and not self.lookup_:
            trace.properties[name] = member
            result = trace.follow(member.fget, self)
            if isinstance(result, Symbol) and name in trace.none_attributes:
                trace.tested[result.origin_] = result.text_
            return result
        if self.lookup_ and getattr(self.lookup_(), name, self) is None:
            return None
        return True if name == "training" and not trace.assigned else super().__getattr__(name)


class _Outside:
    """An imported module or a followed function. One object gives one symbol, by whichever name it is reached."""

    __slots__ = ("_call", "_trace", "_value")

    def __init__(self, trace: "Trace", value: Any, call: Any = None) -> None:
        for slot, content in zip(self.__slots__, (call, trace, value), strict=True):
            object.__setattr__(self, slot, content)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return self._trace.lift(getattr(self._value, name), f"{self._value.__name__}.{name}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Unseen(f"writes to {self._value.__name__}.{name}")

    def __eq__(self, other: object) -> NoReturn:
        raise Unseen(f"compares {self._value.__name__} with {show(other)}")


class _Scope(dict):
    """A function's globals and builtins."""

    def __init__(self, trace: "Trace", home: dict[str, Any]) -> None:
        self.trace, self.home = trace, home

    def __missing__(self, name: str) -> Any:
        # Indexing the globals would leave a lazy import unresolved.
        return self.trace.lift(eval(name, self.home), name, self.home)


def _strings(value: Any) -> set[str]:
    if isinstance(value, CodeType):
        value = (value.co_consts, value.co_varnames, value.co_cellvars)
    if isinstance(value, (tuple, frozenset)):
        return set().union(*map(_strings, value))
    return {value} if isinstance(value, str) else set()


def _dropout_arguments(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> tuple:
    return (input, p, training) if inplace is False else (input, p, training, inplace)


def _relu_arguments(input: Any, inplace: Any = False) -> tuple:
    return (input,) if inplace is False else (input, inplace)


def _signature(function: _Outside) -> inspect.Signature:
    return signature(partial(*function._call.args))


class Trace(Log):
    """One run of a function as a method of `cls`.

    `decide(symbol, bool or len)` settles each branch. `substitutes` maps functions to what runs in their place.
    Unless it `follows_methods`, a call of one is a step, which may change the module if the method assigns anything.
    """

    def __init__(
        self,
        cls: type,
        decide: Callable[[Symbol, Callable], Any],
        substitutes: Mapping[Callable, Callable],
        follows_methods: bool = True,
    ) -> None:
        super().__init__(decide)
        self.cls, self._substitutes, self.follows_methods = cls, substitutes, follows_methods
        self.queries = {f"<{id(function)}>" for function in _QUERIES}
        self.methods: dict[str, FunctionType] = {}
        self.properties: dict[str, property] = {}
        self._followed: set[CodeType | str] = set()  # with the strings that were read from outside
        self._lists: dict[int, tuple[str, list, list]] = {}  # by id: an outside list's name, its copy and its items

    def words(self) -> set[str]:
        """Every name by which the code could pick out a keyword argument."""
        return _strings(tuple(self._followed))

    def run(self, function: Any, arguments: list[str], module: object = None, by_position: int = 0) -> Any:
        """The function's result for symbols of these names. With `module`, symbols can look up its attributes."""
        this = _Self(self, "self", "", None if module is None else lambda: module, SELF)
        kwargs = {name: self.unless_absent(Symbol(self, name)) for name in arguments}
        args = [kwargs.pop(name) for name in arguments[:by_position]]
        self.has_unknowns = ANY_KEYWORD in kwargs
        tracer = sys.gettrace()
        sys.settrace(lambda frame, *_: self._watch if type(frame.f_globals) is _Scope else None)
        try:
            result = self.follow(function, this, *args, **kwargs)
        finally:
            sys.settrace(tracer)
        for name, copy, items in self._lists.values():
            if list(map(id, copy)) != list(map(id, items)) or self.is_unknown(copy):
                raise Unseen(f"writes to the list {name}, or passes it on")
        return result

    def call(self, callee: Symbol, args: tuple, kwargs: dict[str, Any]) -> Any:
        if callee.key_ == f"<{id(F.dropout)}>":  # however its arguments are passed
            args, kwargs = _dropout_arguments(*args, **kwargs), {}
        elif callee.key_ == f"<{id(F.relu)}>":
            args, kwargs = _relu_arguments(*args, **kwargs), {}
            if len(args) == 2 and args[1] is True:  # `chain` passes a step no options, so a rule says F.relu_
                callee, args = self.lift(F.relu_, "F.relu_"), args[:1]
        return super().call(callee, args, kwargs)

    def _watch(self, frame: FrameType, event: str, _: object) -> Any:
        """Looks at each line of the traced code before it runs."""
        if event == "line":
            self.count()
            line = scan(frame.f_code)[frame.f_lineno - frame.f_code.co_firstlineno]
            if line.unseen:
                raise Unseen(line.unseen)
            self.none_attributes |= line.none_attributes
            for name in line.none_variables:
                if isinstance(value := frame.f_locals.get(name), Symbol):
                    self.tested[value.origin_] = value.text_
            for name, key in line.none_keywords:
                if isinstance(value := frame.f_locals[name].get(key), Symbol):
                    self.tested[value.origin_] = value.text_
            for name in line.read if self.has_unknowns else ():
                value = frame.f_locals.get(name)
                if (name in line.used or type(value) is not str) and self.is_unknown(value):
                    raise Unseen(f"uses {name}, whose content is not known")
        return self._watch

    def follow(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a copy of the function whose globals, closure and defaults are lifted."""
        code, home = function.__code__, function.__globals__
        self._followed.add(code)
        enclosed = zip(code.co_freevars, function.__closure__ or (), strict=True)
        cells = tuple(CellType(self.lift(cell.cell_contents, name, home, True)) for name, cell in enclosed)
        defaults = self.lift(function.__defaults__, "of defaults", home)
        copy = FunctionType(code, _Scope(self, home), function.__name__, defaults, cells)
        copy.__kwdefaults__ = {name: self.lift(v, name, home) for name, v in (function.__kwdefaults__ or {}).items()}
        return copy(*args, **kwargs)

    def lift(self, value: Any, name: str, home: dict | None = None, enclosed: bool = False) -> Any:
        """An outside value as the traced code sees it. A decorator finds the function that it wraps `enclosed`."""
        if isinstance(value, str):
            self._followed.add(value)
        if isinstance(value, (*CONSTANTS, EnumMeta)):
            return value
        if type(value) is tuple:
            return tuple(self.lift(item, f"{name}[{at}]", home) for at, item in enumerate(value))
        if type(value) is list:
            if id(value) not in self._lists:
                items = self.lift(tuple(value), name, home)
                self._lists[id(value)] = name, list(items), items
            return self._lists[id(value)][1]
        if isinstance(value, (FunctionType, type)) and value in self._substitutes:
            return self._substitutes[value]
        if isinstance(value, FunctionType) and (value.__module__, value.__name__) in _IGNORED:
            return lambda _: None
        if value is inspect.signature:
            return _signature
        if isinstance(value, FunctionType) and (
            enclosed or value.__globals__ is home or (value.__module__, value.__name__) in _FOLLOWED
        ):
            return _Outside(self, value, partial(self.follow, value))
        if isinstance(value, ModuleType):
            return _Outside(self, value)
        if inspect.isbuiltin(value) or isinstance(value, type):
            if value in _INTROSPECTIVE:
                raise Unseen(f"uses {name}()")
            if value in (isinstance, hasattr, callable, type):
                return partial(self.read, value.__name__, compute=value)
            if value in (getattr, len):
                return self._getattr if value is getattr else self._len
            if value in _TRANSPARENT or (isinstance(value, type) and vars(builtins).get(value.__name__) is value):
                return value
        owners = frozenset() if isinstance(value, torch.dtype) else ANYONE
        return Symbol(self, name, f"<{id(value)}>", lambda: value, owners)

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        if default and isinstance(owner, Symbol) and not self.read("hasattr", owner, name, compute=hasattr):
            return default[0]
        return getattr(owner, name, *default)

    def _len(self, value: Any) -> Any:
        length = len(value)
        is_open = isinstance(value, Symbol) and length >= LENGTHS[-1]
        return self.read("len", value, compute=len, owners=frozenset()) if is_open else length
