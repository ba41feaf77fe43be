"""What a LoRA branch asks of a GPU, beside stock PEFT's with no dropout."""

import importlib

import pytest
import torch
from lora_oracle import BF16, F32, operands, ours

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("setting", ["fp32 adapters", "bf16 adapters", "autocast"])
def test_bytes_launches_and_peak(setting):
    pytest.importorskip("peft")
    benchmark = importlib.import_module("benchmarks.lora")
    found = benchmark.counts(benchmark.branch(benchmark.SETTINGS[setting], 16, "cuda"), is_branch=True)
    assert found["bytes"] <= 0.55 and found["launches"] <= 0.8 and found["peak"] <= 1, found


def test_a_new_length_compiles_nothing(monkeypatch):
    def step(length):
        tensors = operands("cuda", BF16, F32, 4, "weight", (length, 512), 512)
        ours(**tensors).backward(torch.empty_like(tensors["x"]))

    step(32)
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **named: compiled.append(named["repr"]))
    for length in (1, 7, 333, 4096, 40001):
        step(length)
    assert not compiled
