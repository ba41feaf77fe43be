"""Turns a case's results into a row of a Markdown table."""

from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]


def header(gpu: bool) -> str:
    columns = ["Case", "fastdrop, µs", "Speed-up over eager", "over compile", "Time over no dropout"]
    columns += ["Functional, µs", "Compiled, µs", "Kept MiB: fastdrop, eager, no dropout"]
    columns += ["Streaming, inside µs"] * gpu
    return f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}"


def line(rows: Rows) -> str:
    """On a GPU a cell gives the GPU's time, then in brackets the wall time, which includes the host's."""
    by_name = {row["contender"]: row for row in rows}
    ours = "module" if "module" in by_name else "functional"
    clocks = ["gpu_us", "wall_us"] if rows[0]["gpu_us"] != "" else ["wall_us"]

    def cell(*names: str, over: str | None = None) -> str:
        if any(name not in by_name for name in names):
            return ""
        texts = [
            ", ".join(
                f"{float(by_name[name][clock]) / float(by_name[over][clock]):.2f}"
                if over
                else f"{float(by_name[name][clock]):.0f}"
                for name in names
            )
            for clock in clocks
        ]
        return texts[0] + "".join(f" ({text})" for text in texts[1:])

    kept = ", ".join(f"{int(by_name[name]['kept_bytes']) / 2**20:.0f}" for name in (ours, "eager", "no_dropout"))
    cells = [rows[0]["case"], cell(ours), cell("eager", over=ours), cell("compile", over=ours)]
    cells += [cell(ours, over="no_dropout"), cell("functional"), cell("compiled"), kept]
    if len(clocks) > 1:
        cells.append(cell("streaming", "inside") if "inside" in by_name else "")
    return f"| {' | '.join(cells)} |"
