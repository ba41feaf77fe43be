"""Prints what `explain` found."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastdrop.backends.rule import COMPILED_SKIPS_FROM
from fastdrop.enabling import is_enabled

_STATUSES = ("skips", "fused", "alone", "enabled", "depends", "pending", "stock", "unused", "off")
_MOST_OFF_ROWS = 2  # more would bury the dropouts that drop
_ENABLE = {
    True: "fastdrop.enable() is on. On a GPU, recurrent layers and flash and cuDNN attention keep torch's kernels.",
    False: "fastdrop.enable() is off. It covers attention, every F.dropout call, and recurrent dropout on a CPU.",
}
_PREVIEW = "The model is not converted: this is what fastdrop.convert would make of it."
_PARTLY = "Part of the model is not converted, as when adapters are added later. Call fastdrop.convert again."
_LOW_RATES = f"A drop path needs a batch of 1/p to skip a sample, and may skip none below p = {COMPILED_SKIPS_FROM}."
_READ_ONLY = (
    "The model was read, not run: this can miss a dropout in a helper function, or list one that no input reaches.",
    "fastdrop.compare(model, step) runs a step, and lists each dropout that ran with its kernel.",
)


class Site(NamedTuple):
    """One use of a dropout.

    `status` is "skips" (a drop path whose branch runs only on the kept samples), "fused", "alone" (fastdrop's kernel by
    itself), "enabled" (reached by `enable`), "depends" (only a run can tell), "pending" (added since `convert`),
    "stock", "unused" (never called) or "off".
    """

    name: str
    p: float | None
    status: str
    detail: str


class Explanation(str):
    """A summary and a table, as text. `summary` is its first line, and `sites` holds every row, with none folded."""

    summary: str
    sites: list[Site]

    def __repr__(self) -> str:
        return str(self)


def _fold(parts: Sequence[str]) -> str:
    """One part of a name that stands for all of these, which are equal or else numbers."""
    if len(set(parts)) == 1:
        return parts[0]
    numbers = sorted(set(map(int, parts)))
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{{{numbers[0]}-{numbers[-1]}}}"
    return "{" + ",".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]])) + "}"


def _split(name: str) -> list[str]:
    """Text and numbers in turn."""
    return re.split(r"([0-9]+)", name)


def _groups(sites: list[Site]) -> list[list[Site]]:
    """Sites that differ only by the numbers in their names. Two rates stay apart, and more are taken for a schedule."""
    keys = [(*_split(site.name)[::2], site.status, site.detail, site.p is None) for site in sites]
    rates, groups = defaultdict(set), defaultdict(list)
    for key, site in zip(keys, sites, strict=True):
        rates[key].add(site.p)
    for key, site in zip(keys, sites, strict=True):
        groups[key, site.p if len(rates[key]) <= 2 else None].append(site)
    return list(groups.values())


def _row(group: list[Site]) -> tuple[str, ...]:
    name = "".join(map(_fold, zip(*(_split(site.name) for site in group), strict=True)))
    rates = sorted({site.p for site in group if site.p is not None})
    p = "-".join(f"{rate:.3g}" for rate in rates[:1] + rates[1:][-1:]) or "?"
    return name, str(len(group)), p, group[0].status, group[0].detail


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _table(sites: list[Site]) -> list[str]:
    groups = _groups(sites)
    rows = [_row(group) for group in groups]
    if sum(group[0].status == "off" for group in groups) > _MOST_OFF_ROWS:
        rows = [_row(group) for group in groups if group[0].status != "off"]
        count = sum(site.status == "off" for site in sites)
        rows.append(("(the others)" if rows else "(all)", str(count), "0", "off", "p is 0"))
    rows.insert(0, ("dropout", "uses", "p", "status", "detail"))
    return aligned(rows)


def _tally(sites: list[Site]) -> str:
    counts = Counter(site.status for site in sites)
    tally = ", ".join(f"{counts[status]} {status}" for status in _STATUSES if counts[status])
    return f"{len(sites)} dropout{'s' * (len(sites) > 1)}: {tally}."


def report(sites: list[Site], refusals: Iterable[str], *, is_preview: bool, is_partial: bool) -> Explanation:
    """`is_preview` where nothing is converted yet, and `is_partial` where only some of the model is."""
    summary = _tally(sites) if sites else "No dropout modules. Reading found no call of F.dropout either."
    if is_preview and sites:
        summary = f"Not converted yet. After fastdrop.convert, {summary}"
    elif is_partial:
        summary += " Only partly converted."
    lines = [summary, *[_PREVIEW] * is_preview, *[_PARTLY] * is_partial, ""]
    lines += [*_table(sites), ""] if sites else []
    lines += refusals
    lines += [_LOW_RATES] * any(site.status == "skips" and (site.p or 0) < COMPILED_SKIPS_FROM for site in sites)
    explanation = Explanation("\n".join([*lines, _ENABLE[is_enabled()], *_READ_ONLY]))
    explanation.summary, explanation.sites = summary, sites
    return explanation
