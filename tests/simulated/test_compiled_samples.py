"""The kernels that move samples, as compiled. Their twin for a GPU is ops/test_drop_path.py."""

import pytest
import torch
from drop_path_oracle import assert_scales
from test_compiled_values import names

pytestmark = pytest.mark.torch_version


@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [
        pytest.param((3, 350, 96), (torch.float32, torch.bfloat16, torch.float32), marks=pytest.mark.slow),
        ((7, 3, 13), (torch.bfloat16, torch.bfloat16, torch.bfloat16)),
    ],
)
def test_with_a_layer_scale(simulator, shape, dtypes):
    assert_scales(shape, 2, dtypes)
    assert {"samples_kernel", "table_kernel", "sum_kernel"} <= set(names(simulator))
