"""Checks that an installed class's forward computes what a rule says, along every branch of either."""

import inspect
from collections.abc import Callable
from itertools import compress, product, takewhile, zip_longest
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import torch.fx
import torch.nn.functional as F

from fastdrop.conversion._bytecode import Unseen, instructions
from fastdrop.conversion._checkpointing import without_checkpointing
from fastdrop.conversion._inlining import steps_of
from fastdrop.conversion._skipping import Call, Scale, add_branch, add_whole_branch, rate_of
from fastdrop.conversion._symbolic import Trace, signature
from fastdrop.conversion._symbols import ANY_KEYWORD, CONSTANTS, LENGTHS, Step, Symbol, show
from fastdrop.sequential import FunctionalDropout, chain, is_stock

_MOST_PATHS = 2048
# A required argument is never tried as None, and torch.fx should see what it sees in the stock model.
_NOT_COVERED = (type(None), torch.fx.Proxy)


class Mismatch(Exception):
    """Why a rule does not apply to a class."""


def parameters(function: Callable) -> list[inspect.Parameter]:
    """Those after `self`, without **kwargs."""
    return [p for p in signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD][1:]


class Proof(NamedTuple):
    """The calls for which a rule is known to equal a class's forward. Both methods run at every training call."""

    arguments: frozenset[str]
    required: tuple[str, ...]
    arity: int  # len(required)
    reserved: frozenset[str] | None  # other keywords that may not simply be passed on; None if the rule passes none
    forward: Callable
    methods: tuple[tuple[str, Any], ...]  # the other members of the class that were followed

    def covers(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        if kwargs and not (
            self.arguments.issuperset(kwargs) if self.reserved is None else self.reserved.isdisjoint(kwargs)
        ):
            return False
        if len(args) != self.arity:
            if len(args) > len(self.arguments):
                return False
            args = args[: self.arity]
            for name in self.required[len(args) :]:
                args += (kwargs.get(name),)
        for value in args:  # noqa: SIM110  # a generator would cost a frame
            if isinstance(value, _NOT_COVERED):
                return False
        return True

    def replaced_method(self, cls: Any, module: object) -> str | None:
        """A method that was patched on the class since the proof, or is overridden on this instance."""
        if cls.forward is not self.forward:  # one bound on the instance, such as accelerate's, stands in front of ours
            return "forward"
        for name, method in self.methods:
            if getattr(cls, name) is not method or name in module.__dict__:
                return name
        return None


def _unfused_chain(*args: Any, **kwargs: Any) -> Any:
    if isinstance(residual := kwargs.get("residual"), Symbol):
        residual.log_.tensors.add(residual.origin_)  # so the class may add it from either side
    return chain(*args, **kwargs)


def _unfused_dropout(p: Any) -> Callable:
    return lambda x: x.log_.lift(F.dropout, "F.dropout")(x, p, True)


# No symbol is a stock module, so a rule is seen unfused. That fusing stock modules changes nothing is chain's promise.
_UNFUSED: dict[Callable, Callable] = {
    chain: _unfused_chain,
    is_stock: lambda module, types: False,
    steps_of: lambda module: (module,),
    FunctionalDropout: _unfused_dropout,
    add_branch: add_whole_branch,
    rate_of: lambda path: True,
    Call: Call,
    Scale: Scale,
}


class _Path:
    """One answer to each question. A new question adds the paths with its other answers to `pending`."""

    def __init__(self, answers: dict[tuple, Any], conditions: list[str], pending: list["_Path"]) -> None:
        self.answers, self.pending = answers, pending
        self.conditions = conditions  # in words, the answers that are not the first

    def choose(self, question: tuple, options: tuple, words: str) -> Any:
        if question not in self.answers:
            for other in options[1:]:
                conditions = [*self.conditions, words.replace("<answer>", str(other))]
                self.pending.append(_Path(self.answers | {question: other}, conditions, self.pending))
            self.answers[question] = options[0]
        return self.answers[question]

    def decide(self, symbol: Symbol, question: Callable) -> Any:
        key = (question.__name__, symbol.key_, symbol.log_.date([symbol]))
        if question is len:
            return self.choose(key, LENGTHS, f"{symbol.text_} has <answer> items")
        return self.choose(key, (False, True), f"{symbol.text_} is true")

    def trace(self, cls: type, follows_methods: bool) -> Trace:
        trace = Trace(cls, self.decide, _UNFUSED, follows_methods)
        trace.absent = {question[1] for question, answer in self.answers.items() if question[0] == "none" and answer}
        return trace

    def mismatch(self, problem: str) -> Mismatch:
        return Mismatch(f"{problem}, when {' and '.join(self.conditions)}" if self.conditions else problem)


def _is_real(error: Exception) -> bool:
    """Whether real values would raise this too. Other errors come from what symbols lack, and hide what follows."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    step = instructions(last.tb_frame.f_code).get(last.tb_lasti)
    if step is None or isinstance(error, Unseen):
        return False
    return step.opname == "RAISE_VARARGS" or (step.opname == "UNPACK_SEQUENCE" and step.argval <= LENGTHS[-1])


def _finish(trace: Trace, function: Callable, given: list[str], by_position: int) -> Any:
    """Runs the function, with its end as a last step. Returns its result, or the error that it raised."""
    try:
        try:
            result = trace.run(function, given, by_position=by_position)
            ending: tuple[str, str, tuple] = "returns", show(result), (result,)
        except Exception as error:  # the code is a library's or the user's
            if not _is_real(error):
                raise
            result, name = error, type(error).__name__
            ending = "raises", f"{name}({show(list(error.args))[1:-1]})", (name, error.args)
        if trace.printed:
            raise Unseen(f"turns {trace.printed[0]} into text")
        trace.step(*ending)
    except Exception as error:
        return error if isinstance(error, Unseen) else Unseen(f"fails on symbols ({type(error).__name__}: {error})")
    return result


def _difference(ours: list[Step], theirs: list[Step]) -> str | None:
    """The first, in words."""

    def when(date: int) -> str:
        return f"after {theirs[date - 1].text}" if date else "at the start"

    for wanted, found in zip(ours, theirs, strict=False):  # each ends with a step that no other equals
        if wanted.keys() == found.keys():
            continue
        if (wanted.verb, wanted.text) != (found.verb, found.text):
            return f"its forward {found.verb} {found.text} where the rule {wanted.verb} {wanted.text}"
        mine, other = next(pair for pair in zip_longest(wanted.parts, found.parts) if pair[0][::2] != pair[1][::2])
        if mine.key == other.key:
            return f"its forward reads {show(other.value)} {when(other.date)}, and the rule {when(mine.date)}"
        same = show(mine.value) == show(other.value) or "%" in (mine.key[0], other.key[0])
        detail = "one of them reuses a value that the other makes again" if same else None
        detail = detail or f"with {show(other.value)} in place of {show(mine.value)}"
        return f"its forward {found.verb} {found.text} as the rule does, but {detail}"
    return None


def _compare(
    ours: Trace, theirs: Trace, assumed: Callable, forward: Callable, path: _Path, given: list[str], by_position: int
) -> bool:
    """Raises Mismatch unless the two agree on this path. Returns whether both gave a result."""
    wanted = _finish(ours, assumed, given, by_position)
    if wanted is NotImplemented:
        if len(ours.steps) > 1:
            raise path.mismatch(f"the rule {ours.steps[0].verb} {ours.steps[0].text} before it returns NotImplemented")
        return False
    theirs.sums = ours.sums
    found = _finish(theirs, forward, given, by_position)
    rule_fails, class_fails = (isinstance(end, Exception) and "NoneType" in str(end) for end in (wanted, found))
    if theirs.absent and class_fails:
        return False  # no working model has None there
    if theirs.absent and rule_fails:
        raise path.mismatch("its forward works and the rule fails")
    problem = _difference(ours.steps, theirs.steps)
    for who, outcome in (("the rule", wanted), ("its forward", found)):
        if problem is None and type(outcome) is Unseen:
            problem = f"{who} cannot be checked: it {outcome}"
    if problem:
        raise path.mismatch(problem)
    return ours.steps[-1].verb == "returns"


def _leading(arguments: tuple[str, ...], given: list[str]) -> int:
    """How many of the given arguments can be passed by position."""
    return len(list(takewhile(given.__contains__, arguments)))


def _passes_through(
    cls: type, wrapper: Callable, arguments: tuple[str, ...], calls: list[list[str]]
) -> set[str] | None:
    """The wrapper's words, if for each of these calls it does nothing but return what the wrapped forward does."""
    received: list[dict[str, Any]] = []

    def inner(*args: Any, **kwargs: Any) -> Symbol:
        received.append(
            {**dict(zip(("self", *arguments), args, strict=False)), **kwargs, "<count>": len(args) + len(kwargs)}
        )
        return result

    def decide(*_: Any) -> NoReturn:
        raise Unseen("branches")

    words: set[str] = set()
    for given in calls:
        for by_position in (0, _leading(arguments, given)):
            received.clear()
            trace = Trace(cls, decide, {inspect.unwrap(wrapper): inner})
            result = Symbol(trace, "result")
            if _finish(trace, wrapper, given, by_position) is not result or len(trace.steps) > 1 or trace.tested:
                return None
            found = [{name: getattr(value, "key_", value) for name, value in call.items()} for call in received]
            if found != [{name: name for name in ("self", *given)} | {"<count>": len(given) + 1}]:
                return None
            words |= trace.words()
    return words


def prove(cls: Any, assumed: Callable, follows_methods: bool = True) -> Proof:
    """Raises Mismatch unless cls.forward, in training mode, equals `assumed` wherever that is not NotImplemented.

    Methods that both call need not be followed, which would multiply the paths.
    """
    forward = without_checkpointing(cls.forward)
    if not isinstance(forward, FunctionType):
        raise Mismatch("its forward is not a Python function")
    arguments = tuple(p.name for p in parameters(assumed))
    required = tuple(p.name for p in parameters(assumed) if p.default is p.empty)
    if (names := tuple(p.name for p in parameters(forward)))[: len(arguments)] != arguments:
        raise Mismatch(f"its forward takes ({', '.join(names)}) where the rule takes ({', '.join(arguments)})")
    passes_on = inspect.getargs(assumed.__code__).varkw is not None
    # A default for an argument that the class requires lets the rule take None there.
    always = [p.name for p in parameters(forward)[: len(arguments)] if p.default is p.empty or p.name in required]
    optional = [*arguments[len(always) :], *([ANY_KEYWORD] if passes_on else [])]
    is_decorated = hasattr(forward, "__wrapped__")  # only a wrapper can tell how an argument was passed
    words: set[str] = set()
    if is_decorated:
        calls = [[*always, *compress(optional, chosen)] for chosen in product((True, False), repeat=len(optional))]
        if (passed := _passes_through(cls, forward, arguments, calls)) is not None:
            forward, is_decorated, words = inspect.unwrap(forward), False, passed
    if not is_decorated:  # a symbol stands for a default too, so only where the two differ must it be left out
        pairs = zip(parameters(assumed), parameters(forward), strict=False)
        same = {p.name for p, q in pairs if p.default is q.default and isinstance(p.default, CONSTANTS)}
        always, optional = [*always, *filter(same.__contains__, optional)], [n for n in optional if n not in same]

    methods: dict[str, Any] = {}
    pending: list[_Path] = []
    pending.append(_Path({}, [], pending))
    compared = False
    nullable: list[str] = []  # the arguments that are compared with None
    for _ in range(_MOST_PATHS):
        path = pending.pop()
        given = [*always, *(n for n in optional if path.choose(("given", n), (True, False), f"{n} is left out"))]
        by_position = 0
        if is_decorated and path.choose(("by position",), (False, True), "arguments are passed by position"):
            by_position = _leading(arguments, given)
        for name in nullable:
            path.choose(("none", name), (False, True), f"{name} is None")
        ours, theirs = path.trace(cls, follows_methods), path.trace(cls, follows_methods)
        compared |= _compare(ours, theirs, assumed, forward, path, given, by_position)
        tested = ours.tested | theirs.tested
        if found := [name for name in arguments[len(required) :] if name in tested and name not in nullable]:
            # Start again. Asked last, each would repeat all the questions that its answer changes.
            nullable += found
            pending[:] = [_Path({}, [], pending)]
            continue
        for origin, text in tested.items():
            if origin not in required:
                path.choose(("none", origin), (False, True), f"{text} is None")
        if theirs.steps:
            words |= ours.words() | theirs.words() if passes_on else set()
            # A property that both read may change: they change with it.
            methods |= ours.methods | theirs.methods | dict(ours.properties.items() ^ theirs.properties.items())
        if not pending:
            if not compared:
                raise Mismatch("the rule accepts no call")
            reserved = frozenset(words.difference(arguments)) if passes_on else None
            return Proof(frozenset(arguments), required, len(required), reserved, cls.forward, tuple(methods.items()))
    raise Mismatch("its forward has too many branches to check")
