"""Host time, launches and peak memory of forward plus backward over stock torch's, on the null GPU or a real one.

`--device cpu` gives wall time on tiny tensors. With FASTDROP_RUNTIME=0, each case's name ends in ", no runtime".
"""

import argparse
import itertools
import random
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import fastdrop
from benchmarks import measure, models
from benchmarks.measure import Call, peak_bytes, step_of
from benchmarks.records import Cases, Row
from fastdrop import functional
from fastdrop.runtime import loader, plans

LENGTHS = range(100, 131)


class Pair(NamedTuple):
    ours: Call
    stock: Call


def _converted(stock: nn.Module) -> nn.Module:
    return fastdrop.convert(measure.twin(stock))


def _input(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.randn(shape, dtype=dtype).contiguous(memory_format=layout).requires_grad_()


def modules(make: Callable[[], nn.Module], *shapes: tuple[int, ...], compiled: bool = False, amp: bool = False) -> Pair:
    dtype = torch.float32 if amp else None
    stock, inputs = make().to(dtype), [_input(*shape, dtype=dtype) for shape in shapes]
    both = [torch.compile(model) if compiled else model for model in (_converted(stock), stock)]
    return Pair(*(step_of(model, inputs, list(stock.parameters()), amp) for model in both))


def row(shape: tuple[int, ...], *makers: Callable[[], nn.Module], **options: bool) -> Callable[[], Pair]:
    return lambda: modules(lambda: nn.Sequential(*(make() for make in makers)), shape, **options)


def alone(*shape: int, module: bool = True) -> Pair:
    ours, stock = (fastdrop.Dropout(0.1), nn.Dropout(0.1)) if module else (functional.dropout, nn.functional.dropout)
    inputs = [_input(*shape)]
    return Pair(step_of(ours, inputs, []), step_of(stock, inputs, []))


def add_norm(*shape: int) -> Pair:
    affine = list(nn.LayerNorm(shape[-1]).parameters())
    inputs, size = [_input(*shape), _input(*shape)], shape[-1:]

    def ours(x: Tensor, residual: Tensor) -> Tensor:
        return functional.dropout_add_layer_norm(x, residual, size, *affine, p=0.1)

    def stock(x: Tensor, residual: Tensor) -> Tensor:
        return nn.functional.layer_norm(nn.functional.dropout(x, 0.1) + residual, size, *affine)

    return Pair(step_of(ours, inputs, affine), step_of(stock, inputs, affine))


def library(name: str, lengths: range = range(128, 129), batch: int = 32) -> Pair:
    """A whole model in its default configuration. With several lengths, each step plans anew for the next."""
    stock = models.MODELS[name](0.1, None, large=True).model
    tokens = [torch.randint(models.VOCABULARY, (batch, length)) for length in lengths]
    leaves = [parameter for parameter in stock.parameters() if parameter.requires_grad]

    def step(model: nn.Module, batches: Iterator[Tensor], forgets: bool) -> object:
        if forgets:
            plans.forget()
        return torch.autograd.grad(model(input_ids=next(batches)).last_hidden_state.mean(), leaves, allow_unused=True)

    ours = partial(step, _converted(stock), itertools.cycle(tokens), len(tokens) > 1)
    return Pair(ours, partial(step, stock, itertools.cycle(tokens), False))


def enabled(make: Callable[[], Call]) -> Pair:
    """One stock step with and without `enable`. The two keep their compiled graphs while they take turns."""

    def under(switch: Callable[[], None], is_on: bool) -> Call:
        def turn() -> None:
            with mock.patch("torch.compiler.reset"):
                switch()

        turn()
        step = make()
        return lambda: (fastdrop.is_enabled() is is_on or turn(), step())

    return Pair(under(fastdrop.enable, True), under(fastdrop.disable, False))


def stock_step(make: Callable[[], nn.Module], *shapes: tuple[int, ...], compiled: bool = False) -> Call:
    model, inputs = make(), [_input(*shape) for shape in shapes]
    if not model.training:
        return lambda: model(*inputs)
    # Dynamo shares a graph between all callers that name the same backend.
    backend = partial(torch._dynamo.lookup_backend("inductor")) if compiled else None
    return step_of(torch.compile(model, backend=backend) if backend else model, inputs, list(model.parameters()))


def new_rates(make: Callable[[], nn.Module], *shape: int) -> Pair:
    """A schedule sets a new p at every step."""

    def step(model: nn.Module) -> Call:
        dropouts, rates = [m for m in model.modules() if isinstance(m, nn.Dropout)], random.Random(0)
        plain = step_of(model, [_input(*shape)], list(model.parameters()))

        def scheduled() -> object:
            for dropout in dropouts:
                dropout.p = rates.uniform(0.05, 0.45)
            return plain()

        return scheduled

    return Pair(step(_converted(stock := make())), step(stock))


def input_gradient(make: Callable[[], nn.Module], *shape: int) -> Pair:
    """Backward alone, for the input's gradient alone."""
    stock, x = make(), _input(*shape)
    outs = _converted(stock)(x), stock(x)
    return Pair(*(partial(torch.autograd.grad, out, x, torch.ones_like(out), True) for out in outs))


def gradient_penalty(make: Callable[[], nn.Module], *shape: int) -> Pair:
    stock, x = make(), _input(*shape)

    def step(model: nn.Module) -> object:
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), list(stock.parameters()), allow_unused=True)

    return Pair(partial(step, _converted(stock)), partial(step, stock))


