"""Reads a forward's bytecode for `explain`: which children it can call, and which dropouts it runs without a module.

A branch is left out only if it hangs on a plain attribute of the module, as `if self.has_skip:` does.
"""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import lru_cache
from operator import eq, ge, gt, le, lt, ne
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fastdrop.runtime import private

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout, torch.dropout_, torch.feature_dropout)
RATE_NAME = re.compile(r"dropout|pdrop|(?<!layer)(?<!layer_)drop(_path|_connect)?(_rate|_ratio|_prob|_p)?$")
_FILLERS = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL", "TO_BOOL")  # they vary with the version of Python
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_COMPARE = {"<": lt, "<=": le, "==": eq, "!=": ne, ">": gt, ">=": ge}
_PLAIN = (bool, int, float, str, type(None))
_UNKNOWN = object()


class _Step(NamedTuple):
    """An instruction. A variable with its attributes, such as `self.config.rate`, is one PATH of names."""

    op: str
    value: Any
    target: int | None = None  # the index of the step that it may jump to


class _Code(NamedTuple):
    steps: list[_Step]
    handlers: list[int]
    joins: set[int]  # the steps that a jump leads to


@lru_cache(1024)
def _decode(code: CodeType) -> _Code:
    steps: list[_Step] = []
    index = {}  # by offset
    for each in dis.get_instructions(code):
        index[each.offset], op, value = len(steps), each.opname, each.argval
        last = steps[-1] if steps and not each.is_jump_target else _Step("", None)
        if verbs := re.findall(r"(LOAD|STORE)_(?:FAST|DEREF|CLOSURE|GLOBAL)", op):  # one instruction can name two
            names = zip(verbs, value if len(verbs) > 1 else [value], strict=True)
            steps += [_Step("PATH", (name,)) if verb == "LOAD" else _Step(verb, name) for verb, name in names]
        elif op == "LOAD_ATTR" and last.op == "PATH":
            steps[-1] = _Step("PATH", (*last.value, value))
        elif op in ("STORE_ATTR", "LOAD_SUPER_ATTR") and last.op == "PATH" and len(last.value) == 1:
            steps[-1] = _Step(op, value)
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT", "KW_NAMES"):
            steps.append(_Step("CONST", value))
        elif op not in _FILLERS:
            op = "CALL_KW" if op == "CALL" and code.co_code[each.offset - 2] == dis.opmap.get("KW_NAMES") else op
            steps.append(_Step(op, value, value if each.opcode in dis.hasjrel else None))
    steps = [step if step.target is None else step._replace(target=index[step.target]) for step in steps]
    handlers = [index[entry.target] for entry in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]
    return _Code(steps, handlers, {step.target for step in steps if step.target is not None})


def _arguments(steps: list[_Step]) -> dict[int | str, _Step]:
    """What gives each argument of the call whose arguments these steps begin with, if they are simple enough."""
    stack: list[_Step] = []
    for step in steps:
        if step.op in ("CALL", "CALL_KW"):
            names = stack.pop().value if step.op == "CALL_KW" and stack else ()
            if step.value == len(stack):
                return dict(zip([*range(len(stack) - len(names)), *names], stack, strict=True))
            taken = step.value + 1
            if taken == 2 <= len(stack) and stack[-2].value == ("float",):  # float(self.rate) is the rate
                del stack[-2]
                continue
        else:
            taken = {"PATH": 0, "CONST": 0, "LOAD_ATTR": 1, "BINARY_OP": 2, "BINARY_SUBSCR": 2}.get(step.op, -1)
        if not 0 <= taken <= len(stack):
            break
        stack[len(stack) - taken :] = [step]
    return {}


def _outside(function: FunctionType, path: tuple[str, ...]) -> Any:
    """What a global such as `F.dropout` names."""
    value = None if path[0] in function.__code__.co_varnames else function.__globals__.get(path[0])
    for name in path[1:]:
        value = vars(value).get(name) if isinstance(value, ModuleType) else None
    return value


