"""Whatever happens to the runtime's build, training goes on with the same bits.

A stand-in for the compiler hands out the binary that is already built, so that each build takes only seconds.
"""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
import torch

from fastdrop.runtime import loader

ROOT = Path(__file__).parents[2]
TRAIN = """
import hashlib, os, sys, torch, fastdrop
from torch import nn

def train():
    torch.manual_seed(0)
    layers = nn.Linear(16, 96), nn.GELU(), nn.Dropout(0.2), nn.Linear(96, 80), nn.Dropout(0.1), nn.Linear(80, 4)
    model, x = fastdrop.convert(nn.Sequential(*layers)), torch.randn(32, 16)
    for _ in range(3):
        out = model(x)
        for parameter, grad in zip(model.parameters(), torch.autograd.grad(out.square().sum(), model.parameters())):
            parameter.data -= 0.01 * grad
    path = "C++" if out.grad_fn.name().startswith("Fastdrop") else "Python"
    os.write(1, f"{path} {hashlib.md5(out.detach().numpy()).hexdigest()}\\n".encode())

def in_children(count, work):
    children = [os.fork() or (work(), os._exit(0)) for _ in range(count)]
    assert all(os.waitpid(child, 0)[1] == 0 for child in children)
"""
COMPILER = """#!/bin/sh
echo >>{folder}/builds; sleep "${{PAUSE:-0}}"; [ -z "$BROKEN" ] || exit 1
while [ "$1" != -o ]; do shift; done
cp {binary} "$2"; [ -z "$CUT_SHORT" ] || head -c 9000 {binary} >"$2"
"""
TINY_RUNTIME = """
#include <Python.h>
#include <c10/macros/Export.h>
static PyMethodDef methods[] = {{"connect", [](PyObject*, PyObject*) { return Py_NewRef(Py_None); }, METH_O}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_fastdrop_runtime() { return PyModule_Create(&definition); }
"""
IN_THREADS = """
import threading, warnings
from concurrent.futures import ThreadPoolExecutor
from fastdrop.runtime import loader

warnings.simplefilter("always")
barrier = threading.Barrier(4)
def first_call(_):
    barrier.wait()
    return loader.binary().name, loader.runtime()
for name, module in set(ThreadPoolExecutor(4).map(first_call, range(4))):
    print(name, module is not None)
"""
slow = pytest.mark.slow


class Machine:
    def __init__(self, folder):
        self.folder, self.cache, compiler = folder, folder / "cache", folder / "g++"
        compiler.write_text(COMPILER.format(folder=folder, binary=loader.binary()))
        compiler.chmod(0o755)
        (folder / "builds").touch()
        self.environment = os.environ | {
            "FASTDROP_CACHE": str(self.cache),
            "CXX": str(compiler),
            "OMP_NUM_THREADS": "1",
        }

    def start(self, code, **variables):
        command = [sys.executable, "-m", "fastdrop"] if code is None else [sys.executable, "-c", TRAIN + code]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=self.environment | variables, cwd=ROOT, start_new_session=True, **pipes)

    def run(self, code="train()", **variables):
        process = self.start(code, **variables)
        try:
            out, errors = process.communicate(timeout=200)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, errors
        return out.splitlines(), errors

    def builds(self):
        return len((self.folder / "builds").read_text())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture(scope="module")
def bits(tmp_path_factory):
    (line,), errors = Machine(tmp_path_factory.mktemp("plain")).run(FASTDROP_RUNTIME="0")
    assert line.startswith("Python ") and "fastdrop" not in errors
    return line.split()[1]


@slow
def test_eight_processes_build_once(machine, bits):
    cache = os.path.relpath(machine.cache, ROOT)
    lines, errors = machine.run("in_children(8, train); train()", PAUSE="1", FASTDROP_CACHE=cache)
    assert lines == [f"C++ {bits}"] * 9
    assert machine.builds() == 1 and len(errors.splitlines()) == 1 and "building" in errors


@slow
@pytest.mark.parametrize("broken", ["", "1"])
def test_four_threads_build_once_or_warn_once(machine, broken):
    lines, errors = machine.run(IN_THREADS, BROKEN=broken)
    assert lines == [f"{loader.binary().name} {not broken}"]
    assert machine.builds() == 1 and errors.count("without its C++ runtime") == bool(broken)


@slow
def test_a_build_under_the_launcher_does_not_wait_for_itself(machine, bits):
    launch = f"os.execv(sys.executable, [sys.executable, '-m', 'fastdrop', '-c', {TRAIN + 'train()'!r}])"
    assert machine.run(launch)[0] == [f"C++ {bits}"] and machine.builds() == 1


