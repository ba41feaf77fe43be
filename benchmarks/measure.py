"""Times training steps against each other, counts what they keep for backward, and writes the results down."""

import argparse
import csv
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

Call = Callable[[], object]


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def kept_bytes(forward: Call, parameters: Iterable[Tensor]) -> int:
    """The bytes of all storages, other than parameters, that autograd holds on to after `forward`."""
    saved = {}

    def pack(tensor: Tensor) -> Tensor:
        saved[_storage_address(tensor)] = kept = tensor.detach()  # held, so that no other tensor gets its address
        return kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    own = set(map(_storage_address, parameters))
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in own)


def _seconds(call: Call, repeats: int, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def interleaved(calls: dict[str, Call], device: str, rounds: int) -> dict[str, float]:
    """Each call's median microseconds. They take turns in shuffled order, so drift and warm caches hit all alike."""
    repeats = {}
    for name, call in calls.items():
        _seconds(call, 2, device)
        repeats[name] = max(2, round(0.01 / _seconds(call, 2, device)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            calls[name]()
            samples[name].append(_seconds(calls[name], repeats[name], device))
    return {name: statistics.median(times) * 1e6 for name, times in samples.items()}


def captured(call: Call) -> Call:
    """The call as a CUDA graph, whose replay costs the GPU's time and none of the host's."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    return graph.replay


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def option_parser(description: str | None, device: str | None, rounds: int | None) -> argparse.ArgumentParser:
    """The options of every timing script, with these defaults. No device stands for a GPU if there is one."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    parser.add_argument("--rounds", type=int, default=rounds, help="timed turns for each contender")
    parser.add_argument("--csv", type=Path, help="a file for the results")
    return parser


def append_csv(path: Path | None, rows: list[dict[str, object]]) -> None:
    if path:
        with path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            if file.tell() == 0:
                writer.writeheader()
            writer.writerows(rows)
