"""Forward plus backward of hand-written blocks under Inductor: with no dropout, stock, and under `enable` alone.

On a CPU: float32, and the bytes kept for backward. On a GPU: bfloat16, wall time and peak memory. `time` and `memory`
are ratios to the blocks with no dropout.
"""

import argparse
from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdrop
from benchmarks.measure import Variant, compare
from benchmarks.measure import held_bytes as held_bytes
from benchmarks.records import Cases, Row

BASELINE = "no dropout"
P, LAYERS = 0.1, 2
WIDTH, HEADS, CHANNELS = 768, 12, 128


class StockDropout(nn.Module):
    """What nn.Dropout compiles to without `enable`. Switching that between turns would discard the compiled graphs."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.native_dropout(x, P, True)[0]


DROPOUTS = {BASELINE: nn.Identity(), "stock": StockDropout(), "enable": nn.Dropout(P)}


class NanoGPT(nn.Module):
    """Its attention drops nothing, since `enable` leaves a GPU's fused attention to torch."""

    def __init__(self, dropout: nn.Module) -> None:
        super().__init__()
        self.norm_1, self.qkv, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm_2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        heads = [part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norm_1(x)).split(WIDTH, 2)]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.project(attended))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm_2(x)))))


class SwiGLU(nn.Module):
    def __init__(self, dropout: nn.Module) -> None:
        super().__init__()
        self.norm, self.dropout = nn.RMSNorm(WIDTH), dropout
        self.gate, self.up = nn.Linear(WIDTH, 2048, bias=False), nn.Linear(WIDTH, 2048, bias=False)
        self.down = nn.Linear(2048, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return x + self.dropout(self.down(self.dropout(F.silu(self.gate(normed)) * self.up(normed))))


class UNet(nn.Module):
    """The residual block of diffusion models."""

    def __init__(self, dropout: nn.Module) -> None:
        super().__init__()
        self.norm_1, self.conv_1 = nn.GroupNorm(32, CHANNELS), nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.norm_2, self.conv_2 = nn.GroupNorm(32, CHANNELS), nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv_1(F.silu(self.norm_1(x)))
        return x + self.conv_2(self.dropout(F.silu(self.norm_2(hidden))))


# Each block, and the shape of one sample.
BLOCKS = {"nanoGPT": (NanoGPT, (512, WIDTH)), "SwiGLU": (SwiGLU, (512, WIDTH)), "UNet": (UNet, (CHANNELS, 64, 64))}
SIZES = {"cpu": (1, torch.float32), "cuda": (32, torch.bfloat16)}  # the batch and the dtype


def variant(name: str, label: str, device: str, layers: int = LAYERS) -> Variant:
    (block, shape), (batch, dtype) = BLOCKS[name], SIZES[device]
    with torch.device(device):
        model = nn.Sequential(*[block(DROPOUTS[label]) for _ in range(layers)]).to(dtype)
        x = torch.randn(batch, *shape, dtype=dtype, requires_grad=True)
    compiled = torch.compile(lambda x: model(x), fullgraph=True, dynamic=False)
    return Variant(lambda: compiled(x), [x, *model.parameters()], grad=torch.randn_like(x))


def rows(name: str, device: str, rounds: int) -> Iterable[Row]:
    fastdrop.enable()
    torch.compiler.reset()  # the variants of all blocks would pass Dynamo's limit for one function
    return compare({label: variant(name, label, device) for label in DROPOUTS}, BASELINE, device, rounds).values()


def cases(options: argparse.Namespace) -> Cases:
    return {name: partial(rows, name, options.device, options.rounds) for name in BLOCKS}
