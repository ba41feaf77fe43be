"""A LoRA branch with dropout, forward plus backward, over stock PEFT's with none.

python -m benchmarks.lora --device cpu [--csv FILE]
python -m benchmarks.lora --device cuda [--csv FILE]    # on a GPU, or under ../shared/nullgpu/run

A branch's figure is its layer's less that of the base layer alone. Peak memory is the layer's. The null GPU runs no
kernel, so its times are the host's alone. Bytes are a count of each launch's operands and results, never a timing.
A case is named as "branch autocast", and --rounds 0 gives only the counts.
"""

import argparse
import copy
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

import fastdrop
from benchmarks.host import peak_bytes
from benchmarks.measure import append_csv, interleaved, option_parser
from benchmarks.traffic import bytes_moved

Step = Callable[[], object]
P = 0.1
IS_NULL = importlib.util.find_spec("nullgpu") is not None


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
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    targets = [name for name, module in twin.named_modules() if isinstance(module, nn.Linear)]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=p, target_modules=targets), twin)
    for name, module in twin.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            module.to(setting.adapter)
    return twin.train()


def _step(model: Any, setting: Setting, x: Tensor, **others: Any) -> Step:
    forward = torch.autocast(x.device.type, torch.bfloat16)(model) if setting.autocast else model
    leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    grad = torch.randn_like(forward(x, **others))
    return lambda: torch.autograd.grad(forward(x, **others), leaves, grad)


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
    return {name: _step(model, setting, x.clone(), **others) for name, model in models.items()}


def branch(setting: Setting, rank: int, device: str, compiled: bool = False) -> dict[str, Step]:
    """On a CPU the base layer is small, or the noise in its time would hide the branch's."""
    tokens, width = (4096, 4096) if device == "cuda" else (4096, 512)
    with torch.device(device):
        layer = nn.Sequential(nn.Linear(width, width, bias=False))
        return contenders(layer, setting, rank, torch.randn(4, tokens // 4, width), compiled)


def llama_layer(setting: Setting, rank: int, device: str, compiled: bool = False) -> dict[str, Step]:
    """One of Llama-7B's 32, with adapters on its seven Linears."""
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    config, (batch, length) = LlamaConfig(attn_implementation="sdpa"), (4, 1024) if device == "cuda" else (1, 128)
    with torch.device(device):
        x = torch.randn(batch, length, config.hidden_size)
        angles = llama.LlamaRotaryEmbedding(config)(x.to(setting.base), torch.arange(length)[None])
        return contenders(llama.LlamaDecoderLayer(config, 0), setting, rank, x, compiled, position_embeddings=angles)


def _launches(step: Step) -> int:
    if IS_NULL:
        return len(importlib.import_module("nullgpu").launches(step))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def _ratio(figures: dict[str, Any], name: str, is_branch: bool) -> float | str:
    if name not in figures:
        return ""
    base = figures["base"] if is_branch else 0
    return round((figures[name] - base) / (figures["stock"] - base), 3)


def counts(steps: dict[str, Step], is_branch: bool) -> dict[str, Any]:
    """Ours over stock PEFT's with no dropout. The fields that end in p0 are for ours with none."""
    steps = {name: steps[name] for name in ("base", "ours", "ours_p0", "stock")}
    for step in steps.values():
        step()
    meters = {"launches": _launches, "peak": peak_bytes, "bytes": bytes_moved}
    figures = {field: {name: meter(step) for name, step in steps.items()} for field, meter in meters.items()}
    return {
        field + suffix: _ratio(found, "ours" + suffix, is_branch and field != "peak")
        for suffix in ("", "_p0")
        for field, found in figures.items()
    }


def rows(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    on_gpu = options.device == "cuda"
    ranks = options.ranks or ([8, 16, 64, 256] if on_gpu else [16, 64, 256])
    settings = [name for name in SETTINGS if name != "fp32" or not on_gpu]
    cases = [(branch, name, rank) for name in settings for rank in ranks]
    cases += [(llama_layer, name, 16) for name in (settings if on_gpu else settings[:1])]
    machine = "null GPU" if IS_NULL and on_gpu else torch.cuda.get_device_name() if on_gpu else "CPU"
    for make, name, rank in cases:
        if not re.search(options.only, f"{make.__name__} {name}"):
            continue
        # Compiling takes longer than timing, so only one rank is compiled, and on a CPU only one case.
        compiled = options.rounds > 0 and rank == 16 and (on_gpu or (make, name, rank) == cases[0])
        steps, is_branch = make(SETTINGS[name], rank, options.device, compiled), make is branch
        rounds = options.rounds if on_gpu or is_branch else min(options.rounds, 3)
        times = interleaved(steps, options.device, rounds) if rounds else {}
        row = {"case": make.__name__, "setting": name, "rank": rank, "machine": machine}
        row["stock_us"] = round(times["stock"] - times["base"] * is_branch) if times else ""
        row |= {f"time_{who}": _ratio(times, who, is_branch) for who in ("ours", "ours_p0", "dropout", "compiled")}
        yield row | (counts(steps, is_branch) if on_gpu else {})


def main() -> None:
    parser = option_parser(__doc__, None, None)
    parser.add_argument("--ranks", type=int, nargs="*")
    options = parser.parse_args()
    options.rounds = {"cpu": 31, "cuda": 21}[options.device] if options.rounds is None else options.rounds
    torch.autograd.set_multithreading_enabled(False)  # waking autograd's thread costs all alike, and adds noise
    torch.backends.cuda.enable_cudnn_sdp(not IS_NULL)  # the null GPU has no plans for cuDNN's attention
    for index, row in enumerate(rows(options)):
        for cells in [row, row.values()][index > 0 :]:
            print(*(f"{cell:<13}" for cell in cells), flush=True)
        append_csv(options.csv, [row])


if __name__ == "__main__":
    main()
