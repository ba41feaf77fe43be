"""The benchmark's cases."""

from typing import NamedTuple

from torch import nn

from benchmarks.models import MODELS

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
    "dropout_lora",
    "attention",
)


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...] = ()  # of the input
    outputs: int = 0  # or LoRA's rank
    p: float = 0.1
    activation: str | None = None
    shared_dims: tuple[int, ...] = ()
    taps: int = 3
    channels_last: bool = False
    transposed: bool = False
    training: bool = True
    dtype: str | None = None  # by default float32 on a CPU and bfloat16 on a GPU
    attention_dropout: bool = False  # for an op that names a whole model

    def __str__(self) -> str:
        words = [self.op, "x".join(map(str, self.shape)), self.outputs and f"to {self.outputs}", self.activation]
        words += ["conv" in self.op and f"{self.taps}x{self.taps}", self.channels_last and "nhwc", self.dtype]
        words += [self.shared_dims and "shared " + "+".join(map(str, self.shared_dims)), f"p={self.p}"]
        words += [self.transposed and "transposed", not self.training and "eval"]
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
        Case("dropout_lora", (8, 64), 4),
        Case("dropout_lora", (2048, 4096), 16),
        Case("dropout_lora", (2048, 4096), 16, dtype="bfloat16"),
        Case("dropout_lora", (2048, 4096), 64, dtype="bfloat16"),
        Case("linear_dropout", (8, 8), 8),
        Case("linear_dropout", (1024, 1024), 1024),
        Case("feed_forward", (1024, 512), 2048, activation="relu"),
        Case("feed_forward", (1024, 512), 2048, activation="gelu"),
        Case("dropout_conv", (1, 4, 4, 4), 4),
        Case("dropout_conv", (16, 64, 32, 32), 64),
        Case("dropout_conv", (16, 64, 32, 32), 64, **_CHANNELS),
        Case("dropout_conv", (6, 128, 40, 40), 128, **_CHANNELS),
        Case("dropout_conv", (6, 128, 40, 40), 128, channels_last=True, **_CHANNELS),
        Case("dropout_conv", (6, 224, 40, 40), 224, **_CHANNELS),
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
        Case("dropout_lora", (8192, 4096), 16),
        Case("dropout_lora", (8192, 4096), 256),
        Case("linear_dropout", (32768, 64), 4096),
        Case("linear_dropout", (16384, 4096), 4096),
        Case("linear_dropout", (16384, 1024), 4096, activation="gelu"),
        Case("feed_forward", (16384, 1024), 4096, activation="relu"),
        Case("feed_forward", (16384, 1024), 4096, activation="gelu"),
        Case("dropout_conv", (128, 128, 56, 56), 128, channels_last=True),
        Case("dropout_conv", (128, 256, 56, 56), 64, taps=1, channels_last=True),
        Case("dropout_conv", (16, 512, 64, 64), 512, channels_last=True, **_CHANNELS),
        Case("conv_dropout", (128, 128, 56, 56), 128, activation="relu", channels_last=True),
        Case("conv_dropout", (128, 128, 56, 56), 128, activation="relu"),
        *_MODELS,
    ],
}
