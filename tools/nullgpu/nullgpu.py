"""Reads the null GPU's log."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    stream: int  # as `torch.cuda.Stream.cuda_stream`; 0 is the default stream
    event: int  # of a "record" or a "wait", and else 0
    device: int  # the current one


class _Raw(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("stream", ctypes.c_size_t),
        ("event", ctypes.c_size_t),
        ("device", ctypes.c_int),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """Loaded on first use, so that a process with no null GPU can import this module."""
    library = ctypes.CDLL("libcuda.so.1")
    library.nullgpu_entry.restype = ctypes.POINTER(_Raw)
    return library


def trace(call: Callable[[], object]) -> list[Entry]:
    """All that `call` asks of the GPU, in order, with each "record" of an event and each stream's "wait" for one."""
    _library().nullgpu_start()
    try:
        call()
    finally:
        count = _library().nullgpu_stop()
    raw = (_library().nullgpu_entry(ctypes.c_size_t(index)).contents for index in range(count))
    return [Entry(entry.name.decode(), entry.stream, entry.event, entry.device) for entry in raw]


def launches(call: Callable[[], object]) -> list[str]:
    """The names alone, without the events: kernels, library calls, "memcpy", "memset" and "sync"."""
    return [entry.name for entry in trace(call) if not entry.event]
