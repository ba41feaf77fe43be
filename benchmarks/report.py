"""Turns a case's results into a row of a Markdown table.

A contender's row has times and bytes. From a run of which only the table is left, it has what the table printed:
for a peer the ratio in place of the time, and whole MiB.
"""

from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]


class Results:
    """Those of one case. A clock is "gpu" or "wall"."""

    def __init__(self, rows: Rows) -> None:
        self.rows = {row["contender"]: row for row in rows}
        self.ours = "module" if "module" in self.rows else "functional"
        self.clocks = [clock for clock in ("gpu", "wall") if self.rows[self.ours].get(f"{clock}_us", "") != ""]

    def microseconds(self, name: str, clock: str) -> float:
        return float(self.rows[name][f"{clock}_us"])

    def ratio(self, peer: str, clock: str) -> float:
        """fastdrop's speed-up over the peer, but its time over that of no dropout."""
        if printed := self.rows[peer].get(f"{clock}_ratio"):
            return float(printed)
        ours, theirs = self.microseconds(self.ours, clock), self.microseconds(peer, clock)
        return ours / theirs if peer == "no_dropout" else theirs / ours

    def kept_mib(self, name: str) -> float:
        row = self.rows[name]
        return float(row["kept_mib"]) if "kept_mib" in row else int(row["kept_bytes"]) / 2**20


def header(gpu: bool) -> str:
    columns = ["Case", "fastdrop, µs", "Speed-up over eager", "over compile", "Time over no dropout"]
    columns += ["Functional, µs", "Compiled, µs", "Kept MiB: fastdrop, eager, no dropout"]
    columns += ["Elementwise, in the GEMM, µs"] * gpu
    return f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}"


def line(rows: Rows) -> str:
    """On a GPU a cell gives the GPU's time, then in brackets the wall time, which includes the host's."""
    results = Results(rows)

    def cell(*names: str, is_ratio: bool = False) -> str:
        if any(name not in results.rows for name in names):
            return ""
        value, digits = (results.ratio, 2) if is_ratio else (results.microseconds, 0)
        texts = [", ".join(f"{value(name, clock):.{digits}f}" for name in names) for clock in results.clocks]
        return texts[0] + "".join(f" ({text})" for text in texts[1:])

    ratios = [cell(peer, is_ratio=True) for peer in ("eager", "compile", "no_dropout")]
    kept = ", ".join(f"{results.kept_mib(name):.0f}" for name in (results.ours, "eager", "no_dropout"))
    cells = [rows[0]["case"], cell(results.ours), *ratios, cell("functional"), cell("compiled"), kept]
    if "gpu" in results.clocks:
        cells.append(cell("elementwise", "in_gemm"))
    return f"| {' | '.join(cells)} |"
