"""Turns a Triton launch into a step of a plan, which hands the compiled kernel straight to the driver."""

import re
import struct
from collections.abc import Iterator
from functools import cache, reduce
from operator import getitem
from typing import Any, NamedTuple

from fastdrop.runtime.extension import C
from fastdrop.runtime.recorder import issue

_KEY_WORDS = {"key_value": 0, "key_ptr": 1}  # as csrc/launch.h lays the words out


class _Parameter(NamedTuple):
    """One of a compiled kernel's. An argument that is a tuple becomes several."""

    name: str
    path: tuple[int, ...]  # into the argument
    kind: str

    def value(self, arguments: dict[str, Any]) -> Any:
        return reduce(getitem, self.path, arguments[self.name]) if self.path else arguments[self.name]


class _Loaded(NamedTuple):
    """All of a launch that does not depend on the arguments' values."""

    function: int
    pointers: list[_Parameter]
    constants: list[_Parameter]
    places: list[int]  # the word at which each parameter starts
    rate: tuple[int, int]


def _parameters(name: str, kind: Any, path: tuple[int, ...] = ()) -> Iterator[_Parameter]:
    if isinstance(kind, tuple):
        for index, inner in enumerate(kind):
            yield from _parameters(name, inner, (*path, index))
    elif kind != "constexpr":
        yield _Parameter(name, path, kind)


@cache
def _load(compiled: Any, device: int) -> _Loaded:
    metadata, signature = compiled.metadata, compiled.src.signature
    scratch = metadata.global_scratch_size + metadata.profile_scratch_size
    assert metadata.num_ctas == 1 and not scratch, "only a plain launch can be recorded"
    assert signature.get("key_value", "i64") == "i64", "key_value must be annotated as tl.int64"
    parameters = [parameter for argument in signature.items() for parameter in _parameters(*argument)]
    others = [parameter for parameter in parameters if parameter.name not in _KEY_WORDS]
    pointers, constants = [p for p in others if p.kind[0] == "*"], [p for p in others if p.kind[0] != "*"]
    words = {parameter: word for word, parameter in enumerate(pointers + constants, len(_KEY_WORDS))}
    places = [words[p] if p in words else _KEY_WORDS[p.name] for p in parameters]
    # Triton appends pointers to scratch memory, which these kernels do not use. They get a last word of 0.
    header = re.search(r"\.entry[^(]*\(([^)]*)\)", compiled.asm["ptx"])
    assert header is not None
    places += [len(_KEY_WORDS) + len(words)] * (header[1].count(".param") - len(places))
    by_name = {parameter.name: word for parameter, word in words.items()}
    function = C.Module(compiled.asm["cubin"], device).function(metadata.name, metadata.shared)
    return _Loaded(function, pointers, constants, places, (by_name.get("threshold", -1), by_name.get("scale_bits", -1)))


def _word(kind: str, value: Any) -> int:
    """A narrower parameter is read from the low bytes of its word."""
    return struct.unpack("I", struct.pack("f", value))[0] if kind == "fp32" else value % 2**64


def record(function: Any, grid: int, first: Any, arguments: dict[str, Any]) -> None:
    """`first` is any of the arguments' Buffers."""
    compiled, device = function.warmup(**arguments, grid=(grid,)), first.device.index
    handle, pointers, constants, places, rate = _load(compiled, device)
    words = [0] * (len(_KEY_WORDS) + len(pointers)) + [_word(p.kind, p.value(arguments)) for p in constants] + [0]
    sizes = grid, 32 * compiled.metadata.num_warps, compiled.metadata.shared
    launch = C.gpu_launch(words, len(pointers), rate, places, device, handle, sizes)
    issue(launch, first.recorder.key(), [pointer.value(arguments) for pointer in pointers])
