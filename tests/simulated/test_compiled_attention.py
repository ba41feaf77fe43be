"""The 16-bit values of the attention kernels as compiled. A case takes seconds, so most wait for --exhaustive."""

import pytest
import torch
from flash_cases import MASKS, SHAPES, check_case
from test_recorded_launches import record  # noqa: F401

from tools import ptxsim

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
BF16, F16 = torch.bfloat16, torch.float16
SMALL = {"batch": 1, "heads": (1, 1)}


def cases():
    """Each mask and each shape, on either chip and in either dtype by turns."""
    masks, shapes = list(MASKS), list(SHAPES)
    pairs = [(mask, shapes[i % len(shapes)]) for i, mask in enumerate(masks)]
    pairs += [(mask, shape) for mask in ("causal", "learned_and_padded") for shape in shapes]
    return [
        pytest.param(arch, (BF16, F16)[(i + arch // 10) % 2], *pair, marks=exhaustive)
        for i, pair in enumerate(pairs)
        for arch in (80, 90)
    ]


@pytest.mark.parametrize(
    ("arch", "dtype", "mask", "shape"),
    [
        pytest.param(90, BF16, "hidden_rows", "usual", marks=slow),
        pytest.param(80, F16, "causal", "usual", marks=slow),
        *cases(),
    ],
    ids=str,
)
def test_values(arch, dtype, mask, shape):
    with ptxsim.simulate(arch=arch) as launched:
        check_case("cpu", dtype, mask, **SMALL | SHAPES[shape])
    assert {"attention_kernel", "attention_query_kernel", "attention_keys_kernel"} <= {each.name for each in launched}


@slow
def test_a_recorded_plan(record):  # noqa: F811
    """Its operands are tuples, which a recorded launch must take apart as Triton does."""
    driver = record()
    check_case("cpu", BF16, "hidden_rows", batch=2, heads=(2, 1), queries=20, keys=70)
    assert len(driver.launched) == 4
