"""The checks of the Triton kernels, on those kernels as compiled."""

import pytest
import torch

from fastdrop.backends.proof import Verdict
from fastdrop.kernels import launch, tuning
from fastdrop.runtime.drop import Backend
from fastdrop.selfcheck import families
from fastdrop.selfcheck.families import ON_GPU

pytestmark = pytest.mark.torch_version
CPU, FASTEST = torch.device("cpu"), tuning.fastest


@pytest.fixture(autouse=True)
def _real_choice_of_tiles(_seeded, monkeypatch):
    monkeypatch.setattr(tuning, "fastest", FASTEST)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name, family in ON_GPU.items() if family.backend is Backend.TRITON])
def test_right_kernels_pass(name):
    assert ON_GPU[name].check(CPU, torch.bfloat16) == Verdict(None)


@pytest.mark.slow
def test_a_fault_in_only_the_last_tile_of_backward_fails(monkeypatch):
    right, tiles = launch.launch, []

    def wrong(function, grid, *arguments, **named):
        if function.fn.__name__ == "both_gradients_kernel":
            tiles.append(tuning.pinned)
            named["threshold"] += 2**40 * (tuning.pinned == tuning.MOST_CANDIDATES - 1)
        right(function, grid, *arguments, **named)

    monkeypatch.setattr(launch, "launch", wrong)
    monkeypatch.setattr(families, "ROWS", 67)
    monkeypatch.setattr(families, "COLUMNS", 80)
    fault = ON_GPU["dropout-Linear"].check(CPU, torch.bfloat16).fault
    assert fault.endswith("is wrong in the gradient of x, the gradient of weight")
    assert set(tiles) == set(range(tuning.MOST_CANDIDATES)) and tuning.pinned is None