def one_query(batch: int, heads: int, keys: int, width: int) -> Call:
    inputs = [torch.randn(batch, heads, length, width, requires_grad=True) for length in (1, keys, keys)]
    return step_of(partial(nn.functional.scaled_dot_product_attention, dropout_p=0.1), inputs, [])


def attention(is_padded: bool) -> Call:
    inputs = [torch.randn(8, 128, 12, 64).transpose(1, 2).requires_grad_() for _ in range(3)]
    mask = torch.ones(8, 1, 128, 128, dtype=torch.bool) if is_padded else None
    return step_of(partial(nn.functional.scaled_dot_product_attention, attn_mask=mask, dropout_p=0.1), inputs, [])


def padded_bert() -> Call:
    """A mask of zeros, because transformers drops one that hides nothing."""
    model, tokens = models.MODELS["bert"](0.1, None, True).model, torch.randint(1000, (32, 128))
    mask, leaves = torch.zeros_like(tokens), list(model.parameters())
    return lambda: torch.autograd.grad(model(tokens, mask).last_hidden_state.mean(), leaves)


def gpt2_with_lora() -> Pair:
    import peft
    import transformers

    config = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    stock = peft.get_peft_model(transformers.GPT2Model(transformers.GPT2Config(n_layer=4, use_cache=False)), config)
    tokens, leaves = torch.randint(1000, (8, 128)), [p for p in stock.parameters() if p.requires_grad]

    def step(model: Any) -> object:
        return torch.autograd.grad(model(input_ids=tokens).last_hidden_state.mean(), leaves)

    return Pair(*(partial(step, torch.compile(model)) for model in (_converted(stock), stock)))


def mlp(width: int, activation: type[nn.Module]) -> Callable[[], nn.Module]:
    def hidden() -> list[nn.Module]:
        return [nn.Linear(width, width), activation(), nn.Dropout(0.1)]

    return lambda: nn.Sequential(*hidden(), *hidden(), nn.Linear(width, 1))


DROP, TOKENS, IMAGES = partial(nn.Dropout, 0.1), (32, 128, 768), (32, 64, 28, 28)
UP, DOWN, LORA = partial(nn.Linear, 768, 3072), partial(nn.Linear, 3072, 768), partial(nn.Linear, 768, 16, bias=False)
CONV = partial(nn.Conv2d, 64, 64, 3, padding=1)
ENCODER = partial(nn.TransformerEncoderLayer, 768, 12, 3072, batch_first=True)
DECODER = partial(nn.TransformerDecoderLayer, 768, 12, 3072, batch_first=True)
SMALL = partial(nn.TransformerEncoderLayer, 64, 2, 128, batch_first=True)
PRE_NORM = partial(nn.TransformerEncoderLayer, 384, 6, 1000, activation="gelu", norm_first=True, batch_first=True)

