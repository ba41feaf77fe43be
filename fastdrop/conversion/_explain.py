"""Lists a model's dropout sites and what `convert` makes of each, without running the model."""

import dis
import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from fastdrop._fusion import ACTIVATIONS, DROPOUTS, PRODUCTS, TRANSPOSED, is_stock
from fastdrop.conversion._convert import check_model, own_class
from fastdrop.conversion._proof import Mismatch
from fastdrop.conversion._symbolic import LENGTHS, Symbol, Trace, real
from fastdrop.conversion._table import Match, find_match
from fastdrop.conversion.classes import is_plain_sequential, stock_of
from fastdrop.dropouts import TWINS
from fastdrop.layers import _WithDropout
from fastdrop.sequential import Sequential, chain, find_runs, takes_norm, takes_residual

_LEFT_ALONE = "Attention dropout and direct F.dropout calls are left alone."
_NOT_CONVERTED = "The model is not converted, or only in part: this is what convert would make of it."
_DROPOUT_NAME = re.compile("(Dropout|DropPath|DropBlock|StochasticDepth)([123]d)?$")
_HOOK = "has a hook, a forward of its own or a compiled call"
_OWN_CODE = "runs its own code with these settings"


class Site(NamedTuple):
    """One use of a dropout. `status` is "fused", "alone" (fastdrop's kernel by itself), "stock" or "off"."""

    name: str
    p: float | None
    status: str
    detail: str


class Explanation(str):
    """A table as text. `sites` holds its rows."""

    sites: list[Site]

    def __repr__(self) -> str:
        return str(self)


class _Chain(NamedTuple):
    """What one call of `chain` is given."""

    steps: Sequence[Any]
    has_residual: bool = False
    norm: Any = None


def _label(step: Any) -> str:
    if not isinstance(step, nn.Module):
        return getattr(step, "__name__", "a function")
    name, package = type(step).__name__, stock_of(type(step)).__module__.partition(".")[0]
    return f"{package}'s {name}" if hasattr(nn, name) and package not in ("torch", "fastdrop") else name


def _obstacle(step: Any) -> str:
    """Why a dropout is not fused with this neighbour."""
    if type(step) not in (*PRODUCTS, *TRANSPOSED, *ACTIVATIONS):
        reason = "is of no class that fuses"
    elif not is_stock(step, (type(step),)):
        reason = _HOOK
    elif type(step) in ACTIVATIONS:
        reason = "follows the dropout or works in place"
    else:
        reason = "is fused with another dropout"
    return f"{_label(step)} {reason}"


def _uses(row: _Chain, dropout: nn.Module) -> list[tuple[str, str]]:
    """The status and detail of each place where the dropout stands in the row."""
    steps, uses = row.steps, []
    for run in find_runs(steps, also_in_eval=True):
        if steps[run.at] is not dropout:
            continue
        partners = [_label(steps[index]) for index in range(run.first, run.last + 1) if index != run.at]
        if row.has_residual and takes_residual(steps, run):
            partners = ["add", _label(row.norm)] if takes_norm(dropout, row.norm) else [*partners, "add"]
        if partners:
            uses.append(("fused", "with " + ", ".join(partners)))
        elif dropout.inplace:
            uses.append(("alone", "it works in place"))
        else:
            beside = [steps[index] for index in (run.at - 1, run.at + 1) if 0 <= index < len(steps)]
            uses.append(("alone", "; ".join(map(_obstacle, beside)) or "nothing stands beside it"))
    return uses


def _rule_chains(module: nn.Module, stock: type, match: Match) -> list[_Chain] | None:
    """Follows the rule with this module's settings. None if the rule leaves the module to its own forward."""
    rows: list[_Chain] = []

    def record(x: Any, *steps: Any, residual: Any = None, norm: Any = None, compute_dtype: Any = None) -> Symbol:
        rows.append(_Chain(real(steps), residual is not None, real(norm)))
        return Symbol(trace, "result")

    def decide(length: int, symbol: Symbol, question: Any) -> Any:
        if symbol.lookup_:
            return question(real(symbol))
        return length if question is len else True  # it depends on the input

    substitutes: dict[Any, Any] = {chain: record, is_stock: lambda *operands: is_stock(*real(operands))}
    for length in LENGTHS:
        rows.clear()
        trace = Trace(stock, partial(decide, length), substitutes)
        with suppress(Exception):  # a result has another length, or a rule with `assumes` cannot be followed
            return None if trace.run(match.forward, list(match.proof.required), module) is NotImplemented else rows
    return rows


def _has_own_forward(module: nn.Module) -> bool:
    """Whether a forward on the instance takes the place of the class's. Accelerate's hooks and wrappers pass on."""

    def is_inherited(function: Any) -> bool:
        return getattr(function, "__func__", function) is type(module).forward

    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return forward is not None and not is_inherited(inspect.unwrap(forward, stop=is_inherited))


