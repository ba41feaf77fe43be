"""The benchmark's cases, and the contenders that each is timed with."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastdrop
from benchmarks.models import MODELS
from fastdrop import functional

Step = Callable[..., Tensor]
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "gelu_tanh": lambda: nn.GELU("tanh"), "silu": nn.SiLU}
OPS = (
    "dropout",
    "dropout_add",
    "dropout_add_layer_norm",
    "dropout_linear",
    "linear_dropout",
    "feed_forward",
    "dropout_conv",
    "conv_dropout",
)


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...] = ()  # of the input
    outputs: int = 0
    p: float = 0.1
    activation: str | None = None
    shared_dims: tuple[int, ...] = ()
    taps: int = 3
    channels_last: bool = False
    dtype: str | None = None  # by default float32 on a CPU and bfloat16 on a GPU
    attention_dropout: bool = False  # for an op that names a whole model

    def __str__(self) -> str:
        words = [self.op, "x".join(map(str, self.shape)), self.outputs and f"to {self.outputs}", self.activation]
        words += ["conv" in self.op and f"{self.taps}x{self.taps}", self.channels_last and "nhwc", self.dtype]
        words += [self.shared_dims and "shared " + "+".join(map(str, self.shared_dims)), f"p={self.p}"]
        words += [self.attention_dropout and "with attention dropout"]
        return " ".join(word for word in words if word)


_CHANNELS = {"p": 0.5, "shared_dims": (2, 3)}
_MODELS = [*map(Case, MODELS), Case("encoder_layer", attention_dropout=True), Case("bert", attention_dropout=True)]
CASES = {
    "cpu": [
        Case("dropout", (64,)),
        Case("dropout", (128, 1000)),
        Case("dropout", (4096, 1024)),
        Case("dropout", (6001, 3001), p=0.5),
        Case("dropout", (4096, 1024), dtype="bfloat16"),
        Case("dropout", (64, 256, 14, 14), **_CHANNELS),
        Case("dropout", (4096, 1024), activation="relu"),
        Case("dropout", (4096, 1024), activation="gelu"),
        Case("dropout", (4096, 1024), activation="silu"),
        Case("dropout_add", (4096, 1024)),
        Case("dropout_add_layer_norm", (4096, 1024)),
        Case("dropout_linear", (8, 8), 8),
        Case("dropout_linear", (1024, 4096), 8),
        Case("dropout_linear", (1024, 4096), 16),
        Case("dropout_linear", (1024, 4096), 64),
        Case("dropout_linear", (1024, 1024), 1024),
        Case("dropout_linear", (512, 2048), 2048, p=0.5, shared_dims=(0,)),
        Case("linear_dropout", (8, 8), 8),
        Case("linear_dropout", (1024, 1024), 1024),
        Case("feed_forward", (1024, 512), 2048, activation="relu"),
        Case("feed_forward", (1024, 512), 2048, activation="gelu"),
        Case("dropout_conv", (1, 4, 4, 4), 4),
        Case("dropout_conv", (16, 64, 32, 32), 64),
        Case("dropout_conv", (8, 256, 32, 32), 256, **_CHANNELS),
        Case("conv_dropout", (16, 64, 32, 32), 64, activation="relu", channels_last=True),
        *_MODELS,
    ],
    "cuda": [
        Case("dropout", (64,)),
        Case("dropout", (4096, 1024)),
        Case("dropout", (32768, 4096)),
        Case("dropout", (12001, 8191), p=0.5),
        Case("dropout", (16384, 4096), dtype="float32"),
        Case("dropout", (512, 1024, 14, 14), **_CHANNELS),
        Case("dropout", (32768, 4096), activation="relu"),
        Case("dropout", (32768, 4096), activation="gelu"),
        Case("dropout_add", (32768, 4096)),
        Case("dropout_add_layer_norm", (65536, 768)),
        Case("dropout_add_layer_norm", (16384, 4096)),
        Case("dropout_linear", (4096, 4096), 16),
        Case("dropout_linear", (32768, 4096), 8),
        Case("dropout_linear", (32768, 4096), 16),
        Case("dropout_linear", (32768, 4096), 64),
        Case("dropout_linear", (16384, 4096), 4096),
        Case("dropout_linear", (16384, 4096), 4096, p=0.5, shared_dims=(0,)),
        Case("linear_dropout", (32768, 64), 4096),
        Case("linear_dropout", (16384, 4096), 4096),
        Case("feed_forward", (16384, 1024), 4096, activation="relu"),
        Case("feed_forward", (16384, 1024), 4096, activation="gelu"),
        Case("dropout_conv", (128, 128, 56, 56), 128, channels_last=True),
        Case("dropout_conv", (128, 256, 56, 56), 64, taps=1, channels_last=True),
        Case("dropout_conv", (16, 512, 64, 64), 512, channels_last=True, **_CHANNELS),
        Case("conv_dropout", (128, 128, 56, 56), 128, activation="relu", channels_last=True),
        *_MODELS,
    ],
}


class _Residual(nn.Module):
    """A branch, a residual, and a norm if the case has one."""

    def __init__(self, branch: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        self.branch, self.norm = branch, norm

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(self.branch(x) + residual)


class _SharedDropout(nn.Module):
    """How stock torch spells a shared mask."""

    def __init__(self, p: float, shared_dims: tuple[int, ...]) -> None:
        super().__init__()
        self.p, self.shared_dims = p, shared_dims

    def forward(self, x: Tensor) -> Tensor:
        ones = x.new_ones([1 if dim in self.shared_dims else size for dim, size in enumerate(x.shape)])
        return x * nn.functional.dropout(ones, self.p)


class Setup(NamedTuple):
    inputs: list[Tensor]
    parameters: list[Tensor]
    steps: dict[str, Step]


def _neighbours(case: Case) -> tuple[list[nn.Module], list[nn.Module]]:
    """The layers before the dropout and after it."""
    activation = [ACTIVATIONS[case.activation]()] if case.activation else []
    if case.op == "feed_forward":
        return [nn.Linear(case.shape[-1], case.outputs), *activation], [nn.Linear(case.outputs, case.shape[-1])]
    if case.op == "dropout_add_layer_norm":
        return [], [nn.LayerNorm(case.shape[-1])]
    if "conv" in case.op:
        layer: nn.Module = nn.Conv2d(case.shape[1], case.outputs, case.taps, padding=case.taps // 2)
    elif "linear" in case.op:
        layer = nn.Linear(case.shape[-1], case.outputs, bias=case.outputs > 64)  # narrow ones are LoRA's
    else:
        return activation, []
    return (activation, [layer]) if case.op.startswith("dropout") else ([layer, *activation], [])


def _functional(case: Case, before: list[nn.Module], after: list[nn.Module]) -> Step:
    options = {"p": case.p, "activation": case.activation, "shared_dims": case.shared_dims}
    if case.op == "dropout_add_layer_norm":
        norm = case.shape[-1], after[0].weight, after[0].bias
        return lambda x, residual: functional.dropout_add_layer_norm(x, residual, *norm, p=case.p)
    if not case.outputs:
        return lambda x, residual=None: functional.dropout(x, residual=residual, **options)
    layer = (after or before)[0]
    options |= {"weight": layer.weight, "bias": layer.bias}
    if case.op == "feed_forward":
        return lambda x: functional.dropout_linear(before[0](x), **options)
    geometry = {"padding": case.taps // 2} if "conv" in case.op else {}
    return functools.partial(getattr(functional, case.op), **options, **geometry)


def _set_up_model(case: Case, device: str, dtype: torch.dtype) -> Setup:
    """The contenders share one set of parameters."""
    build = functools.partial(
        MODELS[case.op], attention_p=None if case.attention_dropout else 0.0, large=device == "cuda"
    )
    with torch.device(device):
        (stock, make_inputs, loss), plain = build(case.p), build(0.0).model
    plain.to(dtype).load_state_dict(stock.to(dtype).state_dict(keep_vars=True), assign=True)
    converted = fastdrop.convert(copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()}))
    models, inputs = {"module": converted, "eager": stock, "no_dropout": plain}, make_inputs(device, dtype)
    if device == "cpu" or case.op == "encoder_layer":  # the large ones compile for longer than the GPU check lasts
        models |= {"compiled": torch.compile(converted, dynamic=False), "compile": torch.compile(stock, dynamic=False)}
    steps: dict[str, Step] = {name: functools.partial(loss, model, inputs) for name, model in models.items()}
    return Setup([], list(stock.parameters()), steps)


def set_up(case: Case, device: str) -> Setup:
    dtype = getattr(torch, case.dtype or ("float32" if device == "cpu" else "bfloat16"))
    if case.op in MODELS:
        return _set_up_model(case, device, dtype)
    layout = {"memory_format": torch.channels_last} if case.channels_last else {}
    count = 2 if case.op.startswith("dropout_add") else 1
    inputs = [torch.randn(case.shape, device=device, dtype=dtype).to(**layout).requires_grad_() for _ in range(count)]
    before, after = _neighbours(case)

    def stack(*middle: nn.Module) -> nn.Module:
        if count == 2:
            return _Residual(nn.Sequential(*before, *middle), nn.Sequential(*after))
        return nn.Sequential(*before, *middle, *after)

    plain = stack().to(device, dtype, **layout)
    dropout: nn.Module = _SharedDropout(case.p, case.shared_dims) if case.shared_dims else nn.Dropout(case.p)
    if len(case.shape) == 4 and case.shared_dims == (2, 3):
        dropout = nn.Dropout2d(case.p)
    stock = stack(dropout)

    steps: dict[str, Step] = {"functional": _functional(case, before, after)}
    if count == 1:
        steps["module"] = fastdrop.Sequential(*before, fastdrop.Dropout(case.p, shared_dims=case.shared_dims), *after)
    steps["compiled"] = torch.compile(steps.get("module", steps["functional"]), fullgraph=True, dynamic=False)
    steps |= {"eager": stock, "compile": torch.compile(stock, fullgraph=True, dynamic=False)}
    steps["no_dropout"] = plain if before or after or count == 2 else lambda x: x * 2
    if device == "cuda" and case.outputs:
        for name, backend in (("streaming", "native"), ("inside", "triton")):
            steps[name] = fastdrop.use_backend(backend)(steps["functional"])
    return Setup(inputs, list(plain.parameters()), steps)
