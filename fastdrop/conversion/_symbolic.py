"""Runs a forward on symbols, which write down what is done to them and compute nothing.

`self`, the arguments and everything that the code takes from other files (torch included) are symbols. Methods of the
class and functions of the same file are followed. When the code branches on a symbol, the caller decides.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from enum import EnumMeta
from functools import partial, update_wrapper
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

LENGTHS = (1, 0, 2, 3)
_CONSTANTS = (type(None), int, float, str, tuple, type(NotImplemented), EnumMeta)
_TRACED_BUILTINS = {function.__name__: function for function in (isinstance, hasattr, callable, type, print)}
_COMMUTATIVE = ("add", "mul", "eq")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("eq", "lt", "le", "gt", "ge", "neg", "invert", "getitem", "setitem", *(f"i{name}" for name in _BINARY))
_MOST_STEPS = 10_000

Lookup = Callable[[], Any]


class Symbol:
    """An expression. Its own fields end in an underscore, to leave every other name to the traced code.

    `parts_` holds its text and that of every subexpression. `lookup_`, if any, fetches the real value without a call.
    """

    __slots__ = ("lookup_", "opposite_", "parts_", "text_", "trace_")
    __hash__ = None  # type: ignore[assignment]  # a real dict would miss it in silence
    trace_: "Trace"
    text_: str
    parts_: frozenset[str]
    lookup_: Lookup | None
    opposite_: "Symbol | None"

    def __init__(self, trace: "Trace", text: str, operands: Any = (), lookup: Lookup | None = None) -> None:
        trace.step()
        self.trace_, self.text_, self.lookup_, self.opposite_ = trace, text, lookup, None
        self.parts_ = frozenset([text]).union(*(symbol.parts_ for symbol in _symbols(operands)))

    def __repr__(self) -> str:
        return self.text_

    def __getattr__(self, name: str) -> Any:
        if name == "keys":  # `in` and `for` treat a mapping as they treat its keys
            return lambda: self
        self.trace_.reads.add(text := f"{self.text_}.{name}")
        lookup = self.lookup_
        return Symbol(self.trace_, text, self, lookup and (lambda: getattr(lookup(), name)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Symbol.__slots__:
            object.__setattr__(self, name, value)
        else:
            self.trace_.calls.append(f"{self.text_}.{name} = {value!r}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Symbol":
        if self.text_.endswith(".to") and not args and "dtype" in kwargs:
            args = (kwargs.pop("dtype"),)
        arguments = [*map(repr, args), *(f"{name}={kwargs[name]!r}" for name in sorted(kwargs))]
        self.trace_.calls.append(text := f"{self.text_}({', '.join(arguments)})")
        return Symbol(self.trace_, text, (self, args, kwargs))

    def __ne__(self, other: object) -> Any:
        equal = _apply("eq", self, other)
        result = Symbol(self.trace_, f"not {equal}", equal)
        result.opposite_ = equal
        return result

    def __bool__(self) -> bool:
        return bool(self.trace_.ask(self, bool)) if self.opposite_ is None else not self.opposite_

    def __len__(self) -> int:
        return self.trace_.ask(self, len)

    def __iter__(self) -> Iterator["Symbol"]:
        return iter([_apply("getitem", self, index) for index in range(len(self))])

    def __contains__(self, item: object) -> bool:
        return bool(_apply("contains", self, item))


def _symbols(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _symbols(item)


def real(value: Any) -> Any:
    """What a symbol stands for, where that is known."""
    if isinstance(value, tuple):
        return tuple(map(real, value))
    return value.lookup_() if isinstance(value, Symbol) and value.lookup_ else value


def _apply(name: str, *operands: Any) -> Symbol:
    symbols, texts = list(_symbols(operands)), list(map(repr, operands))
    if name in _COMMUTATIVE and not any(isinstance(operand, (tuple, list)) for operand in operands):
        texts.sort()
    trace, text = symbols[0].trace_, f"{name}({', '.join(texts)})"
    if name != "getitem":
        trace.calls.append(text)
    known = name in ("getitem", "contains", "eq", "lt", "le", "gt", "ge") and all(s.lookup_ for s in symbols)
    return Symbol(trace, text, symbols, (lambda: getattr(operator, name)(*real(operands))) if known else None)


for _name in (*_BINARY, *_OTHERS):
    setattr(Symbol, f"__{_name}__", lambda *operands, name=_name: _apply(name, *operands))
for _name in _BINARY:
    setattr(Symbol, f"__r{_name}__", lambda right, left, name=_name: _apply(name, left, right))


class _Self(Symbol):
    """A module in training mode."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        method = inspect.getattr_static(self.trace_.cls, name, None)
        if isinstance(method, FunctionType):
            self.trace_.methods[name] = method
            return partial(self.trace_.follow, method, self)
        if name == "training":
            return True
        self.trace_.attributes.add(name)
        return None if name == self.trace_.absent else super().__getattr__(name)


