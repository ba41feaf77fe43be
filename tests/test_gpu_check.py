"""benchmarks/gpu_check.sh, rehearsed on the null GPU."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import stand_ins

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "benchmarks/gpu_check.sh"
STEPS = re.findall(r"^ *(?:\w+=\S+ )?(?:step|tests|timing) ([a-z-]+) ", SCRIPT.read_text(), re.MULTILINE)
STEPS = list(dict.fromkeys(STEPS))
# To rehearse, and other tests run their code.
COSTLY = ["self-check", "first-use", "padded-models", "stochastic-depth", "attention", "compiled", "huge-tensors"]


def call(results, prefix=(), **variables):
    environment = os.environ | {"REHEARSE": "1", "PYTHON": sys.executable} | variables
    done = subprocess.run([*prefix, SCRIPT, results], env=environment, capture_output=True, text=True)
    return done, dict(line.split()[:2] for line in (results / "steps.txt").read_text().splitlines())


def test_it_stops_in_time_resumes_and_goes_on_after_a_failure(tmp_path):
    done, outcomes = call(tmp_path, PYTHON="false", LIMIT="0")
    assert outcomes == {STEPS[0]: "failed"} and f"Call again to go on with {STEPS[1]}" in done.stdout
    done, outcomes = call(tmp_path, PYTHON="true")
    assert list(outcomes.items()) == [(STEPS[0], "failed"), *((name, "passed") for name in STEPS[1:])]
    assert done.returncode == 1 and "Every step has run" in done.stdout
    (tmp_path / "steps.txt").write_text("".join(f"{name} passed after 1 s\n" for name in STEPS[1:]))
    done, outcomes = call(tmp_path, PYTHON="true")
    assert done.returncode == 0 and re.findall("== (.*)", done.stdout) == STEPS[:1]


@pytest.mark.slow
@pytest.mark.skipif(not stand_ins.HAS_NULL_GPU, reason=stand_ins.NULL_GPU_NEEDS)
@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([name for name in STEPS if name not in COSTLY], id="most"),
        pytest.param(STEPS, id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_rehearsal(tmp_path, steps):
    pytest.importorskip("transformers"), pytest.importorskip("peft")
    prefix = ["env", "-u", "TRITON_INTERPRET", stand_ins.NULL_GPU]  # it has no plans for cuDNN's attention
    only = f"^({'|'.join(steps)})$"
    _, outcomes = call(tmp_path, prefix, ONLY=only, LIMIT="100000", TORCH_CUDNN_SDPA_DEPRIORITIZED="1")
    log = (tmp_path / "log.txt").read_text()
    assert list(outcomes) == steps
    # The null GPU has no values, so a check of them need only get as far as comparing.
    of_tests = set(re.findall(r"tests ([a-z-]+) \d", SCRIPT.read_text())) & set(steps)
    assert {name for name in steps if outcomes[name] != "passed"} <= {"self-check", *of_tests}, log
    assert "self-check" not in steps or ("Plans run in the C++ runtime" in log and "cuda:0 (Null GPU)" in log)
    assert len(re.findall(r"^\d+ (?:passed|failed)", log, re.MULTILINE)) == len(of_tests)
    assert set(re.findall(r"^E +(\w+Error)", log, re.MULTILINE)) <= {"AssertionError"}, log
    tables = {path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in tmp_path.glob("*.csv")}
    subcommands = dict(re.findall(r"timing ([a-z-]+) \d+ ([a-z-]+)", SCRIPT.read_text()))
    assert tables.keys() == {subcommands[name] for name in steps if name in subcommands} and all(tables.values())
    assert {row["runtime"] for row in tables["host"]} == {"C++", "Python"}
