"""What converted blocks with stochastic depth ask of a GPU, beside the stock ones."""

import copy

import pytest
import torch
import vision_zoo
from torch import nn

import fastdrop
from benchmarks.host import peak_bytes
from tools.nullgpu import nullgpu

pytestmark = [pytest.mark.slow, pytest.mark.torch_version, pytest.mark.usefixtures("on_this_thread")]


def steps(model, x):
    """The converted model's, and the stock one's. Both have run once."""

    def step_of(model):
        def step():
            with (
                torch.autocast("cuda", torch.bfloat16),
                nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION),
            ):
                out = model(x)
            return torch.autograd.grad(out, [x, *model.parameters()], torch.ones_like(out))

        step()
        return step

    return step_of(fastdrop.convert(copy.deepcopy(model))), step_of(model)


@pytest.mark.parametrize(("batch", "p"), [(2, 0.02), (32, 0.45), (128, 0.45)])
@pytest.mark.parametrize("layer_scale", [None, 1.0])
def test_no_wait_and_no_more_launches_or_memory(batch, p, layer_scale):
    block = pytest.importorskip("timm.models.vision_transformer").Block
    with torch.device("cuda"):
        model = nn.Sequential(*[block(1024, 16, init_values=layer_scale, drop_path=p) for _ in range(8)])
        ours, stock = steps(model, torch.empty(batch, 197, 1024, requires_grad=True))
    launched, usual = map(nullgpu.launches, (ours, stock))
    assert "samples_kernel" in launched and not [name for name in launched if "ync" in name and "Async" not in name]
    assert len(launched) <= len(usual)
    assert peak_bytes(ours) <= (1 if p < 0.1 else 0.66) * peak_bytes(stock)


def test_dinov2_skips_in_every_supported_version():
    case = vision_zoo.build("dinov2", device="cuda", dtype=torch.float32)
    fastdrop.convert(case.model)
    launched = nullgpu.launches(lambda: case().sum().backward())
    assert launched.count("samples_kernel") == 4 * 4
