"""Strides, sizes and degenerate inputs."""

import os

import pytest
import torch
import torch.nn.functional as F
from oracle import ACTIVATIONS, OPS, check, operands, results, stock

import fastdrop
from fastdrop import functional
from fastdrop.backends import reference

ops = pytest.mark.parametrize("op", OPS)


def offset_by_one(t):
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


LAYOUTS = {
    "sliced": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "permuted": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].expand(t.shape),
    "channels_last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1) if t.dim() > 1 else t,
    "offset": offset_by_one,
}


def strides_that_matter(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@ops
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_operand_layouts(target, op, layout, activation):
    tensors = operands(op, target.device, torch.float16)  # 16-bit kernels assume the most about alignment
    for changed in (["x"], list(tensors)[1:]):
        laid_out = tensors | {name: LAYOUTS[layout](tensors[name].detach()).requires_grad_() for name in changed}
        out = check(op, laid_out, activation=activation)["out"]
        expected = stock(op, F.dropout, **laid_out, activation=activation)
        assert strides_that_matter(out) == strides_that_matter(expected)


@ops
@pytest.mark.parametrize("layout", [*LAYOUTS, "from_sum", "negated", "all_zero"])
@pytest.mark.torch_version
def test_gradient_layouts(kernels, op, layout):
    makers = {
        "from_sum": lambda t: t.new_ones(()).expand(t.shape),
        "negated": torch._neg_view,
        "all_zero": lambda t: torch._efficientzerotensor(t.shape, device=t.device),
    }
    for activation in (None, "relu"):
        make = (LAYOUTS | makers)[layout]
        check(
            op, operands(op, kernels.device), grad=lambda out, f=make: f(torch.randn_like(out)), activation=activation
        )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_zero_dimensions(target, activation):
    for _ in range(4):
        tensors = {name: torch.randn((), device=target.device, requires_grad=True) for name in ("x", "residual")}
        check("dropout", tensors, activation=activation)


@pytest.mark.parametrize("op", ["dropout_linear", "linear_dropout"])
def test_one_dimension(target, op):
    check(op, operands(op, target.device, rows=()), activation="gelu")


@ops
def test_empty_batch(target, op):
    assert check(op, operands(op, target.device, rows=(0, 5)), activation="gelu")["out"].numel() == 0


@pytest.mark.parametrize("op", ["dropout_linear", "linear_dropout"])
@pytest.mark.parametrize("sizes", [{"width": 0}, {"outputs": 0}], ids=str)
def test_empty_layer(target, op, sizes):
    check(op, operands(op, target.device, **sizes))


@ops
@pytest.mark.parametrize("off", [{"p": 0.0}, {"training": False}], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_off_is_the_plain_layer(device, op, off, activation):
    tensors = operands(op, device)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected, grad = results(lambda **t: stock(op, lambda x: x, **t, activation=activation), tensors)
        generator = torch if device == "cpu" else torch.cuda
        before = generator.get_rng_state()
        actual, _ = results(lambda **t: getattr(functional, op)(**t, **off, activation=activation), tensors, grad)
    assert torch.equal(generator.get_rng_state(), before)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@ops
def test_p_of_one_leaves_only_bias_and_residual(target, op):
    tensors = operands(op, target.device)
    actual = check(op, tensors, p=1.0, activation="gelu")
    assert not actual["x"].any()
    if "residual" in tensors:
        assert torch.equal(actual["out"], tensors["residual"])


@ops
def test_more_rows_than_a_grid_axis_holds(kernels, op):
    if kernels.interpreted:
        pytest.skip("the interpreter has no limit on its grid")
    rows = (70_000, 3) if "conv" in op or kernels.device == "cpu" else (70_000, 130)
    check(op, operands(op, kernels.device, torch.float16, width=8, outputs=8, rows=rows), p=2**-1)


def free_bytes(device):
    return (
        torch.cuda.mem_get_info()[0] if device == "cuda" else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    )


@pytest.mark.huge
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("shared_dims", [(), (1,)], ids=str)
@pytest.mark.slow
def test_positions_past_32_bits(kernels, shared_dims):
    if kernels.interpreted or free_bytes(kernels.device) < 14 * 2**30:
        pytest.skip("needs 9 GiB and a compiled kernel")
    x = torch.ones(2**16 + 1, 2**16, dtype=torch.float16, device=kernels.device)
    key = fastdrop.new_key(x.device)
    functional.dropout(x, inplace=True, shared_dims=shared_dims, key=key)
    for row in (0, 2**15 - 1, 2**15, 2**16 - 1, 2**16):
        positions = torch.arange(row * 2**16, (row + 1) * 2**16, device=x.device) // (2**16 if shared_dims else 1)
        keep = reference.keep_blocks(positions // 8, 0.5, key).gather(1, positions[:, None] % 8)
        assert torch.equal(x[row], keep.flatten().half() * 2)
    assert shared_dims or not torch.equal(x[0], x[2**16])


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(8, 6, 6, 1).permute(0, 3, 1, 2),
        torch.ones(2, 5, 8).transpose(1, 2).unsqueeze(-1),
        torch.ones(3, 0, 2, 2),
    ],
    ids=["one_channel", "one_column", "empty"],
)
def test_strides_that_steer_a_later_convolution(x):
    assert functional.dropout(x).stride() == F.dropout(x).stride()


@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.float32), (2, torch.float32), (2, torch.float64)], ids=str)
@pytest.mark.parametrize("activation", [[], [torch.nn.GELU()]], ids=["plain", "gelu"])
def test_a_channels_last_3d_convolution_has_torchs_strides(device, batch, dtype, activation):
    """On a CPU only oneDNN keeps that layout, and it serves neither a small batch of one nor float64."""
    layers = *activation, torch.nn.Dropout3d(0.5), torch.nn.Conv3d(64, 128, 3, padding=1, device=device, dtype=dtype)
    x = torch.randn(batch, 4, 20, 20, 64, device=device, dtype=dtype, requires_grad=True).movedim(-1, 1)
    assert fastdrop.Sequential(*layers)(x).stride() == torch.nn.Sequential(*layers)(x).stride()
