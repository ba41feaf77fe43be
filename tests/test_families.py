"""The checks of the kernels pass right ones, and catch one wrong mask bit."""

from functools import partial

import pytest
import torch

from fastdrop import functional
from fastdrop.backends import reference
from fastdrop.backends.proof import Verdict
from fastdrop.runtime.drop import Backend
from fastdrop.selfcheck import verifying
from fastdrop.selfcheck.families import ON_CPU, ON_GPU

CPU = torch.device("cpu")
FAMILIES = ON_GPU | {f"CPU {name}": family for name, family in ON_CPU.items()}


@pytest.mark.slow
def test_right_kernels_stay_well_inside_the_tolerance(each_build, monkeypatch):
    excess = verifying.excess
    monkeypatch.setattr(verifying, "excess", lambda *arguments: 2 * excess(*arguments))
    assert {name: family.check(CPU) for name, family in ON_CPU.items()} == dict.fromkeys(ON_CPU, Verdict(None))


def is_shown(call):
    mask = call.keywords.get("attn_mask", torch.tensor(True))
    return mask.isfinite() if mask.is_floating_point() else mask


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("place", [0.3, 0.6, 0.999])
def test_one_wrong_bit_shows_in_each_pass(family, place, monkeypatch):
    """The CPU's kernels stand for the family's, in its coarsest dtype. The reference drops one element too many."""
    dtype = max(family.dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    call, *_ = family.calls(partial(verifying.operand, generator=torch.Generator().manual_seed(0), dtype=dtype))
    maker = "_keep_weights" if "query" in call.keywords else "keep"
    keep = getattr(reference, maker)

    def one_bit_off(*arguments):
        mask = keep(*arguments).clone()
        kept = (mask.tril() if call.keywords.get("is_causal") else mask & is_shown(call)).nonzero()
        mask[tuple(kept[int(place * len(kept))])] = False
        return mask

    def one_sample_off(*arguments, table=reference.sample_table):
        found = table(*arguments)
        found[2, found[2].nonzero()[int(place * found[2].sum())]] = 0
        return found

    monkeypatch.setattr(reference, maker, one_bit_off)
    monkeypatch.setattr(reference, "sample_table", one_sample_off)
    with pytest.raises(AssertionError, match=r"is wrong in the output, the gradient of (x|query)") as caught:
        verifying.verify(lambda new: [call], Backend.NATIVE, CPU, dtype)
    for name in ("weight", "down"):
        if name in call.keywords and call.keywords[name].requires_grad and "residual" not in call.keywords:
            assert f"the gradient of {name}" in str(caught.value)


def test_a_drawn_key_must_be_new_keys():
    def draws_twice(x, key):
        torch.rand(1)
        return functional.dropout(x, key=key)

    with pytest.raises(AssertionError, match=r"key=None\) is wrong"):
        verifying.verify(lambda new: [partial(draws_twice, x=new(64))], Backend.NATIVE, CPU, torch.float32)


def test_nan_fails():
    def spoiled(x, key):
        return functional.dropout(x, key=key) * (1 if x.dtype is torch.float64 else torch.nan)

    with pytest.raises(AssertionError, match="is wrong in the output"):
        verifying.verify(lambda new: [partial(spoiled, x=new(64))], Backend.NATIVE, CPU, torch.float32)
