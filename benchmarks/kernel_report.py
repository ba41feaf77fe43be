"""Compiles the GPU kernels with no GPU, through their real launchers, and reads their machine code."""

import argparse
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks import sass
from benchmarks.records import Cases, Row
from fastdrop.backends import native
from fastdrop.backends.reference import Softmax
from fastdrop.backends.rule import WIDEST_HEAD
from fastdrop.kernels import attention, bias, conv, elementwise, launch, linear, lora, norm, tuning
from fastdrop.kernels.scores import SQUARE
from fastdrop.runtime.drop import Backend, Drop, memory_order
from fastdrop.runtime.extension import C
from fastdrop.runtime.library import NARROW, Conv, Linear
from fastdrop.runtime.operands import Branch, Elementwise

Calls = dict[str, Callable[[], object]]
KEY = torch.zeros(1, dtype=torch.int64)
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
TMEM_COLUMNS = 512  # sm_100's tensor memory, which holds the accumulators
FAMILIES = ("elementwise", "bias", "norm", "linear", "conv", "lora")  # and "attention", on request


def _layer_calls(kernels: Any, dtype: torch.dtype, other: int, activation: str | None) -> Calls:
    """A layer's kernels around a dropped tensor of 1024 features or channels."""
    pixels, taps = ((), ()) if kernels is linear else ((16, 16), (3, 3))
    batch, layout = (4096, {}) if kernels is linear else (16, {"memory_format": torch.channels_last})
    shapes = (batch, 1024, *pixels), (batch, other, *pixels), (other, 1024, *taps), (1024, other, *taps)
    wide, thin, before, after = (torch.empty(shape, dtype=dtype, **layout) for shape in shapes)
    drop = Drop(0.1, activation, (), memory_order(wide), Backend.TRITON, 1)
    head = drop, Linear() if kernels is linear else Conv((1, 1), (1, 1), (1, 1), 1), KEY
    saved, vector = wide if activation else None, wide.new_empty(1024)
    backward = partial(kernels.dropout_layer_backward, *head, (thin, wide, before))
    calls = {
        "dropout first": partial(kernels.dropout_layer, *head, wide, before, None, thin),
        "dropout first, grad_x": partial(backward, wide, None),
        "dropout first, grad_weight": partial(backward, None, before),
    }
    if kernels is linear and other <= NARROW:
        calls["dropout first, with a copy"] = partial(calls["dropout first"], wide)
        calls["dropout first, both"] = partial(backward, wide, before)
    backward = partial(kernels.layer_dropout_backward, *head, (wide, saved, thin, after))
    calls |= {
        "dropout last": partial(kernels.layer_dropout, *head, (thin, after, vector, saved), wide, saved),
        "dropout last, grad_x": partial(backward, thin, None, None),
        "dropout last, grad_weight": partial(backward, None, after, vector),
    }
    return {f"{kernels.__name__.rpartition('.')[2]} {name} n={other}": call for name, call in calls.items()}


def _lora_calls(dtype: torch.dtype, adapter: torch.dtype, rank: int) -> Calls:
    wide = torch.empty(4096, 1024, dtype=dtype)
    down, up, low = (torch.empty(shape, dtype=adapter) for shape in ((rank, 1024), (1024, rank), (4096, rank)))
    uncast = wide.float()  # as under autocast
    head = Branch(Drop(0.1, None, (), (0, 1), Backend.TRITON), 2.0, dtype, adapter), KEY
    calls = {
        "forward": partial(lora.lora, *head, (wide, down, up, None, wide), low, wide),
        "forward, with a copy": partial(lora.lora, *head, (wide, down, up, None, wide), low, wide, wide),
        "forward from fp32": partial(lora.lora, *head, (uncast, down, up, None, wide), low, wide),
        "up's backward": partial(lora.lora_up_backward, *head, (wide, low, up), (low, up, None)),
        "down's backward": partial(lora.lora_down_backward, *head, (low, wide, down), (wide, down), wide),
    }
    if rank > lora.ONE_READ_RANK and adapter is dtype:  # that is two GEMMs of torch's
        del calls["up's backward"]
    return {f"lora {name} {str(adapter).removeprefix('torch.')} r={rank}": call for name, call in calls.items()}


