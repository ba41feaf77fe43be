"""The tile shapes that the GEMM and convolution kernels may use, and the choice among them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdrop.kernels.mask import SCATTERED
from fastdrop.runtime.library import NARROW
from fastdrop.runtime.private import keep_gpu_busy
from fastdrop.runtime.recorder import benchmark_fn

_SCATTERED = SCATTERED.value
Loaded = tuple[Tensor, Tensor | None, Tensor]  # what the loop reads: an operand, a saved tensor beside it, the other


def cdiv(a: int, b: int) -> int:
    """triton.cdiv costs microseconds when called from the host."""
    return -(-a // b)


class Tile(NamedTuple):
    """A [rows, columns] tile of the dropped tensor, and the extent of the matmul's third dimension."""

    rows: int
    columns: int
    other: int
    warps: int
    stages: int
    waves: int = 4  # the programs for each multiprocessor that a split sum aims at

    def constants(self) -> dict[str, Any]:
        blocks = {"BLOCK_M": self.rows, "BLOCK_C": self.columns, "BLOCK_N": self.other}
        return {**blocks, "num_warps": self.warps, "num_stages": self.stages}


# By where the mask is; "transposed" is a weight gradient, and "window" a convolution's own variant.
# A tile's `other` is cut to the matmul's third dimension.
_NARROW = {
    "input": (Tile(64, 64, 64, 4, 3), Tile(64, 128, 64, 4, 3), Tile(128, 64, 64, 8, 4, 2)),
    "transposed": (Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 3, 2), Tile(64, 64, 64, 4, 3)),
    "output": (Tile(64, 128, 64, 4, 1), Tile(64, 64, 64, 4, 1)),
    "both": (Tile(64, 64, 64, 4, 3, 3), Tile(64, 64, 64, 4, 3), Tile(64, 64, 64, 4, 4, 3)),
    "unmasked_both": (Tile(64, 128, 64, 4, 3, 2), Tile(64, 128, 64, 4, 3, 3)),
    "window_transposed": (Tile(64, 64, 64, 4, 3),),
    "window": (Tile(128, 64, 64, 4, 3), Tile(128, 128, 64, 8, 3)),
}
_WIDE = {
    "input": (Tile(128, 64, 128, 8, 3), Tile(64, 64, 128, 4, 2)),
    "transposed": (Tile(64, 128, 128, 8, 3), Tile(64, 64, 128, 4, 2)),
    "window_transposed": (Tile(64, 128, 128, 8, 3), Tile(64, 64, 64, 4, 3)),
    "output": (Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 3)),
    "window": (Tile(128, 128, 64, 8, 3), Tile(128, 64, 64, 4, 3)),
}
# For a 16-bit product with an operand that is fp32 in memory. These fit the smallest chip.
# Before sm_90 each warp holds all of a split operand, and at rank 64 the third candidates spill least.
_MIXED = {
    "input": (Tile(64, 64, 64, 4, 3), Tile(128, 64, 64, 8, 2, 2), Tile(128, 32, 64, 4, 3)),
    "transposed": (Tile(64, 64, 64, 4, 3), Tile(32, 128, 64, 8, 3, 2), Tile(32, 64, 64, 4, 3)),
    "output": (Tile(64, 128, 32, 4, 1), Tile(64, 64, 32, 4, 1)),
    "both": (Tile(64, 64, 64, 4, 2, 3), Tile(32, 64, 64, 4, 3), Tile(64, 32, 64, 4, 2, 3)),
    "unmasked_both": (Tile(64, 128, 64, 4, 2, 2),),
}


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int


@cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(2, 227 * 1024)  # the interpreter gets every tile
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def _shared_bytes(role: str, tile: Tile, has_saved: bool) -> int:
    """At most: each stage's 16-bit operands, and a masked one again on its way to the tensor cores."""
    masked = tile.rows * tile.columns
    if role in ("output", "window"):
        return 2 * tile.stages * tile.other * (tile.rows + tile.columns)
    if role.endswith("both"):
        return 2 * (tile.stages * (masked + tile.rows * tile.other) + 2 * masked + tile.other * tile.columns)
    partner = tile.other * (tile.columns if role == "input" else tile.rows)
    return 2 * (tile.stages * (masked * (1 + has_saved) + partner) + masked)


@cache
def tiles(role: str, other: int, slow: bool, has_saved: bool, chip: Chip, mixed: bool = False) -> tuple[Tile, ...]:
    """The candidates, best guess first. `other` is the matmul's third dimension."""
    width = max(16, triton.next_power_of_2(other))
    if slow:  # with a Philox call or a row of multiplies unrolled for each element, a large tile takes ages to compile
        rows = 16 if role.endswith("transposed") else 32  # a shorter fp32 chain rounds less
        return (Tile(rows, 32, width if role == "both" else min(width, 32), 4, 2),)
    table = _MIXED if mixed else _NARROW if width <= NARROW and role in _NARROW else _WIDE
    candidates = (tile._replace(other=min(tile.other, width)) for tile in table[role])
    return tuple(tile for tile in candidates if _shared_bytes(role, tile, has_saved) <= chip.shared_bytes)


def split(
    length: int, step: int, programs: int, tile: Tile, device: torch.device, shortest: int = 0
) -> tuple[int, int]:
    """(parts, length of each) for a sum whose few programs would leave most of the GPU idle.

    A part is under `shortest` only to give each multiprocessor a program.
    """
    steps, count = cdiv(length, step), chip(device).multiprocessors
    most = max(length // max(shortest, 1), count // programs)
    parts = max(1, min(tile.waves * count // programs, steps // 4, most))
    each = cdiv(steps, parts)
    return cdiv(steps, each), each * step


def tuned[Result](
    role: str, constants: dict[str, Any], sizes: tuple[int, int, int], loaded: Loaded, run: Callable[[Tile], Result]
) -> Result:
    """run(tile) with the best tile. `sizes` are the rows, the dropped tensor's columns and the third dimension."""
    (rows, columns, other), (first, saved, second) = sizes, loaded
    loads_fp32, grouping = first.itemsize > 2 or second.itemsize > 2, constants["GROUPING"]
    slow = grouping == _SCATTERED or (loads_fp32 and constants.get("WIDE", tl.float32) == tl.float32)
    candidates = tiles(role, other, slow, saved is not None, chip(first.device), loads_fp32)
    # A timing holds for any p, and for any number of rows within a factor of two.
    case = candidates, role, rows.bit_length(), columns, other, constants["ACTIVATION"], constants.get("TAPS_W")
    return fastest((*case, grouping), candidates, run, first)


_best: dict[Hashable, Tile] = {}
MOST_CANDIDATES = 3
pinned: int | None = None  # the candidate that a check of the kernels wants


def fastest[Result](case: Hashable, candidates: Sequence[Tile], run: Callable[[Tile], Result], like: Tensor) -> Result:
    """Times the candidates once for each case. `run` must not change its inputs."""
    if pinned is not None:
        return run(candidates[pinned % len(candidates)])
    # Timing waits for the GPU, which a capture forbids, and its outcome sets the order of the sums.
    if len(candidates) == 1 or not like.is_cuda or torch.are_deterministic_algorithms_enabled():
        return run(candidates[0])
    if (tile := _best.get(case)) is None:
        if torch.cuda.is_current_stream_capturing():
            return run(candidates[0])
        with torch.cuda.device(like.device):
            tile = _best[case] = min(candidates, key=lambda tile: _microseconds(benchmark_fn(like, lambda: run(tile))))
    return run(tile)


def _microseconds(call: Callable[[], object]) -> float:
    """The GPU is kept busy while the calls are queued, or this would time the host."""
    call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    keep_gpu_busy(5_000_000)
    start.record()
    for _ in range(4):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 250
