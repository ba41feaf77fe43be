"""Draws docs/models.png and docs/speed.png from benchmarks/results."""

import re

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.records import RESULTS, ROOT, Row, grouped, read
from benchmarks.tables import conditions, values


def _steps(axes: Axes, rows: list[Row], ours: str, title: str) -> None:
    """A pair of bars for each case, as shares of stock's time, so that models of any size can be compared."""
    cases = grouped(rows)
    for at, own in enumerate(cases.values()):
        stock, fast = ({row["variant"]: row for row in own}[variant] for variant in ("stock", ours))
        share = float(fast["time"]) / float(stock["time"])
        axes.bar_label(axes.barh(at - 0.21, 1, 0.4, color="0.75"), [f"{float(stock['ms']):,.0f} ms"], padding=3)
        axes.bar_label(axes.barh(at + 0.21, share, 0.4, color="C0"), [f"{share:.2f}x"], padding=3, weight="bold")
    axes.set_yticks(range(len(cases)), [re.sub(", batch.*| 512", "", name).replace(", ", "\n") for name in cases])
    axes.set(xlim=(0, 1.28), ylim=(len(cases) - 0.5, -0.5), xticks=[0, 0.5, 1], xlabel="step time over stock's")
    axes.set_title("\n".join([title, *conditions(rows)[0].split("; ")]), loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def models() -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    left, right = figure.subplots(1, 2)
    whole = [row for row in read(RESULTS / "whole/cpu.csv") if re.fullmatch("(?!padded).* 512", row["case"])]
    _steps(left, whole, "enable+convert", "Transformers with dropout at 0.1\n2 layers, one sequence of 512 tokens")
    depth = read(RESULTS / "depth/cpu.csv")
    _steps(right, depth, "converted", "Stochastic depth at rate p\nquarter width, 32 images of 64 pixels")
    figure.suptitle("Forward plus backward on a CPU, in float32: shorter is faster", weight="bold")
    figure.legend(left.containers[:2], ["stock PyTorch", "fastdrop"], loc="outside lower center", ncols=2)
    return figure


def speed() -> Figure:
    paths = sorted(RESULTS.glob("ops/*.csv"))
    figure, ticks = Figure(figsize=(7.5 * len(paths), 7), layout="constrained"), [0.5, 1, 2, 4, 8, 16]
    for axes, rows in zip(figure.subplots(1, len(paths), squeeze=False)[0], map(read, paths), strict=True):
        clock = "gpu" if "gpu_us" in rows[0] else "wall"
        cases = grouped(row for row in rows if row[f"{clock}_us"] or row[f"{clock}_ratio"])
        for at, own in enumerate(cases.values()):
            gain = min(values(own, f"{clock}_ratio", contender="eager|compile"))
            axes.barh(at, gain - 1, left=1, color="tab:blue" if gain >= 1 else "tab:red")
            axes.annotate(f"{gain:.2f}", (max(gain, 1), at), (3, -3), textcoords="offset points", fontsize=8)
        title = f"{rows[0]['hardware']}, {'GPU' if clock == 'gpu' else clock} time\n{rows[0]['versions']}"
        axes.set(xscale="log", xlabel="speed-up over the faster of eager and torch.compile", title=title)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_yticks(range(len(cases)), cases, fontsize=8)
        axes.set(xlim=(0.3, 40), ylim=(len(cases), -1))
        axes.minorticks_off()
    return figure


def draw() -> None:
    models().savefig(ROOT / "docs/models.png", dpi=150)
    speed().savefig(ROOT / "docs/speed.png", dpi=90)
