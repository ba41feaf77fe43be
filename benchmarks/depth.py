"""Forward plus backward of vision models with stochastic depth: stock against converted.

On a GPU: whole models at 224 pixels under bfloat16 autocast, wall time and peak memory. On a CPU: the same depths at 64
pixels and a quarter of the width, in float32, and the bytes kept for backward. `time`, `memory` and `flops` are ratios
to stock. Four more models run when --only matches them, as `--only .` does.
"""

import argparse
import importlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from benchmarks import measure
from benchmarks.measure import Variant
from benchmarks.records import Cases, Row


class Size(NamedTuple):
    batch: int
    pixels: int
    shrink: int  # divides each width and number of heads


SIZES = {"cpu": Size(32, 64, 4), "cuda": Size(128, 224, 1)}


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

    def variant(twin: Callable[[Tensor], Any]) -> Variant:
        def loss() -> Tensor:
            with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
                out = twin(images)
            return getattr(out, "pooler_output", out).float().square().mean()

        return Variant(loss, list(model.parameters()), fastdrop.disable)

    twins: dict[str, Any] = {"stock": model, "converted": fastdrop.convert(measure.twin(model))}
    if compiles:
        twins |= {f"{label} compiled": torch.compile(twin, fullgraph=True) for label, twin in twins.items()}
    return {label: variant(twin) for label, twin in twins.items()}


def _flops(variant: Variant) -> int:
    """Of forward. Backward's are in proportion."""
    with FlopCounterMode(display=False) as counter:
        variant.forward()
    return counter.get_total_flops()


def rows(build: Callable[[Size, float], nn.Module], size: Size, p: float, options: argparse.Namespace) -> Iterable[Row]:
    with torch.device(options.device):  # on a GPU, initialising takes no time
        images = torch.randn(size.batch, 3, size.pixels, size.pixels)
        model = build(size, p)
    contenders = variants(model.to(options.device).train(), images, options.compile)
    found = measure.compare(contenders, "stock", options.device, options.rounds)
    found["converted"]["flops"] = round(_flops(contenders["converted"]) / _flops(contenders["stock"]), 3)
    if images.is_cuda and measure.is_null_gpu():
        from benchmarks.traffic import bytes_moved  # it needs Triton

        for label in ("stock", "converted"):
            found[label]["moved_MiB"] = round(bytes_moved(contenders[label].step) / 2**20)
    return found.values()


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compile", action="store_true", help="also run both under torch.compile, which takes minutes")
    parser.add_argument("--batch", type=int, help="in place of 32 on a CPU and 128 on a GPU")
    parser.add_argument("--rate", type=float, help="in place of each recipe's")


def cases(options: argparse.Namespace) -> Cases:
    if measure.is_null_gpu():  # it has no NVRTC for timm's initialiser
        Tensor.erfinv_ = lambda self: self  # type: ignore[method-assign]
    size = SIZES[options.device]._replace(batch=options.batch or SIZES[options.device].batch)
    return {
        f"{name}, p={options.rate or p}, batch {size.batch}": partial(rows, build, size, options.rate or p, options)
        for name, (build, p) in (MODELS | BY_NAME if options.only.pattern else MODELS).items()
    }
