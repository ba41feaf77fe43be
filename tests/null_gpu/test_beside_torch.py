"""What the fused bias asks of a GPU."""

import pytest

from benchmarks import traffic
from benchmarks.contenders import set_up, training_step
from tools.nullgpu import nullgpu

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_this_thread")]


def launches(step):
    step()
    return nullgpu.launches(step)


@pytest.mark.parametrize("case", [traffic.CASES[0], traffic.CASES[4]], ids=str)
def test_the_fused_bias_moves_fewer_bytes_than_no_dropout(case):
    setup = set_up(case, "cuda")
    ours, stock, plain = (training_step(setup.steps[name], setup) for name in ("module", "eager", "no_dropout"))
    assert traffic.bytes_moved(ours) <= 0.97 * traffic.bytes_moved(plain)
    assert "bias_backward_kernel" in launches(ours) and len(launches(ours)) <= len(launches(stock))
