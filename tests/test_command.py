"""Under `python -m fastdrop` a program behaves as under `python`, and it and its child processes are enabled."""

import os
import runpy
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

import fastdrop
from fastdrop import selfcheck

ROOT = Path(__file__).parents[1]
slow = pytest.mark.slow

DESCRIBE = """
import atexit, os, signal, sys, threading

print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys._xoptions, sys.stdout.write_through, sys.stdin.read())
print(__name__, sorted(globals()), globals().get("__file__"), __package__, sys._getframe().f_back is None)
print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGPIPE)], "torch" in sys.modules)
print(len(os.sched_getaffinity(0)) if sys.platform == "linux" else None)
atexit.register(lambda: print("at exit", sys.modules["__main__"].__dict__ is globals()))
threading.Thread(target=lambda: (threading.main_thread().join(), print("after the last line"))).start()
"""
REPORT = """
def report(name):
    import os, torch
    node = torch.nn.functional.dropout(torch.ones(4, requires_grad=True)).grad_fn
    os.write(1, f"{name} {node.name().startswith('Fastdrop')}\\n".encode())
"""
CHILDREN = """
import subprocess, sys
from torch.utils.data import DataLoader

class Sample(str):
    pass

def collate(_):
    report("worker")
    return Sample("sample")

if __name__ == "__main__":
    report(sys.argv[1])
    if sys.argv[1] == "parent":
        subprocess.run([sys.executable, __file__, "rank"], check=True)  # as Lightning's DDP does
        for method in ("spawn", "forkserver"):
            (batch,) = DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context=method)
            assert type(batch) is Sample
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder of its own. Returns the exit status, the output and the errors."""

    def run(*arguments, cwd=tmp_path, **variables):
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "", "OMP_NUM_THREADS": "1"} | variables
        options = {"input": "typed", "capture_output": True, "text": True, "timeout": 200}
        done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, **options)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize(
    "program", [["app/train.py"], ["-m", "app.train"], ["app"], ["-c", DESCRIBE]], ids=lambda line: line[0]
)
def test_a_program_sees_what_it_sees_under_python(python, tmp_path, program):
    (tmp_path / "app").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(DESCRIBE)
    line = [*program, "-m", "fastdrop", "", "--help"]
    expected = python(*line)
    assert expected[1].endswith("after the last line\nat exit True\n")
    assert python("-m", "fastdrop", *line, OMP_PROC_BIND="true") == expected


@pytest.mark.parametrize(
    ("launch", "flags"),
    [
        ("-u -OO -X utf8 -W error -m fastdrop", "-u -OO -X utf8 -W error"),
        ("-Xfaulthandler -uOm fastdrop", "-Xfaulthandler -uO"),
        ("-Wignore -umfastdrop", "-Wignore -u"),
        ("-mfastdrop -O", "-O"),
    ],
)
def test_the_interpreters_flags_are_kept(python, launch, flags):
    expected = python(*flags.split(), "-c", DESCRIBE)
    assert expected[0] == 0 and python(*launch.split(), "-c", DESCRIBE) == expected


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (["-c", "raise SystemExit(3)"], 3),
        (["-c", "1 / 0"], 1),
        (["-c", "import os, signal; os.kill(os.getpid(), signal.SIGTERM)"], -signal.SIGTERM),
        (["absent.py"], 2),
        (["-m", "absent"], 1),
    ],
)
def test_a_program_ends_as_under_python(python, line, status):
    expected = python(*line)
    assert expected[0] == status and python("-m", "fastdrop", *line) == expected


@pytest.mark.parametrize("flag", ["-E", "-S"])
def test_a_flag_that_would_leave_it_disabled_is_refused(python, flag):
    status, out, errors = python(flag, "-m", "fastdrop", "-c", "print('ran')", cwd=ROOT)
    assert (status, out) == (1, "") and flag in errors


