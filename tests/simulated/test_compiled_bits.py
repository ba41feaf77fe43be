"""The mask that a compiled graph keeps as bits."""

import pytest
import torch

import fastdrop
from fastdrop.ops import fusable

pytestmark = pytest.mark.torch_version


@pytest.mark.parametrize(
    ("shape", "order", "shared_dims", "p"),
    [
        ((3, 43, 65), (0, 1, 2), (), 0.3),
        ((2, 64, 64), (2, 0, 1), (), 0.9),
        ((5, 7, 3), (1, 2, 0), (2,), 0.5),
        ((), (), (), 0.5),
        ((70,), (0,), (), 1.0),
        ((70,), (0,), (), 1e-10),
    ],
)
def test_bits_hold_the_mask(simulator, shape, order, shared_dims, p):
    x, key = torch.empty_permuted(shape, order), torch.tensor([-0x123456789ABCDEF])
    keep = fusable.keep_from_bits(x, key, p, shared_dims, order)
    assert [launch.name for launch in simulator] == ["bits_kernel"]
    assert torch.equal(keep.expand(shape), fastdrop.keep_mask(x, p, key, shared_dims=shared_dims).expand(shape))
