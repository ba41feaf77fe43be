"""A Linear that leaves dropped features out."""

from functools import partial

import pytest
import torch
from drawn import leave_keys_to_the_op
from oracle import check, operands
from torch.utils.checkpoint import checkpoint

import fastdrop
from fastdrop import functional
from fastdrop.backends import rule, skip


@pytest.fixture
def groups(monkeypatch):
    """Makes every call skip that can, and lists the keys of those that do."""
    keys, original = [], skip._groups
    monkeypatch.setattr(rule, "_skipping_pays", lambda *arguments: True)
    monkeypatch.setattr(skip, "_groups", lambda *arguments: keys.append(arguments[2]) or original(*arguments))
    leave_keys_to_the_op(monkeypatch)
    return keys


@pytest.fixture
def skipping(runner, groups):
    yield runner.device
    assert groups


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.torch_version
def test_linear(skipping, activation, dtype):
    check("dropout_linear", operands("dropout_linear", skipping, dtype, width=37), 0.5, (0, 1), activation=activation)


@pytest.mark.parametrize("shared_dims", [(0,), (1,)], ids=str)
@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("bias", [True, False])
def test_a_mask_for_each_group_of_rows(groups, shared_dims, activation, bias):
    tensors = {name: t for name, t in operands("dropout_linear", width=37).items() if bias or name != "bias"}
    check("dropout_linear", tensors, 0.5, shared_dims, activation=activation)
    assert groups


@pytest.mark.parametrize("wanted", ["x", "weight"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_one_gradient_with_a_transposed_weight(skipping, wanted, activation):
    tensors = operands("dropout_linear", skipping, width=300, outputs=35, rows=(40,))
    tensors["weight"] = tensors["weight"].t().contiguous().t()
    tensors = {name: tensor.detach().requires_grad_(name == wanted) for name, tensor in tensors.items()}
    check("dropout_linear", tensors, 0.4, (0,), activation=activation)


@pytest.mark.parametrize("p", [1e-9, 1])
def test_a_linear_that_keeps_none_or_all(skipping, p):
    check("dropout_linear", operands("dropout_linear", skipping), p, (0, 1))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint(skipping, reentrant):
    def gradients(wrap):
        torch.manual_seed(1)
        tensors = list(operands("dropout_linear", skipping).values())
        wrap(
            lambda x, *rest: functional.dropout_linear(x * 2, *rest, shared_dims=(0, 1)), *tensors
        ).square().sum().backward()
        return [tensor.grad for tensor in tensors]

    plain = gradients(lambda function, *tensors: function(*tensors))
    assert all(map(torch.equal, plain, gradients(partial(checkpoint, use_reentrant=reentrant))))


def test_compute_dtype(skipping):
    tensors = operands("dropout_linear", skipping, torch.float16)
    tensors["x"] = tensors["x"].detach().float().requires_grad_()
    check("dropout_linear", tensors, 0.5, (0, 1), compute_dtype=torch.float16)


def test_a_dropped_channel_is_never_read(skipping):
    tensors, key = operands("dropout_linear", skipping), fastdrop.new_key(skipping)
    with torch.no_grad():
        tensors["x"][~fastdrop.keep_mask(tensors["x"], 0.5, key, (0, 1))] = torch.nan
    out = functional.dropout_linear(**tensors, shared_dims=(0, 1), activation="gelu")
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out.sum(), list(tensors.values()))))


def test_only_the_kept_arithmetic_is_done(groups):
    tensors, key = operands("dropout_linear", width=100, rows=(8,)), fastdrop.new_key("cpu")
    with torch.profiler.profile(with_flops=True) as profile:
        functional.dropout_linear(**tensors, key=key, shared_dims=(0,)).sum().backward()
    flops = sum(event.flops for event in profile.events() if "mm" in event.name)
    kept = fastdrop.keep_mask(tensors["x"], 0.5, key, (0,))[0].sum().item()
    assert kept <= flops / (3 * 2 * 16 * 8) < kept + skip.MULTIPLE


def test_backward_under_autocast(skipping):
    tensors = operands("dropout_linear", skipping)
    out = functional.dropout_linear(**tensors, shared_dims=(0, 1)).sum()
    expected = torch.autograd.grad(out, list(tensors.values()), retain_graph=True)
    with torch.autocast(skipping, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(out, list(tensors.values())), expected, rtol=0, atol=0)