def _attention_calls(dtype: torch.dtype, width: int) -> Calls:
    x, moments = torch.empty(2, 4, 512, width, dtype=dtype), torch.empty(2, 4, 512, 2)
    flags, bits = torch.empty(2, 1, 8, 16, dtype=torch.int8), torch.empty(2, 1, 512, 16, dtype=torch.int32)
    plain, term = attention.Problem(x, x, x, None, None, x, moments, None, None), x.new_empty(2, 4, 512, 512)
    cases = {
        "padded": (False, plain._replace(flags=flags, bits=bits), None),
        "causal": (True, plain, None),
        "learned mask": (False, plain._replace(flags=flags, attn_mask=term), term),
    }
    calls: Calls = {}
    for name, (is_causal, problem, scores) in cases.items():
        head, grads = (Drop(0.1), KEY, Softmax(is_causal, None), problem), {"query": x, "keys": x, "value": x}
        calls[f"attention {name} w={width}"] = partial(attention.forward, *head)
        calls[f"attention {name}, backward w={width}"] = partial(attention.backward, *head, x, **grads, scores=scores)
    return calls


def family_calls(family: str, dtype: torch.dtype, others: list[int], activation: str | None) -> Calls:
    x, moments = torch.empty(1024, 1024, dtype=dtype), torch.empty(1024, 2)
    drop = Drop(0.1, activation, (), (0, 1), Backend.TRITON)
    if family == "elementwise":
        return {family: lambda: elementwise.elementwise(drop, KEY, Elementwise(x, out=x))}
    if family == "bias":
        operands = (x, x, x[0]) if activation else (x, None, None)
        return {
            f"bias backward, {name}": partial(bias.backward, drop._replace(bias_dim=dim), KEY, operands, x, x[0])
            for name, dim in (("columns", 1), ("planes", 0))
        }
    if family == "norm":
        return {
            "norm": lambda: norm.add_norm(drop, KEY, (x, x, x[0], x[0]), 1e-5, (x, x, moments)),
            "norm backward": lambda: norm.add_norm_backward(drop, KEY, (x, x, moments, x[0]), (x, x, x[0], x[0])),
        }
    if family == "attention":  # `others` are the heads' widths
        widths = [n for n in others if n <= WIDEST_HEAD and dtype.itemsize == 2 and activation is None]
        return {name: call for width in widths for name, call in _attention_calls(dtype, width).items()}
    if family == "lora":  # which takes no activation, no rank above 256 and nothing but a 16-bit input
        cases = [(dtype, adapter, n) for adapter in (dtype, torch.float32) for n in others if n <= 256]
        is_served = dtype.itemsize == 2 and activation is None
        return {name: call for case in cases * is_served for name, call in _lora_calls(*case).items()}
    kernels = {"linear": linear, "conv": conv}[family]
    return {name: call for n in others for name, call in _layer_calls(kernels, dtype, n, activation).items()}


def _row(code: sass.Code, opcodes: list[str], per_thread: float | None, shared: int = 0, tmem: int = 0) -> Row:
    return {
        "registers": code.registers,
        "spilled_bytes": code.spilled_bytes,
        "loop_spills": sum(opcode.startswith(("LDL", "STL")) for opcode in opcodes),
        "shared_bytes": shared,
        "tmem_columns": tmem,
        "per_element": per_thread and round(len(opcodes) / per_thread, 1),
        "tensor_cores": any(re.match(r"(H|HG|UTCH)MMA", opcode) for opcode in code.opcodes),
        "wide_loads": any(re.match(r"LDG.*\.128", opcode) for opcode in code.opcodes),
    }


def compile_tiles(arch: int, tf32: bool, call: Callable[[], object]) -> list[tuple[Any, dict[str, Any]]]:
    """Each kernel that a call launches, compiled for each tile that it may pick, and the constants of that launch."""
    target = GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    kernels = []

    def compile_only(function: Any, grid: int, *arguments: Any, **named: Any) -> None:
        named |= launch.OPTIONS | ({"TF32": tf32} if "TF32" in named else {})
        kernels.append((function.warmup(*arguments, grid=(grid,), **named), named))

    def each_tile(key: object, candidates: list[tuning.Tile], run: Callable[..., Any], device: object) -> Any:
        return [run(tile) for tile in candidates][-1]

    with (
        mock.patch.object(launch, "launch", compile_only),
        mock.patch.object(tuning, "fastest", each_tile),
        mock.patch.object(tuning, "chip", lambda _: tuning.Chip(132, SHARED_BYTES[arch])),
    ):
        call()
    return kernels