@slow
@pytest.mark.torch_version
def test_a_real_compiler_builds_in_odd_paths_without_ninja(tmp_path):
    folder = tmp_path / "it's a $folder, too"
    (folder / "csrc").mkdir(parents=True)
    (folder / "csrc/module.cpp").write_text(TINY_RUNTIME)
    (folder / "ninja.py").write_text("raise ImportError")
    for package in ("torch", "fastdrop"):
        (folder / package).symlink_to(Path(sys.modules[package].__file__).parent)
    code = """
import os, pathlib, torch
from fastdrop.runtime import loader
loader.SOURCES = loader.SOURCES.parents[2] / "csrc"
os.chdir("/")
print(pathlib.Path(torch.__file__).parents[1], pathlib.Path(loader.load().__file__).parent, sep="\\n")
"""
    variables = {"PYTHONPATH": folder.name, "FASTDROP_CACHE": str(folder)}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.stdout.splitlines() == [str(folder)] * 2, done.stderr


@slow
def test_a_binary_that_crashes_on_loading_is_a_failed_build(machine, bits):
    lines, errors = machine.run(CUT_SHORT="1")
    assert lines == [f"Python {bits}"] and "its build failed" in errors
    (log,) = (path for path in machine.cache.iterdir() if path.suffix != ".lock")
    assert log.suffix == ".log" and "died with" in log.read_text()


@slow
def test_a_killed_builder_leaves_nothing_to_wait_on(machine, bits):
    builder = machine.start("train()", PAUSE="60")
    while not machine.builds() and builder.poll() is None:
        time.sleep(0.1)
    builder.kill()  # its compiler lives on
    try:
        assert machine.run()[0] == [f"C++ {bits}"]
    finally:
        os.killpg(builder.pid, signal.SIGKILL)
        builder.communicate()
    assert sorted(path.suffix for path in machine.cache.iterdir() if path.suffix != ".lock") == [".so"]


@slow
@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"FASTDROP_CACHE": "/proc/fastdrop"}, "/proc/fastdrop"), ({"CXX": "absent++"}, "absent++")],
)
def test_a_read_only_cache_or_no_compiler(machine, bits, variables, cause):
    lines, errors = machine.run("train(); train()", **variables)
    assert lines == [f"Python {bits}"] * 2
    assert errors.count("without its C++ runtime") == 1 and cause in errors and "building" not in errors


@slow
def test_a_failed_build_is_tried_again_only_on_request(machine, bits):
    lines, errors = machine.run("in_children(1, train); train()", BROKEN="1")
    assert lines == [f"Python {bits}"] * 2 and machine.builds() == 1 and ".log" in errors
    lines, _ = machine.run(None, TRITON_INTERPRET="0")  # the self-check, without the slow interpreter
    assert any(line.startswith("Plans run in the C++ runtime") for line in lines) and machine.builds() == 2


@slow
def test_a_forked_child_does_not_wait_for_its_parents_threads(machine, bits):
    shutil.copytree(loader.binary().parent, machine.cache, ignore=lambda _, names: set(names) - {loader.binary().name})
    code = """
x, key = torch.frombuffer(bytearray(b"????" * 200_000), dtype=torch.float32), fastdrop.new_key("cpu")
drop = lambda size: fastdrop.functional.dropout(x[:size], key=key).numpy().tobytes()
sizes = 20_000, 200_000
expected = list(map(drop, sizes))
import warnings; warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork")  # Python's, at any such fork
in_children(1, lambda: print(list(map(drop, sizes)) == expected, flush=True))
"""
    assert machine.run(code, OMP_NUM_THREADS="2") == (["True"], "")


def test_the_name_does_not_depend_on_sysconfig(monkeypatch):
    """While one thread first fills in sysconfig's variables, others read None."""
    name = loader.binary()
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: None)
    assert loader.binary() == name


def test_an_upgrade_never_meets_the_old_binary(tmp_path, monkeypatch):
    names = [loader.binary()]
    monkeypatch.setattr(loader, "SOURCES", shutil.copytree(loader.SOURCES, tmp_path / "csrc"))
    assert loader.binary() == names[0]
    for source in sorted(loader.SOURCES.iterdir()):
        source.write_text(source.read_text() + "\n")
        names.append(loader.binary())
    for owner, name in ((torch, "__version__"), (torch.version, "git_version"), (torch.version, "cuda")):
        monkeypatch.setattr(owner, name, "other")
        names.append(loader.binary())
    assert len(set(names)) == len(names) > 5


def test_a_damaged_binary_is_named_and_then_replaced(tmp_path, monkeypatch):
    good = loader.binary()
    monkeypatch.setenv("FASTDROP_CACHE", str(tmp_path))
    monkeypatch.setattr(loader, "_build", lambda target: target.symlink_to(good))
    loader.binary().write_bytes(good.read_bytes()[:9000])
    with pytest.raises(loader.Unavailable, match=good.name):
        loader.load()
    assert loader.load(again=True).signature(torch.ones(1))
