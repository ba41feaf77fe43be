"""Outputs and gradients against the float64 oracle."""

import itertools

import pytest
import torch
from oracle import ACTIVATIONS, DTYPES, OPS, check, operands

import fastdrop
from fastdrop import functional

ops = pytest.mark.parametrize("op", OPS)
# One parameter, so that each backend meets every combination: they are compiled separately.
each_kernel = pytest.mark.parametrize(("dtype", "activation"), list(itertools.product(DTYPES, ACTIVATIONS)), ids=str)


@ops
@each_kernel
@pytest.mark.torch_version
def test_matches_oracle(target, op, dtype, activation):
    check(op, operands(op, target.device, dtype), activation=activation)


@ops
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_each_subset_of_requires_grad(kernels, op, activation):
    tensors = operands(op, kernels.device)
    for flags in itertools.product([False, True], repeat=len(tensors)):
        subset = {name: t.detach().requires_grad_(flag) for (name, t), flag in zip(tensors.items(), flags, strict=True)}
        check(op, subset, activation=activation)


@ops
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_kept_zero_gets_its_gradient(target, op, activation):
    tensors = operands(op, target.device)
    with torch.no_grad():
        tensors["x"].zero_()
        tensors.get("bias", tensors["x"]).zero_()
    assert check(op, tensors, activation=activation)["x"].count_nonzero() > 0


@ops
@pytest.mark.parametrize("width", [1, 3, 7, 63, 65])
def test_odd_widths(target, op, width):
    check(op, operands(op, target.device, width=width, outputs=width, rows=(3, 11)))


@ops
@pytest.mark.parametrize("shared_dims", [(0,), (1,), (-1,), (0, 2), (-2, -1), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("width", [16, 13])
def test_shared_masks(target, op, shared_dims, width):
    check(op, operands(op, target.device, width=width, outputs=width), shared_dims=shared_dims, activation="silu")


@pytest.mark.parametrize("shared_dims", [(), (0,), (1,), (2,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_tiles_and_threads(target, shared_dims, dtype):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for width, activation in ((5000, None), (4999, "gelu")):
            tensors = operands("dropout", target.device, dtype, width, rows=(2, 3), residual=bool(activation))
            check("dropout", tensors, shared_dims=shared_dims, activation=activation)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("plane", [7, 11, 22, 49, 196, 1031])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_decision_for_each_plane(target, plane, dtype):
    tensors = operands("dropout", target.device, dtype, plane, rows=(3, 5000 // plane), residual=False)
    check("dropout", tensors, 0.5, (2,))


@pytest.mark.parametrize("op", ["dropout", "linear_dropout"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_wider_residual_widens_the_output(target, op, dtype, wide):
    tensors = operands(op, target.device, dtype)
    tensors["residual"] = tensors["residual"].detach().to(wide).requires_grad_()
    assert check(op, tensors, activation="gelu")["out"].dtype == wide


@pytest.mark.parametrize(("source", "dtype"), list(itertools.permutations(DTYPES, 2)), ids=str)
def test_compute_dtype(target, source, dtype):
    tensors = operands("dropout_linear", target.device, dtype)
    # Values that every dtype holds, so that the error is that of the arithmetic.
    tensors["x"] = (tensors["x"].detach() * 8).round().div(8).to(source).requires_grad_()
    assert check("dropout_linear", tensors, p=0.5, compute_dtype=dtype)["out"].dtype == dtype


@each_kernel
def test_dropped_nan_and_inf_become_zero(target, activation, dtype):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf] * 40, dtype=dtype, device=target.device, requires_grad=True)
    key = fastdrop.new_key(x.device)
    out, keep = functional.dropout(x, key=key, activation=activation), fastdrop.keep_mask(x, 0.5, key)
    (grad,) = torch.autograd.grad(out, x, x.detach())
    assert not out[~keep].any() and not grad[~keep].any()
    assert out[keep & x.isnan()].isnan().all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_activations_over_their_whole_range(target, activation, dtype):
    for limit in (1e-3, 1, 6, 100, 1e12):
        x = torch.linspace(-limit, limit, 2001, device=target.device, dtype=dtype, requires_grad=True)
        check("dropout", {"x": x}, activation=activation)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_rounds_as_in_torch(target, dtype):
    if target.interpreted and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter truncates to bf16")
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=target.device).view(dtype)
    key = fastdrop.new_key(x.device)
    expected = torch.where(fastdrop.keep_mask(x, 0.1, key), x.float() * (1 / 0.9), 0).to(dtype)
    torch.testing.assert_close(functional.dropout(x, 0.1, key=key), expected, rtol=0, atol=0, equal_nan=True)
