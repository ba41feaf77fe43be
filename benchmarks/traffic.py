"""Bytes that forward plus backward read and write on a GPU, with launches and peak memory. These are counts.

Each kernel counts each operand and result once, as if no cache held anything between kernels.
"""

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.cases import Case
from benchmarks.contenders import set_up, training_step
from benchmarks.measure import launches, peak_bytes
from benchmarks.records import Cases, Row
from fastdrop.backends import native
from fastdrop.kernels import launch
from fastdrop.runtime import plans
from fastdrop.runtime.op import Op
from fastdrop.runtime.operands import Elementwise

aten = torch.ops.aten
_IMAGES = (128, 128, 56, 56)
CASES = [
    Case("linear_dropout", (4096, 768), 3072, activation="gelu"),
    Case("linear_dropout", (16384, 1024), 4096, activation="gelu"),
    Case("linear_dropout", (4096, 3072), 768),
    Case("feed_forward", (16384, 1024), 4096, activation="gelu"),
    Case("conv_dropout", _IMAGES, 128, activation="relu", channels_last=True),
    Case("conv_dropout", _IMAGES, 128, activation="relu"),
    Case("dropout_conv", _IMAGES, 128, channels_last=True),
    Case("dropout_conv", _IMAGES, 128, activation="silu", channels_last=True),
    Case("dropout_linear", (16384, 4096), 4096, p=0.5, shared_dims=(0,)),
]


def _size(*values: object) -> int:
    return sum(t.nbytes for t in tree_leaves(values) if isinstance(t, Tensor) and t.is_cuda)


def _moved(func: Any, args: tuple, out: Any) -> int:
    if func.is_view or "empty" in func.__name__ or func is aten._unsafe_view.default:
        return 0
    if func is aten.convolution.default:  # torch adds the bias to cuDNN's result in a pass of its own
        return _size(args, out) + 2 * _size(out) * (args[2] is not None)
    if func is aten.convolution_backward.default:  # each gradient is a kernel
        return sum(
            _size(args[0], other, result)
            for other, result in zip((args[2], args[1], None), out, strict=True)
            if result is not None
        )
    return _size(args, out)  # `out=` is the result


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.namespace == "fastdrop":  # a whole pass, whose steps are counted one by one
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs or {})
        out = func(*args, **kwargs or {})
        self.total += _moved(func, args, out)
        return out


def bytes_moved(step: Callable[[], object]) -> int:
    """Of torch's ops and of our kernels. Ours are planned as with no dispatch mode, but not recorded."""
    counter = _Counter()

    def count(*arguments: object, **_: object) -> None:
        counter.total += _size(arguments)

    def elementwise(drop: Any, key: Tensor, operands: Elementwise, run: Any = native.elementwise) -> None:
        (count if operands.x.is_cuda else run)(drop, key, operands)

    plans.forget()
    with (
        mock.patch.object(Op, "is_recordable", lambda *_: False),
        mock.patch.object(launch, "launch", count),
        mock.patch.object(native, "elementwise", elementwise),
        mock.patch("fastdrop.runtime.private.state.mode_count", int),
        counter,
    ):
        step()
    plans.forget()
    return counter.total


def compiled_bytes_moved(step: Callable[[], object]) -> int:
    """The same for a step that Inductor has compiled, whose kernels are given exactly what they read and write."""
    heuristics = importlib.import_module("torch._inductor.runtime.triton_heuristics")
    counter = _Counter()

    def run(kernel: Any, *arguments: object, **_: object) -> None:
        names = kernel.triton_meta["signature"]
        counter.total += sum(
            _size(t) * (1 + name.startswith("in_out")) for name, t in zip(names, arguments, strict=False)
        )

    counter.ignore_compile_internals = lambda: True
    with mock.patch.object(heuristics.CachingAutotuner, "run", run), counter:
        step()
    return counter.total


def rows(case: Case) -> list[Row]:
    setup = set_up(case, "cuda")
    ours, stock, plain = (training_step(setup.steps[name], setup) for name in ("module", "eager", "no_dropout"))
    moved, peers = bytes_moved(ours), {"no_dropout": bytes_moved(plain), "eager": bytes_moved(stock)}
    if "conv" in case.op:
        peers["compiled"] = compiled_bytes_moved(training_step(setup.steps["compile"], setup))
    found = {"MiB": round(moved / 2**20)} | {f"over_{name}": round(moved / count, 3) for name, count in peers.items()}
    ours()
    found["peak_over_eager"] = round(peak_bytes(ours) / peak_bytes(stock), 3)
    return [found | {"launches": f"{launches(ours)}/{launches(stock)}"}]


def cases(options: argparse.Namespace) -> Cases:
    torch.autograd.set_multithreading_enabled(False)
    return {str(case): partial(rows, case) for case in CASES}
