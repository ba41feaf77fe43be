"""The values of the Triton attention kernels: on a GPU, or else in float16 under the interpreter."""

from itertools import cycle

import pytest
import torch
from attention_oracle import check, ours
from flash_cases import MASKS, SHAPES, case, check_case, on
from oracle import results

HAS_GPU = torch.cuda.is_available()
SMALL = {} if HAS_GPU else {"queries": 70, "keys": 133, "heads": (1, 1)}  # the interpreter is slow
TINY = SMALL | {"queries": 9, "keys": 70}
pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + HAS_GPU], ids=str)


@pytest.mark.parametrize("mask", MASKS)
def test_masks(triton_target, dtype, mask):
    check_case(triton_target.device, dtype, mask, **SMALL)


@pytest.mark.parametrize(("shape", "mask"), list(zip(SHAPES, cycle(["causal", "hidden_rows", "learned_and_padded"]))))
def test_shapes(triton_target, dtype, shape, mask):
    check_case(triton_target.device, dtype, mask, **SMALL | SHAPES[shape])


@pytest.mark.parametrize("layout", ["heads_inside", "time_first", "transposed", "sliced"])
def test_layouts(triton_target, dtype, layout):
    check_case(triton_target.device, dtype, "padding", layout, **TINY)


@pytest.mark.parametrize(("queries", "keys"), [(2100, 9), (9, 2100)])
def test_more_tiles_than_one_set_holds(triton_target, dtype, queries, keys):
    tensors, _ = case(dtype, "window", queries=queries, keys=keys, batch=1, heads=(1, 1))
    tensors["attn_mask"] |= tensors["attn_mask"].flip(0, 1)
    check(tensors, wrap=on(triton_target.device))


@pytest.mark.parametrize(
    "options", [{"dropout_p": 1.0}, {"dropout_p": 1e-6}, {"dropout_p": 0.95}, {"scale": 0.0}, {"scale": -0.2}], ids=str
)
def test_extreme_options(triton_target, dtype, options):
    check(case(dtype, "padding", **TINY)[0], wrap=on(triton_target.device), **options)


@pytest.mark.parametrize("trained", ["query", "keys", "value", "attn_mask"])
def test_one_gradient_alone(triton_target, dtype, trained):
    tensors, _ = case(dtype, "learned", **TINY)
    check(
        {name: t.detach().requires_grad_(name == trained) for name, t in tensors.items()}, wrap=on(triton_target.device)
    )


@pytest.mark.parametrize("mask", ["padding", "lowest"])
def test_hidden_tiles_are_not_read(triton_target, dtype, mask):
    """A kernel that multiplied them by a weight of 0 would give NaN."""
    tensors, _ = case(dtype, mask, queries=9, keys=192, heads=(1, 1))
    attend = on(triton_target.device)(ours)
    expected, grad = results(attend, tensors)
    for name in ("keys", "value"):
        tensors[name].detach()[0, :, 64:] = torch.nan
    torch.testing.assert_close(results(attend, tensors, grad)[0], expected, rtol=0, atol=0)
