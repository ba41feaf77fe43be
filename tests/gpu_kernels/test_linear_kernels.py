"""The Triton GEMMs that make the mask themselves: every tile and every split."""

import itertools

import copy_oracle
import pytest
import torch
from oracle import check, operands

import fastdrop
from fastdrop import functional
from fastdrop.kernels import launch, linear, lora, tuning

OPS = ["dropout_linear", "linear_dropout"]
ops = pytest.mark.parametrize("op", OPS)


def around(op, device, dtype, rows, columns, other):
    """Operands whose dropped tensor is [rows, columns]."""
    width, outputs = (columns, other) if op == "dropout_linear" else (other, columns)
    return operands(op, device, dtype, width, outputs, (rows,))


def check_fused(launches, op, device, dtype, rows, columns, other):
    check(op, around(op, device, dtype, rows, columns, other), activation="gelu" if other > 32 else None)
    backward = ["both", "sum"] if op == "dropout_linear" and other <= 64 else ["masked"] * 2
    assert [name.split("_")[0] for name, _, _ in launches] == ["masked", *backward]


# The op and the sizes together pick the table of tiles, so they are one parameter.
@pytest.mark.parametrize(
    ("op", "sizes"), list(itertools.product(OPS, [(136, 5), (131, 32), (144, 48), (136, 200)])), ids=str
)
def test_every_16_bit_tile(triton_target, each_tile, launches, op, sizes):
    check_fused(launches, op, triton_target.device, torch.float16, 133, *sizes)


@ops
@pytest.mark.parametrize("sizes", [(40, 5), (35, 32), (48, 48), (40, 72)], ids=str)
def test_the_fp32_tile(triton_target, launches, op, sizes):
    check_fused(launches, op, triton_target.device, torch.float32, 37, *sizes)


@ops
@pytest.mark.parametrize("width", [1, 3, 7, 63, 64, 65, 136])
def test_all_three_products_use_the_references_mask(triton_target, each_tile, op, width):
    """Identity matrices for the other operands show the mask itself."""
    key = fastdrop.new_key(triton_target.device)
    identity = torch.eye(width, device=key.device, dtype=torch.float16)
    ones, keep = torch.ones_like(identity), fastdrop.keep_mask(identity, 0.5, key).half() * 2

    def run(x, weight, grad):
        x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
        out = getattr(functional, op)(x, weight, key=key)
        return out, *torch.autograd.grad(out, (x, weight), grad)

    out, grad_x, _ = run(ones, identity, ones)
    grad_weight = run(ones, ones, identity)[2] if op == "dropout_linear" else run(identity, ones, ones)[2].t()
    assert torch.equal(out, keep) and torch.equal(grad_x, keep) and torch.equal(grad_weight, keep)


@ops
@pytest.mark.parametrize(("rows", "columns"), [(2100, 16), (9, 2104)])
def test_a_long_sum_is_split(triton_target, launches, op, rows, columns):
    check(op, around(op, triton_target.device, torch.float16, rows, columns, 8))
    assert any(named["M"] > 1 for name, _, named in launches if name == "sum_kernel")


@pytest.mark.parametrize("wanted", ["x", "weight"])
@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.torch_version
def test_one_gradient_of_a_narrow_layer(triton_target, each_tile, launches, wanted, activation):
    tensors = around("dropout_linear", triton_target.device, torch.float16, 133, 144, 16)
    check(
        "dropout_linear", {k: t.detach().requires_grad_(k == wanted) for k, t in tensors.items()}, activation=activation
    )
    assert [name[:6] for name, _, _ in launches] == ["masked"] * 2


@pytest.mark.parametrize(
    ("source", "shape", "outputs", "activation"),
    [
        (torch.float16, (133, 144), 16, None),
        (torch.float16, (9, 2104), 8, "relu"),  # a split sum
        (torch.float32, (70, 72), 200, "gelu"),  # several programs read each tile
        (torch.float16, (37, 35), 5, None),
    ],
    ids=str,
)
def test_the_copy_has_the_inputs_bits(triton_target, each_tile, source, shape, outputs, activation):
    copy_oracle.check_linear(linear, triton_target.device, source, torch.float16, shape, outputs, activation)


@pytest.mark.parametrize("adapter", [torch.float16, torch.float32], ids=str)
def test_loras_copy_has_the_inputs_bits(triton_target, each_tile, adapter):
    copy_oracle.check_lora(lora, triton_target.device, torch.float16, adapter, (133, 144), 16)


@ops
@pytest.mark.torch_version
def test_64_bit_offsets(triton_target, monkeypatch, launches, op):
    monkeypatch.setattr(launch, "NARROW_OFFSETS", 0)
    check(op, around(op, triton_target.device, torch.float16, 70, 72, 20), activation="gelu")
    assert all(named["OFFSET"].primitive_bitwidth == 64 for _, _, named in launches)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnGpu:
    @ops
    @pytest.mark.autotune
    def test_the_tuning_call_is_as_right_as_the_next(self, triton_target, op):
        tuning._best.clear()
        for _ in range(2):
            check(op, around(op, "cuda", torch.bfloat16, 3000, 1024, 16))
        assert len(tuning._best) == (2 if op == "dropout_linear" else 3)

    @ops
    def test_new_rows_and_new_p_compile_nothing(self, triton_target, op, monkeypatch):
        import triton

        def step(rows, p):
            tensors = around(op, "cuda", torch.bfloat16, rows, 128, 16)
            getattr(functional, op)(**tensors, p=p).sum().backward()

        step(100, 0.1)
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"]))
        for rows, p in ((1, 0.5), (64, 1e-9), (77, 1.0), (128, 0.25)):
            step(rows, p)
        assert compiled == []

    @ops
    @pytest.mark.huge
    def test_more_than_2_to_the_32_elements(self, triton_target, op):
        if torch.cuda.mem_get_info()[0] < 24 * 2**30:
            pytest.skip("needs 24 GiB")
        rows, key = 2**20 + 64, fastdrop.new_key("cuda")
        x = torch.ones(rows, 4096 if op == "dropout_linear" else 16, device="cuda", dtype=torch.float16)
        weight = torch.ones((16, 4096) if op == "dropout_linear" else (4096, 16), device="cuda", dtype=torch.float16)
        tail = getattr(functional, op)(x, weight / 16, key=key)[-64:].float()
        keep = fastdrop.backends.reference.keep_blocks(2**29 + torch.arange(2**15, device="cuda"), 0.5, key).view(
            64, 4096
        )
        expected = keep.sum(1, keepdim=True).div(8).expand(64, 16) if op == "dropout_linear" else keep * 2.0
        torch.testing.assert_close(tail, expected.half().float(), rtol=0, atol=0)