def test_another_module_that_imports_fastdrop_is_not_replaced(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["-m", "-m", "fastdrop"])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "app.fastdrop", "-m", "fastdrop"])
    assert not fastdrop.startup.is_being_launched()


@pytest.mark.parametrize("code", ["print('customized')", "import absent"])
def test_an_existing_sitecustomize_still_runs(python, tmp_path, code):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.mark = 'ran'; {code}")
    line, path = ["-c", "import sys; print(sys.mark)"], os.pathsep.join([str(tmp_path), str(ROOT)])
    _, out, errors = python(*line, PYTHONPATH=path)
    assert out.endswith("ran\n")
    # The launcher's own start reports an error too.
    assert python("-m", "fastdrop", *line, PYTHONPATH=path) == (0, out, errors * 2)


@pytest.mark.parametrize("has_old_fastdrop", [False, True])
def test_a_child_in_another_environment_runs(python, tmp_path, has_old_fastdrop):
    venv.create(tmp_path / "other", symlinks=True)
    (packages,) = tmp_path.glob("other/lib/*/site-packages")
    for name in ["torch.py"] + ["fastdrop.py"] * has_old_fastdrop:
        (packages / name).touch()
    child = [str(tmp_path / "other/bin/python"), "-c", "import torch; print('ran')"]
    code = f"import subprocess; subprocess.run({child}, cwd='/', check=True)"
    status, out, errors = python("-m", "fastdrop", "-c", code, cwd=ROOT, PYTHONPATH="")
    assert (status, out) == (0, "ran\n")
    assert "not enabled" in errors if has_old_fastdrop else not errors


def test_no_arguments_run_the_self_check(monkeypatch):
    monkeypatch.setattr(selfcheck, "main", lambda: 7)
    monkeypatch.setattr(sys, "argv", ["fastdrop"])
    with pytest.raises(SystemExit, match="7"):
        runpy.run_module("fastdrop", run_name="__main__")
    assert not fastdrop.is_enabled()


def test_help_is_fastdrops(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fastdrop", "--help"])
    runpy.run_module("fastdrop", run_name="__main__")
    assert "usage: python -m fastdrop" in capsys.readouterr().out


@slow
@pytest.mark.torch_version
@pytest.mark.parametrize("first", ["torch.utils.checkpoint", "fastdrop.functional"])
def test_a_script_sets_its_variables_and_then_is_enabled(python, tmp_path, first):
    code = f"""
import importlib.util, os, sys
os.environ["OMP_NUM_THREADS"] = "1"
assert importlib.util.find_spec("torch").origin == {torch.__file__!r}
import {first}
report("script")
torch, fastdrop = sys.modules["torch"], sys.modules["fastdrop"]
print(torch.get_num_threads(), torch.cuda.is_initialized(), type(torch.__loader__).__name__, fastdrop.__file__)
"""
    (tmp_path / "train.py").write_text(REPORT + code)
    # Only the working directory leads to this copy of fastdrop.
    result = python("-m", "fastdrop", tmp_path / "train.py", cwd=ROOT, PYTHONPATH="", OMP_NUM_THREADS="2")
    assert result == (0, f"script True\n1 False SourceFileLoader {fastdrop.__file__}\n", "")


@slow
def test_child_processes_are_enabled(python, tmp_path):
    (tmp_path / "train.py").write_text(REPORT + CHILDREN)
    status, out, errors = python("-m", "fastdrop", "train.py", "parent")
    assert (status, out) == (0, "parent True\nrank True\nworker True\nworker True\n"), errors


@slow
@pytest.mark.torch_version
@pytest.mark.parametrize("is_first", [False, True])
def test_torchrun_starts_each_rank_under_enable(python, tmp_path, is_first):
    (tmp_path / "train.py").write_text(REPORT + "report('rank')")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    line = ["-m", "fastdrop", *torchrun] if is_first else [*torchrun, "-m", "fastdrop"]
    status, out, errors = python(*line, "train.py")
    assert (status, out) == (0, "rank True\n" * 2), errors
