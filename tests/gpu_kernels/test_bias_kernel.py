"""A layer's bias, and the sum for its gradient, in the elementwise pass."""

import pytest
import torch
from conftest import GPU
from oracle import call, check, images, operands
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from fastdrop import functional
from fastdrop.backends import rule
from fastdrop.kernels import bias, launch

ops = pytest.mark.parametrize("op", ["linear_dropout", "conv_dropout"])
activations = pytest.mark.parametrize("activation", [None, "relu", "gelu"])
dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=GPU)], ids=str
)


@pytest.fixture
def summing(triton_target, monkeypatch, launches):
    """A device on which torch's layer runs beside the pass, and a check afterwards that the kernel ran."""
    monkeypatch.setattr(rule, "after", lambda *arguments: rule.Method.LIBRARY)
    yield triton_target.device
    assert "bias_backward_kernel" in {name for name, _, _ in launches}


@activations
@dtypes
@pytest.mark.parametrize(("outputs", "rows"), [(8, (3, 5)), (136, (2, 75)), (24, (1,))], ids=str)
@pytest.mark.parametrize("shared_dims", [(), (0,), (-1,)], ids=str)
def test_linear(summing, activation, dtype, outputs, rows, shared_dims):
    tensors = operands("linear_dropout", summing, dtype, outputs=outputs, rows=rows)
    check("linear_dropout", tensors, shared_dims=shared_dims, activation=activation)


@activations
@dtypes
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("shared_dims", [(), (2, 3), (0, 2)], ids=str)
def test_convolution(summing, activation, dtype, channels_last, shared_dims):
    tensors = images(summing, dtype, (3, 4, 7, 5), 8 if channels_last else 3, (2, 2), channels_last)
    check("conv_dropout", tensors, shared_dims=shared_dims, activation=activation)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.torch_version
def test_many_steps_in_several_parts_with_64_bit_offsets(summing, monkeypatch, launches, channels_last):
    monkeypatch.setattr(launch, "NARROW_OFFSETS", 0)
    monkeypatch.setattr(bias, "BLOCK", 32)
    monkeypatch.setattr(bias, "MOST_PARTS", 2)
    check("conv_dropout", images(summing, torch.float32, (4, 2, 4, 10), 8, (1, 1), channels_last), activation="silu")
    assert [named["M"] for name, _, named in launches if name == "sum_kernel"] == [2]


def test_the_bias_alone_learns(summing):
    tensors = operands("linear_dropout", summing)
    check("linear_dropout", {k: t.detach().requires_grad_(k == "bias") for k, t in tensors.items()}, activation="gelu")


def small(op, device):
    return operands(op, device) if op == "linear_dropout" else images(device, torch.float32, (2, 4, 7, 5), 3, (2, 2))


@ops
def test_a_bias_changed_between_the_passes(summing, op):
    tensors, key = small(op, summing), fastdrop.new_key(summing)
    outs = [call(op, tensors, activation="gelu", key=key).sum() for _ in range(2)]
    expected = torch.autograd.grad(outs[0], list(tensors.values()))
    tensors["bias"].detach().add_(1)
    torch.testing.assert_close(torch.autograd.grad(outs[1], list(tensors.values())), expected)


@ops
def test_second_derivatives(triton_target, monkeypatch, op):
    monkeypatch.setattr(rule, "after", lambda *arguments: rule.Method.LIBRARY)
    tensors, key = small(op, triton_target.device), fastdrop.new_key(triton_target.device)

    def second():
        out = call(op, tensors, activation="gelu", key=key)
        first = torch.autograd.grad(out.square().sum(), list(tensors.values()), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), list(tensors.values()))

    with fastdrop.use_backend("reference"):
        expected = second()
    for actual, exact in zip(second(), expected, strict=True):
        assert (actual - exact).abs().max() <= 1e-5 * exact.abs().max()


@pytest.mark.slow
def test_compiled_with_dynamic_shapes(summing, fresh_compiler):
    compiler = torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    check("conv_dropout", small("conv_dropout", summing), activation="gelu", wrap=compiler)


def test_under_a_dispatch_mode_with_a_wider_residual(summing):
    tensors = operands("linear_dropout", summing, torch.float16)
    tensors["residual"] = tensors["residual"].detach().float().requires_grad_()
    with FlopCounterMode(display=False):
        check("linear_dropout", tensors, activation="silu")


def test_a_ragged_width_leaves_the_sum_to_torch(triton_target, monkeypatch, launches):
    monkeypatch.setattr(rule, "after", lambda *arguments: rule.Method.LIBRARY)
    check("conv_dropout", images(triton_target.device, torch.float32, (2, 4, 3, 3), 8, (1, 1)))
    assert {name for name, _, _ in launches} == {"elementwise_kernel"}


@activations
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("frozen", [None, "x", "weight"])
def test_a_pass_of_its_own_after_a_convolution(device, monkeypatch, activation, channels_last, frozen):
    monkeypatch.setattr(rule, "adds_bias_alone", lambda *arguments: True)
    tensors = images(device, torch.float32, (2, 4, 5, 6), 7, (3, 3), channels_last)
    tensors = {name: tensor.detach().requires_grad_(name != frozen) for name, tensor in tensors.items()}
    check("dropout_conv", tensors, activation=activation)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_graph_for_any_size_is_right_where_the_kernel_does_not_fit(triton_target):
    def function(x, weight, bias, key):
        return functional.conv_dropout(x, weight, bias, key=key)

    device, compiled = triton_target.device, torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
    for width in (8, 7):
        shapes, key = ((3, 2, 5, 6, width), (4, 2, 1, 1, 1), (4,)), fastdrop.new_key(device)
        leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        found = [torch.autograd.grad(run(*leaves, key).sum(), leaves) for run in (compiled, function)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
