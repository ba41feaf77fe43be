"""The benchmarks' entry point, and that the docs' tables are those of the committed results."""

import subprocess
import sys

import pytest

from benchmarks import __main__ as entry
from benchmarks import records, tables

STAMP = {"hardware": "a machine", "versions": "some versions"}


@pytest.mark.parametrize("page", ["performance", "lora", "attention", "stochastic-depth"])
def test_a_pages_tables_are_those_of_the_results(page):
    text = (records.ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    assert len(tables.MARKED.findall(text)) == text.count("<!-- table") == text.count("<!-- end")
    assert tables.rewritten(text) == text, "run `python -m benchmarks tables`"


def test_a_case_replaces_its_own_rows_and_a_failure_costs_no_other(tmp_path, capsys):
    path = tmp_path / "new/results.csv"
    assert entry.run({"a": lambda: [{"x": 1}, {"x": 2}], "b": lambda: [{"x": 3}]}, STAMP, path, False) == 0
    assert entry.run({"broken": lambda: 1 / 0, "a": lambda: [{"y": 4}]}, STAMP, path, False) == 1
    assert "broken failed" in capsys.readouterr().err
    assert records.read(path) == [{"case": "a", "x": "", "y": "4", **STAMP}, {"case": "b", "x": "3", "y": "", **STAMP}]


@pytest.mark.parametrize("name", entry.COMMANDS)
def test_each_subcommand_has_help(name, capsys):
    if name in ("traffic", "kernels"):
        pytest.importorskip("triton")
    with pytest.raises(SystemExit, match=r"^0$"):
        entry.parse([name, "--help"])
    assert "--csv" in capsys.readouterr().out


@pytest.mark.slow
def test_a_measurement_needs_no_matplotlib_and_gives_a_table(tmp_path, monkeypatch):
    script = "import runpy, sys; sys.modules['matplotlib'] = None; runpy.run_module('benchmarks', run_name='__main__')"
    options = ["--only", "^float32 50x32$", "--rounds", "1", "--csv", tmp_path / "cpu.csv"]
    subprocess.run([sys.executable, "-c", script, "attention", *options], cwd=records.ROOT, check=True)
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    assert tables.table("attention", "cpu.csv").startswith("| Tokens | 50 |\n|---|---|\n| float32 | ")
