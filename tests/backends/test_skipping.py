"""Products that leave dropped channels out, on the CPU and in Triton."""

import pytest
import torch
from oracle import check, images, operands
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from fastdrop import functional
from fastdrop.backends import rule, skip
from fastdrop.backends.library import Conv
from fastdrop.runtime.drop import Backend, Drop
from fastdrop.runtime.op import parse
from fastdrop.runtime.traced import _backward


@pytest.fixture
def skipping(skipping_kernels, monkeypatch, launches):
    """A device on which every call that can skip does, and a check afterwards that one did."""
    compactions, groups = [], skip._groups
    monkeypatch.setattr(rule, "_skipping_pays", lambda *arguments: True)
    monkeypatch.setattr(skip, "_groups", lambda *arguments: compactions.append(1) or groups(*arguments))
    # On inputs this small, torch would give a batch and a single sample algorithms that round differently.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    yield skipping_kernels.device
    assert compactions or any(name == "index_kernel" for name, _, _ in launches)


@pytest.mark.parametrize("shared_dims", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.torch_version
def test_linear(skipping, shared_dims, activation, dtype):
    tensors = operands("dropout_linear", skipping, dtype, width=37)
    check("dropout_linear", tensors, 0.5, shared_dims, activation=activation)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("geometry", [{"padding": 1}, {"stride": 2, "dilation": (1, 2)}], ids=str)
def test_convolution(skipping, channels_last, activation, geometry):
    tensors = images(skipping, torch.float32, (3, 20, 6, 7), 10, (3, 2), channels_last)
    out = check("dropout_conv", tensors, 0.5, (2, 3), activation=activation, **geometry)["out"]
    assert out.is_contiguous() != channels_last


def test_every_tile_with_more_channels_than_one_block(skipping, each_tile):
    tensors = operands("dropout_linear", skipping, torch.float16, width=1100, outputs=70, rows=(2, 3))
    check("dropout_linear", tensors, 0.6, (1,))


def test_a_long_group(skipping):
    check("dropout_linear", operands("dropout_linear", skipping, rows=(2, 600)), 0.5, (1,))


def test_compute_dtype(skipping):
    tensors = operands("dropout_linear", skipping, torch.float16)
    tensors["x"] = tensors["x"].detach().float().requires_grad_()
    check("dropout_linear", tensors, 0.5, (0,), compute_dtype=torch.float16)


@pytest.mark.parametrize("p", [1e-9, 0.5, 1])
def test_samples_that_keep_none_or_all(skipping, p):
    """At p = 0.5, 24 samples of two channels hold every case."""
    check("dropout_conv", images(skipping, torch.float32, (24, 2, 5), 3, (3,)), p, (2,), activation="gelu")


def test_a_dropped_channel_is_never_read(skipping):
    tensors, key = images(skipping, torch.float32, (2, 9, 4, 4), 5, (3, 3)), fastdrop.new_key(skipping)
    with torch.no_grad():
        tensors["x"][~fastdrop.keep_mask(tensors["x"], 0.5, key, (2, 3))] = torch.nan
    out = functional.dropout_conv(**tensors, key=key, shared_dims=(2, 3), activation="gelu")
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out.sum(), list(tensors.values()))))


def test_the_cpu_does_only_the_kept_arithmetic(monkeypatch):
    monkeypatch.setattr(rule, "_skipping_pays", lambda *arguments: True)
    monkeypatch.setattr("fastdrop.runtime.private.is_traced", lambda: False)
    monkeypatch.setattr(
        "fastdrop.runtime.traced.backward", lambda text, *rest: _backward(parse(text), rest[0], *rest[1])
    )  # let the counter see inside the op
    tensors, key = operands("dropout_linear", width=100, rows=(8,)), fastdrop.new_key("cpu")
    with FlopCounterMode(display=False) as counter:
        functional.dropout_linear(**tensors, key=key, shared_dims=(0,)).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 16 * fastdrop.keep_mask(tensors["x"], 0.5, key, (0,)).sum()


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_large_cpu_convolution_skips_by_default(channels_last):
    tensors = images("cpu", torch.float32, (2, 256, 32, 32), 256, (3, 3), channels_last)
    drop = Drop(0.5, None, (2, 3), (), Backend.NATIVE)
    assert (
        rule.before(drop, Conv((1, 1), (1, 1), (1, 1), 1), tensors["x"], tensors["weight"], torch.float32)
        is rule.Method.SKIP_ON_CPU
    )
    check("dropout_conv", tensors, 0.5, (2, 3), padding=1)
