"""Turns a Triton launch into a step of a plan, which hands the compiled kernel straight to the driver."""

import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

from fastdrop.runtime.extension import C
from fastdrop.runtime.recorder import issue

_KEY_WORDS = {"key_value": 0, "key_ptr": 1}  # as csrc/launch.h lays the words out


@cache
def _load(compiled: Any, device: int) -> tuple[int, int]:
    """The function, and the number of its parameters."""
    metadata = compiled.metadata
    scratch = metadata.global_scratch_size + metadata.profile_scratch_size
    assert metadata.num_ctas == 1 and not scratch, "only a plain launch can be recorded"
    assert compiled.src.signature.get("key_value", "i64") == "i64", "key_value must be annotated as tl.int64"
    header = re.search(r"\.entry[^(]*\(([^)]*)\)", compiled.asm["ptx"])
    assert header is not None
    return C.Module(compiled.asm["cubin"], device).function(metadata.name, metadata.shared), header[1].count(".param")


def _parameters(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The type and value of each parameter that an argument becomes."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _parameters(*pair)
    elif kind != "constexpr":
        yield kind, value


def record(function: Any, grid: int, arguments: dict[str, Any]) -> None:
    compiled = function.warmup(**arguments, grid=(grid,))
    flat = [
        (name, *pair) for name, kind in compiled.src.signature.items() for pair in _parameters(kind, arguments[name])
    ]
    operands = [value for name, kind, value in flat if kind[0] == "*" and name not in _KEY_WORDS]
    words, places, pointer = [0] * (2 + len(operands)), [], 2
    for name, kind, value in flat:
        if name in _KEY_WORDS:
            places.append(_KEY_WORDS[name])
        elif kind[0] == "*":
            places.append(pointer)
            pointer += 1
        else:  # a narrower parameter is read from the low bytes of its word
            places.append(len(words))
            words.append(struct.unpack("I", struct.pack("f", value))[0] if kind == "fp32" else value % 2**64)
    device, metadata = operands[0].device.index, compiled.metadata
    handle, count = _load(compiled, device)
    places += [len(words)] * (count - len(places))  # Triton appends pointers to scratch memory, which these do not use
    sizes = grid, 32 * metadata.num_warps, metadata.shared
    word_of = {name: place for (name, _, _), place in zip(flat, places, strict=False)}
    rate = word_of.get("threshold", -1), word_of.get("scale_bits", -1)
    launch = C.gpu_launch([*words, 0], len(operands), rate, places, device, handle, sizes)
    issue(launch, operands[0].recorder.key(), operands)
