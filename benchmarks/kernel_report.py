"""Compiles the GPU kernels with no GPU, through their real launchers, and reads their machine code."""

import argparse
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks import sass
from fastdrop import _C
from fastdrop._products import Linear
from fastdrop._spec import Drop
from fastdrop.kernels import launch, linear, stream, tuning

Row = dict[str, Any]
KEY = torch.zeros(1, dtype=torch.int64)


def _dense_calls(dtype: torch.dtype, other: int, activation: str | None) -> dict[str, Callable[[], object]]:
    """The six products around a [4096, 4096] dropped tensor."""
    site, thin, before, after = (
        torch.empty(shape, dtype=dtype) for shape in ((4096, 4096), (4096, other), (other, 4096), (4096, other))
    )
    head, saved = (Drop(0.1, activation, (), site.stride(), 1, "triton"), Linear(), KEY), site if activation else None
    arguments = {
        "dropout_product": (site, before, None),
        "dropout_product_grad_input": (thin, before, saved, site),
        "dropout_product_grad_weight": (thin, site, before),
        "product_dropout": (thin, after, site[0], saved, site, saved),
        "product_dropout_grad_input": (site, saved, thin, after),
        "product_dropout_grad_weight": (site, saved, thin, after, True),
    }
    return {
        f"linear {name} n={other}": lambda name=name, rest=rest: getattr(linear, name)(*head, *rest)
        for name, rest in arguments.items()
    }


def _calls(dtype: torch.dtype, others: list[int], activation: str | None) -> dict[str, Callable[[], object]]:
    x = torch.empty(2**20, dtype=dtype)
    drop = Drop(0.1, activation, (), (1,), 0, "triton")
    calls = {"stream": lambda: stream.stream(drop, KEY, x, None, None, None, x, None, dtype)}
    for other in others:
        calls |= _dense_calls(dtype, other, activation)
    return calls


def _row(code: sass.Code, opcodes: list[str], elements_per_thread: float | None, shared_bytes: int) -> Row:
    return {
        "registers": code.registers,
        "spilled_bytes": code.spilled_bytes,
        "shared_bytes": shared_bytes,
        "per_element": elements_per_thread and round(len(opcodes) / elements_per_thread, 1),
        "tensor_cores": any(re.match(r"(H|HG|UTCH)MMA", opcode) for opcode in code.opcodes),
        "wide_loads": any(re.match(r"LDG.*\.128", opcode) for opcode in code.opcodes),
    }


def triton_rows(arch: int, dtype: torch.dtype, others: list[int], activation: str | None, tf32: bool) -> Iterator[Row]:
    """A row for each tile that a launcher may pick. Instructions are the main loop's, where that holds the mask."""
    target = GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    rows: list[Row] = []

    def compile_only(function: Any, grid: int, *arguments: Any, **named: Any) -> None:
        compiled = function.warmup(*arguments, grid=(grid,), **named | ({"TF32": tf32} if "TF32" in named else {}))
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            (code,) = sass.read(Path(file.name), arch).values()
        tile = [value for name, value in named.items() if name.startswith("BLOCK")]
        masked = tile[0] * tile[1] if len(tile) > 1 else tile[0]
        opcodes = code.loop if "masked_input" in function.__name__ else code.opcodes
        elements = masked / 32 / compiled.metadata.num_warps
        rows.append({"tile": "x".join(map(str, tile)), **_row(code, opcodes, elements, compiled.metadata.shared)})

    def each_tile(key: object, candidates: list[tuning.Tile], run: Callable[..., Any], device: object) -> Any:
        return [run(tile) for tile in candidates][-1]

    with mock.patch.object(launch, "launch", compile_only), mock.patch.object(tuning, "tuned", each_tile):
        for name, call in _calls(dtype, others, activation).items():
            call()
            yield from ({"kernel": f"triton {name}", **row} for row in rows)
            rows.clear()


def cuda_rows(arch: int) -> Iterator[Row]:
    """The bf16 kernels. A general one holds every activation and mask, so its length says nothing of one call."""
    for name, code in sass.read(Path(_C.__file__), arch).items():
        if match := re.search(r"(Plain|General)ThreadI13__nv_bfloat16S\d*_(Lb1)?", name):
            plain = match[1] == "Plain"
            label = "plain" if plain else "general backward" if match[2] else "general forward"
            yield {"kernel": f"cuda {label}", "tile": "", **_row(code, code.opcodes, 32 if plain else None, 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32", "tf32"], default="bfloat16")
    parser.add_argument("--others", type=int, nargs="*", default=[16, 64, 1024], help="the products' third dimensions")
    parser.add_argument("--activation")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    tf32 = options.dtype == "tf32"
    dtype = torch.float32 if tf32 else getattr(torch, options.dtype)
    rows = list(cuda_rows(options.arch)) if hasattr(_C, "stream_cuda") else []
    rows += triton_rows(options.arch, dtype, options.others, options.activation, tf32)
    if options.json:
        print(json.dumps(rows))
        return
    for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
        print(f"{cells[0]:<52}" + "".join(f"{'' if cell is None else cell!s:>14}" for cell in cells[1:]))


if __name__ == "__main__":
    main()
