"""The Triton convolutions that make the mask themselves."""

import pytest
import torch
import torch.nn.functional as F
from oracle import check, images, stock

import fastdrop
from fastdrop import functional
from fastdrop.kernels import launch

OPS = ["dropout_conv", "conv_dropout"]
ops = pytest.mark.parametrize("op", OPS)
layouts = pytest.mark.parametrize("channels_last", [True, False])


def names(launches):
    return [name for name, _, _ in launches]


def check_fused(launches, op, tensors):
    check(op, tensors, activation="gelu" if tensors["x"].shape[1] > 16 else None, padding=(1, 0))
    assert names(launches) == ["conv_kernel", "conv_kernel", "conv_weight_kernel"]


@pytest.mark.parametrize(("op", "channels", "outputs"), [(op, *size) for op in OPS for size in [(16, 24), (72, 136)]])
def test_every_16_bit_tile(triton_target, each_tile, launches, op, channels, outputs):
    tensors = images(triton_target.device, torch.float16, (2, channels, 9, 8), outputs, (2, 2), channels_last=True)
    check_fused(launches, op, tensors)


@ops
@layouts
@pytest.mark.parametrize(
    ("dtype", "channels", "outputs"),
    [(torch.float16, 13, 5), (torch.float16, 40, 40), (torch.float32, 13, 5), (torch.float32, 40, 40)],
    ids=str,
)
def test_the_small_tile(triton_target, launches, op, channels_last, dtype, channels, outputs):
    """It is the only one for fp32, and for a mask made an element at a time: odd channels, or channels first."""
    check_fused(launches, op, images(triton_target.device, dtype, (2, channels, 5, 4), outputs, (2, 2), channels_last))


@ops
@layouts
@pytest.mark.parametrize(
    "geometry", [{"stride": (2, 3), "padding": 2}, {"dilation": (2, 1), "padding": (3, 0)}], ids=str
)
@pytest.mark.parametrize("shared_dims", [(), (1,), (0, 3)], ids=str)
def test_geometry_and_shared_masks(triton_target, op, channels_last, geometry, shared_dims):
    tensors = images(triton_target.device, torch.float16, (2, 8, 5, 6), 16, (3, 2), channels_last)
    check(op, tensors, shared_dims=shared_dims, activation="relu", **geometry)


@ops
def test_one_dimension_with_a_split_sum(triton_target, launches, op):
    check(op, images(triton_target.device, torch.float32, (2, 4, 134), 6, (3,)), stride=2, padding=1)
    assert launches[-1][2]["out_ptr"].shape[0] > 1


@layouts
@pytest.mark.parametrize("channels", [1, 3, 7, 63, 64, 65])
def test_every_window_sees_one_decision(triton_target, channels_last, channels):
    """Each output channel copies one tap of one input channel, so the output is the unfolded mask."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.ones(2, channels, 3, 2, device=triton_target.device, dtype=torch.float16).to(memory_format=layout)
    key = fastdrop.new_key(x.device)
    weight = torch.eye(channels * 4).view(-1, channels, 2, 2).to(x)
    expected = F.unfold(fastdrop.keep_mask(x, 0.5, key) * 2.0, 2, padding=1)
    assert torch.equal(functional.dropout_conv(x, weight, padding=1, key=key).flatten(2).float(), expected)


@ops
@pytest.mark.parametrize("shared_dims", [(), (1,), (0, 3)], ids=str)
def test_1x1_runs_on_the_gemm_kernels(triton_target, launches, op, shared_dims):
    tensors = images(triton_target.device, torch.float16, (2, 24, 5, 3), 16, (1, 1), True)
    out = check(op, tensors, shared_dims=shared_dims)["out"]
    assert out.is_contiguous(memory_format=torch.channels_last)
    assert all(name.startswith(("masked", "both", "sum")) for name in names(launches))


@ops
def test_groups_and_three_dimensions_stream(triton_target, launches, op):
    tensors = images(triton_target.device, torch.float32, (2, 4, 5, 5), 6, (3, 3))
    check(op, tensors | {"weight": tensors["weight"][:, :2]}, groups=2)
    check(op, images(triton_target.device, torch.float32, (2, 4, 4, 4, 4), 6, (2, 2, 2)))
    assert set(names(launches)) == {"elementwise_kernel"}


@ops
@pytest.mark.parametrize("shared_dims", [(), (2, 3)], ids=str)
@pytest.mark.torch_version
def test_64_bit_offsets(triton_target, monkeypatch, launches, op, shared_dims):
    monkeypatch.setattr(launch, "NARROW_OFFSETS", 0)
    tensors = images(triton_target.device, torch.float16, (2, 16, 6, 5), 8, (3, 3), True)
    check(op, tensors, shared_dims=shared_dims, activation="silu", padding=1)
    assert {named["OFFSET"].primitive_bitwidth for _, _, named in launches if "OFFSET" in named} == {64}


@ops
@pytest.mark.parametrize("shape", [(2, 1, 4, 4), (2, 8, 1, 1), (2, 8, 5)], ids=str)
@pytest.mark.parametrize("weight_last", [False, True])
def test_ambiguous_layouts_get_torchs_strides(triton_target, op, shape, weight_last):
    tensors = images(triton_target.device, torch.float16, shape, 8, (1, 1) if len(shape) == 4 else (2,))
    if weight_last:
        tensors["weight"] = tensors["weight"].detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    out, expected = check(op, tensors)["out"], stock(op, lambda x: x, **tensors)
    assert out.squeeze().stride() == expected.squeeze().stride()
