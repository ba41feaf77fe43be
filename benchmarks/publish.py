"""Redraws docs/speed.png and the tables in docs/performance.md from benchmarks/results/*.csv."""

import csv
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.cases import CASES

ROOT = Path(__file__).parents[1]
Cases = dict[str, report.Rows]


def read(path: Path) -> Cases:
    cases: dict[str, list[dict[str, str]]] = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        cases.setdefault(row["case"], []).append(row)
    order = list(dict.fromkeys(map(str, CASES["cuda" if any(row["gpu_us"] for row in rows) else "cpu"])))
    return {
        name: cases[name] for name in sorted(cases, key=lambda name: order.index(name) if name in order else len(order))
    }


def table(cases: Cases) -> str:
    first = next(iter(cases.values()))[0]
    lines = [f"### {first['hardware']}", "", f"With {first['versions']}.", "", report.header(first["gpu_us"] != "")]
    return "\n".join([*lines, *map(report.line, cases.values())])


def chart(devices: list[Cases]) -> Figure:
    figure = Figure(figsize=(7.5 * len(devices), 7), layout="constrained")
    for axes, cases in zip(figure.subplots(1, len(devices), squeeze=False)[0], devices, strict=True):
        for at, rows in enumerate(cases.values()):
            results = report.Results(rows)
            gain = min(results.ratio(peer, results.clocks[0]) for peer in ("eager", "compile") if peer in results.rows)
            axes.barh(at, gain - 1, left=1, color="tab:blue" if gain >= 1 else "tab:red")
            axes.annotate(f"{gain:.2f}", (max(gain, 1), at), (3, -3), textcoords="offset points", fontsize=8)
        first = next(iter(cases.values()))[0]
        title = first["hardware"] + ("\nGPU time" if first["gpu_us"] else "")
        ticks = [0.5, 1, 2, 4, 8, 16]
        axes.set(xscale="log", xlabel="speed-up over the faster of eager and torch.compile", title=title)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_yticks(range(len(cases)), cases, fontsize=8)
        axes.set(xlim=(0.3, 40), ylim=(len(cases), -1))
        axes.minorticks_off()
    return figure


def main() -> None:
    devices = [read(path) for path in sorted((ROOT / "benchmarks/results").glob("*.csv"))]
    page, tables = ROOT / "docs/performance.md", "\n\n".join(map(table, devices))
    text = re.sub(r"(?s)(?<=<!-- tables -->).*(?=<!-- end -->)", f"\n{tables}\n", page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    chart(devices).savefig(ROOT / "docs/speed.png", dpi=90)


if __name__ == "__main__":
    main()
