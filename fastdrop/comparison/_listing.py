"""Watches one step at torch's dispatcher for the dropouts that really run."""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from fastdrop.backends.method import Method
from fastdrop.comparison._variants import is_dropout, rates_of
from fastdrop.ops.cpu_attention import Attention
from fastdrop.ops.drop_path import Merge, SampleTable, Split
from fastdrop.ops.dropout_layer import DropoutLayer
from fastdrop.ops.gpu_attention import FlashAttention
from fastdrop.ops.layer_dropout import LayerDropout
from fastdrop.ops.lora import Lora
from fastdrop.ops.norm import DropoutAddNorm
from fastdrop.runtime import plans, private, traced
from fastdrop.runtime.drop import Backend
from fastdrop.runtime.library import Conv
from fastdrop.runtime.op import Op

_ACTIVATIONS = {"relu": "ReLU", "gelu": "GELU", "gelu_tanh": "GELU", "silu": "SiLU", None: None}
_METHODS = {Method.LIBRARY: " (torch's)", Method.SKIP: " (skips)", Method.SKIP_CONV: " (skips)"}
_IN_TORCH_OPS = "fastdrop's mask in torch's ops"
_ATTENTIONS = {"flash": "flash", "efficient": "memory-efficient", "cudnn": "cuDNN"}


class Call(NamedTuple):
    """One dropout that ran. `module` is the innermost module of the model that was running, or "" for the model."""

    module: str
    p: float
    kernel: str


def _work_of(op: Op, inputs: dict[str, Any]) -> str:
    if isinstance(op, (Attention, FlashAttention)):
        return "attention"
    if isinstance(op, Merge):
        samples = (inputs["y"] if inputs["residual"] is None else inputs["residual"]).shape[0]
        return f"drop path, branch ran on {op.rows} of {samples} samples"
    dropout = "channel dropout" if op.drop.shared_dims else "dropout"
    activation, add = _ACTIVATIONS[op.drop.activation], None if inputs.get("residual") is None else "add"
    steps: list[Any] = [activation, dropout, add]
    if isinstance(op, Lora):
        steps = [dropout, "LoRA"]
    elif isinstance(op, DropoutAddNorm):
        steps = [dropout, "add", "LayerNorm"]
    elif isinstance(op, (DropoutLayer, LayerDropout)):
        layer = "convolution" if isinstance(op.layer, Conv) else "Linear"
        layer += _METHODS.get(op.method, "")
        steps.insert(len(steps) if isinstance(op, DropoutLayer) else 0, layer)
    return " + ".join(filter(None, steps))


def _ours(op: Op, inputs: dict[str, Any], device: torch.device) -> str:
    has_only_triton = isinstance(op, (DropoutAddNorm, Lora)) and device.type != "cpu"
    is_in_gemm = getattr(op, "method", None) in (Method.GEMM, Method.CONV)
    is_triton = op.drop.backend is Backend.TRITON or has_only_triton or is_in_gemm
    return f"fastdrop {'Triton' if is_triton else 'C++' if device.type == 'cpu' else 'CUDA'}: {_work_of(op, inputs)}"


def _torchs(name: str, arguments: dict[str, Any], module: nn.Module | None) -> tuple[float, str] | None:
    """The rate and kernel, if this op of torch's drops."""
    if name == "native_dropout" and arguments["train"] is not False:
        return arguments["p"], "torch: native_dropout"
    if module is not None and is_dropout(module) and (rates := rates_of(module)):
        return max(rates.values()), f"torch: {name.strip('_')}"  # DropBlock, for one, draws at another rate
    if name in ("bernoulli", "bernoulli_") and isinstance(arguments.get("p"), float):
        return round(1 - arguments["p"], 12), "torch: bernoulli"
    if "attention" in name and arguments.get("dropout_p"):
        kind = next((kind for word, kind in _ATTENTIONS.items() if word in name), "fused")
        return arguments["dropout_p"], f"torch: {kind} attention"
    if name.endswith("rnn") and arguments.get("dropout") and arguments.get("train"):
        return arguments["dropout"], "torch: recurrent layer"
    return None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def dropouts_in(model: nn.Module, run: Callable[[], object]) -> list[Call] | None:
    """None if the step cannot be watched. A compiled step runs eagerly, as its graphs would hide their dropouts.

    Modules are found on the stack, because a hook on a module keeps it from being fused.
    """
    names = {id(module): name for name, module in model.named_modules()}
    calls: list[Call] = []

    def see(function: Any, arguments: dict[str, Any]) -> None:
        if private.is_in_backward():  # a checkpoint repeats its dropouts
            return
        name, op = function.overloadpacket.__name__, traced.op_of(function, arguments)
        if op is None and torch.Tag.nondeterministic_seeded not in function.tags:
            return
        selves = (frame.f_locals.get("self") for frame in _frames() if "self" in frame.f_code.co_varnames[:1])
        module = next((each for each in selves if id(each) in names), None)
        where = names.get(id(module), "(outside the model)")
        if op is None and name == "randint":  # a key, which a kernel of ours may go on to use
            if plan := next((frame for frame in _frames() if frame.f_code is plans.run.__code__), None):
                calls.append(Call(where, plan.f_locals["p"], _IN_TORCH_OPS))
        elif op is None:
            if found := _torchs(name, arguments, module):
                calls.append(Call(where, *found))
        elif not isinstance(op, SampleTable):
            if calls and calls[-1].kernel == _IN_TORCH_OPS:
                calls.pop()
            if op.drop.p and not isinstance(op, Split):  # its Merge stands for a drop path
                calls.append(Call(where, op.drop.p, _ours(op, arguments, arguments["key"].device)))

    if not private.can_watch():
        return None
    with torch.compiler.set_stance("force_eager"), private.watching(see):
        run()
    return calls
