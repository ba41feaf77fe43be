"""Says what a Sequential or a rule fuses with each dropout, and what keeps a neighbour out. For `explain`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from fastdrop.conversion._attention import attend, fuses
from fastdrop.conversion._convert import own_class
from fastdrop.conversion._inlining import steps_of
from fastdrop.conversion._proof import parameters
from fastdrop.conversion._skipping import Call, Scale, add_branch, obstacle, rate_of, scale_of
from fastdrop.conversion._symbolic import Trace
from fastdrop.conversion._symbols import LENGTHS, Symbol, real
from fastdrop.conversion._table import Match
from fastdrop.conversion.classes import stock_of
from fastdrop.runtime import private
from fastdrop.sequential import (
    ACTIVATIONS,
    FORWARDS,
    FUNCTION,
    KINDS,
    LAYERS,
    NORM,
    OTHER,
    FunctionalDropout,
    Run,
    chain,
    is_stock,
    kind_of,
    layer_obstacle,
    plan,
)

_HOOKS = (private.FORWARD_HOOKS, private.FORWARD_PRE_HOOKS, private.BACKWARD_HOOKS, private.BACKWARD_PRE_HOOKS)

Use = tuple[str, str]  # a status and its detail


@dataclass
class Fusions:
    """What one module does with its dropouts once it is converted."""

    uses: dict[int, list[Use]] = field(default_factory=lambda: defaultdict(list))  # by the id of a dropout module
    calls: list[tuple[float, Use]] = field(default_factory=list)  # the p and the use of each FunctionalDropout
    inlined: list[int] = field(default_factory=list)  # the ids of the children whose steps the rule runs
    refusal: str | None = None  # why it fuses nothing
    is_pending: bool = False  # it is not converted yet


class _Chain(NamedTuple):
    """What one call of `chain` is given."""

    steps: Sequence[Any]
    has_residual: bool = False
    norm: Any = None
    attends: bool = False  # then it is a call of `attend`, and its one step is the dropout


class _Branch(NamedTuple):
    """What one call of `add_branch` is given."""

    steps: Sequence[Any]
    path: Any
    scale: Any


def label(step: Any) -> str:
    if not isinstance(step, nn.Module):
        return getattr(step, "__name__", "a function")
    name, package = type(step).__name__, stock_of(type(step)).__module__.partition(".")[0]
    return f"{package}'s {name}" if hasattr(nn, name) and package not in ("torch", "fastdrop") else name


def change(step: Any) -> str | None:
    """What was done to a module of a class that fuses, so that it runs its own code."""
    cls, kind = own_class(step) if isinstance(step, nn.Module) else type(step), KINDS.get(type(step))
    if kind is None:
        return "is parametrized or sharded" if cls in KINDS else None
    if kind >= FUNCTION or is_stock(step, (cls,)):
        return None
    return _tampering(step, cls, kind)


def _tampering(step: Any, cls: type, kind: int) -> str:
    if private.calls_are_intercepted():
        return "is under a global module hook"
    if any(vars(step)[hooks] for hooks in _HOOKS):
        return "has a hook"
    if vars(step).get(private.COMPILED_CALL):
        return "is compiled by itself"
    if type(step).forward is not FORWARDS[cls]:
        return "has a patched forward"
    return (kind in (*LAYERS, NORM) and layer_obstacle(step, kind)) or "has a forward of its own"


def _obstacle(step: Any, follows: bool) -> str:
    """Why the plan does not fuse this neighbour with a dropout that works out of place."""
    kind = kind_of(step, KINDS[type(step)]) if type(step) in KINDS and not private.calls_are_intercepted() else OTHER
    if kind in LAYERS:
        reason = "is fused with another dropout"
    elif abs(kind) in ACTIVATIONS:
        reason = "follows the dropout" if follows else "has inplace=True, and others may see its input"
    else:
        reason = "is of no class that fuses"
    return f"{label(step)} {change(step) or reason}"


def _use(row: _Chain, run: Run) -> Use:
    steps = row.steps
    if row.attends:
        return "fused", "with attention"
    if run.normalises:
        return "fused", f"with add, {label(row.norm)}"
    partners = [label(steps[index]) for index in range(run.first, run.last + 1) if index != run.at]
    partners += ["add"] * run.adds
    beside = [index for index in (run.at - 1, run.at + 1) if 0 <= index < len(steps)]
    ends = row.has_residual and run.at == len(steps) - 1
    if getattr(steps[run.at], "inplace", False) and (ends or not partners):
        blocked = ["it has inplace=True"]
    elif not partners:
        blocked = [_obstacle(steps[index], index > run.at) for index in beside] or ["nothing stands beside it"]
    else:  # name only what a change to the model would win
        blocked = [
            _obstacle(steps[index], index > run.at)
            for index in beside
            if not run.first <= index <= run.last
            and (change(steps[index]) or (index < run.at and getattr(steps[index], "inplace", False)))
        ]
        if ends and row.norm is not None:
            blocked.append(f"{label(row.norm)} {change(row.norm) or 'is of no class that fuses'}")
    if not partners:
        return "alone", "; ".join(blocked)
    return "fused", "; ".join(["with " + ", ".join(partners), *blocked])


def _branch_use(row: _Branch) -> Use:
    taken_over = scale_of(row.scale)
    partners = "with LayerScale, add" if taken_over else "with add"
    if not (found := obstacle(row.steps if taken_over else (*row.steps, row.scale))):
        return "skips", partners
    module, reason = found
    reason = reason or _tampering(module, type(module), KINDS.get(type(module), OTHER))
    return "fused", f"{partners}; all samples run, as {label(module)} {reason}"


def _rule_chains(module: nn.Module, stock: type, match: Match, inlined: list[int]) -> list[_Chain | _Branch] | str:
    """Follows the rule with this module's settings, or names the one for which it leaves the module alone."""
    rows: list[_Chain | _Branch] = []
    asked: list[str] = []
    switched_off = [parameter.name for parameter in parameters(match.forward) if parameter.default is False]

    def record(x: Any, *steps: Any, residual: Any = None, norm: Any = None, compute_dtype: Any = None) -> Symbol:
        rows.append(_Chain(real(steps), residual is not None, real(norm)))
        return Symbol(trace, "result")

    def record_attention(query: Any, keys: Any, value: Any, dropout: Any, *_masks: Any, **_options: Any) -> Symbol:
        rows.append(_Chain([real(dropout)], attends=True))
        return Symbol(trace, "result")

    def record_branch(x: Any, *steps: Any, path: Any, scale: Any = None, **form: Any) -> Symbol:
        steps = tuple(step for step in steps if isinstance(step, (Call, Symbol, nn.Module)))  # the rest are the rule's
        modules = [real(module) for step in steps for module in (step.modules if type(step) is Call else [step])]
        scale = scale._replace(gamma=real(scale.gamma)) if type(scale) is Scale else real(scale)
        rows.append(_Branch(modules, real(path), scale))
        return Symbol(trace, "result")

    def decide(length: int, symbol: Symbol, question: Any) -> Any:
        if symbol.lookup_:
            asked.extend(re.findall(r"\bself\.(\w+)", symbol.text_))
            return question(real(symbol))
        return length if question is len else symbol.text_ not in switched_off  # it depends on the input

    def steps(child: Any) -> tuple:
        found = steps_of(child := real(child), as_in_training=True)
        inlined.extend([id(child)] * (found[0] is not child))
        return found

    substitutes: dict[Any, Any] = {
        chain: record,
        attend: record_attention,
        fuses: lambda dropout: fuses(real(dropout), as_in_training=True),
        add_branch: record_branch,
        rate_of: lambda path: rate_of(real(path), as_in_training=True),
        Call: Call,
        Scale: Scale,
        is_stock: lambda *operands: is_stock(*real(operands)),
        steps_of: steps,
        FunctionalDropout: lambda p: FunctionalDropout(real(p)),
    }
    refusal = None
    for length in LENGTHS:
        rows.clear()
        trace = Trace(stock, partial(decide, length), substitutes, match.follows_methods)
        with suppress(Exception):  # a result has another length, or a rule with `assumes` cannot be followed
            if trace.run(match.forward, list(match.proof.arguments), module) is not NotImplemented:
                return rows
            cause = f" because of {_setting(module, asked[-1])}" if asked else ""
            refusal = refusal or f"{label(module)} runs its own code{cause}"
    return refusal or rows


def _setting(module: nn.Module, name: str) -> str:
    value = getattr(module, name, None)
    return f"{name}={value!r}" if isinstance(value, (int, float, str, list)) else f"its {name}"


def fusions_of(module: nn.Module, stock: type, match: Match | None) -> Fusions:
    """Of a module that follows this rule, or else of a Sequential."""
    found = Fusions()
    if match:
        rows = _rule_chains(module, stock, match, found.inlined)
    else:
        rows = [_Chain(list(private.children(module).values()))]
    if isinstance(rows, str):
        return Fusions(refusal=rows)
    for row in rows:
        if isinstance(row, _Branch):
            if rate_of(row.path, as_in_training=True):
                found.uses[id(row.path)].append(_branch_use(row))
            continue
        for run in plan(row.steps, row.has_residual, row.norm, as_in_training=True):
            step, use = row.steps[run.at], _use(row, run)
            if type(step) is FunctionalDropout:
                found.calls.append((step.p, use))
            else:
                found.uses[id(step)].append(use)
    return found
