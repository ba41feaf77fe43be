"""The values that a user gets on a GPU: no forced backend, the sizes of real models, and timed tiles."""

import pytest
import torch
from conftest import GPU
from oracle import check
from workloads import CASES, LAYOUTS, inputs

pytestmark = [*GPU, pytest.mark.autotune]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_matches_oracle(name, layout, dtype):
    case = CASES[name]
    check(case.op, inputs(case, dtype, layout), 0.1, **case.options)
