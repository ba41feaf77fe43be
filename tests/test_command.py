"""`python -m fastdrop`, which runs a script or a module under `enable`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastdrop
from fastdrop import __main__ as command

pytestmark = pytest.mark.torch_version
ROOT = Path(__file__).parents[1]

PROGRAM = """
import sys, torch, beside
node = torch.nn.functional.dropout(torch.ones(4, requires_grad=True)).grad_fn
print(__name__, node.name(), sys.argv[1:], sys.argv[0] == __file__)
"""
PRINTED = "__main__ FastdropDropoutBackward ['-m', '--lr', '1'] True\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "beside.py").touch()
    (tmp_path / "train.py").write_text(PROGRAM)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    yield tmp_path / "train.py"
    sys.modules.pop("beside", None)
    fastdrop.disable()


def test_a_script_runs_under_enable(script, capsys):
    assert command.main([str(script), "-m", "--lr", "1"]) == 0
    assert capsys.readouterr().out == PRINTED


def test_a_module_runs_under_enable(script, capsys):
    sys.path[0] = str(script.parent)
    assert command.main(["-m", "train", "-m", "--lr", "1"]) == 0
    assert capsys.readouterr().out == PRINTED


def test_a_scripts_exit_status_is_passed_on(script):
    script.write_text("raise SystemExit(3)")
    with pytest.raises(SystemExit, match="3"):
        command.main([str(script)])


@pytest.mark.parametrize(("arguments", "message"), [(["-m"], "usage"), (["-x"], "usage"), (["absent.py"], "no file")])
def test_a_bad_command_line_is_explained(arguments, message, capsys):
    assert command.main(arguments) == 2
    assert message in capsys.readouterr().err and not fastdrop.is_enabled()


def test_no_arguments_run_the_self_check(monkeypatch):
    monkeypatch.setattr(command.selfcheck, "main", lambda: 7)
    assert command.main([]) == 7 and not fastdrop.is_enabled()


@pytest.mark.slow
def test_torchrun_starts_each_rank_under_enable(script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    line = [*torchrun, "--nproc-per-node=2", "-m", "fastdrop", str(script), "-m", "--lr", "1"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("FastdropDropoutBackward") == 2
