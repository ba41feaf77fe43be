"""Builds the contenders that a case is timed with: fastdrop through each interface, torch, and no dropout."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastdrop
from benchmarks.cases import ACTIVATIONS, Case
from benchmarks.measure import step_of, twin
from benchmarks.models import MODELS
from fastdrop import functional

Step = Callable[..., Tensor]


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
        return x * nn.functional.dropout(ones, self.p) if self.training else x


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
    options = {"p": case.p, "training": case.training, "activation": case.activation, "shared_dims": case.shared_dims}
    if case.op == "dropout_add_layer_norm":
        norm = case.shape[-1], after[0].weight, after[0].bias
        return lambda x, residual: functional.dropout_add_layer_norm(
            x, residual, *norm, p=case.p, training=case.training
        )
    if not case.outputs:
        return lambda x, residual=None: functional.dropout(x, residual=residual, **options)
    layer = (after or before)[0]
    options |= {"weight": layer.weight, "bias": layer.bias}
    if case.op == "feed_forward":
        return lambda x: functional.dropout_linear(before[0](x), **options)
    geometry = {"padding": case.taps // 2} if "conv" in case.op else {}
    return partial(getattr(functional, case.op), **options, **geometry)


def _fused_layer(case: Case, stock: nn.Module) -> nn.Module:
    if "conv" in case.op:
        fused = fastdrop.DropoutConv2d if case.op == "dropout_conv" else fastdrop.ConvDropout2d
        layer = fused(case.shape[1], case.outputs, case.taps, padding=case.taps // 2)
    else:
        fused = fastdrop.DropoutLinear if case.op == "dropout_linear" else fastdrop.LinearDropout
        layer = fused(case.shape[-1], case.outputs)
    layer.weight, layer.bias = stock.weight, stock.bias
    layer.dropout = fastdrop.Dropout(case.p, shared_dims=case.shared_dims)
    return layer.train(case.training)


def _set_up_model(case: Case, device: str, dtype: torch.dtype) -> Setup:
    """The contenders share one set of parameters."""
    build = partial(MODELS[case.op], attention_p=None if case.attention_dropout else 0.0, large=device == "cuda")
    with torch.device(device):
        (stock, make_inputs, loss), plain = build(case.p), build(0.0).model
    plain.to(dtype).load_state_dict(stock.to(dtype).state_dict(keep_vars=True), assign=True)
    converted = fastdrop.convert(twin(stock))
    models, inputs = {"module": converted, "eager": stock, "no_dropout": plain}, make_inputs(device, dtype)
    if device == "cpu" or case.op == "encoder_layer":  # the large ones compile for longer than the GPU check lasts
        models |= {"compiled": torch.compile(converted, dynamic=False), "compile": torch.compile(stock, dynamic=False)}
    steps: dict[str, Step] = {name: partial(loss, model, inputs) for name, model in models.items()}
    return Setup([], list(stock.parameters()), steps)


def _set_up_function(case: Case, x: Tensor) -> Setup:
    """For an op that has no module of its own. Its peer is a function of the inputs and p."""
    if case.op == "attention":
        inputs, parameters = [x, *(torch.randn_like(x).requires_grad_() for _ in range(2))], []
        p = case.p * case.training
        ours = partial(functional.scaled_dot_product_attention, dropout_p=p)

        def stock(query: Tensor, key: Tensor, value: Tensor, p: float = p) -> Tensor:
            return nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=p)

    else:
        inputs, shape = [x, x.new_empty(x.shape).normal_().requires_grad_()], (case.outputs, x.shape[-1])
        parameters = down, up = [x.new_empty(size).normal_(std=0.02).requires_grad_() for size in (shape, shape[::-1])]

        def ours(x: Tensor, base: Tensor) -> Tensor:
            return functional.dropout_lora(x, down, up, p=case.p, scale=2.0, training=case.training, residual=base)

        def stock(x: Tensor, base: Tensor, p: float = case.p) -> Tensor:
            dropped = nn.functional.dropout(x, p, case.training)
            return base + nn.functional.linear(nn.functional.linear(dropped, down), up) * 2.0

    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    steps = {"functional": ours, "compiled": compiled(ours), "eager": stock, "compile": compiled(stock)}
    return Setup(inputs, parameters, steps | {"no_dropout": partial(stock, p=0.0)})


def set_up(case: Case, device: str) -> Setup:
    dtype = getattr(torch, case.dtype or ("float32" if device == "cpu" else "bfloat16"))
    if case.op in MODELS:
        return _set_up_model(case, device, dtype)
    layout = {"memory_format": torch.channels_last} if case.channels_last else {}
    count = 2 if case.op.startswith("dropout_add") else 1
    inputs = [torch.randn(case.shape, device=device, dtype=dtype).to(**layout).requires_grad_() for _ in range(count)]
    if case.transposed:
        inputs[0] = inputs[0].detach().mT.contiguous().mT.requires_grad_()
    if case.op in ("dropout_lora", "attention"):
        return _set_up_function(case, inputs[0])
    before, after = _neighbours(case)

    def stack(*middle: nn.Module) -> nn.Module:
        if count == 2:
            return _Residual(nn.Sequential(*before, *middle), nn.Sequential(*after))
        return nn.Sequential(*before, *middle, *after)

    plain = stack().to(device, dtype, **layout)
    dropout: nn.Module = _SharedDropout(case.p, case.shared_dims) if case.shared_dims else nn.Dropout(case.p)
    if len(case.shape) == 4 and case.shared_dims == (2, 3):
        dropout = nn.Dropout2d(case.p)
    stock = stack(dropout).train(case.training)

    steps: dict[str, Step] = {"functional": _functional(case, before, after)}
    if count == 1:
        steps["module"] = fastdrop.Sequential(*before, fastdrop.Dropout(case.p, shared_dims=case.shared_dims), *after)
        steps["module"].train(case.training)
    if case.outputs and not case.activation and case.op != "feed_forward":
        steps["layer"] = _fused_layer(case, (before or after)[0])
    steps["compiled"] = torch.compile(steps.get("module", steps["functional"]), fullgraph=True, dynamic=False)
    steps |= {"eager": stock, "compile": torch.compile(stock, fullgraph=True, dynamic=False)}
    steps["no_dropout"] = plain if before or after or count == 2 else lambda x: x * 2
    if device == "cuda" and case.outputs:
        for name, backend in (("elementwise", "native"), ("in_gemm", "triton")):
            steps[name] = fastdrop.use_backend(backend)(steps["functional"])
    return Setup(inputs, list(plain.parameters()), steps)


def training_step(step: Step, setup: Setup) -> Callable[[], object]:
    return step_of(step, setup.inputs, setup.parameters)
