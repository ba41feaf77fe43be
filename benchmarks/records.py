"""Reads, saves and prints results. A case has one row or more, and a saved row names its hardware and versions."""

import csv
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
Row = dict[str, Any]
Cases = dict[str, Callable[[], Iterable[Row]]]


def read(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def grouped(rows: Iterable[Row], key: Callable[[Row], str] = lambda row: row["case"]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def save(path: Path, rows: list[Row]) -> None:
    """A case that the file already has is replaced, and keeps its place."""
    cases = grouped(read(path) if path.exists() else []) | grouped(rows)
    merged = [row for case in cases.values() for row in case]
    path.parent.mkdir(parents=True, exist_ok=True)
    with (draft := path.with_suffix(".part")).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({field: None for row in merged for field in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(merged)
    draft.replace(path)  # so that a run that is killed leaves a whole file


class Printer:
    """Prints rows as they come. The header is repeated when a column is new or has to grow."""

    def __init__(self, case_width: int) -> None:
        self.widths = {"case": case_width}

    def show(self, rows: list[Row]) -> None:
        lines = [{field: str(value) for field, value in row.items() if value not in (None, "")} for row in rows]
        before = dict(self.widths)
        for field, text in (cell for line in lines for cell in line.items()):
            self.widths[field] = max(self.widths.get(field, 8), len(field), len(text))
        for line in [{field: field for field in self.widths}] * (self.widths != before) + lines:
            print("  ".join(line.get(field, "").ljust(n) for field, n in self.widths.items()).rstrip(), flush=True)
