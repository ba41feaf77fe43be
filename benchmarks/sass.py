"""Reads machine code with the cuobjdump that ships in Triton."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton


class Code(NamedTuple):
    registers: int
    spilled_bytes: int
    opcodes: list[str]
    loop: list[str]  # the opcodes of the longest loop, if there is one


def _dump(option: str, binary: Path, arch: int) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, option, str(binary)]
    if binary.suffix != ".cubin":
        command += ["-arch", f"sm_{arch}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read(binary: Path, arch: int) -> dict[str, Code]:
    """Each kernel in a cubin or a shared library, by mangled name."""
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", _dump("-res-usage", binary, arch))
    bodies = dict(text.split(maxsplit=1) for text in _dump("-sass", binary, arch).split("Function : ")[1:])
    kernels = {}
    for name, registers, stack in usage:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);", bodies[name])
        code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines if opcode != "NOP"]
        jumps = [(int(operands.split()[-1], 16), at) for at, opcode, operands in code if opcode.startswith("BRA")]
        start, end = max(jumps, key=lambda jump: jump[1] - jump[0])
        loop = [opcode for at, opcode, _ in code if start <= at <= end and start < end]
        kernels[name] = Code(int(registers), int(stack), [opcode for _, opcode, _ in code], loop)
    return kernels
