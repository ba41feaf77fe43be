"""Forward plus backward of whole models: stock, under `enable`, with `convert` too, and with no dropout at all.

python -m benchmarks.whole [--device cuda] [--only REGEX] [--rounds N] [--csv FILE]

On a CPU: 2 layers in float32, time and the bytes kept for backward. On a GPU: 12 layers in bfloat16, wall time and peak
memory. Each figure is followed by its ratio to the model with no dropout. `--rounds 0` times nothing.
"""

import copy
import gc
import importlib.util
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastdrop
from benchmarks import measure, models
from benchmarks.host import peak_bytes
from benchmarks.measure import append_csv, option_parser

LENGTHS = (128, 512, 1024)
BASELINE = "no dropout"


class Size(NamedTuple):
    layers: int  # an encoder and a decoder get half each
    tokens: int  # in a batch, unless one sequence is longer
    dtype: torch.dtype
    memory: str  # what is counted


SIZES = {"cpu": Size(2, 256, torch.float32, "kept"), "cuda": Size(12, 16384, torch.bfloat16, "peak")}


class Variant(NamedTuple):
    switch: Callable[[], None]  # `enable` or `disable`
    forward: Callable[[], Tensor]
    parameters: list[Tensor]

    def step(self) -> object:
        return torch.autograd.grad(self.forward(), self.parameters, allow_unused=True)


def _without_cudnn(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Torch 2.11 gives cuDNN's attention any rate, and later versions only sixteenths. This makes them alike."""

    def run() -> Tensor:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return forward()

    return run


def variants(name: str, tokens: int, batch: int, device: str) -> dict[str, Variant]:
    """The four share their parameters and their inputs."""
    with torch.device(device):
        model, make_inputs, loss = models.FAMILIES[name].build(tokens, batch, SIZES[device].layers)
    model.to(device, SIZES[device].dtype)
    inputs, parameters = make_inputs(device, SIZES[device].dtype), list(model.parameters())

    def variant(switch: Callable[[], None], change: Callable[[nn.Module], nn.Module] = lambda model: model) -> Variant:
        twin = change(copy.deepcopy(model, {id(parameter): parameter for parameter in parameters}))
        forward: Callable[[], Tensor] = partial(loss, twin, inputs)
        if name.startswith("padded") and change is not models.remove_dropout:
            forward = _without_cudnn(forward)
        return Variant(switch, forward, [p for p in parameters if p.requires_grad])

    plain = variant(fastdrop.disable, models.remove_dropout)
    if device == "cpu":
        fastdrop.disable()
        with torch.no_grad():
            if plain.forward() != plain.forward():
                raise RuntimeError(f"{name} has a dropout that remove_dropout does not find")
    return {
        "stock": variant(fastdrop.disable),
        "enable": variant(fastdrop.enable),
        "enable+convert": variant(fastdrop.enable, fastdrop.convert),
        BASELINE: plain,
    }


def _bytes(variant: Variant, device: str) -> int:
    variant.switch()
    if device == "cpu":
        return measure.kept_bytes(variant.forward, variant.parameters)
    variant.step()  # tiles are tuned and workspaces made at the first call
    gc.collect()  # garbage freed during the step would lower its peak
    return peak_bytes(variant.step)


def _times(contenders: dict[str, Variant], device: str, rounds: int) -> dict[str, list[float]]:
    """Seconds of each step after the first. As in measure.interleaved the turns are shuffled, but each is one step."""
    wait, shuffler = torch.get_device_module(device).synchronize, random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(contenders), len(contenders)):
            contenders[name].switch()
            wait()
            start = time.perf_counter()
            contenders[name].step()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[1:] for name, seconds in times.items()}


def compare(name: str, tokens: int, device: str, rounds: int) -> list[dict[str, object]]:
    """A row for each variant. Its `time` is the median over rounds of its ratio to the baseline."""
    batch, rows = max(1, SIZES[device].tokens // tokens), []
    contenders = variants(name, tokens, batch, device)
    held = {label: _bytes(variant, device) for label, variant in contenders.items()}
    times = _times(contenders, device, rounds) if rounds else {}
    for label, count in held.items():
        row = {"model": name, "device": device, "batch": batch, "tokens": tokens, "variant": label}
        row |= {"ms": "", "time": "", "counted": SIZES[device].memory, "MiB": round(count / 2**20, 1)}
        if times:
            ratios = [ours / base for ours, base in zip(times[label], times[BASELINE], strict=True)]
            row |= {"ms": round(statistics.median(times[label]) * 1e3, 1), "time": round(statistics.median(ratios), 3)}
        rows.append(row | {"memory": round(count / held[BASELINE], 3)})
    return rows


def _line(rows: list[dict[str, object]]) -> str:
    timed = "{ms:>6.0f} ms {time:.2f}x " if rows[0]["ms"] != "" else ""
    cells = [("{variant} " + timed + "{MiB:>6.0f} MiB {memory:.3f}x").format(**row) for row in rows]
    return " | ".join(["{model:<14} {batch:>3}x{tokens:<4}".format(**rows[0]), *cells])


def main() -> None:
    options = option_parser(__doc__, "cpu", 6).parse_args()
    if importlib.util.find_spec("nullgpu"):  # it has no plans for cuDNN's attention
        torch.backends.cuda.enable_cudnn_sdp(False)
    for name, family in models.FAMILIES.items():
        for tokens in LENGTHS:
            if tokens > family.longest or not re.search(options.only, f"{name} {tokens}"):
                continue
            try:
                rows = compare(name, tokens, options.device, options.rounds)
            except ModuleNotFoundError as error:
                print(f"{name} is skipped: it needs {error.name}")
                break
            print(_line(rows), flush=True)
            append_csv(options.csv, rows)


if __name__ == "__main__":
    main()
