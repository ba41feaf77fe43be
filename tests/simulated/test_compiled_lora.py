"""The 16-bit values of LoRA's kernels as compiled."""

import pytest
from conftest import without_runtime
from lora_oracle import BF16, F16, F32, check, operands
from test_recorded_launches import record  # noqa: F401

pytestmark = pytest.mark.torch_version
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
WIDE, BOTH = {"masked_input_kernel", "masked_output_kernel", "sum_kernel"}, {"both_gradients_kernel"}


@pytest.mark.parametrize(
    ("dtype", "adapter", "autocast", "rank", "extras", "p"),
    [
        pytest.param(BF16, F32, None, 16, "weight", 0.3, marks=slow),
        pytest.param(F16, F32, None, 16, "weight", 0.3, marks=slow),
        pytest.param(BF16, BF16, None, 16, "weight", 0.3, marks=slow),
        pytest.param(F16, F16, None, 4, "residual up_bias", 0.3, marks=exhaustive),
        pytest.param(F32, F32, BF16, 32, "weight bias", 0.3, marks=exhaustive),
        pytest.param(BF16, F32, None, 80, "residual", 0.3, marks=exhaustive),
    ],
    ids=str,
)
def test_values(simulator, dtype, adapter, autocast, rank, extras, p):
    check(operands("cpu", dtype, adapter, rank, extras, (70, 144), 144), p, autocast)
    once = {"up_gradients_kernel"} if rank <= 16 and "up_bias" not in extras else set()
    assert {launch.name for launch in simulator} == WIDE | once | (BOTH if rank <= 64 else set())


@exhaustive
def test_each_tile_with_a_split_adapter(simulator, each_tile):
    check(operands("cpu", BF16, F32, 32, "weight", (70, 80), 80))


@pytest.mark.parametrize(
    ("adapter", "rank"), [pytest.param(F32, 16, marks=slow), pytest.param(BF16, 32, marks=slow)], ids=str
)
def test_a_recorded_plan_adds_in_place(record, monkeypatch, adapter, rank):  # noqa: F811
    tensors, driver = operands("cpu", BF16, adapter, rank, "weight", (2, 17, 144), 144), record()
    check(tensors)
    without_runtime(monkeypatch)
    check(tensors)
    assert "both_gradients_kernel" in {launched[0] for launched in driver.launched}
