"""The CPU's kernel for a narrow Linear and for LoRA: each build, edge of a tile and way to share it out."""

import random

import copy_oracle
import lora_oracle
import pytest
import torch
from lora_oracle import BF16, F16, F32, F64
from oracle import DTYPES, check, operands

import fastdrop
from fastdrop.backends import narrow, rule
from fastdrop.functional import dropout_linear, dropout_lora

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu"]


@pytest.fixture(autouse=True)
def _at_any_size(each_build, monkeypatch):
    passes, run = [], narrow._Pass.run
    monkeypatch.setattr(rule, "_narrow_pays", lambda *arguments: True)
    monkeypatch.setattr(narrow._Pass, "run", lambda *arguments: passes.append(run(*arguments)))
    yield
    assert passes


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 7, 33, 64, 513, 1056])
@pytest.mark.parametrize("outputs", [1, 3, 16, 17, 64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear(dtype, width, outputs, activation):
    check("dropout_linear", operands("dropout_linear", "cpu", dtype, width, outputs, (3, 33)), activation=activation)


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("wanted", [["x"], ["weight"], ["x", "weight"]], ids=str)
@pytest.mark.parametrize(("source", "dtype"), [(BF16, F32), (F32, BF16), (F16, F32)], ids=str)
def test_each_gradient_with_a_cast_and_no_bias(activation, wanted, source, dtype):
    tensors = operands("dropout_linear", rows=(300,))
    tensors = {"x": tensors["x"].to(source), "weight": tensors["weight"].to(dtype)}
    tensors = {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}
    check("dropout_linear", tensors, activation=activation, compute_dtype=dtype)


@pytest.mark.parametrize("shape", [(3001, 70), (3, 40001), (450, 530)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_parts_above_and_beside_each_other(threads, shape, dtype):
    lora_oracle.check(lora_oracle.operands("cpu", dtype, None, 9, "residual up_bias", shape, shape[1] + 3))
    check("dropout_linear", operands("dropout_linear", "cpu", dtype, shape[1], 5, shape[:1]))


@pytest.mark.parametrize("shape", [(3001, 70), (3, 40001), (450, 530)], ids=str)
@pytest.mark.parametrize(("source", "dtype"), [(BF16, BF16), (F16, F32), (F32, BF16), (F64, F64)], ids=str)
@pytest.mark.parametrize(("rank", "activation"), [(5, "relu"), (40, None)])
def test_the_copy_has_the_inputs_bits(threads, shape, source, dtype, rank, activation):
    copy_oracle.check_linear(narrow, "cpu", source, dtype, shape, rank, activation)
    copy_oracle.check_lora(narrow, "cpu", source, dtype, shape, rank)


@pytest.mark.parametrize("seed", range(12))
def test_lora_at_drawn_sizes(seed):
    rng = random.Random(seed)
    width, outputs = (rng.choice([rng.randint(1, 1100), 32 * rng.randint(1, 34)]) for _ in range(2))
    types = rng.choice([(BF16, BF16), (BF16, BF16), (BF16, F32), (F16, F16), (F16, F32), (F32, F32), (F64, F64)])
    extras, rank = rng.choice(["", "residual up_bias", "weight", "weight up_bias"]), rng.choice([1, 8, 16, 31, 80, 256])
    lora_oracle.check(lora_oracle.operands("cpu", *types, rank, extras, (rng.randint(1, 120), width), outputs))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [61, 64])
def test_identity_weights_show_the_mask(dtype, width):
    x, eye, key = torch.rand(101, width).add(1).to(dtype), torch.eye(width, dtype=dtype), fastdrop.new_key("cpu")
    keep = fastdrop.keep_mask(x, 0.5, key)
    out = dropout_lora(x.requires_grad_(), eye, eye, key=key)
    assert torch.equal(out, x * keep * 2)
    assert torch.equal(torch.autograd.grad(out, x, x)[0], out)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_no_nan_comes_from_a_dropped_element_or_an_earlier_call(dtype):
    poison = torch.full((64, 600), torch.nan, dtype=dtype, requires_grad=True)
    dropout_linear(poison, poison, p=0.1).sum().backward()
    x, weight, key = torch.randn(49, 35).to(dtype), torch.randn(3, 35).to(dtype), fastdrop.new_key("cpu")
    x.masked_fill_(~fastdrop.keep_mask(x, 0.5, key), torch.nan)
    out = dropout_linear(x.requires_grad_(), weight.requires_grad_(), key=key)
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out.sum(), [x, weight])))


@pytest.mark.parametrize("threads", [1], indirect=True)
def test_a_long_sum_of_positive_rows(threads):
    tensors = lora_oracle.operands(rank=16, extras="", shape=(131072, 64), outputs=64)
    lora_oracle.check(tensors | {"x": torch.rand(131072, 64)}, 0.1, grad=torch.rand_like)


def test_a_short_sum_of_positive_inputs():
    check("dropout_linear", {"x": torch.rand(4096, 128), "weight": torch.rand(8, 128)}, 0.1)


def test_a_head_of_two_outputs_on_many_rows():
    check("dropout_linear", operands("dropout_linear", width=128, outputs=2, rows=(2**15,)))
