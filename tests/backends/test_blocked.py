"""A narrow Linear on a CPU, a block of rows at a time."""

import pytest
import torch
from oracle import DTYPES, check, operands

from fastdrop.backends import blocked, native, rule


@pytest.fixture
def several_blocks(monkeypatch):
    firsts, elementwise = set(), native.elementwise
    monkeypatch.setattr(rule, "BLOCKED_FROM", 1)
    monkeypatch.setattr(blocked, "BLOCK", 1000)
    monkeypatch.setattr(native, "elementwise", lambda *arguments: firsts.add(arguments[3]) or elementwise(*arguments))
    yield
    assert len(firsts) > 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 7, 24, 256])
def test_matches_oracle(several_blocks, dtype, width):
    check("dropout_linear", operands("dropout_linear", "cpu", dtype, width, 3, (3, 700)))


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("wanted", [["x"], ["weight"], ["x", "weight"]], ids=str)
def test_each_gradient_with_a_cast_and_no_bias(several_blocks, activation, wanted):
    tensors = operands("dropout_linear", rows=(300,))
    tensors = {"x": tensors["x"].bfloat16(), "weight": tensors["weight"]}
    tensors = {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}
    check("dropout_linear", tensors, activation=activation, compute_dtype=torch.float32)


def test_a_block_is_no_larger_than_the_input():
    x, weight = torch.randn(2, 1001), torch.randn(4, 1001)
    ((_, room, _),) = blocked._blocks(weight, weight.shape, x)
    assert room.untyped_storage().nbytes() == x.nbytes
