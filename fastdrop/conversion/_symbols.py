"""Symbols, which compute nothing, and the log of what is done to them.

A *step* is whatever may write or draw: a call, an assignment, an in-place operator. Steps are logged in order, and each
has a result of its own. Anything else is a *read*, which is dated by the last step that could have changed its answer.
Two runs mean the same if their steps are equal, with the reads that feed them.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum
from hashlib import blake2b
from typing import Any, NamedTuple

from fastdrop.conversion._bytecode import Unseen, formats_into_variable

LENGTHS = (1, 0, 2, 3, 4)  # the last stands for any greater one too
CONSTANTS = (type(None), type(...), type(NotImplemented), int, float, complex, str, bytes, range, Enum)
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_ARITHMETIC |= {"matmul": "@", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMS = {name: f"{{}} {sign} {{}}" for name, sign in (_ARITHMETIC | _COMPARISONS).items()}
_FORMS |= {"neg": "-{}", "invert": "~{}", "getitem": "{}[{}]", "contains": "{1} in {0}"}
# A tensor's attributes and methods that only describe it.
_LIFELONG = ("dtype", "device")
_DESCRIPTIONS = (*_LIFELONG, "shape", "ndim")
_QUERIES = ("dim", "size", "numel", "stride", "is_contiguous", "is_floating_point")
_MOST_SYMBOLS = 10_000
_FORMATTED = "\0"
ANY_KEYWORD = "<keyword>"  # the name of one that a forward takes in **kwargs

# A symbol's owners are the attributes of `self` whose state it is part of, or else these.
SELF, ANYONE = frozenset(["<self>"]), frozenset(["<anyone>"])
Lookup = Callable[[], Any]


class Symbol:
    """A value. Its own fields end in an underscore, to leave every other name to the traced code.

    `text_` is for people. Equal `key_`s mean equal values, in any run with the same steps so far, and `origin_` is
    the first key. A read has an `op_`, `operands_` and a `date_`. `lookup_`, if any, fetches the real value.
    """

    __slots__ = ("date_", "key_", "log_", "lookup_", "op_", "operands_", "origin_", "owners_", "text_")
    __hash__ = None  # type: ignore[assignment]  # a real dict would miss it in silence

    def __init__(
        self, log: "Log", text: str, key: str = "", lookup: Lookup | None = None, owners: frozenset[str] = ANYONE
    ) -> None:
        log.count()
        fields = (0, key or text, log, lookup, "", (), key or text, owners, text)
        for name, value in zip(Symbol.__slots__, fields, strict=True):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.log_.attribute(self, "__class__")

    def __getattr__(self, name: str) -> Any:
        return self.log_.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Symbol.__slots__:
            object.__setattr__(self, name, value)
        else:
            self.log_.step("sets", f"{self.text_}.{name} = {show(value)}", (self, name, value))

    def __setitem__(self, index: Any, value: Any) -> None:
        _write("{}[{}] = {}", self, index, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.log_.call(self, args, kwargs)

    def __repr__(self) -> str:
        self.log_.printed.append(self.text_)
        return self.text_

    def __format__(self, spec: str) -> str:
        """Allows a message that is put aside. The trace refuses any later use of it."""
        caller = sys._getframe(1)
        if not formats_into_variable(caller.f_code, caller.f_lasti):
            return repr(self)
        self.log_.has_unknowns = True
        return _FORMATTED

    def __bool__(self) -> bool:
        if self.op_ == "ne":  # one question serves both operators
            return not self.log_.read("eq", *self.operands_, date=self.date_)
        return bool(self.log_.ask(self, bool))

    def __len__(self) -> int:
        return self.log_.ask(self, len)

    def __iter__(self) -> Iterator[Any]:
        return (self.log_.operate("getitem", self, index) for index in range(len(self)))

    def __contains__(self, item: object) -> bool:
        return bool(self.log_.operate("contains", self.operands_[0] if self.op_ == "keys" else self, item))


def _write(form: str, *operands: Any) -> Any:
    return operands[0].log_.step("runs", form.format(*map(show, operands)), (form, *operands))


for _name in _FORMS.keys() - {"contains"}:
    setattr(Symbol, f"__{_name}__", lambda *operands, op=_name: operands[0].log_.operate(op, *operands))
for _name, _sign in _ARITHMETIC.items():
    setattr(Symbol, f"__r{_name}__", lambda right, left, op=_name: right.log_.operate(op, left, right))
    setattr(Symbol, f"__i{_name}__", lambda *operands, sign=_sign: _write(f"{{}} {sign}= {{}}", *operands))


def _items(value: Any) -> Any:
    """What a container holds. None for anything else."""
    kind = type(value)
    if kind is tuple or kind is list:
        return value
    if kind is slice:
        return value.start, value.stop, value.step
    return [part for pair in value.items() for part in pair] if kind is dict else None


def _symbols(value: Any) -> list[Symbol]:
    return [value] if isinstance(value, Symbol) else [found for item in _items(value) or () for found in _symbols(item)]


def _key(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.key_
    if (items := _items(value)) is not None:
        return f"{type(value).__name__}({','.join(map(_key, items))})"
    if isinstance(value, CONSTANTS) or (isinstance(value, type) and value.__module__ == "builtins"):
        return repr(value)
    raise Unseen(f"passes on {show(value)}, whose use is out of sight")


def show(value: Any) -> str:
    """The value as source code."""
    if isinstance(value, Symbol):
        text = value.text_
        return text if len(text) <= 100 else f"{text[:48]} ... {text[-48:]}"
    if (items := _items(value)) is None:
        return repr(value) if isinstance(value, CONSTANTS) else getattr(value, "__name__", type(value).__name__)
    texts = list(map(show, items))
    if isinstance(value, slice):
        return ":".join(texts).replace("None", "").removesuffix(":")
    if isinstance(value, dict):
        return f"{{{', '.join(map(': '.join, zip(texts[::2], texts[1::2], strict=True)))}}}"
    return f"[{', '.join(texts)}]" if isinstance(value, list) else f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def _operand(value: Any) -> str:
    is_operation = isinstance(value, Symbol) and value.op_ in _FORMS and value.op_ != "getitem"
    return f"({show(value)})" if is_operation else show(value)


def real(value: Any) -> Any:
    """What a symbol stands for, where that is known."""
    if isinstance(value, Symbol):
        return value.lookup_() if value.lookup_ else value
    return tuple(map(real, value)) if isinstance(value, tuple) else value


class Part(NamedTuple):
    """A value that goes into a step."""

    key: str
    value: Any
    date: int = 0


class Step(NamedTuple):
    verb: str
    text: str
    parts: list[Part]  # each after those that it is made from

    def keys(self) -> list[tuple[str, int]]:
        return [(self.verb, 0), *((part.key, part.date) for part in self.parts)]


class Log:
    """The steps of one run. `decide(symbol, bool or len)` settles each branch."""

    def __init__(self, decide: Callable[[Symbol, Callable], Any]) -> None:
        self.steps: list[Step] = []
        self.absent: set[str] = set()  # the origins of the values that are None in this run
        self.tested: dict[str, str] = {}  # the text, by origin, of each symbol that was compared with None
        self.none_attributes: set[str] = set()  # the names of attributes that are about to be
        self.tensors: set[str] = set()  # the origins of values that are known to be tensors
        self.sums: set[tuple[str, str]] = set()  # the operands of each sum with one, in the order that came first
        self.queries: set[str] = set()  # keys of functions that only report a setting
        self.printed: list[str] = []  # the symbols that became text, tests on which are out of sight
        self.has_unknowns = False  # whether `is_unknown` can be true
        self.assigned = 0  # the date of the last step that could give an attribute of `self` another value
        self._decide, self._symbols = decide, 0
        self._results: Counter[str] = Counter()  # to tell a reader the second call's from the first's
        self._touched = set(ANYONE)  # the owners that a step has reached. Any later one may, through an alias.
        self._shared: dict[int, tuple[str, Any]] = {}  # by id, the name of each mutable object that a step was given

    def count(self) -> None:
        self._symbols += 1
        if self._symbols > _MOST_SYMBOLS:
            raise Unseen("loops too long")

    def date(self, symbols: list[Symbol]) -> int:
        """How many steps had run when these could last have changed."""
        is_exposed = any(symbol.owners_ & self._touched for symbol in symbols)
        return len(self.steps) if is_exposed else self.assigned * any(symbol.owners_ for symbol in symbols)

    def ask(self, symbol: Symbol, question: Callable) -> Any:
        self.count()
        return self._decide(symbol, question)

    def unless_absent(self, symbol: Symbol) -> Symbol | None:
        if symbol.origin_ not in self.absent:
            return symbol
        index = symbol.operands_[1] if symbol.op_ == "getitem" else None
        return symbol if type(index) is tuple and slice in map(type, index) else None  # a tensor's slice is a tensor

    def is_unknown(self, value: Any) -> bool:
        """Whether it is or holds text made from a symbol, a keyword's name, or a list that a step could fill."""
        if (items := _items(value)) is None:
            return type(value) is str and (_FORMATTED in value or ANY_KEYWORD in value)
        return id(value) in self._shared or any(map(self.is_unknown, value.values() if type(value) is dict else items))

    def read(
        self, op: str, *operands: Any, compute: Any = None, date: int | None = None, owners: Any = None, text: str = ""
    ) -> Any:
        """The result of an operation that changes nothing. `compute` does it to real values."""
        symbols = _symbols(operands)
        date = self.date(symbols) if date is None else date
        if op in _FORMS:
            text = _FORMS[op].format(*map(_operand, operands))
        text = text or f"{op}({show(list(operands))[1:-1]})"
        if op in ("eq", "ne"):
            operands = tuple(sorted(operands, key=_key))
        key = blake2b(f"{op}{_key(operands)}{date}".encode(), digest_size=16).hexdigest()
        compute = compute or getattr(operator, op, None)
        lookup = (lambda: compute(*real(operands))) if compute and all(s.lookup_ for s in symbols) else None
        owners = frozenset().union(*(symbol.owners_ for symbol in symbols)) if owners is None else owners
        result = Symbol(self, text, key, lookup, owners)
        result.op_, result.operands_, result.date_ = op, operands, date
        return self.unless_absent(result)

    def attribute(self, owner: Symbol, name: str) -> Any:
        owners, date = owner.owners_, None
        if owners == SELF:
            owners, date = frozenset([name]), self.assigned
        elif name in _DESCRIPTIONS:
            owners, date = frozenset(), self.assigned if name in _LIFELONG and owners == ANYONE else None
        result = self.read(
            ".", owner, name, compute=getattr, date=date, owners=owners, text=f"{_operand(owner)}.{name}"
        )
        if result is not None and name in self.none_attributes:
            self.tested[result.origin_] = result.text_
        return result

    def operate(self, op: str, *operands: Any) -> Any:
        left, right = operands[0], operands[-1]
        if op == "getitem":
            return self.read(op, *operands, owners=left.owners_)
        if op in _COMPARISONS and left.op_ == "len" and type(right) is int and right < LENGTHS[-1]:
            return getattr(operator, op)(LENGTHS[-1], right)
        if op in _COMPARISONS or op == "contains":
            return self.read(op, *operands)
        # Otherwise the order counts: sequences do not commute, and a tensor takes its strides from the left operand.
        is_by_number = op in ("add", "mul") and type(left) in (int, float)
        if is_by_number or (op == "add" and (_key(right), _key(left)) in self.sums):
            operands = right, left
        elif op == "add" and any(isinstance(term, Symbol) and term.origin_ in self.tensors for term in operands):
            self.sums.add((_key(left), _key(right)))
        is_mutable = any(symbol.owners_ for symbol in _symbols(operands))
        return self.read(op, *operands, date=len(self.steps) * is_mutable)

    def call(self, callee: Symbol, args: tuple, kwargs: dict[str, Any]) -> Any:
        receiver, method = callee.operands_ if callee.op_ == "." else (callee, None)
        if method == "to" and not args and "dtype" in kwargs:
            args = (kwargs.pop("dtype"),)
        arguments = [*map(show, args), *(f"{name}={show(value)}" for name, value in kwargs.items())]
        text, names = f"{callee.text_}({', '.join(arguments)})", sorted(kwargs)
        operands = (*args, *map(kwargs.get, names))
        if callee.key_ in self.queries:
            return self.read("query", callee, *operands, *names, date=len(self.steps), owners=frozenset(), text=text)
        if method == "keys" and not operands and receiver.owners_ != SELF:
            return self.read("keys", receiver, compute=lambda mapping: mapping.keys(), text=text)
        if method in _QUERIES and receiver.owners_ == ANYONE and not names and all(type(arg) is int for arg in args):
            return self.read(method, receiver, *operands, owners=frozenset(), text=text)
        return self.step("calls", text, (",".join(names), *operands), callee)

    def step(self, verb: str, text: str, operands: tuple, callee: Symbol | None = None) -> Any:
        parts: list[Part] = []
        if callee is not None and callee.op_ in (".", "getitem"):
            # A rule fetches all its layers before it calls the first, so calls are trusted not to replace layers.
            self._describe(callee.operands_, parts)
            parts.append(Part(callee.op_, callee, min(callee.date_, self.assigned)))
        elif callee is not None:
            self._describe(callee, parts)
        self._describe(operands, parts)
        self.steps.append(Step(verb, text, parts))
        owners = {owner for symbol in _symbols((callee, operands)) for owner in symbol.owners_}
        self._touched |= owners
        for name, value in self._shared.values():
            if isinstance(value, Symbol) and value.owners_ & self._touched:
                value.key_ = name  # from now on it may differ from its equals
        if verb == "sets" or owners >= SELF:
            self.assigned = len(self.steps)
        if callee is not None and len(text) > 32:
            text = f"{callee.text_}(...)"
        self._results[text] += 1
        if self._results[text] > 1:
            text = f"{text}#{self._results[text]}"
        return self.unless_absent(Symbol(self, text, f"#{len(self.steps)}"))

    def _describe(self, value: Any, parts: list[Part]) -> None:
        """Names each mutable object as it first goes into a step, which tells one object from two equal ones."""
        if id(value) in self._shared:
            parts.append(Part(self._shared[id(value)][0], value))
            return
        is_read = isinstance(value, Symbol) and value.op_
        items = value.operands_ if is_read else _items(value)
        if items is None:
            parts.append(Part(_key(value), value))
            return
        self.count()
        for item in items:
            self._describe(item, parts)
        name = f"%{len(self._shared)}"
        if is_read:
            parts.append(Part(f"{value.op_}/{len(items)}", value, value.date_))
            if value.op_ != "." and value.owners_:
                self._shared[id(value)] = name, value
        else:
            parts.append(Part(f"{type(value).__name__}/{len(items)}", value))
            if isinstance(value, (list, dict)):
                self._shared[id(value)], self.has_unknowns = (name, value), True
