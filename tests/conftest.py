import importlib.util
import os
from typing import NamedTuple

import pairwise
import pytest
import stand_ins
import torch
import torch_settings

if not torch.cuda.is_available() and not stand_ins.CURRENT:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined
os.environ["HF_HUB_OFFLINE"] = "1"  # on import, bitsandbytes would ask the hub for a kernel

import fastdrop
from fastdrop.backends import native
from fastdrop.kernels import launch, tuning
from fastdrop.runtime import loader, plans
from fastdrop.runtime.extension import C

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    quick = {"max_examples": 25, "deadline": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", derandomize=True, **quick)
    settings.load_profile("seeded")
else:  # the GPU check asks for no more than pytest
    collect_ignore = ["ops/test_properties.py", "modules/test_sequential.py"]
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
TRITON_MARKS = GPU if torch.cuda.is_available() else []
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Target(NamedTuple):
    backend: str
    device: str
    build: str | None = None  # which of the extension's kernels serves CPU tensors
    in_python: bool = False  # whether plans run as they do where the C++ runtime is not built

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu" and not stand_ins.CURRENT


def _build(name):
    missing = pytest.mark.skipif(name not in C.elementwise, reason=f"no {name} kernels on this machine")
    return pytest.param(Target("native", "cpu", name), id=name, marks=missing)


REFERENCE = pytest.param(Target("reference", "cpu"), id="reference")
CPU = pytest.param(Target("native", "cpu"), id="cpu")
CUDA = pytest.param(Target("native", "cuda"), id="cuda", marks=GPU)
CPU_IN_PYTHON = pytest.param(Target("native", "cpu", in_python=True), id="cpu_in_python")
CUDA_IN_PYTHON = pytest.param(Target("native", "cuda", in_python=True), id="cuda_in_python", marks=GPU)
TRITON = pytest.param(Target("triton", TRITON_DEVICE), id="triton", marks=TRITON_MARKS)
BUILDS = [_build(name) for name in ("avx512", "avx2", "portable", "cuda_on_host")]
INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)


def pytest_sessionstart():
    assert loader.runtime() is not None, "the tests need the C++ runtime"


def pytest_addoption(parser, pluginmanager):
    pluginmanager.register(stand_ins)
    parser.addoption("--shard", type=int, nargs=2, default=(0, 1), help="I N: run every Nth test from the Ith")
    parser.addoption("--exhaustive", action="store_true", help="run every combination of parameters, not every pair")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        spare = pairwise.redundant(items)
        config.hook.pytest_deselected(items=[item for item in items if item in spare])
        items[:] = [item for item in items if item not in spare]
    index, count = config.getoption("shard")
    items[:] = items[index::count]


def without_runtime(monkeypatch):
    monkeypatch.setattr(loader, "runtime", lambda: None)
    monkeypatch.setattr(plans, "signature", plans._signature)
    plans.forget()


def _enter(target, monkeypatch):
    if target.build:
        monkeypatch.setattr(native, "instruction_set", lambda: target.build)
    if target.in_python:
        without_runtime(monkeypatch)
    with fastdrop.use_backend(target.backend):
        yield target


@pytest.fixture(params=[REFERENCE, *BUILDS, CUDA, TRITON])
def target(request, monkeypatch):
    """Each implementation of the mask, forced for the whole test."""
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=[CPU, CPU_IN_PYTHON, CUDA, CUDA_IN_PYTHON, TRITON])
def kernels(request, monkeypatch):
    """Each kernel backend once, for what does not depend on the instruction set."""
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=[TRITON])
def triton_target(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "cpu_in_python", pytest.param("cuda", marks=GPU)])
def device(request, monkeypatch):
    """A device, with the backend that users get on it."""
    if request.param.endswith("_in_python"):
        without_runtime(monkeypatch)
    return request.param.removesuffix("_in_python")


@pytest.fixture(params=[REFERENCE, *BUILDS[:3]])
def implementation(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=[CPU, CPU_IN_PYTHON])
def runner(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=BUILDS[:3])
def each_build(request, monkeypatch):
    """Each instruction set of the CPU's matrix kernels."""
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=[1, 2, 6, 7])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=range(3))
def each_tile(request, monkeypatch):
    def pinned(key, candidates, run, device):
        assert len(candidates) <= 3
        return run(candidates[request.param % len(candidates)])

    monkeypatch.setattr(tuning, "fastest", pinned)


@pytest.fixture
def launches(monkeypatch):
    """(kernel name, grid, arguments by name) of each Triton launch."""
    seen, original = [], launch.launch

    def spy(function, grid, *arguments, **named):
        seen.append((function.fn.__name__, grid, dict(zip(function.arg_names, arguments, strict=False)) | named))
        original(function, grid, *arguments, **named)

    monkeypatch.setattr(launch, "launch", spy)
    return seen


@pytest.fixture(autouse=True)
def simulator():
    """Under tests/simulated, Triton serves every call and ptxsim runs it. This is the list of its launches."""
    if stand_ins.CURRENT != stand_ins.SIMULATOR:
        yield None
        return
    from tools import ptxsim  # the tests of an installed package have no tools

    with ptxsim.simulate() as launched, fastdrop.use_backend("triton"):
        yield launched


@pytest.fixture(autouse=True)
def _gpu_memory_released(request):
    """Other processes share the GPU."""
    yield
    if request.node.get_closest_marker("gpu"):
        torch.cuda.empty_cache()


@pytest.fixture
def disabled_afterwards():
    yield
    fastdrop.disable()


@pytest.fixture
def without_cudnn_attention():
    """Older versions of torch give it any rate on sm_90. Newer ones give it only sixteenths."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.fixture
def on_this_thread():
    """Autograd's own thread frees the last step's tensors during the next, and no profiler here would see it."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def scratch_settings():
    """Lets a test change torch's global settings. monkeypatch cannot undo a TF32 flag, which writes several."""
    saved = torch_settings.snapshot()
    yield
    torch_settings.restore(saved)


@pytest.fixture(autouse=True)
def _no_leaked_settings():
    saved = torch_settings.snapshot()
    yield
    if changed := torch_settings.restore(saved):
        pytest.fail(f"the test left torch's settings changed: {changed}", pytrace=False)


@pytest.fixture(autouse=True)
def _seeded(_no_leaked_settings, monkeypatch, request):  # in this order, so that monkeypatch is undone before the check
    torch.manual_seed(0)
    plans.forget()  # they would outlast a patch
    if "autotune" not in request.keywords:  # timing compiles every tile; the tile tests cover each of them
        monkeypatch.setattr(tuning, "fastest", lambda key, candidates, run, device: run(candidates[0]))
