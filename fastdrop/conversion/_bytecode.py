"""Finds, line by line, what a function does that no method of a symbol is told of."""

import dis
import inspect
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile
from types import CodeType

_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")
# The compiler inlines these builtins around a generator, behind an `is` that checks that the name is not rebound.
_INLINED = ("<built-in function all>", "<built-in function any>", "tuple", "list", "set")
_UNSEEN = {
    "STORE_GLOBAL": "writes to the global {}",
    "DELETE_GLOBAL": "deletes the global {}",
    "IMPORT_NAME": "imports {} as it runs",
    "LOAD_BUILD_CLASS": "defines a class",
    "MATCH_SEQUENCE": "matches a pattern",
    "MATCH_MAPPING": "matches a pattern",
    "MATCH_CLASS": "matches a pattern",
}


class Unseen(Exception):
    """What the traced code does that symbols cannot follow, as a phrase such as "defines a class"."""


@dataclass
class Line:
    unseen: str | None = None
    read: set[str] = field(default_factory=set)  # variables
    used: set[str] = field(default_factory=set)  # those that are read for more than their truth
    none_variables: set[str] = field(default_factory=set)  # those compared with None
    none_attributes: set[str] = field(default_factory=set)
    none_keywords: set[tuple[str, str]] = field(default_factory=set)  # a **kwargs, and a key to `get` from it
    stored: set[str] = field(default_factory=set)


@lru_cache(256)
def instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset."""
    return {step.offset: step for step in dis.get_instructions(code)}


def _variables(step: dis.Instruction, verb: str) -> tuple[str, ...]:
    """Those that the instruction may LOAD or STORE. From Python 3.13 on, one instruction can name two."""
    verbs = re.findall(r"(LOAD|STORE)_(?:FAST|DEREF)", step.opname)
    names = step.argval if len(verbs) > 1 else (step.argval,)
    return tuple(name for name, done in zip(names, verbs, strict=False) if done == verb)


def _loads_none(step: dis.Instruction) -> bool:
    return step.opname in _CONSTANT_LOADS and step.argval is None


def _loads_inlined_builtin(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_COMMON_CONSTANT" and step.argrepr in _INLINED


def _note_none_test(line: Line, operand: dis.Instruction, between: list[dis.Instruction]) -> None:
    name = _variables(operand, "LOAD")[-1:]
    is_direct = not any(step.is_jump_target for step in between)
    if is_direct and name and name[0] not in line.stored:  # variables are inspected as the line begins
        line.none_variables.add(name[0])
    elif is_direct and operand.opname == "LOAD_ATTR":
        line.none_attributes.add(operand.argval)
    elif not (is_direct and operand.opname == "LOAD_GLOBAL"):
        line.unseen = "tests for None what is not an attribute, or a variable from an earlier line"


def _keyword_got(code: CodeType, steps: list[dis.Instruction], at: int) -> tuple[str, str] | None:
    """The variable and the key, if this instruction ends `kwargs.get("key")` and that is the only use of **kwargs."""
    name = inspect.getargs(code).varkw
    uses = [index for index, step in enumerate(steps) if name in _variables(step, "LOAD") + _variables(step, "STORE")]
    if name is None or name in code.co_cellvars or len(uses) != 1 or not steps[at].opname.startswith("CALL"):
        return None
    call = [step for step in steps[uses[0] + 1 : at] if step.opname != "EXTENDED_ARG"]
    values = [step.argval for step in call]
    is_get = len(call) > 1 and values[0] == "get" and values[2:] in ([], [None])
    return (name, values[1]) if is_get and all(step.opname in _CONSTANT_LOADS for step in call[1:]) else None


@lru_cache(256)
def scan(code: CodeType) -> dict[int | None, Line]:
    """By line, counted from the function's first."""
    numbers = {at: n and n - code.co_firstlineno for start, end, n in code.co_lines() for at in range(start, end, 2)}
    steps = list(instructions(code).values())
    lines: dict[int | None, Line] = defaultdict(Line)
    for at, step in enumerate(steps):
        line = lines[numbers.get(step.offset)]
        if step.opname == "PUSH_EXC_INFO":  # no path would enter the handler
            raise Unseen("has a `try` or `with` block")
        if step.opname in _UNSEEN:
            line.unseen = _UNSEEN[step.opname].format(step.argval)
        elif step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars:
            line.unseen = f"writes to the enclosed variable {step.argval}"
        elif step.opname == "IS_OP" and not _loads_none(steps[at - 1]):
            if not _loads_inlined_builtin(steps[at - 1]):
                line.unseen = "compares objects with `is`"
        elif step.opname == "IS_OP" or step.opname.endswith("_NONE"):
            source = at - 1 - (step.opname == "IS_OP" or steps[at - 1].opname == "EXTENDED_ARG")
            line, between = lines[numbers.get(steps[source].offset)], steps[source + 1 : at + 1]
            if not any(step.is_jump_target for step in between) and (keyword := _keyword_got(code, steps, source)):
                line.none_keywords.add(keyword)
            else:
                _note_none_test(line, steps[source], between)
        elif names := _variables(step, "LOAD"):
            user = steps[at + 1 + (steps[at + 1].opname == "EXTENDED_ARG")].opname
            line.read.update(names)
            line.used.update(names[:-1] if user.startswith("POP_JUMP") or user == "TO_BOOL" else names)
        line.stored.update(_variables(step, "STORE"))
    return lines


def formats_into_variable(code: CodeType, offset: int) -> bool:
    """Whether this instruction is part of an f-string that goes straight into a local variable."""
    names = [step.opname for step in instructions(code).values() if step.offset >= offset]
    rest = list(dropwhile(lambda name: name.startswith(("FORMAT_", "LOAD_")), names))
    return names[0].startswith("FORMAT_") and rest[0] == "BUILD_STRING" and rest[1] == "STORE_FAST"
