"""What `compare` sees of a GPU's kernels and memory."""

import pytest
import torch
from torch import nn

import fastdrop
from fastdrop import comparison


@pytest.mark.torch_version
@pytest.mark.usefixtures("without_cudnn_attention", "on_this_thread")
@pytest.mark.parametrize(
    ("is_padded", "stock", "ours"),
    [
        (False, "torch: flash attention", "torch: flash attention"),
        (True, "torch: memory-efficient attention", "fastdrop Triton: attention"),
    ],
)
def test_an_encoder_layer(monkeypatch, is_padded, stock, ours):
    monkeypatch.setattr(comparison, "TURN_SECONDS", 0)
    model = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, device="cuda", dtype=torch.bfloat16)
    x = torch.empty(8, 128, 768, device="cuda", dtype=torch.bfloat16)
    mask = torch.zeros(8, 128, device="cuda", dtype=torch.bool) if is_padded else None

    def step(model):
        model(x, src_key_padding_mask=mask).sum().backward()

    first = fastdrop.compare(model, step, rounds=2)
    kernels = {name: [call.kernel for call in result.calls] for name, result in first.results.items()}
    assert kernels["stock"] == [stock, *["torch: native_dropout"] * 3] and kernels["no dropout"] == []
    assert kernels["fastdrop"][:2] == [ours, "fastdrop Triton: dropout + add + LayerNorm"]
    peaks = {name: result.memory for name, result in first.results.items()}
    assert 2 * sum(p.nbytes for p in model.parameters()) < peaks["fastdrop"] < peaks["stock"]
    assert "peak GPU memory" in first

    step(model)  # the gradients that it sets aside do not count
    assert fastdrop.compare(model, step, rounds=2).results["stock"].memory == pytest.approx(peaks["stock"], rel=0.02)


def test_offloaded_parameters(monkeypatch):
    monkeypatch.setattr(comparison, "TURN_SECONDS", 0)

    def step(model):
        nn.functional.dropout(torch.empty(512, 64, device="cuda") @ model.weight.cuda()).sum().backward()

    assert fastdrop.compare(nn.Linear(64, 64), step, rounds=2).count("peak GPU memory") == 1