@cache  # the disassembler takes as long as the compiler, and launches share kernels
def _read(cubin: bytes, arch: int) -> sass.Code:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        (code,) = sass.read(Path(file.name), arch).values()
    return code


def triton_rows(arch: int, tf32: bool, label: str, call: Callable[[], object]) -> Iterator[Row]:
    """A row for each tile that a launcher may pick. Instructions are the main loop's, where that holds the mask."""
    looping = "masked_input", "both_gradients", "up_gradients", "norm_backward", "bias_backward"
    for compiled, named in compile_tiles(arch, tf32, call):
        code, metadata, dropped = _read(compiled.asm["cubin"], arch), compiled.metadata, named.get("DROPPED", "")
        function, is_attention = metadata.name.removesuffix("_kernel"), metadata.name.startswith("attention")
        tile = [value for name, value in named.items() if name.startswith("BLOCK")] + [SQUARE.value] * 2 * is_attention
        in_loop = function.startswith(looping) or dropped in ("source", "x", "grad")
        # A convolution's unmasked loop is too long a part of its code for a count to say anything of the mask.
        elements = None if dropped == "result" or not tile else math.prod(tile[:2]) / 32 / metadata.num_warps
        counted = code.softmax_loop if is_attention else code.loop if in_loop else code.opcodes
        row = _row(code, counted, elements, metadata.shared, metadata.tmem_size)
        yield {"kernel": f"triton {label}", "function": function, "tile": "x".join(map(str, tile)), **row}


def cuda_rows(arch: int) -> Iterator[Row]:
    """The bf16 kernels. A general one holds every activation and mask, so its length says nothing of one call."""
    for name, code in sass.read(Path(C.__file__), arch).items():
        if match := re.search(r"elementwiseILi1ELi1ELi(\d)", name):
            plain, label = match[1] == "0", ("plain", "general forward", "general backward")[int(match[1])]
            row = _row(code, code.opcodes, 32 if plain else None)
            yield {"kernel": f"cuda {label}", "function": "elementwise", "tile": "", **row}


def torch_attention_rows(arch: int) -> Iterator[Row]:
    """torch's memory-efficient kernels for bfloat16 at width 64. A thread has 32 scores of each tile."""
    scope, half, chip = "N22PyTorchMemEffAttention", "10bfloat16_tE", "4arch4Sm80E"
    names = {
        "forward": f"_Z40fmha_cutlassF_bf16_aligned_64x64_rf_sm80{scope}15AttentionKernelIN7cutlass{half}NS1_{chip}"
        "Lb1ELi64ELi64ELi64ELb1ELb1EE6ParamsE",
        "backward": f"_Z49fmha_cutlassB_bf16_aligned_64x64_k64_dropout_sm80{scope}23AttentionBackwardKernelIN7cutlass"
        f"{chip}NS1_{half}Lb1ELb1ELb1ELi64ELi64ELi64ELb0EE6ParamsE",
    }
    kernels = sass.read(Path(torch.__file__).parent / "lib/libtorch_cuda.so", arch, list(names.values()))
    for label, name in names.items():
        row = _row(kernels[name], kernels[name].softmax_loop, 32)
        yield {"kernel": f"torch's efficient attention, {label}", "function": "fmha", "tile": "64x64", **row}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", type=int, choices=list(SHARED_BYTES), default=90, help="compute capability (%(default)s)")
    add(
        "--families", nargs="*", choices=(*FAMILIES, "attention"), default=FAMILIES, help="all but attention by default"
    )
    add("--dtype", choices=["bfloat16", "float16", "float32", "tf32"], default="bfloat16")
    add("--others", type=int, nargs="*", default=[16, 64, 1024], help="layers' other sides, ranks or heads' widths")
    add("--activation", help="such as relu")


def cases(options: argparse.Namespace) -> Cases:
    arch, tf32 = options.arch, options.dtype == "tf32"
    dtype = torch.float32 if tf32 else getattr(torch, options.dtype)
    found = {f"sm_{arch} CUDA elementwise": partial(cuda_rows, arch)} if native.has_cuda() else {}
    prefix = " ".join(filter(None, [f"sm_{arch}", options.dtype, options.activation]))
    for family in options.families:
        for name, call in family_calls(family, dtype, options.others, options.activation).items():
            found[f"{prefix} {name}"] = partial(triton_rows, arch, tf32, name, call)
    if "attention" in options.families:
        found[f"sm_{arch} torch's attention"] = partial(torch_attention_rows, arch)
    return found
