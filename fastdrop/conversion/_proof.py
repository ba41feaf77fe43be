"""Checks that an installed class's forward computes what a rule says, along every branch of either."""

import inspect
from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.fx

from fastdrop._fusion import is_stock
from fastdrop.conversion._symbolic import LENGTHS, Symbol, Trace
from fastdrop.sequential import chain

_MOST_PATHS = 2048
_ANY_KEYWORD = "any other keyword"
# No symbol is a stock module, so a rule is seen unfused. That fusing stock modules changes nothing is chain's promise.
_UNFUSED: dict[Callable, Callable] = {chain: chain, is_stock: lambda module, types: False}


class Mismatch(Exception):
    """Why a rule does not apply to a class."""


def parameters(function: Callable) -> list[inspect.Parameter]:
    """Those after `self`, without **kwargs."""
    return [p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD][1:]


class Proof(NamedTuple):
    """The calls for which a rule is known to equal a class's forward."""

    arguments: tuple[str, ...]
    required: tuple[str, ...]
    reserved: tuple[str, ...] | None  # keywords that the class may not simply pass on; None if the rule passes none
    methods: tuple[tuple[str, Callable], ...]  # those that the class's forward goes through

    def covers(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        for name in kwargs:
            if name not in self.arguments and (self.reserved is None or name in self.reserved):
                return False
        if len(args) > len(self.arguments):
            return False
        values = [*args, *(kwargs.get(name) for name in self.required[len(args) :])][: len(self.required)]
        # A symbol is never None, and torch.fx should see what it sees in the stock model.
        return not any(value is None or isinstance(value, torch.fx.Proxy) for value in values)

    def replaced_method(self, cls: type, module: object) -> str | None:
        """A method that was patched on the class since the proof, or is overridden on this instance."""
        for name, method in self.methods:
            # A forward bound on the instance, such as accelerate's, stands in front of ours.
            if getattr(cls, name) is not method or (name != "forward" and name in module.__dict__):
                return name
        return None


class _Path:
    """One answer to each question. A new question adds the paths with its other answers to `pending`."""

    def __init__(self, answers: dict[str, Any], pending: list["_Path"]) -> None:
        self.answers, self.pending = answers, pending

    def choose(self, question: str, options: tuple) -> Any:
        if question not in self.answers:
            self.pending += [_Path(self.answers | {question: other}, self.pending) for other in options[1:]]
            self.answers[question] = options[0]
        return self.answers[question]

    def decide(self, symbol: Symbol, question: Callable) -> Any:
        return self.choose(f"{question.__name__} {symbol}", LENGTHS if question is len else (False, True))


def _outcome(trace: Trace, function: Callable, arguments: list[str]) -> Any:
    try:
        return trace.run(function, arguments)
    except Exception as error:  # the code is a library's or the user's, and symbols support only so much
        return error


def _same_work(ours: Trace, theirs: Trace) -> bool:
    """Apart from conditions, the same calls are made, and the class reads nothing that the rule does not.

    The first finds side effects. The second finds `is` and other tests that a symbol cannot see.
    """
    asked = ours.asked | theirs.asked
    calls = [Counter(call for call in trace.calls if call not in asked) for trace in (ours, theirs)]
    return calls[0] == calls[1] and theirs.reads <= ours.reads | asked


def _differs_if_absent(cls: Any, assumed: Callable, path: _Path, given: list[str], attribute: str) -> bool:
    """Whether, on this path, the class copes with an attribute that is None in a way that the rule does not."""
    side = _Path(dict(path.answers), [])
    wanted, found = (_outcome(Trace(cls, side.decide, _UNFUSED, attribute), f, given) for f in (assumed, cls.forward))
    return wanted is not NotImplemented and not isinstance(found, Exception) and repr(found) != repr(wanted)


def prove(cls: Any, assumed: Callable) -> Proof:
    """Raises Mismatch unless cls.forward, in training mode, equals `assumed` wherever that is not NotImplemented."""
    if not isinstance(cls.forward, FunctionType):
        raise Mismatch("its forward is not a Python function")
    arguments = tuple(p.name for p in parameters(assumed))
    required = tuple(p.name for p in parameters(assumed) if p.default is p.empty)
    if tuple(p.name for p in parameters(cls.forward)[: len(arguments)]) != arguments:
        raise Mismatch("its forward takes other arguments than the rule's")
    passes_on = inspect.getfullargspec(assumed).varkw is not None
    optional = [*arguments[len(required) :], *([_ANY_KEYWORD] if passes_on else [])]

    methods, compared, problem = {"forward": cls.forward}, False, "the rule accepts no call"
    words: set[str] = set()
    tried_absent: set[str] = set()
    pending: list[_Path] = []
    pending.append(_Path({}, pending))
    with torch.random.fork_rng(devices=[]):  # an import inside a function reaches the real torch
        for _ in range(_MOST_PATHS):
            path = pending.pop()
            given = [*required, *(name for name in optional if path.choose(f"given {name}", (True, False)))]
            ours, theirs = Trace(cls, path.decide, _UNFUSED), Trace(cls, path.decide, _UNFUSED)
            wanted = _outcome(ours, assumed, given)
            if wanted is not NotImplemented:
                found = _outcome(theirs, cls.forward, given)
                methods, words = methods | theirs.methods, words | theirs.words
                if isinstance(wanted, Exception):
                    problem = f"the rule cannot be followed ({wanted!r})"
                    if repr(found) != repr(wanted):  # both fail alike where a path unpacks too few values
                        raise Mismatch(problem)
                elif repr(found) == repr(wanted) and _same_work(ours, theirs):
                    compared = True
                    for attribute in sorted(theirs.attributes - tried_absent):
                        if _differs_if_absent(cls, assumed, path, given, attribute):
                            raise Mismatch(f"its forward allows {attribute} to be None, and the rule does not")
                    tried_absent |= theirs.attributes
                else:
                    raise Mismatch("its forward does not compute what the rule assumes")
            if not pending:
                if compared:
                    return Proof(arguments, required, tuple(words) if passes_on else None, tuple(methods.items()))
                raise Mismatch(problem)
    raise Mismatch("its forward has too many branches to check")
