"""The CPU's convolution that leaves dropped channels out."""

import random

import pytest
import torch
from oracle import check, images

import fastdrop
from fastdrop import functional
from fastdrop.backends import rule, skip_conv

F32, F64 = torch.float32, torch.float64


@pytest.fixture(autouse=True)
def _at_any_size(each_build, monkeypatch):
    calls, issue = [], skip_conv.issue
    monkeypatch.setattr(rule, "_skipping_pays", lambda *arguments: True)
    monkeypatch.setattr(skip_conv, "issue", lambda *arguments: calls.append(issue(*arguments)))
    yield
    assert calls


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("geometry", [{"padding": 1}, {"stride": 2, "dilation": (1, 2)}], ids=str)
def test_values(channels_last, activation, geometry):
    tensors = images("cpu", F32, (3, 20, 6, 7), 10, (3, 2), channels_last)
    out = check("dropout_conv", tensors, 0.5, (2, 3), activation=activation, **geometry)["out"]
    assert out.is_contiguous() != channels_last


@pytest.mark.parametrize("seed", range(10))
def test_drawn_geometry_layouts_and_gradients(seed, threads):
    rng = random.Random(seed)
    axes = rng.choice([1, 2, 2, 3])
    taps, stride, dilation = (tuple(rng.randint(1, most) for _ in range(axes)) for most in (4, 3, 2))
    shape = rng.randint(1, 4), rng.choice([1, 7, 33, 70]), *(rng.randint(7, 7 + 300 // axes**4) for _ in range(axes))
    tensors = images("cpu", F64, shape, rng.choice([1, 16, 37]), taps)
    for name, order in (("x", rng.choice([1, -1])), ("weight", rng.choice([0, 1, -1]))):
        order = 1 if axes == 3 and order == -1 else order  # that would be torch's own convolution
        tensors[name] = tensors[name].detach().movedim(1, order).contiguous().movedim(order, 1)
    wanted = rng.choice([["x"], ["weight"], ["x", "weight", "bias"]])
    tensors = {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}
    geometry = {"stride": stride, "dilation": dilation, "padding": tuple(rng.randint(0, 5) for _ in range(axes))}
    grad = rng.choice([None, lambda out: torch.randn_like(out.mT.contiguous()).mT, lambda out: out[:1].expand_as(out)])
    dims = tuple(range(2, 2 + axes))
    check("dropout_conv", tensors, 0.4, dims, grad, activation=rng.choice([None, "gelu"]), **geometry)


@pytest.mark.parametrize("shape", [(1, 70, 23, 25), (5, 140, 11, 12)], ids=str)
@pytest.mark.parametrize("channels_last", [True, False])
def test_parts_share_samples_and_channels(threads, shape, channels_last):
    check("dropout_conv", images("cpu", F32, shape, 19, (3, 3), channels_last), 0.3, (2, 3), padding=1)


@pytest.mark.parametrize("p", [1e-9, 0.5, 1])
def test_samples_that_keep_none_or_all(p):
    """At p = 0.5, 24 samples of two channels hold every case."""
    check("dropout_conv", images("cpu", F32, (24, 2, 5), 3, (3,)), p, (2,), activation="gelu")


def test_no_nan_comes_from_a_dropped_channel_or_an_earlier_call():
    poison = torch.full((40, 40, 9, 9), torch.nan, requires_grad=True)
    functional.dropout_conv(poison, poison, p=0.1, shared_dims=(2, 3)).sum().backward()
    tensors, key = images("cpu", F32, (3, 21, 6, 7), 10, (3, 2)), fastdrop.new_key("cpu")
    with torch.no_grad():
        tensors["x"][~fastdrop.keep_mask(tensors["x"], 0.5, key, (2, 3))] = torch.nan
    out = functional.dropout_conv(**tensors, shared_dims=(2, 3), activation="gelu", key=key)
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out.sum(), list(tensors.values()))))


def test_a_sum_of_positive_terms():
    tensors = {"x": torch.randn(2, 128, 93, 44).relu(), "weight": torch.rand(200, 128, 3, 1)}
    check("dropout_conv", tensors, 0.7, (2, 3))
