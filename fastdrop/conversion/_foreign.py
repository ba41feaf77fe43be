"""Other libraries' layers and activations that a rule may fuse, once they are proven to be torch's functions."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.conversion import _apart
from fastdrop.conversion._proof import Mismatch, prove
from fastdrop.conversion._skipping import SCALES
from fastdrop.sequential import (
    ACTIVATION,
    ACTIVATION_KINDS,
    FORWARDS,
    FUNCTION,
    GELU,
    GELU_TANH,
    KINDS,
    LINEAR,
    SILU,
    kind_of,
)


def _transposed_linear(self: Any, x: Tensor) -> Tensor:
    shape = x.size()[:-1] + (self.nf,)  # noqa: RUF005
    return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(shape)


def _kind_of_act(self: Any) -> int:
    act = self.act
    if type(act) is partial and act.func is F.gelu and not act.args and act.keywords == {"approximate": "tanh"}:
        return GELU_TANH
    return kind_of(act, FUNCTION)


# By module and class: what its forward must compute, and for an activation what gives an instance's kind.
_CLASSES: dict[tuple[str, str], tuple[Callable, Callable | None]] = {
    ("transformers.pytorch_utils", "Conv1D"): (_transposed_linear, None),
    ("transformers.activations", "GELUActivation"): (lambda self, input: self.act(input), _kind_of_act),
    ("transformers.activations", "GELUTanh"): (lambda self, input: self.act(input), _kind_of_act),
    ("transformers.activations", "SiLUActivation"): (lambda self, input: F.silu(input), lambda self: SILU),
    ("timm.layers.activations", "GELU"): (lambda self, input: F.gelu(input), lambda self: GELU),
    ("timm.layers.activations", "GELUTanh"): (
        lambda self, input: F.gelu(input, approximate="tanh"),
        lambda self: GELU_TANH,
    ),
}
# The same for a LayerScale, with the name of its parameter.
_BY_LAMBDA = lambda self, hidden_state: hidden_state * self.lambda1, "lambda1"
_SCALES: dict[tuple[str, str], tuple[Callable, str]] = {
    ("timm.layers.layer_scale", "LayerScale"): (
        lambda self, x: NotImplemented if self.inplace else x * self.gamma,
        "gamma",
    ),
    **{
        (f"transformers.models.{model}.modeling_{model}", f"{prefix}LayerScale"): _BY_LAMBDA
        for model, prefix in (
            ("dinov2", "Dinov2"),
            ("dinov2_with_registers", "Dinov2WithRegisters"),
            ("dinov3_vit", "DINOv3ViT"),
        )
    },
}


def admit(cls: Any) -> list[Mismatch]:
    """Lets the class fuse if it is one of these, or says why not."""
    if (entry := _CLASSES.get((cls.__module__, cls.__qualname__))) is None:
        return []
    try:
        prove(cls, entry[0])
    except Mismatch as mismatch:
        KINDS.pop(cls, None)
        return [mismatch]
    if entry[1]:
        ACTIVATION_KINDS[cls] = entry[1]
    FORWARDS[cls], KINDS[cls] = cls.forward, ACTIVATION if entry[1] else LINEAR
    return []


def admit_imported() -> None:
    """For a model that is being loaded, which shows only its converted classes."""
    for module, name in _CLASSES:
        if (cls := getattr(sys.modules.get(module), name, None)) and cls not in KINDS:
            admit(cls)
    for (module, name), (forward, parameter) in _SCALES.items():
        if (cls := getattr(sys.modules.get(module), name, None)) and cls not in SCALES:
            with suppress(Mismatch):  # it then runs its own code
                prove(cls, forward)
                FORWARDS[cls], SCALES[cls] = cls.forward, parameter
    _apart.admit_imported()
