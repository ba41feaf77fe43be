"""Reads machine code with the cuobjdump that ships in Triton."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import triton


class Code(NamedTuple):
    registers: int
    spilled_bytes: int
    opcodes: list[str]
    loop: list[str]  # the opcodes of the longest loop, if there is one
    softmax_loop: list[str]  # those of the shortest one that takes exponentials


def _dump(option: str, binary: Path, arch: int, only: Sequence[str]) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, option, str(binary), *["-fun", ",".join(only)] * bool(only)]
    if binary.suffix != ".cubin":
        command += ["-arch", f"sm_{arch}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read(binary: Path, arch: int, only: Sequence[str] = ()) -> dict[str, Code]:
    """Each kernel in a cubin or a shared library, by mangled name."""
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", _dump("-res-usage", binary, arch, only))
    bodies = dict(text.split(maxsplit=1) for text in _dump("-sass", binary, arch, only).split("Function : ")[1:])
    kernels = {}
    for name, registers, stack in usage:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);", bodies[name])
        code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines if opcode != "NOP"]
        jumps = [(int(operands.split()[-1], 16), at) for at, opcode, operands in code if opcode.startswith("BRA")]
        loops = [[opcode for at, opcode, _ in code if start <= at <= end] for start, end in jumps if start < end]
        longest = max(loops, key=len, default=[])
        softmax = min((loop for loop in loops if "MUFU.EX2" in loop), key=len, default=[])
        kernels[name] = Code(int(registers), int(stack), [opcode for _, opcode, _ in code], longest, softmax)
    return kernels
