"""A family of kernels serves only once its check has passed. With no values here, each real check fails."""

import importlib
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import planted
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from fastdrop import comparing, functional, selfcheck
from fastdrop.backends import native, proof, triton
from fastdrop.backends.proof import Trial, Verdict
from fastdrop.kernels import tuning
from fastdrop.runtime import loader, plans

pytestmark = pytest.mark.skipif(not native.has_cuda(), reason="needs the CUDA build")
CUDA, BF16, F32 = torch.device("cuda", 0), torch.bfloat16, torch.float32


def new(*shape, dtype=BF16):
    return torch.empty(shape, device=CUDA, dtype=dtype, requires_grad=True)


def lora(rank, dtype):
    return functional.dropout_lora(new(531, 528), new(rank, 528, dtype=dtype), new(144, rank, dtype=dtype))


# For each family, a call for which the default picks it.
CALLS = {
    "CUDA elementwise": lambda: functional.dropout(new(67, 528)),
    "Triton elementwise": lambda: functional.dropout(new(67, 528)),
    "norm": lambda: functional.dropout_add_layer_norm(new(67, 96), new(67, 96), 96, new(96), new(96)),
    "bias": lambda: functional.linear_dropout(new(8192, 128), new(136, 128), new(136)),
    "dropout-Linear": lambda: functional.dropout_linear(new(32768, 528), new(16, 528), new(16)),
    "Linear-dropout": lambda: functional.linear_dropout(new(32768, 16), new(528, 16)),
    "LoRA": partial(lora, 16, BF16),
    "mixed LoRA": partial(lora, 16, F32),
    "high-rank LoRA": partial(lora, 128, BF16),
    "mixed high-rank LoRA": partial(lora, 128, F32),
}


def our_kernels(work):
    log = importlib.import_module("nullgpu").launches(work)
    triton_kernels = {name for name in log if name.endswith("_kernel") and not name.startswith("_Z")}
    return triton_kernels | {"cuda" for name in log if "fastdrop_elementwise" in name}


def trained(name):
    return our_kernels(lambda: CALLS[name]().sum().backward())


def restart():
    proof._passed.clear()
    plans.forget()


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """The folder of the verdicts. Children keep the usual one, which has the runtime."""
    monkeypatch.setenv("FASTDROP_CHECK", "1")
    monkeypatch.setattr(loader, "binary", lambda: tmp_path / "cache" / "runtime.so")
    restart()
    yield tmp_path / "cache"
    restart()


class Children:
    """Stands for the child processes. Each family passes unless `verdicts` says otherwise."""

    def __init__(self):
        self.verdicts, self.started = {}, []

    def run(self, trial, device):
        self.started.append(str(trial))
        return self.verdicts.get(trial.family.name, Verdict(None))


@pytest.fixture
def children(monkeypatch):
    children = Children()
    monkeypatch.setattr(Trial, "run_in_child", lambda trial, device: children.run(trial, device))
    return children


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught if "fastdrop" in str(warning.message)]


@pytest.mark.parametrize("name", list(proof.FAMILIES)[2:])
def test_a_family_that_fails_gives_way_with_one_warning(name, children, warned):
    children.verdicts[name] = Verdict("planted")
    for _ in range(2):
        assert trained(name) == {"cuda"}
        plans.forget()
    (warning,) = warned()
    assert warning.startswith(f"fastdrop's {name} kernels in bfloat16 failed") and warning.endswith("planted")
    assert "Please report" in warning and torch.cuda.get_device_name() in warning and torch.__version__ in warning


@pytest.mark.slow
@pytest.mark.parametrize("name", proof.FAMILIES)
def test_a_check_launches_the_kernels_that_it_admits(name, children, warned, monkeypatch):
    if name == "Triton elementwise":
        children.verdicts["CUDA elementwise"] = Verdict("planted")
    admitted = trained(name)
    assert children.started[-1].startswith(f"{name} kernels") and len(warned()) == len(children.verdicts)
    monkeypatch.setattr(comparing, "excess", lambda *_: 0)
    monkeypatch.setattr(tuning, "MOST_CANDIDATES", 1)
    checked = our_kernels(lambda: proof.FAMILIES[name].check(CUDA, BF16))
    assert admitted == {"cuda"} == checked if name == "CUDA elementwise" else set() < admitted - {"cuda"} <= checked


def test_without_either_elementwise_family_torch_serves(children, warned):
    children.verdicts = dict.fromkeys(["CUDA elementwise", "Triton elementwise"], Verdict("planted"))
    assert not any(trained(name) for name in CALLS) and len(warned()) == 2


def test_a_forced_backend_and_the_setting_skip_the_check(children, monkeypatch):
    with fastdrop.use_backend("native"):
        assert trained("CUDA elementwise") == {"cuda"}
    monkeypatch.setenv("FASTDROP_CHECK", "0")
    assert trained("CUDA elementwise") == {"cuda"} and not children.started


