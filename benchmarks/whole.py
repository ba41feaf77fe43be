"""Forward plus backward of whole models: stock, under `enable`, with `convert` too, and with no dropout at all.

On a CPU: 2 layers in float32, and the bytes kept for backward. On a GPU: 12 layers in bfloat16, wall time and peak
memory. `time` and `memory` are ratios to the model with no dropout. A case is a model and its tokens: "BERT 512".
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastdrop
from benchmarks import measure, models
from benchmarks.measure import Variant
from benchmarks.records import Cases, Row
from fastdrop.comparison._variants import remove_dropout

LENGTHS = (128, 512, 1024)
BASELINE = "no dropout"
BESIDES_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The layers, of which an encoder and a decoder get half each; a batch's tokens, unless a sequence has more; the dtype.
SIZES = {"cpu": (2, 256, torch.float32), "cuda": (12, 16384, torch.bfloat16)}


def rows(name: str, tokens: int, device: str, rounds: int) -> list[Row]:
    """The four variants share their parameters and their inputs."""
    layers, batch_tokens, dtype = SIZES[device]
    batch = max(1, batch_tokens // tokens)
    with torch.device(device):
        model, make_inputs, loss = models.FAMILIES[name].build(tokens, batch, layers)
    model.to(device, dtype)
    inputs, parameters = make_inputs(device, dtype), list(model.parameters())

    def variant(switch: Callable[[], None], change: Callable[[nn.Module], nn.Module] = lambda model: model) -> Variant:
        forward: Callable[[], Tensor] = partial(loss, change(measure.twin(model)), inputs)
        if name.startswith("padded") and change is not remove_dropout:
            # Torch 2.11 gives cuDNN's attention any rate, and later versions only sixteenths. This makes them alike.
            forward = sdpa_kernel(BESIDES_CUDNN)(forward)
        return Variant(forward, [p for p in parameters if p.requires_grad], switch)

    plain = variant(fastdrop.disable, remove_dropout)
    if device == "cpu":
        fastdrop.disable()
        with torch.no_grad():
            if plain.forward() != plain.forward():
                raise RuntimeError(f"{name} has a dropout that remove_dropout does not find")
    variants = {
        "stock": variant(fastdrop.disable),
        "enable": variant(fastdrop.enable),
        "enable+convert": variant(fastdrop.enable, fastdrop.convert),
        BASELINE: plain,
    }
    return [{"batch": batch} | row for row in measure.compare(variants, BASELINE, device, rounds).values()]


def cases(options: argparse.Namespace) -> Cases:
    return {
        f"{name} {tokens}": partial(rows, name, tokens, options.device, options.rounds)
        for name, family in models.FAMILIES.items()
        for tokens in LENGTHS
        if tokens <= family.longest
    }
