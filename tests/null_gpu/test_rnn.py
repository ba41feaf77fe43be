"""Setting torch's generator makes cuDNN's RNNs wait for the GPU and seed their dropout again. Drawing a key may not."""

import pytest
import torch
from conftest import without_runtime
from torch import nn

import fastdrop
from tools.nullgpu import nullgpu

pytestmark = pytest.mark.torch_version


@pytest.mark.parametrize("in_python", [False, True])
def test_an_lstm_beside_it_neither_waits_nor_reseeds(monkeypatch, in_python):
    if in_python:
        without_runtime(monkeypatch)
    lstm, x = nn.LSTM(16, 16, 2, dropout=0.3, device="cuda"), torch.empty(8, 4, 16, device="cuda")
    generator, launches = torch.cuda.default_generators[0], nullgpu.launches

    def log_after(between):
        lstm(x)
        assert "sync" not in launches(lambda: between(x))
        return launches(lambda: lstm(x))

    stock, reseeded = log_after(nn.Dropout()), log_after(lambda _: generator.set_offset(generator.get_offset()))
    assert "sync" in reseeded and "sync" not in stock
    assert [log_after(fastdrop.Dropout()) for _ in range(3)] == [stock] * 3
