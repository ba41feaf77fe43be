"""What skipping and the fused bias ask of a GPU."""

import importlib

import pytest
import torch

import fastdrop
from benchmarks import traffic
from benchmarks.contenders import set_up, training_step
from fastdrop import functional

pytestmark = pytest.mark.slow


def launches(step):
    step()
    return importlib.import_module("nullgpu").launches(step)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_linear_skips_with_no_synchronisation_if_the_host_knows_the_key(keyed):
    x, weight = (torch.empty(n, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in (16384, 4096))
    key, grad = fastdrop.new_key("cuda") if keyed else None, torch.empty_like(x)
    seen = launches(
        lambda: torch.autograd.grad(functional.dropout_linear(x, weight, shared_dims=(0,), key=key), (x, weight), grad)
    )
    assert "sync" not in seen and seen.count("gather_kernel") == (0 if keyed else 6)


@pytest.mark.parametrize("case", [traffic.CASES[0], traffic.CASES[4]], ids=str)
def test_the_fused_bias_moves_fewer_bytes_than_no_dropout(case):
    setup = set_up(case, "cuda")
    ours, stock, plain = (training_step(setup.steps[name], setup) for name in ("module", "eager", "no_dropout"))
    assert traffic.bytes_moved(ours) <= 0.97 * traffic.bytes_moved(plain)
    assert "bias_backward_kernel" in launches(ours) and len(launches(ours)) <= len(launches(stock))