CASES: dict[str, dict[str, Callable[[], Pair]]] = {
    "cuda": {
        "dropout": lambda: alone(*TOKENS),
        "dropout, functional": lambda: alone(333, 77, module=False),
        "channel dropout": row(IMAGES, partial(nn.Dropout2d, 0.1)),
        "GELU, dropout": row(TOKENS, nn.GELU, DROP),
        "ReLU, dropout": row(TOKENS, nn.ReLU, DROP),
        "dropout, add, LayerNorm": lambda: add_norm(*TOKENS),
        "dropout, add, LayerNorm, 50x1000": lambda: add_norm(50, 1000),
        "dropout, rank-16 Linear": row(TOKENS, DROP, LORA),
        "dropout, rank-16 Linear, 8192x4096": row((8192, 4096), DROP, partial(nn.Linear, 4096, 16, bias=False)),
        "dropout, rank-16 Linear, autocast": row(TOKENS, DROP, LORA, amp=True),
        "dropout, wide Linear": row(TOKENS, DROP, UP),
        "feed-forward, GELU": row(TOKENS, UP, nn.GELU, DROP, DOWN, DROP),
        "feed-forward, ReLU": row(TOKENS, UP, nn.ReLU, DROP, DOWN, DROP),
        "feed-forward, GELU, autocast": row(TOKENS, UP, nn.GELU, DROP, DOWN, DROP, amp=True),
        "convolution, ReLU, dropout": row(IMAGES, CONV, nn.ReLU, DROP),
        "SiLU, dropout, convolution": row(IMAGES, nn.SiLU, DROP, CONV),
        "encoder layer": lambda: modules(ENCODER, TOKENS),
        "encoder layer, norm first": lambda: modules(PRE_NORM, (7, 197, 384)),
        "decoder layer": lambda: modules(DECODER, TOKENS, TOKENS),
        "BERT-base": lambda: library("bert"),
        "BERT-base, new lengths": lambda: library("bert", LENGTHS),
        "Llama with LoRA": lambda: library("llama_lora", batch=8),
        "Llama with LoRA, new lengths": lambda: library("llama_lora", LENGTHS, 8),
        "decoder layer, compiled": lambda: modules(DECODER, TOKENS, TOKENS, compiled=True),
        "feed-forward, compiled": row(TOKENS, UP, nn.GELU, DROP, DOWN, DROP, compiled=True),
        "GPT-2 with LoRA, compiled": gpt2_with_lora,
        "enable: dropout": lambda: enabled(lambda: stock_step(DROP, TOKENS)),
        "enable: dropout, eval": lambda: enabled(lambda: stock_step(DROP().eval, TOKENS)),
        "enable: attention, padded": lambda: enabled(lambda: attention(is_padded=True)),
        "enable: attention, left to flash": lambda: enabled(lambda: attention(is_padded=False)),
        "enable: BERT-base, padded": lambda: enabled(padded_bert),
        "enable: BERT-base": lambda: enabled(lambda: library("bert").stock),
        "enable: encoder layer, compiled": lambda: enabled(lambda: stock_step(ENCODER, TOKENS, compiled=True)),
    },
    "cpu": {
        "dropout": lambda: alone(64),
        "dropout, functional": lambda: alone(64, module=False),
        "channel dropout": row((2, 2, 4, 4), partial(nn.Dropout2d, 0.1)),
        "GELU, dropout": row((64,), nn.GELU, DROP),
        "ReLU, dropout": row((64,), nn.ReLU, DROP),
        "dropout, add, LayerNorm": lambda: add_norm(8, 8),
        "dropout, Linear": row((8, 8), DROP, partial(nn.Linear, 8, 8)),
        "Linear, dropout": row((8, 8), partial(nn.Linear, 8, 8), DROP),
        "dropout, convolution": row((1, 4, 4, 4), DROP, partial(nn.Conv2d, 4, 4, 3, padding=1)),
        "dropout, compiled": row((64,), DROP, compiled=True),
        "MLP, compiled": lambda: modules(mlp(16, nn.GELU), (8, 16), compiled=True),
        "MLP, a new p at each step": lambda: new_rates(mlp(16, nn.ReLU), 8, 16),
        "MLP 512, the input's gradient alone": lambda: input_gradient(mlp(512, nn.GELU), 256, 512),
        "MLP 512, gradient penalty": lambda: gradient_penalty(mlp(512, nn.GELU), 256, 512),
        "MLP 64, gradient penalty": lambda: gradient_penalty(mlp(64, nn.ReLU), 64, 64),
        "enable: attention, one query": lambda: enabled(lambda: one_query(256, 8, 77, 64)),
        "enable: dropout": lambda: enabled(lambda: stock_step(DROP, (64,))),
        "enable: dropout, eval": lambda: enabled(lambda: stock_step(DROP().eval, (64,))),
        "enable: encoder layer, compiled": lambda: enabled(lambda: stock_step(SMALL, (2, 64, 64), compiled=True)),
    },
}


def _seconds(step: Call, repeats: int) -> float:
    """By the wall clock, with no wait for a GPU."""
    step()  # it may first have to call `enable` or `disable`
    return timeit.timeit(step, "gc.enable()", number=repeats) / repeats


def rows(make: Callable[[], Pair], device: str, rounds: int) -> list[Row]:
    fastdrop.disable()  # an earlier case may have left it on
    with torch.device(device):
        pair = make()
    for step in pair:
        _seconds(step, 35)  # every length has then been compiled for
    found: Row = {"runtime": "C++" if loader.runtime() else "Python"}
    if rounds:
        repeats = max(3, round(0.004 / _seconds(pair.stock, 3)))
        timers = {name: partial(_seconds, step, repeats) for name, step in pair._asdict().items()}
        ours, stock = measure.turns(timers, rounds).values()
        found["stock_us"] = round(statistics.median(stock) * 1e6, 1)
        found["time"] = round(measure.median_ratio(ours, stock), 2)
    if device == "cuda":
        peaks = [max(peak_bytes(step) for _ in LENGTHS) or 1 for step in pair]  # both then see the longest
        found["peak"] = round(peaks[0] / peaks[1], 2)
        if measure.is_null_gpu():
            found["launches"] = "{}/{}".format(*map(measure.launches, pair))
    return [found]


def cases(options: argparse.Namespace) -> Cases:
    torch.autograd.set_multithreading_enabled(False)  # waking autograd's thread costs both alike, and adds noise
    torch.backends.cuda.enable_cudnn_sdp(False)  # so that a real GPU runs the null GPU's kernels
    torch.set_default_dtype(torch.bfloat16 if options.device == "cuda" else torch.float32)
    suffix = "" if loader.runtime() else ", no runtime"
    return {
        name + suffix: partial(rows, make, options.device, options.rounds)
        for name, make in CASES[options.device].items()
    }
