"""A family of kernels serves only once its check has passed. With no values here, each real check fails."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from fastdrop import functional, selfcheck
from fastdrop.backends import native, proof
from fastdrop.backends.proof import Trial, Verdict
from fastdrop.kernels import tuning
from fastdrop.runtime import loader, plans
from fastdrop.selfcheck import verifying
from fastdrop.selfcheck.families import ON_GPU, Family
from tools.nullgpu import nullgpu

pytestmark = pytest.mark.skipif(not native.has_cuda(), reason="needs the CUDA build")
CUDA, BF16, F32 = torch.device("cuda", 0), torch.bfloat16, torch.float32
ELEMENTWISE = ["CUDA elementwise", "Triton elementwise"]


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
    log = nullgpu.launches(work)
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
        return self.verdicts.get(trial.family, Verdict(None))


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


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ELEMENTWISE])
def test_a_family_that_fails_gives_way_with_one_warning(name, children, warned):
    children.verdicts[name] = Verdict("planted")
    for _ in range(2):
        assert trained(name) == {"cuda"}
        plans.forget()
    (warning,) = warned()
    assert warning.startswith(f"fastdrop's {name} kernels in bfloat16 failed") and warning.endswith("planted")
    assert "Please report" in warning and torch.cuda.get_device_name() in warning and torch.__version__ in warning


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_check_launches_the_kernels_that_it_admits(name, children, warned, monkeypatch):
    if name == "Triton elementwise":
        children.verdicts["CUDA elementwise"] = Verdict("planted")
    admitted = trained(name)
    assert children.started[-1].startswith(f"{name} kernels") and len(warned()) == len(children.verdicts)
    monkeypatch.setattr(verifying, "excess", lambda *_: 0)
    monkeypatch.setattr(tuning, "MOST_CANDIDATES", 1)
    checked = our_kernels(lambda: verifying.verify(ON_GPU[name].calls, ON_GPU[name].backend, CUDA, BF16))
    assert admitted == {"cuda"} == checked if name == "CUDA elementwise" else set() < admitted - {"cuda"} <= checked


def test_without_either_elementwise_family_torch_serves(children, warned):
    children.verdicts = dict.fromkeys(ELEMENTWISE, Verdict("planted"))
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
        (proof, "version"),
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


def test_only_the_elementwise_pass_has_one_verdict_for_all_dtypes(children):
    for dtype in (BF16, F32):
        functional.dropout_add_layer_norm(new(67, 96, dtype=dtype), new(67, 96, dtype=dtype), 96)
    assert children.started == ["CUDA elementwise kernels", "norm kernels in bfloat16", "norm kernels in float32"]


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
    trial = Trial("norm", BF16)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: trial.verdict(CUDA) if as_ranks else proof.holds("norm", CUDA, BF16), range(8)))
    assert len(children.started) == 1


def test_the_self_check_replaces_verdicts_and_needs_no_child(children, monkeypatch, capsys, warned):
    children.verdicts["norm"] = Verdict("planted")
    assert not proof.holds("norm", CUDA, BF16)
    children.verdicts = {"bias": Verdict("planted"), "LoRA": Verdict("the GPU is busy", is_final=False)}
    monkeypatch.setattr(loader, "load", lambda again: loader.runtime())  # or it would be built into the empty cache
    monkeypatch.setattr(Family, "check", lambda *_: Verdict(None))
    assert selfcheck.main() == 1 and set(re.findall("FAILED in the (.*) kernels", capsys.readouterr().out)) == {"bias"}
    restart()
    children.started.clear()
    assert [name for name in CALLS if not proof.holds(name, CUDA, None if name in ELEMENTWISE else BF16)] == ["bias"]
    assert not children.started


@pytest.mark.slow
@pytest.mark.torch_version
def test_a_real_check_fails_on_values_and_the_program_goes_on(warned):
    assert trained("CUDA elementwise") == set()
    assert [re.match("fastdrop's (.*) kernels failed", warning)[1] for warning in warned()] == ELEMENTWISE
    assert all("is wrong in the output, the gradient of x" in warning for warning in warned())


@pytest.mark.parametrize(
    ("error", "is_final"),
    [
        (RuntimeError("PTXAS error: `ptxas` failed with error code 255"), True),
        (RuntimeError("out of resource: shared memory"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), True),
        (RuntimeError("PTXAS error: `ptxas` failed with error code -9"), False),
        (RuntimeError("cuModuleLoadData failed: CUDA_ERROR_OUT_OF_MEMORY"), False),
        (OSError("No space left on device"), False),
    ],
    ids=str,
)
def test_only_the_kernels_own_error_is_final(error, is_final):
    def calls(new):
        raise error

    verdict = ON_GPU["norm"]._replace(calls=calls).check(CUDA)
    assert verdict == Verdict(f"{type(error).__name__}: {error}", is_final)


def test_a_full_gpu_is_no_fault_of_the_kernels():
    verdict = ON_GPU["norm"]._replace(calls=lambda new: torch.empty(2**50, device=CUDA)).check(CUDA)
    assert verdict.fault.startswith("OutOfMemoryError") and not verdict.is_final


@pytest.mark.parametrize(
    ("code", "fault", "is_final"),
    [
        (f"print({proof.STARTED!r}, flush=True); os.abort()", "status -6", True),
        (f"print({proof.STARTED!r}, flush=True); os.write(2, b'std::bad_alloc'); os.abort()", "bad_alloc", False),
        (f"print({proof.STARTED!r}, flush=True); os.kill(os.getpid(), 9)", "status -9", False),
        ("os.abort()", "status -6", False),
        ("sys.exit('the device is busy')", "busy", False),
    ],
    ids=["crash", "memory", "kill", "early crash", "exclusive mode"],
)
def test_only_a_crash_of_the_check_itself_is_final(code, fault, is_final, monkeypatch):
    monkeypatch.setattr(proof, "_CHILD", f"import os, sys; {code}")
    verdict = Trial("norm", BF16).run_in_child(CUDA)
    assert fault in verdict.fault and verdict.is_final is is_final


def test_a_check_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(proof, "TIMEOUT", 0)
    assert Trial("norm", BF16).run_in_child(CUDA) == Verdict("it took over 0 s", is_final=False)


@pytest.mark.slow
def test_the_program_cannot_tell_that_a_real_check_ran(monkeypatch):
    monkeypatch.setattr(proof, "_CHILD", f"{proof._CHILD}, verifying; verifying.excess = lambda *_: 0")
    monkeypatch.setenv("PYTHONWARNINGS", "error")

    def state():
        return torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist(), torch.cuda.memory_stats()

    def first_use():
        with torch.inference_mode(), torch.autocast("cuda"), torch.device("meta"), FakeTensorMode(), counter:
            assert proof.holds("CUDA elementwise", CUDA)

    before, counter = state(), FlopCounterMode(display=False)
    assert nullgpu.trace(first_use) == []
    assert state() == before and counter.get_total_flops() == 0


@pytest.mark.torch_version
@pytest.mark.parametrize("failing", ["norm", "LoRA"])
def test_one_compiled_graph_follows_each_verdict(failing, children, warned, fresh_compiler):
    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def step(x, down, up):
        return functional.dropout_lora(functional.dropout_add_layer_norm(x, x, 96), down, up)

    children.verdicts[failing] = Verdict("planted")
    launched = our_kernels(lambda: step(new(67, 96), new(16, 96), new(144, 16)).sum().backward())
    assert ("norm_kernel" in launched, "masked_input_kernel" in launched) == (failing != "norm", failing != "LoRA")
    assert len(children.started) == 3 and len(warned()) == 1


@pytest.mark.torch_version
def test_compiled_dropout_under_enable_is_checked(children, warned, fresh_compiler, disabled_afterwards, monkeypatch):
    monkeypatch.setattr(torch._functorch.config, "activation_memory_budget", 0.5)
    children.verdicts = dict.fromkeys(ELEMENTWISE, Verdict("planted"))
    fastdrop.enable()
    step = torch.compile(lambda x: torch.nn.functional.dropout(x), fullgraph=True, backend="aot_eager")
    assert our_kernels(lambda: step(new(67, 528)).sum().backward()) == set() and len(warned()) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_as_its_first_run_did(reentrant, children, warned):
    """Backward's thread plans anew, by when the GPU has room for the check."""
    children.verdicts["norm"] = Verdict("no memory", is_final=False)
    out = checkpoint(lambda x: functional.dropout_add_layer_norm(x, x, 96), new(67, 96), use_reentrant=reentrant)
    children.verdicts.clear()
    plans.forget()
    assert our_kernels(out.sum().backward) == {"cuda"} and len(warned()) == 1
