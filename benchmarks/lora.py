"""A LoRA branch with dropout, forward plus backward, over stock PEFT's with none.

A branch's figure is its layer's less that of the base layer alone. Peak memory is the layer's. Bytes are a count of
each launch's operands and results. The fields that end in p0 are for fastdrop with no dropout.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastdrop
from benchmarks import measure
from benchmarks.records import Cases, Row

P = 0.1


class Setting(NamedTuple):
    base: torch.dtype
    adapter: torch.dtype
    autocast: bool = False


SETTINGS = {
    "fp32 adapters": Setting(torch.bfloat16, torch.float32),  # PEFT's default
    "bf16 adapters": Setting(torch.bfloat16, torch.bfloat16),
    "autocast": Setting(torch.float32, torch.float32, True),
    "fp32": Setting(torch.float32, torch.float32),
}


def _adapted(model: nn.Module, setting: Setting, rank: int, p: float) -> nn.Module:
    """A copy with adapters that shares the model's parameters."""
    from peft import LoraConfig, inject_adapter_in_model

    twin = measure.twin(model)
    targets = [name for name, module in twin.named_modules() if isinstance(module, nn.Linear)]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=p, target_modules=targets), twin)
    for name, module in twin.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            module.to(setting.adapter)
    return twin.train()


def contenders(model: nn.Module, setting: Setting, rank: int, x: Tensor, compiled: bool, **others: Any) -> dict:
    model = model.to(setting.base).requires_grad_(False)
    models = {"base": model, "ours": fastdrop.convert(_adapted(model, setting, rank, P))}
    models["ours_p0"] = fastdrop.convert(_adapted(model, setting, rank, 0))
    models |= {"stock": _adapted(model, setting, rank, 0), "dropout": _adapted(model, setting, rank, P)}
    if compiled:
        torch.compiler.reset()
        models["compiled"] = torch.compile(_adapted(model, setting, rank, P))
    x = x.to(setting.base).requires_grad_()
    # Adapters share a copy only of an input that has a history, as an activation does.
    return {
        name: measure.step_of(partial(model, **others), [x.clone()], list(model.parameters()), setting.autocast)
        for name, model in models.items()
    }


def branch(setting: Setting, rank: int, device: str, compiled: bool = False) -> dict[str, measure.Call]:
    """On a CPU the base layer is small, or the noise in its time would hide the branch's."""
    tokens, width = (4096, 4096) if device == "cuda" else (4096, 512)
    with torch.device(device):
        layer = nn.Sequential(nn.Linear(width, width, bias=False))
        return contenders(layer, setting, rank, torch.randn(4, tokens // 4, width), compiled)


def llama_layer(setting: Setting, rank: int, device: str, compiled: bool = False) -> dict[str, measure.Call]:
    """One of Llama-7B's 32, with adapters on its seven Linears."""
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    config, (batch, length) = LlamaConfig(attn_implementation="sdpa"), (4, 1024) if device == "cuda" else (1, 128)
    with torch.device(device):
        x = torch.randn(batch, length, config.hidden_size)
        angles = llama.LlamaRotaryEmbedding(config)(x.to(setting.base), torch.arange(length)[None])
        return contenders(llama.LlamaDecoderLayer(config, 0), setting, rank, x, compiled, position_embeddings=angles)


def _ratio(figures: dict[str, Any], name: str, is_branch: bool) -> float | str:
    if name not in figures:
        return ""
    base = figures["base"] if is_branch else 0
    return round((figures[name] - base) / (figures["stock"] - base), 3)


def counts(steps: dict[str, measure.Call], is_branch: bool) -> dict[str, Any]:
    from benchmarks.traffic import bytes_moved  # it needs Triton

    steps = {name: steps[name] for name in ("base", "ours", "ours_p0", "stock")}
    for step in steps.values():
        step()
    meters = {"launches": measure.launches, "peak": measure.peak_bytes, "bytes": bytes_moved}
    figures = {field: {name: meter(step) for name, step in steps.items()} for field, meter in meters.items()}
    return {
        field + suffix: _ratio(found, "ours" + suffix, is_branch and field != "peak")
        for suffix in ("", "_p0")
        for field, found in figures.items()
    }


def rows(make: Callable[..., dict[str, measure.Call]], setting: str, rank: int, device: str, rounds: int) -> list[Row]:
    on_gpu, is_branch = device == "cuda", make is branch
    # Compiling takes longer than timing, so only one rank is compiled, and on a CPU only one case.
    compiled = rounds > 0 and rank == 16 and (on_gpu or (is_branch and setting == "fp32 adapters"))
    steps, row = make(SETTINGS[setting], rank, device, compiled), {}
    if rounds:
        times = measure.interleaved(steps, device, rounds if on_gpu or is_branch else min(rounds, 3))
        row["stock_us"] = round(times["stock"] - times["base"] * is_branch)
        row |= {f"time_{who}": _ratio(times, who, is_branch) for who in ("ours", "ours_p0", "dropout", "compiled")}
    return [row | (counts(steps, is_branch) if on_gpu else {})]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, nargs="+", help="of a branch: by default 16, 64, 256, and 8 on a GPU")


def cases(options: argparse.Namespace) -> Cases:
    torch.autograd.set_multithreading_enabled(False)  # waking autograd's thread costs all alike, and adds noise
    on_gpu = options.device == "cuda"
    ranks = options.ranks or ([8, 16, 64, 256] if on_gpu else [16, 64, 256])
    settings = [name for name in SETTINGS if name != "fp32" or not on_gpu]
    found = [(branch, name, rank) for name in settings for rank in ranks]
    found += [(llama_layer, name, 16) for name in (settings if on_gpu else settings[:1])]
    kinds = {branch: "branch", llama_layer: "Llama-7B layer"}
    return {
        f"{kinds[make]}, {name}, rank {rank}": partial(rows, make, name, rank, options.device, options.rounds)
        for make, name, rank in found
    }
