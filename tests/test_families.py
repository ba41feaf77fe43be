"""The checks of the kernels pass right ones, and catch one wrong mask bit."""

from functools import partial

import pytest
import torch
from conftest import GPU

from fastdrop import comparing, families, functional
from fastdrop.backends import proof, reference
from fastdrop.backends.proof import Trial, Verdict
from fastdrop.runtime.drop import Backend

CPU = torch.device("cpu")


def name_of(value):
    return getattr(value, "name", str(value))


def test_right_kernels_stay_well_inside_the_tolerance(each_build, monkeypatch):
    excess = comparing.excess
    monkeypatch.setattr(comparing, "excess", lambda *arguments: 2 * excess(*arguments))
    for family in families.ON_CPU:
        assert Trial(family, family.dtypes).run_here(CPU) == Verdict(None)


@pytest.mark.parametrize("family", families.ON_GPU + families.ON_CPU, ids=name_of)
@pytest.mark.parametrize("place", [0.3, 0.6, 0.999])
def test_one_wrong_bit_shows_in_each_pass(family, place, monkeypatch):
    """The CPU's kernels stand for the family's, in its coarsest dtype. The reference drops one element too many."""
    keep, dtype = reference.keep, max(family.dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    call, *_ = family.check.args[0](partial(comparing.operand, generator=torch.Generator().manual_seed(0), dtype=dtype))

    def one_bit_off(drop, key, shape):
        mask = keep(drop, key, shape).clone()
        kept = (mask.tril() if call.keywords.get("is_causal") else mask).nonzero()
        mask[tuple(kept[int(place * len(kept))])] = False
        return mask

    monkeypatch.setattr(reference, "keep", one_bit_off)
    with pytest.raises(AssertionError, match="is wrong in the output, the gradient of (x|query)") as caught:
        comparing.compare(lambda new: [call], Backend.NATIVE, CPU, dtype)
    for name in ("weight", "down"):
        if name in call.keywords and call.keywords[name].requires_grad and "residual" not in call.keywords:
            assert f"the gradient of {name}" in str(caught.value)


def test_a_drawn_key_must_be_new_keys():
    def draws_twice(x, key):
        torch.rand(1)
        return functional.dropout(x, key=key)

    with pytest.raises(AssertionError, match=r"key=None\) is wrong"):
        comparing.compare(lambda new: [partial(draws_twice, x=new(64))], Backend.NATIVE, CPU, torch.float32)


def test_nan_fails():
    def spoiled(x, key):
        return functional.dropout(x, key=key) * (1 if x.dtype is torch.float64 else torch.nan)

    with pytest.raises(AssertionError, match="is wrong in the output"):
        comparing.compare(lambda new: [partial(spoiled, x=new(64))], Backend.NATIVE, CPU, torch.float32)


@pytest.mark.parametrize("family", [pytest.param(family, marks=GPU) for family in families.ON_GPU], ids=name_of)
def test_a_gpu_passes(family, monkeypatch, tmp_path, recwarn):
    if torch.cuda.get_device_capability() < (8, 0) and "elementwise" not in family.name:
        pytest.skip("needs sm_80")
    device, states = torch.device("cuda", 0), torch.cuda.get_rng_state_all()
    monkeypatch.setenv("FASTDROP_CHECK", "1")
    monkeypatch.setattr(proof, "_passed", {})
    monkeypatch.setattr(Trial, "file", lambda trial, device: tmp_path / "verdict.json")
    assert proof.holds(family.name, device, torch.bfloat16), [str(warning.message) for warning in recwarn]
    assert Trial.of(family, torch.bfloat16).recall(device) == Verdict(None)
    assert all(map(torch.equal, torch.cuda.get_rng_state_all(), states))


@pytest.mark.parametrize("name", [pytest.param(name, marks=GPU) for name in ("CUDA elementwise", "bias")])
def test_a_gpu_passes_with_tf32(name, scratch_settings):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    assert Trial(proof.FAMILIES[name], (torch.float32,)).run_here(torch.device("cuda", 0)) == Verdict(None)


@pytest.mark.parametrize("name", [pytest.param("CUDA elementwise", marks=GPU)])
def test_a_capture_survives_a_first_use(name, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTDROP_CHECK", "1")
    monkeypatch.setattr(proof, "_passed", {})
    monkeypatch.setattr(Trial, "file", lambda trial, device: tmp_path / "verdict.json")
    x, graph, outs = torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out = functional.dropout(x)
    for _ in range(2):
        graph.replay()
        outs.append(out.clone())
    assert [(trial.family.name, passed) for (trial, _), passed in proof._passed.items()] == [(name, True)]
    assert not torch.equal(*outs) and outs[0].unique().tolist() == [0, 2]
