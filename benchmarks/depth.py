"""Forward plus backward of vision models with stochastic depth: stock against converted.

python -m benchmarks.depth [--device cuda] [--only REGEX] [--rounds N] [--csv FILE] [--compile] [--batch N] [--rate P]

On a GPU: whole models at 224 pixels under bfloat16 autocast, wall time and peak memory. On a CPU: the same depths at 64
pixels and a fraction of the width, in float32, time and the bytes kept for backward. `left` is the share of the stock
model's FLOPs that the converted one computes. `--rounds 0` times nothing. On the null GPU the time is the host's.
"""

import argparse
import copy
import importlib
import importlib.util
import re
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from benchmarks.measure import append_csv, option_parser
from benchmarks.whole import Variant, _bytes, _times


class Size(NamedTuple):
    batch: int
    pixels: int
    shrink: int  # divides each width and number of heads
    memory: str  # what is counted


SIZES = {"cpu": Size(32, 64, 4, "kept"), "cuda": Size(128, 224, 1, "peak")}


def _vit(name: str, width: int, size: Size, p: float) -> nn.Module:
    sizes = {"img_size": size.pixels, "embed_dim": width // size.shrink, "num_heads": width // size.shrink // 64}
    return importlib.import_module("timm").create_model(name, drop_path_rate=p, **sizes)


def _by_width(cls: str, width: int, size: Size, p: float, **options: Any) -> nn.Module:
    model = getattr(importlib.import_module("timm.models"), cls)
    return model(img_size=(size.pixels,) * 2, embed_dim=width // size.shrink, drop_path_rate=p, **options)


def _deit3(size: Size, p: float) -> nn.Module:
    """Its recipe has one rate for all blocks, where timm's rises from 0."""
    model: Any = _vit("deit3_large_patch16_224", 1024, size, p)
    for block in model.blocks:
        block.drop_path1, block.drop_path2 = (importlib.import_module("timm.layers").DropPath(p) for _ in range(2))
    return model


def _convnext(size: Size, p: float) -> nn.Module:
    convnext = importlib.import_module("torchvision.models.convnext")
    widths = [width // size.shrink for width in (128, 256, 512, 1024)]
    stages = map(convnext.CNBlockConfig, widths, [*widths[1:], None], (3, 3, 27, 3))
    return convnext.ConvNeXt(list(stages), p).to(memory_format=torch.channels_last)


def _swin(size: Size, p: float) -> nn.Module:
    heads, window = [count // size.shrink for count in (4, 8, 16, 32)], [7 if size.pixels == 224 else 4] * 2
    swin = importlib.import_module("torchvision.models.swin_transformer").SwinTransformer
    return swin([4, 4], 128 // size.shrink, [2, 2, 18, 2], heads, window, stochastic_depth_prob=p)


def _dinov2(size: Size, p: float) -> nn.Module:
    transformers = importlib.import_module("transformers")
    sizes = {"hidden_size": 768 // size.shrink, "num_attention_heads": 12 // size.shrink, "image_size": size.pixels}
    return transformers.Dinov2Model(transformers.Dinov2Config(drop_path_rate=p, **sizes))


# Each with its recipe's rate. Those in BY_NAME run only if `--only` asks for them.
MODELS: dict[str, tuple[Callable[[Size, float], nn.Module], float]] = {
    "DeiT-III large": (_deit3, 0.45),
    "ConvNeXt base": (_convnext, 0.5),
    "Swin base": (_swin, 0.5),
    "Dinov2 base": (_dinov2, 0.3),
}
BY_NAME: dict[str, tuple[Callable[[Size, float], nn.Module], float]] = {
    "EVA-02 base": (partial(_vit, "eva02_base_patch14_224", 768), 0.1),
    "SigLIP base": (partial(_vit, "vit_base_patch16_siglip_224", 768), 0.2),
    "Mixer base": (partial(_by_width, "MlpMixer", 768, num_blocks=12), 0.1),
    "Hiera base": (partial(_by_width, "Hiera", 96), 0.1),
}


def variants(model: nn.Module, images: Tensor, compiles: bool) -> dict[str, Variant]:
    """They share their parameters and their inputs."""
    parameters = list(model.parameters())

    def variant(twin: Callable[[Tensor], Any]) -> Variant:
        def loss() -> Tensor:
            with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
                out = twin(images)
            return getattr(out, "pooler_output", out).float().square().mean()

        return Variant(fastdrop.disable, loss, parameters)

    converted = fastdrop.convert(copy.deepcopy(model, {id(parameter): parameter for parameter in parameters}))
    twins: dict[str, Any] = {"stock": model, "converted": converted}
    if compiles:
        twins |= {f"{label} compiled": torch.compile(twin, fullgraph=True) for label, twin in twins.items()}
    return {label: variant(twin) for label, twin in twins.items()}


def _flops(variant: Variant) -> int:
    """Of forward. Backward's are in proportion."""
    with FlopCounterMode(display=False) as counter:
        variant.forward()
    return counter.get_total_flops()


def compare(name: str, options: argparse.Namespace) -> list[dict[str, object]]:
    """A row for each variant. Its `time` is the median over rounds of its ratio to stock."""
    (build, p), device = (MODELS | BY_NAME)[name], options.device
    size, p = SIZES[device]._replace(batch=options.batch or SIZES[device].batch), options.rate or p
    with torch.device(device):  # on a GPU, initialising takes no time
        images = torch.randn(size.batch, 3, size.pixels, size.pixels)
        model = build(size, p)
    contenders = variants(model.to(device).train(), images, options.compile)
    held = {label: _bytes(variant, device) for label, variant in contenders.items()}
    times = _times(contenders, device, options.rounds) if options.rounds else {}
    left, rows = _flops(contenders["converted"]) / _flops(contenders["stock"]), []
    for label, count in held.items():
        row = {"model": name, "device": device, "batch": size.batch, "p": p, "variant": label}
        row |= {"left": round(left, 3) if "converted" in label else 1.0, "ms": "", "time": ""}
        if times:
            ratios = [ours / stock for ours, stock in zip(times[label], times["stock"], strict=True)]
            row |= {"ms": round(statistics.median(times[label]) * 1e3, 1), "time": round(statistics.median(ratios), 3)}
        rows.append(
            row | {"counted": size.memory, "MiB": round(count / 2**20), "memory": round(count / held["stock"], 3)}
        )
    return rows


def main() -> None:
    parser = option_parser(__doc__, "cpu", 5)
    parser.add_argument("--compile", action="store_true", help="also run both under torch.compile, which takes minutes")
    parser.add_argument("--batch", type=int, help="in place of 32 on a CPU and 128 on a GPU")
    parser.add_argument("--rate", type=float, help="in place of each recipe's")
    options = parser.parse_args()
    if importlib.util.find_spec("nullgpu"):  # it has no plans for cuDNN's attention, nor NVRTC for timm's initialiser
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.autograd.set_multithreading_enabled(False)
        Tensor.erfinv_ = lambda self: self  # type: ignore[method-assign]
    for name in filter(re.compile(options.only).search, MODELS | BY_NAME if options.only else MODELS):
        try:
            rows = compare(name, options)
        except ModuleNotFoundError as error:
            print(f"{name} is skipped: it needs {error.name}")
            continue
        timed = "{ms:>6.1f} ms {time:.3f}x " * bool(options.rounds)
        cells = [("{variant} " + timed + "{MiB:>5} MiB {memory:.3f}x").format(**row) for row in rows]
        print(" | ".join(["{model:<14} {batch:>3} p={p:<4} left {left:.3f}".format(**rows[1]), *cells]), flush=True)
        append_csv(options.csv, rows)


if __name__ == "__main__":
    main()
