"""Lists a model's dropouts and what `convert` makes of each, without running the model."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from torch import nn

from fastdrop.conversion._attention import attend, fuses
from fastdrop.conversion._convert import check_model, has_own_forward, own_class
from fastdrop.conversion._inlining import steps_of
from fastdrop.conversion._proof import parameters
from fastdrop.conversion._scanning import attention_rate, direct_calls, reads_p
from fastdrop.conversion._skipping import Call, Scale, add_branch, obstacle, rate_of, scale_of
from fastdrop.conversion._symbolic import Trace
from fastdrop.conversion._symbols import LENGTHS, Symbol, real
from fastdrop.conversion._table import Match, try_rules
from fastdrop.conversion.classes import is_converted_dropout, is_plain_sequential, stock_of
from fastdrop.dropouts import TWINS
from fastdrop.enabling import is_enabled
from fastdrop.layers import WithDropout
from fastdrop.runtime import private
from fastdrop.sequential import (
    ACTIVATIONS,
    DROPOUTS,
    FORWARDS,
    FUNCTION,
    KINDS,
    LAYERS,
    NORM,
    OTHER,
    FunctionalDropout,
    Run,
    Sequential,
    chain,
    is_stock,
    kind_of,
    layer_obstacle,
    plan,
)

_ENABLE = {
    True: "fastdrop.enable() is on. On a GPU, recurrent layers and flash and cuDNN attention keep torch's kernels.",
    False: "fastdrop.enable() is off. It covers attention, every F.dropout call, and recurrent dropout on a CPU.",
}
_NOT_CONVERTED = "The model is not converted, or only in part: this is what fastdrop.convert would make of it."
_DROPOUT_NAME = re.compile("(Dropout|DropPath|DropBlock|StochasticDepth)([123]d)?$")
_HOOKS = (private.FORWARD_HOOKS, private.FORWARD_PRE_HOOKS, private.BACKWARD_HOOKS, private.BACKWARD_PRE_HOOKS)
_STATUSES = ("skips", "fused", "alone", "enabled", "stock", "off")

_Use = tuple[str, str]  # a status and its detail
# The uses of each dropout module, by its id. Under these two keys are instead the p and use of each FunctionalDropout,
# and the ids of the children whose steps the rule runs.
_Uses = dict[int | str, list[Any]]
_CALLS, _INLINED = "calls", "inlined"


class Site(NamedTuple):
    """One use of a dropout.

    `status` is "skips" (a drop path whose branch runs only on the kept samples), "fused", "alone" (fastdrop's kernel by
    itself), "enabled" (reached by `enable`), "stock" or "off".
    """

    name: str
    p: float | None
    status: str
    detail: str


class Explanation(str):
    """A summary and a table, as text. `sites` holds a row for every use of a dropout, with none folded."""

    sites: list[Site]

    def __repr__(self) -> str:
        return str(self)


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


def _covered(detail: str) -> _Use:
    """The use of a dropout that only `enable` reaches."""
    return ("enabled", detail) if is_enabled() else ("stock", f"{detail}; needs enable()")


def _label(step: Any) -> str:
    if not isinstance(step, nn.Module):
        return getattr(step, "__name__", "a function")
    name, package = type(step).__name__, stock_of(type(step)).__module__.partition(".")[0]
    return f"{package}'s {name}" if hasattr(nn, name) and package not in ("torch", "fastdrop") else name


def _change(step: Any) -> str | None:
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
        reason = "follows the dropout" if follows else "has inplace=True"
    else:
        reason = "is of no class that fuses"
    return f"{_label(step)} {_change(step) or reason}"


def _use(row: _Chain, run: Run) -> _Use:
    steps = row.steps
    if row.attends:
        return "fused", "with attention"
    if run.normalises:
        return "fused", f"with add, {_label(row.norm)}"
    partners = [_label(steps[index]) for index in range(run.first, run.last + 1) if index != run.at]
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
            and (_change(steps[index]) or (index < run.at and getattr(steps[index], "inplace", False)))
        ]
        if ends and row.norm is not None:
            blocked.append(f"{_label(row.norm)} {_change(row.norm) or 'is of no class that fuses'}")
    if not partners:
        return "alone", "; ".join(blocked)
    return "fused", "; ".join(["with " + ", ".join(partners), *blocked])


def _branch_use(row: _Branch) -> _Use:
    taken_over = scale_of(row.scale)
    partners = "with LayerScale, add" if taken_over else "with add"
    if not (found := obstacle(row.steps if taken_over else (*row.steps, row.scale))):
        return "skips", partners
    module, reason = found
    reason = reason or _tampering(module, type(module), KINDS.get(type(module), OTHER))
    return "fused", f"{partners}; all samples run, as {_label(module)} {reason}"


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
            refusal = refusal or f"{_label(module)} runs its own code{cause}"
    return refusal or rows


def _setting(module: nn.Module, name: str) -> str:
    value = getattr(module, name, None)
    return f"{name}={value!r}" if isinstance(value, (int, float, str, list)) else f"its {name}"


class _Survey:
    """One walk over a model."""

    def __init__(self) -> None:
        self.rules = cache(try_rules)
        self.sites: list[Site] = []
        self.refusals: dict[str, None] = {}  # an ordered set
        self.unconverted = False

    def uses_within(self, module: nn.Module, stock: Any) -> _Uses | str:
        """The uses of each dropout that the converted module calls, by id; or why it fuses nothing."""
        match, refusals = self.rules(stock)
        uses: _Uses = defaultdict(list)
        is_ours = issubclass(stock, Sequential) and stock.forward is Sequential.forward
        is_sequential = is_ours or is_plain_sequential(stock)
        self.refusals |= {f"A rule for {stock.__name__} was refused: {refusal}.": None for refusal in refusals}
        if (is_sequential or match) and has_own_forward(module):
            return f"{stock.__name__} has a forward of its own"
        if is_sequential:
            rows: list[_Chain | _Branch] | str = [_Chain(list(private.children(module).values()))]
        elif not match:
            return (
                f"{stock.__name__} is skipped: {refusals[0]}" if refusals else f"{stock.__name__} is an unknown class"
            )
        elif name := match.proof.replaced_method(stock, module):
            self.refusals[f"A rule for {stock.__name__} was refused: its {name} was replaced."] = None
            return f"{stock.__name__} is skipped: its {name} was replaced"
        else:
            rows = _rule_chains(module, stock, match, uses[_INLINED])
        if isinstance(rows, str):
            return rows
        for row in rows:
            if isinstance(row, _Branch):
                if rate_of(row.path, as_in_training=True):
                    uses[id(row.path)].append(_branch_use(row))
                continue
            for run in plan(row.steps, row.has_residual, row.norm, as_in_training=True):
                step, use = row.steps[run.at], _use(row, run)
                if type(step) is FunctionalDropout:
                    uses[_CALLS].append((step.p, use))
                else:
                    uses[id(step)].append(use)
        if not is_ours and own_class(module) is stock:
            self.unconverted |= bool(uses or match)
        return uses

    def dropout_uses(self, dropout: Any, child: str, owner: Any, uses: _Uses | str) -> list[_Use]:
        cls = own_class(dropout)
        if cls not in DROPOUTS:
            detail = f"{_label(dropout)} is an unknown class"
            return [_covered(detail) if direct_calls(cls, dropout) else ("stock", detail)]
        self.unconverted |= cls in TWINS and not is_converted_dropout(dropout)
        if "Attention" in type(owner).__name__ and reads_p(stock_of(own_class(owner)), child):
            return [_covered(f"attention dropout: {_label(owner)} passes its p on")]
        if change := _change(dropout):
            runs_ours = type(dropout).forward is FORWARDS[cls] and not has_own_forward(dropout)
            return [("alone" if runs_ours else "stock", f"it {change}")]
        if owner is None:
            return [("alone", "nothing stands beside it")]
        if isinstance(owner, WithDropout):
            obstacle = owner._obstacle(dropout)
            return [("alone", f"{_label(owner)} {obstacle}") if obstacle else ("fused", f"with {_label(owner)}")]
        if isinstance(uses, str):
            return [("alone", uses)]
        return uses.get(id(dropout)) or [("alone", f"{_label(owner)} does not fuse it")]

    def own_uses(self, module: Any, stock: type, within: _Uses | str) -> list[tuple[Any, _Use]]:
        """The p and the use of each dropout that the module runs without a child."""
        if isinstance(module, (nn.MultiheadAttention, nn.RNNBase)):
            kind = "recurrent" if isinstance(module, nn.RNNBase) else "attention"
            return [(module.dropout, _covered(f"{kind} dropout inside {stock.__name__}"))]
        if not isinstance(within, str) and (calls := within.get(_CALLS)):
            return calls
        if rates := direct_calls(stock, module):
            return [(p, _covered(f"{stock.__name__} calls F.dropout")) for p in rates]
        p = attention_rate(stock, module)
        return [] if p is None else [(p, _covered(f"attention dropout inside {stock.__name__}"))]

    def visit(self, name: str, module: nn.Module, owner: nn.Module | None, owner_uses: _Uses | str) -> None:
        stock = stock_of(own_class(module))
        outer = {} if isinstance(owner_uses, str) else owner_uses
        within = self.uses_within(module, stock)
        if id(module) in outer.get(_INLINED, ()):  # its owner's rule runs its steps
            within = {key: found for key, found in outer.items() if key != _CALLS}
        p = getattr(module, "p", getattr(module, "drop_prob", None))
        if isinstance(module, (*TWINS, nn.AlphaDropout, nn.FeatureAlphaDropout)):
            uses = [(p, use) for use in self.dropout_uses(module, name.rpartition(".")[2], owner, owner_uses)]
        elif _DROPOUT_NAME.search(stock.__name__) and not any(True for _ in module.children()):
            use = ("alone", f"in place of {stock.__name__}")
            if isinstance(within, str):
                use = _covered(within) if direct_calls(stock, module) else ("stock", within)
            uses = [(p, found) for found in outer.get(id(module), [use])]
        else:
            uses = self.own_uses(module, stock, within)
        for p, use in uses:
            p = p if isinstance(p, (int, float)) else None
            self.sites.append(Site(name or "(model)", p, *(("off", "p is 0") if p == 0 else use)))
        if not isinstance(module, (nn.ModuleDict, nn.ModuleList)):  # these have no forward: their owner calls
            owner, owner_uses = module, within
        for key, child in module.named_children():
            self.visit(f"{name}.{key}" if name else key, child, owner, owner_uses)


def _fold(parts: Sequence[str]) -> str:
    """One part of a name that stands for all of these, which are equal or else numbers."""
    if len(set(parts)) == 1:
        return parts[0]
    numbers = sorted(set(map(int, parts)))
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{{{numbers[0]}-{numbers[-1]}}}"
    return "{" + ",".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]])) + "}"


def _table(sites: list[Site]) -> list[str]:
    """Rows that differ only by the numbers in their names are folded into one."""
    groups = defaultdict(list)
    for site in sites:
        parts = site.name.split(".")
        groups[(tuple(None if part.isdecimal() else part for part in parts), *site[1:])].append(parts)
    rows = [("dropout", "uses", "p", "status", "detail")]
    for (_, p, status, detail), names in groups.items():
        name = ".".join(map(_fold, zip(*names, strict=True)))
        rows.append((name, str(len(names)), "?" if p is None else f"{p:.3g}", status, detail))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def explain(model: nn.Module) -> Explanation:
    """A printable account of every dropout: what it is fused with in training once converted, or why it is not."""
    check_model(model)
    survey = _Survey()
    for module in model.modules():  # before any plan is made, as a check can admit a class as a layer
        survey.rules(stock_of(own_class(module)))
    survey.visit("", model, None, "")
    sites, counts = survey.sites, Counter(site.status for site in survey.sites)
    tally = ", ".join(f"{counts[status]} {status}" for status in _STATUSES if counts[status])
    lines = [f"{len(sites)} dropout{'s' * (len(sites) > 1)}: {tally}." if sites else "No dropout modules."]
    lines += [_NOT_CONVERTED] * survey.unconverted
    lines += ["", *_table(sites)] if sites else []
    explanation = Explanation("\n".join([*lines, "", *survey.refusals, _ENABLE[is_enabled()]]))
    explanation.sites = sites
    return explanation
