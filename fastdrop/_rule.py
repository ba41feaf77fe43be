"""Decides between the mask inside a layer's products and a streaming pass beside torch's own.

The answer is a method: the name of the module that has the kernels, or "" for streaming. docs/performance.md has the
timings behind each limit.
"""

import math

import torch
from torch import Tensor

from fastdrop._dispatch import has_tensor_cores
from fastdrop._products import Conv, Linear, Product
from fastdrop._spec import Drop

NARROW = 64  # the most features on the other side of a Linear for which one tile spans them all
BLOCKED_FROM = 2**21  # elements; a smaller temporary stays in cache as it is
WIDEST_NORM = 8192  # a row must fit in registers


def _triton_serves(backend: str, x: Tensor) -> bool:
    return backend == "triton" or (backend == "auto" and x.is_cuda and has_tensor_cores(x.device.index))


def _has_kernels(backend: str, product: Product, x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    if not _triton_serves(backend, x) or x.numel() == 0 or weight.numel() == 0:
        return False
    if dtype is torch.float64 or (dtype is torch.bfloat16 and x.is_cpu):  # the interpreter has no bf16 product
        return False
    return isinstance(product, Linear) or (product.groups == 1 and x.dim() <= 4)


def _inside(backend: str, product: Product, dtype: torch.dtype, rows: int, columns: int, other: int) -> str:
    """For a dropped tensor of [rows, columns]. A wider product would draw the mask again for each of its tiles."""
    if isinstance(product, Conv):
        return "conv" if backend == "triton" else ""
    pays = other <= NARROW and dtype.itemsize == 2 and columns % 16 == 0 and other % 8 == 0 and rows * columns >= 2**24
    return "linear" if backend == "triton" or pays else ""


def _skipping_pays(drop: Drop, product: Product, x: Tensor, weight: Tensor) -> bool:
    """Each group packs its own weights, so it needs many pixels, and enough arithmetic on each to cover packing x."""
    pixels, channels = math.prod([x.shape[dim] for dim in drop.shared_dims]), weight.shape[1]
    outputs = weight.numel() // channels
    if x.is_cuda:  # with less work, its twelve launches cost the host more than the GPU saves
        aligned = weight.dtype.itemsize == 2 and channels % 16 == 0 and weight.shape[0] % 16 == 0
        large = pixels >= 4096 and outputs >= 2048 and x.numel() * outputs >= 2**38 and outputs <= 2 * pixels
        plain = isinstance(product, Linear) or (x.stride(1) == 1 and max(product.stride) == 1)
        return drop.p >= 0.5 and aligned and large and plain
    if weight.dtype.itemsize == 2:  # torch's 16-bit convolution backward is wrong for most channel counts
        return False
    if isinstance(product, Conv):  # sample by sample, torch's convolution loses much of its speed
        return drop.p >= 0.5 and pixels // math.prod(product.stride) >= 1024 and outputs >= 2048 and channels >= 256
    return drop.p >= 0.3 and min(pixels, outputs) >= 128 and pixels * weight.numel() >= 2**27


def before(drop: Drop, product: Product, x: Tensor, weight: Tensor) -> str:
    """For a dropout on the product's input."""
    skippable = bool(drop.shared_dims) and product.drops_whole_channels(x, drop.shared_dims)
    if x.is_cpu and drop.backend != "triton":
        if skippable and x.numel() > 0 and weight.numel() > 0 and _skipping_pays(drop, product, x, weight):
            return "compact"
        narrow = isinstance(product, Linear) and 0 < weight.shape[0] <= NARROW and not drop.shared_dims
        return "blocked" if narrow and x.numel() >= BLOCKED_FROM and x.is_contiguous() else ""
    if not _has_kernels(drop.backend, product, x, weight, weight.dtype):
        return ""
    if skippable and (drop.backend == "triton" or _skipping_pays(drop, product, x, weight)):
        return "skip"
    if isinstance(product, Linear) and not x.is_contiguous():
        return ""
    wider = x.dtype if x.dtype.itemsize > 2 else weight.dtype
    return _inside(drop.backend, product, wider, x.numel() // weight.shape[1], weight.shape[1], weight.shape[0])


def after(backend: str, activation: str | None, product: Product, x: Tensor, weight: Tensor, dtype: torch.dtype) -> str:
    """For a dropout on the product's output. Inside, each of the three products would work out the activation."""
    costly = activation not in (None, "relu") and backend != "triton"
    if costly or not _has_kernels(backend, product, x, weight, dtype):
        return ""
    return _inside(backend, product, dtype, x.numel() // weight.shape[1], weight.shape[0], weight.shape[1])


def is_dense(backend: str, product: Product, x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether a convolution should run as a Linear over its pixels. fp32 may not: the two have their own TF32 flags."""
    if not isinstance(product, Conv) or dtype.itemsize != 2 or not _has_kernels(backend, product, x, weight, dtype):
        return False
    pointwise = weight.numel() == weight.shape[0] * weight.shape[1] and max(product.stride) == 1
    if not pointwise or max(product.padding) > 0 or x.dim() != 4:
        return False
    return x.movedim(1, -1).is_contiguous() and product.channels_last(x, weight)


def fuses_norm(backend: str, x: Tensor, dtype: torch.dtype, width: int) -> bool:
    """For an x whose sum with the residual has this dtype."""
    return _triton_serves(backend, x) and dtype is not torch.float64 and x.numel() > 0 and width <= WIDEST_NORM
