"""Seeded property tests over shapes, strides, masks and convolution geometry."""

import pytest
import torch
from drop_path_oracle import assert_as_exact_as_stock, masked
from hypothesis import given
from hypothesis import strategies as st
from oracle import ACTIVATIONS, DTYPES, check, operands

import fastdrop


@given(st.data())
def test_any_shape_order_and_sharing(target, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8]), max_size=6))
    order = data.draw(st.permutations(range(len(shape))))
    dims = [dim for dim in range(len(shape)) if data.draw(st.booleans())]
    torch.manual_seed(data.draw(st.integers(0, 99)))
    x = torch.randn(shape).to(target.device, data.draw(st.sampled_from(DTYPES))).permute(order)
    x = x[..., :: data.draw(st.integers(1, 2))] if shape else x
    p, activation = data.draw(st.floats(0.01, 0.95)), data.draw(st.sampled_from(list(ACTIVATIONS)))
    check("dropout", {"x": x.requires_grad_()}, p, dims, activation=activation)


@pytest.mark.parametrize("op", ["dropout_linear", "linear_dropout"])
@given(st.data())
def test_any_linear(kernels, op, data):
    rows = data.draw(st.lists(st.integers(1, 9), max_size=3))
    width, outputs = data.draw(st.tuples(*[st.sampled_from([1, 5, 16, 40])] * 2))
    dims = [dim for dim in range(len(rows) + 1) if data.draw(st.booleans())]
    torch.manual_seed(0)
    tensors = operands(op, kernels.device, data.draw(st.sampled_from(DTYPES[1:])), width, outputs, rows)
    for name, tensor in tensors.items():
        if tensor.dim() > 1 and data.draw(st.booleans()):
            tensors[name] = tensor.detach().mT.contiguous().mT.requires_grad_()
    check(op, tensors, data.draw(st.floats(0.01, 0.95)), dims, activation=data.draw(st.sampled_from(list(ACTIVATIONS))))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("op", ["dropout_conv", "conv_dropout"])
@given(st.data())
def test_any_convolution(kernels, op, data):
    axes, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    taps, stride, dilation = (data.draw(st.tuples(*[st.integers(1, most)] * axes)) for most in (3, 2, 2))
    padding = data.draw(st.sampled_from(["same", "valid", 1, (2, 0, 1)[:axes]]))
    mode = data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    batch, dims = data.draw(st.sampled_from([(), (2,)])), data.draw(st.sampled_from([(), tuple(range(-axes, 0))]))
    torch.manual_seed(0)
    shapes = {"x": (*batch, 3 * groups, *(6, 5, 7)[:axes]), "weight": (4, 3, *taps), "bias": (4,)}
    tensors = {name: torch.randn(shape).to(kernels.device).requires_grad_() for name, shape in shapes.items()}
    geometry = {"stride": 1 if padding == "same" else stride, "padding": padding, "dilation": dilation}
    activation = data.draw(st.sampled_from([None, "relu", "gelu"]))
    check(op, tensors, shared_dims=dims, activation=activation, groups=groups, padding_mode=mode, **geometry)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.floats(0, 1), st.randoms(use_true_random=False))
def test_a_drop_path_skips_without_changing_any_sample(shape, p, random):
    order = random.sample(range(len(shape)), len(shape))
    x, key, seen = torch.randn(shape).permute(order), torch.tensor([random.getrandbits(63)]), []

    def branch(x):
        seen.append(len(x))
        return x.sin()

    assert_as_exact_as_stock(
        lambda x: fastdrop.functional.residual_drop_path(branch, x, p=p, key=key),
        lambda x: x + masked(x.sin(), p, key),
        x,
    )
    assert seen[0] == 1 or seen[0] <= len(x) * (1 - p) + 1
