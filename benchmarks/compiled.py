"""Forward plus backward of hand-written blocks under Inductor: with no dropout, stock, and under `enable` alone.

python -m benchmarks.compiled [--device cuda] [--only REGEX] [--rounds N] [--csv FILE]

On a CPU: float32, time and the bytes kept for backward. On a GPU: bfloat16, wall time and peak memory. Each figure is
followed by its ratio to the blocks with no dropout. `--rounds 0` times nothing.
"""

import gc
import importlib.util
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdrop
from benchmarks import measure
from benchmarks.host import peak_bytes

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


class Size(NamedTuple):
    batch: int
    dtype: torch.dtype
    memory: str  # what is counted


SIZES = {"cpu": Size(1, torch.float32, "kept"), "cuda": Size(32, torch.bfloat16, "peak")}


class Variant(NamedTuple):
    forward: Callable[[], Tensor]
    inputs: list[Tensor]
    grad: Tensor

    def step(self) -> object:
        return torch.autograd.grad(self.forward(), self.inputs, self.grad)


def variant(name: str, label: str, device: str, layers: int = LAYERS) -> Variant:
    (block, shape), size = BLOCKS[name], SIZES[device]
    with torch.device(device):
        model = nn.Sequential(*[block(DROPOUTS[label]) for _ in range(layers)]).to(size.dtype)
        x = torch.randn(size.batch, *shape, dtype=size.dtype, requires_grad=True)
    compiled = torch.compile(lambda x: model(x), fullgraph=True, dynamic=False)
    return Variant(lambda: compiled(x), [x, *model.parameters()], torch.randn_like(x))


def held_bytes(variant: Variant, device: str) -> int:
    variant.step()
    if device == "cpu":
        return measure.kept_bytes(variant.forward, variant.inputs)
    gc.collect()  # garbage freed during the step would lower its peak
    return peak_bytes(variant.step)


def compare(name: str, device: str, rounds: int) -> list[dict[str, object]]:
    """A row for each variant."""
    torch.compiler.reset()  # the variants of all blocks would pass Dynamo's limit for one function
    variants = {label: variant(name, label, device) for label in DROPOUTS}
    held = {label: held_bytes(each, device) for label, each in variants.items()}
    steps, rows = {label: each.step for label, each in variants.items()}, []
    times = measure.interleaved(steps, device, rounds) if rounds else {}
    for label, count in held.items():
        row = {"block": name, "device": device, "variant": label, "ms": "", "time": ""}
        if times:
            row |= {"ms": round(times[label] / 1e3, 3), "time": round(times[label] / times[BASELINE], 3)}
        row |= {"counted": SIZES[device].memory, "MiB": round(count / 2**20, 1)}
        rows.append(row | {"memory": round(count / held[BASELINE], 3)})
    return rows


def _line(rows: list[dict[str, object]]) -> str:
    timed = "{ms:>6.2f} ms {time:.2f}x " if rows[0]["ms"] != "" else ""
    cells = [("{variant} " + timed + "{MiB:>5.0f} MiB {memory:.3f}x").format(**row) for row in rows]
    return " | ".join([f"{rows[0]['block']:<8}", *cells])


def main() -> None:
    options = measure.option_parser(__doc__, "cpu", 15).parse_args()
    if importlib.util.find_spec("nullgpu"):  # it has no plans for cuDNN's attention
        torch.backends.cuda.enable_cudnn_sdp(False)
    fastdrop.enable()
    for name in BLOCKS:
        if re.search(options.only, name):
            rows = compare(name, options.device, options.rounds)
            print(_line(rows), flush=True)
            measure.append_csv(options.csv, rows)


if __name__ == "__main__":
    main()