@pytest.mark.parametrize(
    ("verdict", "checks"),
    [(Verdict(None), 1), (Verdict("wrong"), 1), (Verdict("no memory", is_final=False), 2)],
    ids=str,
)
def test_only_a_final_verdict_outlasts_the_process(verdict, checks, children, warned):
    children.verdicts["norm"] = verdict
    for _ in range(2):
        restart()
        assert [proof.holds("norm", CUDA, BF16) for _ in range(2)] == [verdict.fault is None] * 2
    assert len(children.started) == checks and len(warned()) == 2 * (verdict.fault is not None)
    assert all(("could not be checked" in warning) is not verdict.is_final for warning in warned())


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.cuda, "get_device_name"),
        (proof, "_driver"),
        (torch, "__version__"),
        (triton, "version"),
        (proof, "_build"),
    ],
    ids=["chip", "driver", "torch", "triton", "fastdrop"],
)
def test_a_verdict_holds_for_one_setting(owner, name, children, monkeypatch):
    proof.holds("norm", CUDA, BF16)
    assert "libcuda.so" in proof._driver()
    restart()
    monkeypatch.setattr(owner, name, "other" if name == "__version__" else lambda *_: "other")
    proof.holds("norm", CUDA, BF16)
    assert len(children.started) == 2


def test_triton_kernels_are_checked_in_each_dtype_and_cuda_kernels_once(children):
    for name in ("norm", "CUDA elementwise"):
        assert proof.holds(name, CUDA, BF16) and proof.holds(name, CUDA, F32)
    assert [started.split(" kernels")[0] for started in children.started] == ["norm", "norm", "CUDA elementwise"]


@pytest.mark.parametrize("text", ["", '{"checked": "no', "{}", "[]"])
def test_a_damaged_verdict_is_replaced(text, children, cache):
    proof.holds("norm", CUDA, BF16)
    next(cache.glob("*.json")).write_text(text)
    for _ in range(2):
        restart()
        assert proof.holds("norm", CUDA, BF16)
    assert len(children.started) == 2


def test_with_no_writable_cache_each_process_checks_once(children, cache, warned):
    cache.touch()  # no folder can be made, even by root
    assert proof.holds("norm", CUDA, BF16) and proof.holds("norm", CUDA, BF16)
    assert len(children.started) == 1 and not warned()


@pytest.mark.parametrize("as_ranks", [False, True])
def test_those_who_start_together_share_one_check(as_ranks, children):
    """Ranks share only the files."""
    trial = Trial.of(proof.FAMILIES["norm"], BF16)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: trial.verdict(CUDA) if as_ranks else proof.holds("norm", CUDA, BF16), range(8)))
    assert len(children.started) == 1


def test_the_self_check_replaces_verdicts_and_needs_no_child(children, monkeypatch, capsys, warned):
    children.verdicts["norm"] = Verdict("planted")
    assert not proof.holds("norm", CUDA, BF16)
    children.verdicts = {"bias": Verdict("planted"), "LoRA": Verdict("the GPU is busy", is_final=False)}
    monkeypatch.setattr(Trial, "run_here", lambda trial, device: Verdict(None))
    assert selfcheck.main() == 1 and set(re.findall("FAILED in the (.*) kernels", capsys.readouterr().out)) == {"bias"}
    restart()
    children.started.clear()
    assert [name for name in proof.FAMILIES if not proof.holds(name, CUDA, BF16)] == ["bias"] and not children.started


@pytest.mark.slow
@pytest.mark.torch_version
def test_a_real_check_fails_on_values_and_the_program_goes_on(warned):
    assert trained("CUDA elementwise") == set()
    assert [re.match("fastdrop's (.*) kernels .* failed", warning)[1] for warning in warned()] == list(CALLS)[:2]
    assert all("is wrong in the output, the gradient of x" in warning for warning in warned())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "fault", "is_final"),
    [
        (planted.crashes, "status -6", True),
        (planted.is_killed, "status -9", False),
        (planted.lacks_memory, "memory", False),
    ],
    ids=["crash", "kill", "memory"],
)
def test_only_the_kernels_own_fault_is_final(check, fault, is_final):
    verdict = Trial.of(proof.FAMILIES["norm"]._replace(check=check), BF16).run_in_child(CUDA)
    assert fault in verdict.fault and verdict.is_final is is_final


def test_a_check_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(proof, "TIMEOUT", 0)
    assert Trial.of(proof.FAMILIES["norm"], BF16).run_in_child(CUDA) == Verdict("it took over 0 s", is_final=False)


@pytest.mark.slow
def test_the_program_cannot_tell_that_a_check_ran(monkeypatch):
    monkeypatch.setitem(proof.FAMILIES, "norm", proof.FAMILIES["norm"]._replace(check=planted.passes))

    def state():
        return torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist(), torch.cuda.memory_stats()

    def first_use():
        with torch.inference_mode(), torch.autocast("cuda"), torch.device("meta"), FakeTensorMode(), counter:
            assert proof.holds("norm", CUDA, BF16)

    before, counter = state(), FlopCounterMode(display=False)
    assert importlib.import_module("nullgpu").trace(first_use) == []
    assert state() == before and counter.get_total_flops() == 0
