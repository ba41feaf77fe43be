"""The values of the Triton attention kernels: on a GPU, or else in float16 under the interpreter."""

import pytest
import torch
from attention_oracle import check
from flash_cases import MASKS, SHAPES, case, check_case, on


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def dtype(request, triton_target):
    return torch.float16 if triton_target.interpreted else request.param


@pytest.mark.parametrize("mask", MASKS)
def test_masks(triton_target, dtype, mask):
    check_case(triton_target.device, dtype, mask)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mask", ["causal", "hidden_rows", "learned_and_padded"])
def test_shapes(triton_target, dtype, shape, mask):
    check_case(triton_target.device, dtype, mask, **SHAPES[shape])


@pytest.mark.parametrize("layout", ["heads_inside", "time_first", "transposed", "sliced"])
def test_layouts(triton_target, dtype, layout):
    check_case(triton_target.device, dtype, "padding", layout, queries=70, keys=70)


@pytest.mark.parametrize("mask", ["causal", "window"])
@pytest.mark.parametrize("sizes", [(2200, 70), (70, 2200)], ids=str)
def test_more_tiles_than_one_set_holds(triton_target, dtype, mask, sizes):
    tensors, options = case(dtype, mask, queries=sizes[0], keys=sizes[1], batch=1, heads=(1, 1))
    if mask == "window":
        tensors["attn_mask"] |= tensors["attn_mask"].flip(0, 1)
    check(tensors, wrap=on(triton_target.device), **options)


@pytest.mark.parametrize(
    "options", [{"dropout_p": 1.0}, {"dropout_p": 1e-6}, {"dropout_p": 0.95}, {"scale": 0.0}, {"scale": -0.2}], ids=str
)
def test_extreme_options(triton_target, dtype, options):
    check(case(dtype, "padding", queries=70, keys=70)[0], wrap=on(triton_target.device), **options)


@pytest.mark.parametrize("trained", ["query", "keys", "value", "attn_mask"])
def test_one_gradient_alone(triton_target, dtype, trained):
    tensors, _ = case(dtype, "learned", queries=70, keys=70)
    check({name: t.detach().requires_grad_(name == trained) for name, t in tensors.items()}, wrap=on(triton_target.device))
