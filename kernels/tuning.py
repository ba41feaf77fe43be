"""The tile shapes that the product kernels may use, and the choice among them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import torch
import triton
import triton.testing

Result = TypeVar("Result")


def cdiv(a: int, b: int) -> int:
    """triton.cdiv costs microseconds when called from the host."""
    return -(-a // b)


class Tile(NamedTuple):
    """A [rows, columns] tile of the dropped tensor, and the extent of the product's third dimension."""

    rows: int
    columns: int
    other: int
    warps: int
    stages: int

    def constants(self) -> dict[str, int]:
        blocks = {"BLOCK_M": self.rows, "BLOCK_C": self.columns, "BLOCK_N": self.other}
        return {**blocks, "num_warps": self.warps, "num_stages": self.stages}


# For 16-bit operands, by where the mask is. Each fits the 99 KiB of shared memory that the smallest chips have.
_NARROW = {
    "input": ((64, 128, 4, 3), (64, 64, 4, 4), (128, 64, 4, 3)),
    "transposed": ((64, 128, 4, 3), (64, 64, 4, 4), (128, 64, 4, 3)),
    "output": ((64, 128, 4, 1), (64, 64, 4, 1), (128, 64, 4, 1)),
}
_WIDE = {
    "input": (Tile(128, 64, 128, 8, 3), Tile(64, 64, 128, 4, 3)),
    "transposed": (Tile(64, 128, 128, 8, 3), Tile(64, 64, 128, 4, 3)),
    "output": (Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 3)),
}


@cache
def tiles(role: str, other: int, itemsize: int) -> tuple[Tile, ...]:
    """The candidates, best guess first. `other` is the third dimension, and `itemsize` the widest operand's."""
    width = max(16, triton.next_power_of_2(other))
    if itemsize > 2:
        return (Tile(64, 64, min(width, 32 if role == "output" else 64), 4, 2),)
    if width > 64:
        return _WIDE[role]
    return tuple(Tile(rows, columns, width, warps, stages) for rows, columns, warps, stages in _NARROW[role])


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def split(length: int, step: int, tiles: int, device: torch.device) -> tuple[int, int]:
    """(parts, length of each) for a sum whose few output tiles would leave most of the GPU idle."""
    steps = cdiv(length, step)
    parts = max(1, min(4 * _multiprocessors(device) // tiles, steps // 4))
    each = cdiv(steps, parts)
    return cdiv(steps, each), each * step


_best: dict[Hashable, Tile] = {}


def tuned(key: Hashable, candidates: Sequence[Tile], run: Callable[[Tile], Result], device: torch.device) -> Result:
    """run(tile) with the fastest tile for this key, which is timed once. `run` must not change its inputs."""
    # Timing waits for the GPU, which a capture forbids, and its outcome sets the order of the sums.
    if len(candidates) == 1 or device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return run(candidates[0])
    if key not in _best:
        if torch.cuda.is_current_stream_capturing():
            return run(candidates[0])
        with torch.cuda.device(device):
            _best[key] = min(candidates, key=lambda tile: _time(lambda: run(tile)))
    return run(_best[key])


def _time(call: Callable[[], object]) -> float:
    return triton.testing.do_bench(call, warmup=1, rep=5, return_mode="median")
