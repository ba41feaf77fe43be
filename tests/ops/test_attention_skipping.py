"""The CPU's attention kernel skips the keys that a mask hides from a whole block of queries."""

import pytest
import torch
from attention_oracle import check, ours
from flash_cases import MASKS, case
from oracle import results

SIZES = {"queries": 200, "keys": 800, "heads": (1, 1), "widths": (8, 8)}  # three blocks by four tiles


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values(mask, dtype):
    tensors, options = case(dtype, mask, **SIZES)
    check(tensors, threads=2, **options)


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min], ids=str)
@pytest.mark.parametrize("keys", [slice(0, 256), slice(256, 512), slice(304, None)], ids=str)
def test_hidden_keys_are_not_read(each_build, hidden, keys):
    """A kernel that multiplied them by a weight of 0 would give NaN."""
    tensors, _ = case(torch.float32, "none", **SIZES)
    tensors["attn_mask"] = torch.ones(200, 800, dtype=torch.bool) if hidden is False else torch.zeros(200, 800)
    tensors["attn_mask"][:, keys] = hidden
    expected, grad = results(ours, tensors)
    for name in ("keys", "value"):
        tensors[name].detach()[:, :, keys] = torch.nan
    torch.testing.assert_close(results(ours, tensors, grad)[0], expected, rtol=0, atol=0)
