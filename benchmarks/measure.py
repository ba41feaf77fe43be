"""Times training steps against each other, and counts their memory and launches."""

import copy
import gc
import importlib.metadata
import importlib.util
import random
import re
import statistics
import time
import tomllib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.records import ROOT, Row
from fastdrop.comparison._measuring import hardware, kept_bytes

Call = Callable[[], object]


def is_null_gpu() -> bool:
    return importlib.util.find_spec("nullgpu") is not None and torch.cuda.is_available()


def prepare(device: str | None, devices: tuple[str, ...]) -> str | None:
    """The device to measure on, if the subcommand takes one."""
    if devices and not device:
        device = devices[-1 if torch.cuda.is_available() else 0]
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no GPU. For counts and the host's time, run this under tools/nullgpu/run.")
    if device == "cuda" and is_null_gpu():
        torch.backends.cuda.enable_cudnn_sdp(False)  # it has no plans for cuDNN's attention
        torch.autograd.set_multithreading_enabled(False)  # waking autograd's thread only adds noise
    return device


def machine(device: str | None) -> tuple[str, Row]:
    """The stem of its file in benchmarks/results, and the fields that each saved row gets."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    versions = f"fastdrop {project['version']}, torch {torch.__version__.partition('+')[0]}"
    if device == "cpu":
        return "cpu", {"hardware": hardware(torch.device("cpu")), "versions": versions}
    triton = importlib.metadata.version("triton")
    name = "No GPU" if device is None else "Null GPU" if is_null_gpu() else torch.cuda.get_device_name()
    stem = re.sub(r"\W+", "-", name.lower().removeprefix("nvidia ")) if device else f"triton-{triton}"
    return stem, {"hardware": name, "versions": f"{versions}, Triton {triton}"}


def twin(model: nn.Module) -> nn.Module:
    """A copy that shares the model's parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def step_of(forward: Callable[..., Tensor], inputs: list[Tensor], parameters: list[Tensor], amp: bool = False) -> Call:
    """Forward plus backward, under bfloat16 autocast if `amp`."""
    if amp:
        forward = torch.autocast(inputs[0].device.type, torch.bfloat16)(forward)
    grad, leaves = torch.randn_like(forward(*inputs)), [t for t in inputs + parameters if t.requires_grad]
    return lambda: torch.autograd.grad(forward(*inputs), leaves, grad)


def peak_bytes(step: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def launches(step: Call) -> int:
    if is_null_gpu():
        return len(importlib.import_module("nullgpu").launches(step))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def seconds(call: Call, repeats: int, device: str, warm_up: Call = lambda: None) -> float:
    """Of one call. A lone CPU thread is timed by the process's clock, which leaves out other processes' turns."""
    clock = time.process_time if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    wait = torch.get_device_module(device).synchronize
    warm_up()
    wait()
    start = clock()
    for _ in range(repeats):
        call()
    wait()
    return (clock() - start) / repeats


def turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """They take turns in shuffled order, so that drift and warm caches hit all alike."""
    samples, shuffler = {name: [] for name in timers}, random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    return samples


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def interleaved(calls: dict[str, Call], device: str, rounds: int) -> dict[str, float]:
    """Each call's median microseconds, over turns of at least 10 ms."""
    timers = {}
    for name, call in calls.items():
        seconds(call, 2, device)
        timers[name] = partial(seconds, call, max(2, round(0.01 / seconds(call, 2, device))), device, call)
    return {name: statistics.median(times) * 1e6 for name, times in turns(timers, rounds).items()}


def captured(call: Call) -> Call:
    """The call as a CUDA graph, whose replay costs the GPU's time and none of the host's."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    return graph.replay


class Variant(NamedTuple):
    """One way to run a model."""

    forward: Callable[[], Tensor]
    leaves: list[Tensor]
    switch: Call = lambda: None  # `enable` or `disable`, called before each turn
    grad: Tensor | None = None

    def step(self) -> object:
        return torch.autograd.grad(self.forward(), self.leaves, self.grad, allow_unused=True)


def held_bytes(variant: Variant, device: str) -> int:
    """What a CPU keeps for backward, or a GPU's peak."""
    variant.switch()
    variant.step()  # the first call compiles, tunes tiles and makes workspaces
    gc.collect()  # garbage freed during the step would lower its peak
    parameters = [leaf for leaf in variant.leaves if isinstance(leaf, nn.Parameter)]
    return kept_bytes(variant.forward, parameters) if device == "cpu" else peak_bytes(variant.step)


def compare(variants: dict[str, Variant], baseline: str, device: str, rounds: int) -> dict[str, Row]:
    """A row for each variant. `time` and `memory` are ratios to the baseline's, and a turn is one step."""
    held, rows = {label: held_bytes(variant, device) for label, variant in variants.items()}, {}
    timers = {label: partial(seconds, each.step, 1, device, each.switch) for label, each in variants.items()}
    times = turns(timers, rounds)
    for label, variant in variants.items():
        rows[label] = row = {"variant": label, "ms": "", "time": "", "counted": "kept" if device == "cpu" else "peak"}
        row |= {"MiB": round(held[label] / 2**20, 1), "memory": round(held[label] / held[baseline], 3)}
        if rounds:
            row["ms"] = round(statistics.median(times[label]) * 1e3, 2)
            row["time"] = round(median_ratio(times[label], times[baseline]), 3)
        if device == "cuda" and is_null_gpu():
            variant.switch()
            row["launches"] = launches(variant.step)
    return rows
