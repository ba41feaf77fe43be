"""On a GPU every family of kernels passes its real check, wherever its first use comes."""

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU

import fastdrop
from fastdrop import functional
from fastdrop.backends import proof
from fastdrop.backends.proof import Trial, Verdict
from fastdrop.selfcheck.families import ON_GPU

pytestmark = [*GPU, pytest.mark.filterwarnings("error:fastdrop's .* kernels")]
CUDA, BF16 = torch.device("cuda", 0), torch.bfloat16


@pytest.fixture(autouse=True)
def checked(monkeypatch, tmp_path):
    """No verdict is known at first. This gives the names of the families that have passed since."""
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    monkeypatch.setenv("FASTDROP_CHECK", "1")
    monkeypatch.setattr(proof, "_passed", {})
    monkeypatch.setattr(Trial, "file", lambda trial, device: tmp_path / f"{trial}.json")
    return lambda: {trial.family for (trial, _), passed in proof._passed.items() if passed}


@pytest.mark.parametrize("name", ON_GPU)
def test_a_family_passes(name):
    """`python -m fastdrop` has the other dtypes."""
    dtype, states = None if ON_GPU[name].is_elementwise else BF16, torch.cuda.get_rng_state_all()
    assert proof.holds(name, CUDA, dtype) and Trial(name, dtype).recall(CUDA) == Verdict(None)
    assert all(map(torch.equal, torch.cuda.get_rng_state_all(), states))


@pytest.mark.parametrize("name", ["CUDA elementwise", "bias"])
def test_a_family_passes_with_tf32(name, scratch_settings):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    assert ON_GPU[name].check(CUDA, torch.float32) == Verdict(None)


def normed(x, key=None):
    return functional.dropout_add_layer_norm(x, x, 96, key=key)


def test_inside_a_capture(checked):
    x, graph, outs = torch.ones(64, 96, device=CUDA), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out = normed(x)
    for _ in range(2):
        graph.replay()
        outs.append(out.clone())
    assert checked() == {"CUDA elementwise", "norm"} and not torch.equal(*outs)
    torch.testing.assert_close(outs[0], F.layer_norm(1 + 2.0 * (outs[0] > 0), (96,)))


def test_under_the_compiler(checked, fresh_compiler):
    x, key = torch.randn(64, 96, device=CUDA, requires_grad=True), fastdrop.new_key(CUDA)
    out = torch.compile(normed, fullgraph=True)(x, key)
    assert checked() == {"CUDA elementwise", "bits"}
    expected, grad = F.layer_norm(x + 2 * x * fastdrop.keep_mask(x, 0.5, key), (96,)), torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out, x, grad), torch.autograd.grad(expected, x, grad))