def _chains(module: nn.Module, match: Match | Mismatch | None) -> list[_Chain] | str:
    """The rows of steps that the converted module fuses, or why it fuses nothing."""
    stock = stock_of(own_class(module))
    is_sequential = is_plain_sequential(stock) or getattr(stock, "forward", None) is Sequential.forward
    if (is_sequential or isinstance(match, Match)) and _has_own_forward(module):
        return f"{stock.__name__} has a forward of its own"
    if is_sequential:
        return [_Chain(list(module._modules.values()))]
    if match is None:
        return f"{stock.__name__} is an unknown class"
    if isinstance(match, Mismatch):
        return f"{stock.__name__} is skipped: {match}"
    if name := match.proof.replaced_method(stock, module):
        return f"{stock.__name__} is skipped: its {name} was replaced"
    rows = _rule_chains(module, stock, match)
    return f"{_label(module)} {_OWN_CODE}" if rows is None else rows


def _reads_p(owner: nn.Module, child: str) -> bool:
    """Whether the owner's forward takes `p` from this child, as attention layers do for their kernels."""
    code = getattr(inspect.unwrap(stock_of(own_class(owner)).forward), "__code__", None)  # type: ignore[attr-defined]
    names = [instruction.argval for instruction in dis.get_instructions(code)] if code else []
    return (child, "p") in pairwise(names)


def _dropout_uses(dropout: nn.Module, child: str, owner: nn.Module | None, rows: Any) -> list[tuple[str, str]]:
    if own_class(dropout) not in DROPOUTS:
        return [("stock", f"{_label(dropout)} is an unknown class")]
    if owner is not None and "Attention" in _label(owner) and _reads_p(owner, child):
        return [("stock", f"attention dropout: {_label(owner)} passes its p on")]
    if not is_stock(dropout, DROPOUTS):
        return [("alone", f"it {_HOOK}")]
    if owner is None:
        return [("alone", "nothing stands beside it")]
    if isinstance(owner, _WithDropout):
        return [("fused", f"with {_label(owner)}") if owner._can_fuse() else ("alone", f"{_label(owner)} {_OWN_CODE}")]
    if isinstance(rows, str):
        return [("alone", rows)]
    return [use for row in rows for use in _uses(row, dropout)] or [("alone", f"{_label(owner)} does not fuse it")]


def _table(sites: list[Site], notes: list[str]) -> Explanation:
    rows = [("site", "p", "status", "detail")]
    rows += [(site.name, "?" if site.p is None else f"{site.p:.3g}", site.status, site.detail) for site in sites]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if sites else ["No dropout modules."]
    explanation = Explanation("\n".join([*lines, "", *notes]))
    explanation.sites = sites
    return explanation


def explain(model: nn.Module) -> Explanation:
    """A printable table of every dropout site: what it is fused with in training once converted, or why it is not."""
    check_model(model)
    match_of = cache(find_match)
    sites: list[Site] = []

    def visit(name: str, module: nn.Module, owner: nn.Module | None, owner_rows: list[_Chain] | str) -> None:
        stock = stock_of(own_class(module))
        rows, uses = _chains(module, match_of(stock)), []
        p = getattr(module, "p", getattr(module, "drop_prob", None))
        if isinstance(module, _DropoutNd):
            uses = _dropout_uses(module, name.rpartition(".")[2], owner, owner_rows)
        elif isinstance(module, (nn.MultiheadAttention, nn.RNNBase)):
            kind = "recurrent" if isinstance(module, nn.RNNBase) else "attention"
            p, uses = module.dropout, [("stock", f"{kind} dropout inside {stock.__name__}")]
        elif _DROPOUT_NAME.search(stock.__name__) and not module._modules:
            uses = [("stock", rows) if isinstance(rows, str) else ("alone", f"in place of {stock.__name__}")]
        p = p if isinstance(p, (int, float)) else None
        sites.extend(Site(name or "(model)", p, *(("off", "p is 0") if p == 0 else use)) for use in uses)
        if not isinstance(module, (nn.ModuleDict, nn.ModuleList)):  # these have no forward: their owner calls
            owner, owner_rows = module, rows
        for key, child in module.named_children():
            visit(f"{name}.{key}" if name else key, child, owner, owner_rows)

    def awaits_conversion(cls: type) -> bool:
        return cls in TWINS or (stock_of(cls) is cls and isinstance(match_of(cls), Match))

    visit("", model, None, "")
    pending = any(awaits_conversion(own_class(module)) for module in model.modules())
    return _table(sites, [_LEFT_ALONE, _NOT_CONVERTED] if pending else [_LEFT_ALONE])
