"""What `compare` prints."""

import math
import platform
import re
import statistics
import sys
from typing import NamedTuple

import torch

from fastdrop.backends.proof import version
from fastdrop.comparison._listing import Call
from fastdrop.comparison._measuring import Meter, hardware
from fastdrop.comparison._variants import FASTDROP, NO_DROPOUT, STOCK
from fastdrop.conversion._report import aligned
from fastdrop.runtime import loader

# Student's t for 95%, for 2, 3, ... rounds. The last serves for any more.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)
SMALLEST_DIFFERENCE = 0.01  # a machine can favour one variant by this much through a whole run
WIDE_INTERVAL = 1.1  # its upper end over its lower
_LIBRARIES = ("transformers", "peft", "timm", "torchvision", "diffusers")


class Result(NamedTuple):
    """One variant's. `memory` and `calls` are None where they could not be seen."""

    seconds: tuple[float, ...]  # the median step of each round
    memory: int | None  # bytes
    calls: list[Call] | None


class Comparison(str):
    """The report, as text. `results` holds its figures, under "stock", "fastdrop" and "no dropout"."""

    results: dict[str, Result]

    def __repr__(self) -> str:
        return str(self)


class Ratio(NamedTuple):
    """Of two variants' times, round by round: the geometric mean, and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, result: Result, base: Result) -> "Ratio":
        logs = [math.log(ours / theirs) for ours, theirs in zip(result.seconds, base.seconds, strict=True)]
        margin = _T[: len(logs) - 1][-1] * statistics.stdev(logs) / math.sqrt(len(logs))
        mean = statistics.mean(logs)
        return cls(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))

    def is_noise(self) -> bool:
        return self.low <= 1 <= self.high or abs(self.value - 1) < SMALLEST_DIFFERENCE

    def __str__(self) -> str:
        return f"{self.value:.2f}x the time (95% interval {self.low:.2f} to {self.high:.2f})"


def _figure(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value else 0}f}"


def _figures(results: dict[str, Result], memory_name: str) -> list[str]:
    rows, stock = [["", "step, ms", "over the rounds", "of stock", f"{memory_name}, MiB", "of stock"]], results[STOCK]
    for name, result in results.items():
        times = [_figure(1e3 * pick(result.seconds)) for pick in (statistics.geometric_mean, min, max)]
        size = "unknown" if result.memory is None else _figure(result.memory / 2**20)
        share = f"{result.memory / stock.memory:.2f}" if result.memory is not None and stock.memory else ""
        rows.append([name, times[0], f"{times[1]} to {times[2]}", f"{Ratio.of(result, stock).value:.2f}", size, share])
    return aligned(rows)


def _verdicts(results: dict[str, Result], memory_name: str) -> list[str]:
    ours, stock = results[FASTDROP], results[STOCK]
    ratio, cost = Ratio.of(ours, stock), Ratio.of(stock, results[NO_DROPOUT])
    if ratio.is_noise():
        lines = [f"The difference between fastdrop and stock is within the noise: {ratio}."]
        if ratio.high / ratio.low > WIDE_INTERVAL:
            lines.append("That noise is large: try more rounds, or a quieter machine.")
    else:
        lines = [f"fastdrop is {'faster' if ratio.value < 1 else 'SLOWER'} than stock: {ratio}."]
    if ours.memory and stock.memory is not None and ours.memory > stock.memory * (1 + SMALLEST_DIFFERENCE):
        lines.append(f"fastdrop needs MORE memory than stock ({memory_name}).")
    if cost.is_noise() and cost.high / cost.low <= WIDE_INTERVAL:
        lines.append("Stock is as fast with dropout as without, so only skipped work could make this step faster.")
    return lines


def _caveats(results: dict[str, Result], resting: list[str]) -> list[str]:
    calls, lines = {name: result.calls or [] for name, result in results.items()}, []
    if results[FASTDROP].calls == []:
        lines.append("No dropout ran in this step.")
    if resting:
        example = resting[0] or "the model"
        lines.append(
            f"Eval mode switches off dropout in {len(resting)} of the modules, such as {example}: call train()."
        )
    if any(result.memory is None for result in results.values()):
        lines.append("The bytes kept cannot be counted under torch.func or selective checkpointing.")
    if own := sum(call.kernel.startswith("fastdrop") for call in calls[STOCK]):
        lines.append(f"The step calls fastdrop itself, so stock ran its kernels too, for {own} of its dropouts.")
    if left := calls[NO_DROPOUT]:
        example = f"{left[0].kernel} in {left[0].module or 'the model'}"
        lines.append(f'"{NO_DROPOUT}" still ran {len(left)} of the dropouts, such as {example}.')
    return lines


def _span(values: list[float]) -> str:
    return f"{min(values):.3g}" if min(values) == max(values) else f"{min(values):.3g} to {max(values):.3g}"


def _listed(calls: list[Call]) -> list[str]:
    """Calls share a row if they differ only in the numbers in their modules' names, and in their rates."""
    groups: dict[tuple[str, str], list[Call]] = {}
    for call in calls:
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", call.module)
        groups.setdefault((pattern, re.sub(r"on \d+ of \d+", "", call.kernel)), []).append(call)
    rows = [["in module", "calls", "p", "kernel"]]
    for (pattern, _), group in groups.items():
        counts = [re.findall(r"on (\d+) of (\d+)", call.kernel) for call in group]
        totals = [sum(int(count[0][side]) for count in counts if count) for side in (0, 1)]
        kernel = re.sub(r"on \d+ of \d+", "on {} of {}".format(*totals), group[0].kernel)
        modules = [*dict.fromkeys(call.module for call in group)]
        name = modules[0] if len(modules) == 1 else f"{modules[0]} ... {modules[-1]}" if pattern == "*" else pattern
        rows.append([name or "(the model)", str(len(group)), _span([call.p for call in group]), kernel])
    return aligned(rows)


def versions() -> str:
    found = {"fastdrop": version("fastdrop-torch"), "torch": torch.__version__, "Triton": version("triton")}
    found |= {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    return ", ".join(f"{name} {number}" for name, number in (found | {"Python": platform.python_version()}).items())


def report(results: dict[str, Result], meter: Meter, is_compiled: bool, resting: list[str]) -> Comparison:
    memory_name = "peak GPU memory" if meter.is_on_gpu else "kept for backward"
    lines = [*_figures(results, memory_name), "", *_verdicts(results, memory_name), *_caveats(results, resting), ""]
    if calls := results[FASTDROP].calls:
        how = ", without torch.compile. Inductor may fuse them otherwise" if is_compiled else ""
        lines += [f"The dropouts of one step with fastdrop{how}:", *_listed(calls), ""]
    devices = "; ".join(hardware(device) for device in meter.devices)
    runtime = "C++ runtime" if loader.runtime() else "no C++ runtime, which is slower: see `python -m fastdrop`"
    lines += [f"{len(results[STOCK].seconds)} rounds{', compiled' * is_compiled}; {devices}; {runtime}", versions()]
    comparison = Comparison("\n".join(lines))
    comparison.results = results
    return comparison