def _is_dropout(value: Any) -> bool:
    return any(value is function for function in _DROPOUTS)


def _calls_dropout(function: FunctionType) -> bool:
    paths = [step.value for step in _decode(function.__code__).steps if step.op == "PATH"]
    return any(_is_dropout(_outside(function, path)) for path in paths)


def _functions(cls: type, name: str | None = None) -> Iterator[tuple[str, Any]]:
    """The methods and getters of this name, or all, that the class adds to nn.Module's. Overridden ones come later."""
    for base in cls.__mro__:
        members = {} if base in (nn.Module, object) else vars(base)
        for key in members.keys() if name is None else members.keys() & {name}:
            if isinstance(member := members[key], (FunctionType, property)):
                yield key, inspect.unwrap(getattr(member, "fget", None) or member)  # type: ignore[arg-type]


def _hides_modules(value: Any) -> bool:
    """Whether an attribute that is no child could still lead to one."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
    return any(callable(item) or isinstance(item, (list, tuple, dict)) for item in items)


class Call(NamedTuple):
    """A call of one of torch's dropout functions, or of `ours` in fastdrop.functional."""

    p: float | None
    ours: str | None = None


class Reading:
    """What a module's forward, with the methods that it calls, can do in training with the settings that it has now."""

    def __init__(self, cls: type, module: nn.Module) -> None:
        self.calls: list[Call] = []
        self.rates: dict[str, float] = {}  # the attributes named like a rate that it reads, and gives to no such call
        self.helper: str | None = None  # a function that it calls, which calls F.dropout
        self.attends = False  # it calls scaled_dot_product_attention
        self.deep_names: set[str] = set()  # the attributes that it takes from anything but itself
        self._cls, self._module = cls, module
        self._paths: set[tuple[str, ...]] = set()  # from `self`
        self._passed: set[str] = set()
        self._followed: set[FunctionType] = set()
        self._escapes = False  # then code that is not read here can reach every child
        forward = inspect.getattr_static(cls, "forward")
        self._follow(inspect.unwrap(forward) if isinstance(forward, FunctionType) else None)
        for _, step in _functions(cls, "training_step"):  # Lightning enters here
            self._follow(step)
        self.rates = {name: rate for name, rate in self.rates.items() if name not in self._passed}

    def reads_p(self, child: str) -> bool:
        """Whether it takes `p` from this child, as attention layers do for their kernels."""
        return (child, "p") in self._paths

    def idle_children(self) -> set[str]:
        """Those that it cannot call. A module that calls none of its children only holds them for others."""
        if self._escapes:
            return set()
        children = dict(self._module.named_children())
        names = {path[0] for path in self._paths if path[1:] != ("p",)}
        if not names & children.keys():
            return set()
        for key, function in _functions(self._cls):
            if not key.startswith("__") and function not in self._followed and isinstance(function, FunctionType):
                names.update(function.__code__.co_names)  # a caller may enter there
        called = {id(self._value((name,))) for name in names}
        return {name for name, child in children.items() if id(child) not in called}

    def _value(self, path: tuple[str, ...]) -> Any:
        """An attribute of the module, found without running any of its code."""
        value: Any = self._module
        for name in path:
            state = getattr(value, "__dict__", {})
            children = private.children(value) if isinstance(value, nn.Module) else None
            if name == "training" and isinstance(value, nn.Module):
                value = True
            elif isinstance(children, dict) and name in children:
                value = children[name]
            else:
                value = state.get(name, _UNKNOWN)
        return value

    def _operand(self, step: _Step | None, this: str) -> Any:
        if step is None or step.op not in ("CONST", "PATH"):
            return _UNKNOWN
        return step.value if step.op == "CONST" else self._value(step.value[1:]) if step.value[0] == this else _UNKNOWN

    def _is_assigned(self, name: str) -> bool:
        codes = [f.__code__ for key, f in _functions(self._cls) if key != "__init__" and isinstance(f, FunctionType)]
        return any(_Step("STORE_ATTR", name) in _decode(code).steps for code in codes if name in code.co_names)

    def _jumps(self, code: _Code, at: int, this: str) -> bool | None:
        """Whether this step jumps, if the module's settings decide that."""
        op, last = code.steps[at].op, code.steps[at - 1]
        first = at - (3 if last.op == "COMPARE_OP" else 1)
        if not op.startswith("POP_JUMP_IF_") or code.joins.intersection(range(first + 1, at + 1)):
            return None
        operands = code.steps[first : at - 1] or [last]
        values = [self._operand(step, this) for step in operands]
        kinds = (*_PLAIN, nn.Module) if op.endswith("NONE") else _PLAIN
        if not all(isinstance(value, kinds) for value in values):
            return None
        if any(step.op == "PATH" and self._is_assigned(step.value[-1]) for step in operands):
            return None
        if op.endswith("NONE"):
            return (values[0] is None) != op.endswith("NOT_NONE")
        try:
            return bool(_COMPARE[last.value](*values) if len(values) > 1 else values[0]) == op.endswith("TRUE")
        except TypeError:
            return None

    def _follow(self, function: Any) -> None:
        if not isinstance(function, FunctionType) or not function.__code__.co_argcount:
            self._escapes = True
            return
        if function in self._followed:
            return
        self._followed.add(function)
        code, this = _decode(function.__code__), function.__code__.co_varnames[0]
        reached, pending = set(), [0, *code.handlers]
        while pending:
            if (at := pending.pop()) in reached or at == len(code.steps):
                continue
            reached.add(at)
            step = code.steps[at]
            jumps = None if step.target is None else self._jumps(code, at, this)
            pending += [step.target] if step.target is not None and jumps is not False else []
            pending += [] if jumps or step.op in _ENDS else [at + 1]
        for at in sorted(reached):
            op, value, _ = code.steps[at]
            if op == "LOAD_ATTR":
                self.deep_names.add(value)
            elif op == "LOAD_SUPER_ATTR":
                self._escapes |= not (inherited := list(_functions(self._cls, value))[1:])
                for _, method in inherited:
                    self._follow(method)
            elif op == "PATH" and value[0] == this:
                self._read_attribute(value[1:])
            elif op == "PATH" and (outside := _outside(function, value)) is not None:
                self._read_global(outside, code.steps[at + 1 :], this)
            elif op == "PATH":
                self.deep_names.update(value[1:])

    def _read_attribute(self, path: tuple[str, ...]) -> None:
        if not path or path[0] == private.MODULES:
            self._escapes = True
            return
        self._paths.add(path)
        self.deep_names.update(path[1:])
        if type(rate := self._value(path)) in (int, float) and 0 <= rate <= 1 and RATE_NAME.search(path[-1]):
            self.rates[path[-1]] = rate
        if path[0] in vars(self._module):
            self._escapes |= _hides_modules(vars(self._module)[path[0]])
        elif method := next(_functions(self._cls, path[0]), None):
            self._follow(method[1])
        else:  # such as `children`
            self._escapes |= path[0] == "__dict__" or hasattr(nn.Module, path[0])

    def _read_global(self, value: Any, following: list[_Step], this: str) -> None:
        is_python = isinstance(value, FunctionType)
        is_ours = is_python and value.__module__ == "fastdrop.functional" and value.__name__ != "keep_mask"
        if is_ours or _is_dropout(value):
            arguments = _arguments(following)
            given = arguments.get("p") or arguments.get("dropout_p") or arguments.get(1)
            p = self._operand(given, this)
            self.calls.append(Call(p if type(p) in (int, float) else None, value.__name__ if is_ours else None))
            self._passed.update(given.value[-1:] if given and given.op == "PATH" else ())
        elif value is F.scaled_dot_product_attention:
            self.attends = True
        elif is_python and _calls_dropout(value):
            self.helper = value.__name__
