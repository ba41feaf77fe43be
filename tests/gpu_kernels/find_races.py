"""Compiles kernels for sm_90 and prints, as JSON, what may race in each. test_race.py runs it."""

import argparse
import json
import re

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas

from benchmarks.kernel_report import compile_tiles, family_calls
from fastdrop.kernels import tile
from tools.wgmma_check import hazards

# A wgmma has its accumulators in braces, and then its left operand too if that is in registers.
READS_REGISTERS = r"wgmma\.mma_async[^;{]*\{[^}]*\},\s*\{"
ENDS_BLOCK = r"\bbra\b|^\$L__BB|\bret;"
WAITS_FOR_ALL = r"wgmma\.wait_group\.sync\.aligned\s+0;"


@triton.jit
def without_waiting(product):
    return product


def inspect(kernel):
    """`hazards` are in the machine code. With a product left running in the PTX, only luck keeps them out."""
    blocks = re.split(ENDS_BLOCK, kernel.asm["ptx"], flags=re.MULTILINE)
    return {
        "left_running": any(re.search(READS_REGISTERS, re.split(WAITS_FOR_ALL, block)[-1]) for block in blocks),
        "hazards": hazards(kernel.asm["cubin"])[:3],
    }


def products(family, dtype, other, activation, pattern):
    """Each distinct matrix kernel of the calls whose names match."""
    calls = family_calls(family, getattr(torch, dtype), [other], activation)
    return {
        kernel: f"{name}, {dtype}, {activation}: {kernel.name} {[named.get(f'BLOCK_{axis}') for axis in 'MCN']}"
        for name, call in calls.items()
        if re.search(pattern, name)
        for kernel, named in compile_tiles(90, dtype == "float32", call)
        if "BLOCK_N" in named or family == "attention"
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=json.loads, help="a list of the arguments of `products`")
    parser.add_argument("--racy", action="store_true", help="take the kernels' protection away")
    options = parser.parse_args()
    if options.racy:
        tile.wait_for = without_waiting
    names = {}
    for case in options.cases:
        found = products(*case)
        assert found, f"no kernel matches {case}"
        names |= found
    kernels = [{"name": name, **inspect(kernel)} for kernel, name in names.items()]
    print(json.dumps({"ptxas": [int(part) for part in get_ptxas(90).version.split(".")], "kernels": kernels}))


if __name__ == "__main__":
    main()
