"""Each op at the sizes of real models, where the rule picks each of its methods for a GPU."""

from typing import NamedTuple

import torch
from oracle import NORM


class Case(NamedTuple):
    op: str
    shapes: dict
    options: dict
    launches: tuple  # of a step, for each of LAYOUTS
    fused: tuple | None = None  # where they differ with Triton's kernels


LAYOUTS = ["contiguous", "permuted", "sliced"]  # permuted is time first, or channels last
TOKENS, IMAGES, LONG = (32, 128, 768), (32, 64, 28, 28), (32, 256, 4096)
CONV = {"x": IMAGES, "weight": (64, 64, 3, 3), "bias": (64,)}
CASES = {
    "dropout": Case("dropout", {"x": TOKENS}, {}, (2, 2, 3)),
    "channels": Case("dropout", {"x": IMAGES}, {"shared_dims": (2, 3)}, (2, 2, 3)),
    "relu": Case("dropout", {"x": TOKENS}, {"activation": "relu"}, (2, 2, 3)),
    "gelu": Case("dropout", {"x": TOKENS}, {"activation": "gelu"}, (2, 2, 4)),
    "add": Case("dropout", {"x": TOKENS, "residual": TOKENS}, {}, (2, 3, 3)),
    "norm": Case(NORM, {"x": TOKENS, "residual": TOKENS, "weight": (768,), "bias": (768,)}, {}, (5, 7, 6), (3, 3, 6)),
    "narrow": Case("dropout_linear", {"x": TOKENS, "weight": (16, 768)}, {}, (5, 7, 6)),
    "lora": Case("dropout_linear", {"x": LONG, "weight": (16, 4096)}, {}, (5, 7, 6), (4, 7, 6)),
    "wide": Case("dropout_linear", {"x": TOKENS, "weight": (512, 768)}, {"activation": "gelu"}, (5, 7, 7)),
    "linear": Case("linear_dropout", {"x": TOKENS, "weight": (3072, 768), "bias": (3072,)}, {}, (7, 9, 9), (6, 9, 9)),
    "upward": Case("linear_dropout", {"x": (32, 256, 64), "weight": (4096, 64)}, {}, (5, 6, 6), (5, 7, 7)),
    "dropout_conv": Case("dropout_conv", CONV, {"padding": 1}, (7, 8, 8)),
    "conv_dropout": Case("conv_dropout", CONV, {"padding": 1, "activation": "relu"}, (7, 8, 9), (7, 7, 9)),
}


def inputs(case, dtype, layout="contiguous"):
    """x has a history, as it does anywhere but in a model's first layer."""
    tensors = {name: torch.randn(shape, dtype=dtype, device="cuda") for name, shape in case.shapes.items()}
    if "weight" in tensors:
        tensors["weight"] /= tensors["weight"][0].numel() ** 0.5
    if layout == "permuted" and tensors["x"].dim() == 4:
        tensors = {k: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for k, t in tensors.items()}
    elif layout == "permuted":
        tensors["x"] = tensors["x"].transpose(0, 1).contiguous().transpose(0, 1)
    tensors = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    x = tensors["x"]
    return tensors | {"x": torch.cat([x, x], 1)[:, : x.shape[1]] if layout == "sliced" else x.clone()}