class _Namespace:
    """An imported module. One object gives one symbol, by whichever name it is reached."""

    def __init__(self, trace: "Trace", module: ModuleType) -> None:
        self._trace, self._module = trace, module

    def __getattr__(self, name: str) -> Any:
        return self._trace.read(self._trace.lift(getattr(self._module, name)))


class _Scope(dict):
    """A function's globals."""

    def __init__(self, trace: "Trace", values: dict[str, Any]) -> None:
        super().__init__(values)
        self._trace = trace

    def __getitem__(self, name: str) -> Any:
        return self._trace.read(super().__getitem__(name))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _strings(value: Any) -> set[str]:
    if isinstance(value, CodeType):
        value = (value.co_consts, value.co_varnames, value.co_cellvars)
    if isinstance(value, (tuple, list, frozenset)):
        return set().union(*map(_strings, value))
    return {value} if isinstance(value, str) else set()


class Trace:
    """One run of a function as a method of `cls`.

    `decide(symbol, bool or len)` settles each branch. `substitutes` maps functions to what runs in their place.
    The attribute of `self` that is named `absent` is None.
    """

    def __init__(
        self,
        cls: type,
        decide: Callable[[Symbol, Callable], Any],
        substitutes: Mapping[Callable, Callable],
        absent: str | None = None,
    ) -> None:
        self.cls, self._decide, self._substitutes, self._steps = cls, decide, substitutes, 0
        self.absent = absent
        self.attributes: set[str] = set()  # those of `self` that were read
        self.calls: list[str] = []  # with operators and assignments
        self.reads: set[str] = set()
        self.asked: set[str] = set()  # the parts of every condition
        self.methods: dict[str, FunctionType] = {}
        self.words: set[str] = set()  # every name by which the code could pick out a keyword argument

    def run(self, function: Any, arguments: list[str], module: object = None) -> Any:
        """The function's result for symbols of these names. With `module`, symbols can look up its attributes."""
        this = _Self(self, "self", (), None if module is None else lambda: module)
        return self.follow(function, this, **{name: Symbol(self, name) for name in arguments})

    def step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise RecursionError("it loops")

    def read(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            self.reads.add(value.text_)
        return value

    def ask(self, symbol: Symbol, question: Callable) -> Any:
        self.step()
        self.asked |= symbol.parts_
        return self._decide(symbol, question)

    def follow(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a copy of the function whose globals and closure are lifted."""
        self.words |= _strings(function.__code__)
        home, visible = function.__globals__, _TRACED_BUILTINS | function.__globals__
        scope = {name: self.lift(visible[name], home) for name in _names(function.__code__) if name in visible}
        cells = tuple(CellType(self.lift(cell.cell_contents, home, True)) for cell in function.__closure__ or ())
        copy = FunctionType(function.__code__, _Scope(self, scope), function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy(*args, **kwargs)

    def lift(self, value: Any, home: dict | None = None, enclosed: bool = False) -> Any:
        """An outside value as the traced code sees it. A decorator finds the function that it wraps `enclosed`."""
        if isinstance(value, FunctionType) and value in self._substitutes:
            return self._substitutes[value]
        if isinstance(value, FunctionType) and (enclosed or value.__globals__ is home):
            return update_wrapper(partial(self.follow, value), value)
        if isinstance(value, ModuleType):
            return _Namespace(self, value)
        self.words |= _strings(value)
        if isinstance(value, list):
            return list(value)
        return value if isinstance(value, _CONSTANTS) else Symbol(self, f"<{id(value):x}>", (), lambda: value)
