"""dropout_add_layer_norm."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, NORM, call, check, kept_for_backward, operands

from fastdrop.kernels import launch


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [3, 7, 63, 64, 65, 1032])
@pytest.mark.torch_version
def test_matches_oracle(kernels, dtype, width):
    check(NORM, operands(NORM, kernels.device, dtype, width, rows=(3, 11)))


def test_each_subset_of_parameters_and_requires_grad(kernels):
    tensors = operands(NORM, kernels.device)
    for flags in itertools.product([False, True], repeat=4):
        check(NORM, {name: t.detach().requires_grad_(f) for (name, t), f in zip(tensors.items(), flags, strict=True)})
    for absent in (["weight"], ["bias"], ["weight", "bias"]):
        check(NORM, {name: tensor for name, tensor in tensors.items() if name not in absent})


def test_one_kernel_each_way(triton_target, launches, monkeypatch):
    monkeypatch.setattr(launch, "NARROW_OFFSETS", 0)
    check(NORM, operands(NORM, triton_target.device, width=128, rows=(9, 31)))
    assert [name for name, _, _ in launches] == ["norm_kernel", "norm_backward_kernel", "sum_kernel"]


@pytest.mark.parametrize("name", ["x", "residual", "weight"])
def test_strided_operands_and_gradient(kernels, name):
    tensors = operands(NORM, kernels.device)
    wide = torch.stack([tensors[name].detach()] * 2, -1)
    tensors[name] = wide[..., 1].requires_grad_()
    check(NORM, tensors, grad=lambda out: torch.randn(out.shape[::-1]).to(out).permute(2, 1, 0))


def test_two_normalised_dimensions_a_large_mean_and_a_large_eps(kernels):
    tensors = operands(NORM, kernels.device)
    tensors |= {name: torch.randn(5, 24, device=kernels.device, requires_grad=True) for name in ("weight", "bias")}
    tensors["residual"] = (tensors["residual"].detach() + 1000).requires_grad_()
    check(NORM, tensors, normalized_shape=(5, 24), eps=0.1)


def test_an_fp32_residual_stays_fp32(kernels):
    tensors = operands(NORM, kernels.device)
    tensors["x"] = tensors["x"].detach().half().requires_grad_()
    assert check(NORM, tensors, p=0.5)["out"].dtype == torch.float32


@pytest.mark.parametrize(("rows", "width", "p"), [((0, 3), 8, 0.5), ((2,), 9000, 0.5), ((4,), 16, 1)])
def test_edges(kernels, rows, width, p):
    check(NORM, operands(NORM, kernels.device, width=width, rows=rows), p)


@pytest.mark.parametrize("options", [{"p": 0}, {"training": False}], ids=str)
def test_off_is_the_plain_layer(device, options):
    t, state = operands(NORM, device), torch.get_rng_state()
    assert torch.equal(call(NORM, t, **options), F.layer_norm(t["x"] + t["residual"], (24,), t["weight"], t["bias"]))
    assert torch.equal(state, torch.get_rng_state())


def test_keeps_one_activation_and_its_output_is_writable(kernels):
    tensors = operands(NORM, kernels.device)
    kept = kept_for_backward(lambda: call(NORM, tensors).relu_().sum().backward(), tensors.values())
    assert sum(tensor.numel() == tensors["x"].numel() for tensor in kept) == 2  # the other is ReLU's


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("normalized_shape", 23),
        ("normalized_shape", ()),
        ("weight", torch.ones(23)),
        ("bias", torch.ones(24, dtype=torch.float64)),
        ("residual", torch.ones(24)),
        ("p", 2),
        ("eps", None),
    ],
)
def test_bad_argument_is_named(name, value):
    tensors = operands(NORM)
    with pytest.raises((ValueError, TypeError), match=name):
        call(NORM, {k: t for k, t in tensors.items() if k != name}, **{name: value})


@pytest.mark.parametrize("width", [24, 13])
def test_input_that_lies_time_first(kernels, width):
    tensors = operands(NORM, kernels.device, width=width)
    tensors["x"] = tensors["x"].detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    assert check(NORM, tensors)["out"].is_contiguous()
