"""Compiles the GPU kernels with no GPU, through their real launchers, and reads their machine code."""

import argparse
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks import sass
from fastdrop import _C, _fused_ops, _norm, _ops
from fastdrop._products import Conv, Linear
from fastdrop._spec import Drop
from fastdrop.kernels import launch, tuning

Row = dict[str, Any]
Calls = dict[str, Callable[[], object]]
KEY = torch.zeros(1, dtype=torch.int64)
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
FAMILIES = ("stream", "norm", "linear", "conv", "skip")


def _product_calls(method: str, dtype: torch.dtype, other: int, activation: str | None) -> Calls:
    """The products around a dropped tensor of 1024 features or channels."""
    pixels, taps = ((), ()) if method == "linear" else ((16, 16), (3, 3))
    batch, layout = (4096, {}) if method == "linear" else (16, {"memory_format": torch.channels_last})
    shapes = (batch, 1024, *pixels), (batch, other, *pixels), (other, 1024, *taps), (1024, other, *taps)
    site, thin, before, after = (torch.empty(shape, dtype=dtype, **layout) for shape in shapes)
    drop = Drop(0.1, activation, (2, 3) if method == "skip" else (), site.stride(), 1, "triton")
    geometry = (Linear() if method == "linear" else Conv((1, 1), (1, 1), (1, 1), 1)).geometry()
    saved = site if activation else None
    arguments = {
        "dropout_product": (site, before, None),
        "dropout_product_grad_input": (thin, site, before),
        "dropout_product_grad_weight": (thin, site, before),
    }
    if method != "skip":
        arguments |= {
            "product_dropout": (thin, after, site.new_empty(1024), saved if method == "linear" else None),
            "product_dropout_grad_input": (site, saved, thin, after),
            "product_dropout_grad_weight": (site, saved, thin, after, True),
        }
    if method == "linear" and other <= 64:
        arguments["dropout_product_grads"] = thin, site, before
    return {
        f"{method} {name} n={other}": partial(getattr(_fused_ops, name), drop, method, geometry, KEY, *rest)
        for name, rest in arguments.items()
    }


def _calls(family: str, dtype: torch.dtype, others: list[int], activation: str | None) -> Calls:
    x = torch.empty(1024, 1024, dtype=dtype)
    drop = Drop(0.1, activation, (), x.stride(), 0, "triton")
    if family == "stream":
        return {"stream": lambda: _ops.stream(drop, KEY, x, None, None, dtype)}
    if family == "norm":
        return {
            "norm": lambda: _norm.add_norm(drop, KEY, x, x, x[0], x[0], 1, 1e-5, dtype),
            "norm backward": lambda: _norm.add_norm_backward(drop, KEY, x, x, torch.empty(1024, 2), x[0], dtype),
        }
    return {name: call for n in others for name, call in _product_calls(family, dtype, n, activation).items()}


def _row(code: sass.Code, opcodes: list[str], elements_per_thread: float | None, shared_bytes: int) -> Row:
    return {
        "registers": code.registers,
        "spilled_bytes": code.spilled_bytes,
        "shared_bytes": shared_bytes,
        "per_element": elements_per_thread and round(len(opcodes) / elements_per_thread, 1),
        "tensor_cores": any(re.match(r"(H|HG|UTCH)MMA", opcode) for opcode in code.opcodes),
        "wide_loads": any(re.match(r"LDG.*\.128", opcode) for opcode in code.opcodes),
    }


def triton_rows(arch: int, tf32: bool, calls: Calls) -> Iterator[Row]:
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
        name, site = function.__name__, named.get("SITE", "")
        in_loop = name in ("masked_input_kernel", "both_gradients_kernel", "norm_backward_kernel") or site in (
            "source",
            "x",
            "grad",
        )
        # A convolution's unmasked loop is too long a part of its code for a count to say anything of the mask.
        elements = None if site in ("result", None) else math.prod(tile[:2]) / 32 / compiled.metadata.num_warps
        row = _row(code, code.loop if in_loop else code.opcodes, elements, compiled.metadata.shared)
        rows.append({"function": name.removesuffix("_kernel"), "tile": "x".join(map(str, tile)), **row})

    def each_tile(key: object, candidates: list[tuning.Tile], run: Callable[..., Any], device: object) -> Any:
        return [run(tile) for tile in candidates][-1]

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(launch, "launch", compile_only))
        patches.enter_context(mock.patch.object(tuning, "fastest", each_tile))
        patches.enter_context(mock.patch.object(tuning, "chip", lambda _: tuning.Chip(132, SHARED_BYTES[arch])))
        patches.enter_context(mock.patch("fastdrop._dispatch.why_not", lambda backend, _: None))
        for name, call in calls.items():
            call()
            yield from ({"kernel": f"triton {name}", **row} for row in rows)
            rows.clear()


def cuda_rows(arch: int) -> Iterator[Row]:
    """The bf16 kernels. A general one holds every activation and mask, so its length says nothing of one call."""
    for name, code in sass.read(Path(_C.__file__), arch).items():
        if match := re.search(r"(Plain|General)ThreadI13__nv_bfloat16S\d*_(Lb1)?", name):
            plain = match[1] == "Plain"
            label = "plain" if plain else "general backward" if match[2] else "general forward"
            yield {
                "kernel": f"cuda {label}",
                "function": "stream",
                "tile": "",
                **_row(code, code.opcodes, 32 if plain else None, 0),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, choices=list(SHARED_BYTES), default=90)
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32", "tf32"], default="bfloat16")
    parser.add_argument("--others", type=int, nargs="*", default=[16, 64, 1024], help="the products' third dimensions")
    parser.add_argument("--activation")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    tf32 = options.dtype == "tf32"
    dtype = torch.float32 if tf32 else getattr(torch, options.dtype)
    rows = list(cuda_rows(options.arch)) if hasattr(_C, "stream_cuda") else []
    for family in options.families:
        rows += triton_rows(options.arch, tf32, _calls(family, dtype, options.others, options.activation))
    if options.json:
        print(json.dumps(rows))
        return
    for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
        print(f"{cells[0]:<52}" + "".join(f"{'' if cell is None else cell!s:>14}" for cell in cells[1:]))


if __name__ == "__main__":
    main()
