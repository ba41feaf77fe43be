"""What a LoRA branch asks of a GPU, beside stock PEFT's with no dropout."""

import gc
import importlib

import pytest
import torch
from lora_oracle import BF16, F32, operands, ours
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastdrop
from benchmarks.host import peak_bytes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_this_thread")]


@pytest.mark.parametrize(
    ("setting", "moved", "peak"), [("fp32 adapters", 0.55, 1), ("bf16 adapters", 0.555, 1.001), ("autocast", 0.55, 1)]
)
def test_bytes_launches_and_peak(setting, moved, peak):
    """With bf16 adapters PEFT saves its input itself, where ours writes a copy."""
    pytest.importorskip("peft")
    benchmark = importlib.import_module("benchmarks.lora")
    found = benchmark.counts(benchmark.branch(benchmark.SETTINGS[setting], 16, "cuda"), is_branch=True)
    assert found["bytes"] <= moved and found["launches"] <= 0.8 and found["peak"] <= peak, found


def llama_peak(adapter, p):
    """Of a training step of Llama-7B with adapters on every Linear, beyond its weights."""
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(), dtype=BF16)
        config = peft.LoraConfig(r=16, lora_dropout=p, target_modules="all-linear")
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=adapter is F32).train()
        tokens = torch.zeros(2, 1024, dtype=torch.int64)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert {parameter.dtype for parameter in trained} == {adapter}
    model = fastdrop.convert(model) if p else model

    def step():
        torch.autograd.grad(model(tokens, labels=tokens).loss, trained)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        step()
        gc.collect()  # garbage freed during the step would lower its peak
        return peak_bytes(step)


@pytest.mark.parametrize("adapter", [F32, BF16], ids=str)
def test_a_llama_peaks_near_peft_with_no_dropout(adapter):
    assert llama_peak(adapter, 0.1) <= 1.05 * llama_peak(adapter, 0)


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
