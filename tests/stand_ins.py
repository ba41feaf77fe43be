"""Runs the tests of two folders in a child process that has a stand-in for a GPU. They are written as any others.

- simulated/: ptxsim runs the compiled Triton kernels on CPU tensors. The main process has only Triton's interpreter.
- null_gpu/: the real CUDA path, with no values. A test that takes `arch` runs as each chip, and any other as sm_90.

To debug one in the main process, set what `command` sets for the child.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from _pytest.runner import runtestprotocol

TESTS = Path(__file__).resolve().parent
NULL_GPU = TESTS.parent / "tools/nullgpu/run"
CUDA_HEADER = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include/cuda.h")
HAS_NULL_GPU = (torch.version.cuda or "").startswith("13.") and CUDA_HEADER.exists()
NULL_GPU_NEEDS = "the null GPU needs a CUDA 13 build of torch, and CUDA's headers"
SIMULATOR = "ptxsim"
CURRENT = os.environ.get("FASTDROP_STAND_IN")  # the one that this process has


def stand_in_for(item):
    if item.path.parent == TESTS / "null_gpu":
        return f"sm_{item.callspec.params.get('arch', 90) if hasattr(item, 'callspec') else 90}"
    return SIMULATOR if item.path.parent == TESTS / "simulated" else None


def command(stand_in):
    """What to put before a command so that it has this stand-in."""
    rest = ["CUDA_VISIBLE_DEVICES="] if stand_in == SIMULATOR else [f"NULLGPU_ARCH={stand_in[3:]}", str(NULL_GPU)]
    return ["env", "-u", "TRITON_INTERPRET", "OMP_NUM_THREADS=1", f"FASTDROP_STAND_IN={stand_in}", *rest]


def _name(item):
    """Unlike the node's id, xdist adds nothing to it."""
    return f"{item.parent.nodeid}::{item.name}"


class Child:
    """A pytest process that runs each test that it is sent, and answers with the reports."""

    def __init__(self, stand_in, session):
        files = sorted({str(item.path) for item in session.items if stand_in_for(item) == stand_in})
        (requests, ask), (hear, answers) = os.pipe(), os.pipe()
        arguments = [sys.executable, "-m", "pytest", *files, "--exhaustive", f"--serve={requests},{answers}"]
        arguments += [f"--tb={session.config.getoption('tbstyle')}"]
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command(stand_in), *arguments],
            env=os.environ | {"PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            cwd=TESTS.parent,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            pass_fds=(requests, answers),
        )
        os.close(requests), os.close(answers)
        self.ask, self.hear = os.fdopen(ask, "w", buffering=1), os.fdopen(hear)

    def run(self, item):
        """The reports, or None if the process died."""
        print(_name(item), file=self.ask)
        answer = self.hear.readline()
        return json.loads(answer) if answer else None

    def close(self):
        """Ends the process, and returns its status and output."""
        with self.ask, self.hear, self.output:
            self.ask.close()
            status = self.process.wait()
            self.output.seek(0)
            return f"exit status {status}\n{self.output.read()}"


_children = {}


def _reports(item, stand_in):
    if stand_in not in _children:
        _children[stand_in] = Child(stand_in, item.session)
    if (answer := _children[stand_in].run(item)) is None:
        text = f"the {stand_in} process died with {_children.pop(stand_in).close()}"
        return [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]
    for data in answer:
        data |= {"nodeid": item.nodeid, "location": item.location}
        if isinstance(data["longrepr"], list):  # a skip's, which JSON has changed
            data["longrepr"] = tuple(data["longrepr"])
    return [item.ihook.pytest_report_from_serializable(config=item.config, data=data) for data in answer]


def pytest_addoption(parser):
    parser.addoption("--serve", help="IN,OUT: the pipes over which a parent process asks for tests")


def pytest_itemcollected(item):
    if stand_in := stand_in_for(item):
        item.add_marker(pytest.mark.xdist_group(stand_in))  # so that only one worker starts the child
        if stand_in != SIMULATOR and not HAS_NULL_GPU:
            item.add_marker(pytest.mark.skip(reason=NULL_GPU_NEEDS))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    stand_in = stand_in_for(item)
    if stand_in in (None, CURRENT) or item.get_closest_marker("skip"):
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in _reports(item, stand_in):
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)  # the last test here left up what it shared with this one
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    config, items = session.config, {_name(item): item for item in session.items}
    if not config.getoption("serve"):
        return None
    requests, answers = map(int, config.getoption("serve").split(","))
    with os.fdopen(requests) as hear, os.fdopen(answers, "w", buffering=1) as tell:
        for name in hear:
            reports = runtestprotocol(items[name.rstrip("\n")], log=False)
            data = [config.hook.pytest_report_to_serializable(config=config, report=report) for report in reports]
            print(json.dumps(data, default=str), file=tell)
    return True


def pytest_sessionfinish():
    while _children:
        _children.popitem()[1].close()


@pytest.fixture(params=[90, pytest.param(86, marks=pytest.mark.slow), pytest.param(75, marks=pytest.mark.slow)])
def arch(request):
    """The chip that the null GPU reports."""
    return request.param
