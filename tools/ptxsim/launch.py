"""A stand-in for Triton's CUDA driver: Triton specialises and compiles as usual, and the launch comes here."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tools.ptxsim import arithmetic, transfers, warpgroup  # noqa: F401  (they define the instructions)
from tools.ptxsim.formats import encode
from tools.ptxsim.machine import Block, Definition, look_up
from tools.ptxsim.memory import Memory
from tools.ptxsim.parse import Kernel, parse

_SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # an A100's and an H100's
_FLOATS = {"fp16": "f16", "bf16": "bf16", "fp32": "f32", "fp64": "f64"}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    ptx: str


@cache
def _load(ptx: str) -> tuple[Kernel, list[Definition]]:
    kernel = parse(ptx)
    return kernel, [look_up(instruction) for instruction in kernel.instructions]


def _pointer(tensor: Any, memory: Memory, slots: dict[int, int]) -> int:
    """Maps the tensor's whole storage, at an address that is aligned as its real one is."""
    tensor = tensor if isinstance(tensor, torch.Tensor) else tensor.base  # triton.reinterpret wraps a tensor
    if not tensor.is_cpu:
        raise ValueError(f"the simulator takes CPU tensors, not one on {tensor.device}")
    storage = tensor.untyped_storage()
    data, start = torch.empty(0, dtype=torch.uint8).set_(storage).numpy(), storage.data_ptr()
    return memory.map(data, slots.setdefault(start, len(slots) + 1), start % 4096) + tensor.data_ptr() - start


def _parameters(types: Any, values: Any, memory: Memory, slots: dict[int, int]) -> Iterator[int]:
    for type, value in zip(types, values, strict=True):
        if isinstance(type, tuple):
            yield from _parameters(type, value, memory, slots)
        elif type.startswith("*"):
            yield _pointer(value, memory, slots)
        elif type in _FLOATS:
            yield int(encode(np.array([float(value)]), _FLOATS[type])[0])
        elif type != "constexpr":
            yield int(value)


class _Driver:
    def __init__(self, arch: int = 80) -> None:
        self.arch = arch
        self.launches: list[Launch] = []
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        """The key of Triton's in-memory caches, which neither a real GPU nor the other architecture may share."""
        return "ptxsim" if self.arch == 80 else f"ptxsim sm_{self.arch}"

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": _SHARED_BYTES[self.arch]}

    def get_benchmarker(self) -> Any:
        return lambda call, quantiles, **_: [0.0] * len(quantiles)  # all tie, so triton.autotune takes the first

    def load_binary(self, *_: Any) -> tuple[None, None, int, int, int]:
        return None, None, 0, 0, 1024  # no module, so that Triton has none to unload

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        path = get_cache_manager(metadata.hash).get_file(f"{metadata.name[:150]}.ptx")
        return partial(_launch, Path(path).read_text(), source, metadata)


def _launch(ptx: str, source: Any, metadata: Any, x: int, y: int, z: int, *rest: Any) -> None:
    """`rest` is a stream, a function, two kinds of metadata, two hooks, and then the kernel's arguments."""
    (kernel, definitions), memory, threads = _load(ptx), Memory("global"), 32 * metadata.num_warps
    triton.runtime.driver.active.launches.append(Launch(kernel.name, (x, y, z), ptx))
    scratch = [0, 0]  # Triton appends two pointers that only TMA and profiling use
    with np.errstate(all="ignore"):
        values = [*_parameters(source.signature.values(), rest[6:], memory, {}), *scratch]
        names = dict(zip(kernel.parameters, values, strict=True))
        names |= {"%ntid.x": threads, "%nctaid.x": x, "%nctaid.y": y, "%nctaid.z": z}
        for index in itertools.product(range(z), range(y), range(x)):
            names |= zip(("%ctaid.z", "%ctaid.y", "%ctaid.x"), index, strict=True)
            Block(kernel, threads, metadata.shared, memory, names).run(definitions)


@contextmanager
def simulate(arch: int = 80) -> Iterator[list[Launch]]:
    """Runs every Triton launch in this process on the simulator. Yields the list of them, which grows."""
    if arch not in _SHARED_BYTES:
        raise ValueError(f"arch must be 80 or 90, not {arch!r}")
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET skips the compiler, so there would be no PTX to run")
    drivers, stand_in = triton.runtime.driver, _Driver(arch)
    previous = drivers._active  # `active` would look for a GPU
    drivers.set_active(stand_in)
    try:
        yield stand_in.launches
    finally:
        drivers.set_active(previous)
