"""Chooses what serves a call. docs/performance.md has the timings behind each limit."""

import math
import warnings
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from fastdrop.backends import elementwise, native, proof, triton
from fastdrop.backends.method import Method
from fastdrop.runtime import private
from fastdrop.runtime.drop import DTYPES, Backend, Drop
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.library import NARROW, Conv, Layer, Linear
from fastdrop.runtime.private import example_size

BIAS_FROM = 2**20  # elements; with fewer, a pass saved on a GPU is as short as a launch
WIDEST_NORM = 8192  # a row must fit in registers
WIDEST_HEAD = 128  # of attention on a GPU; a wider one's gradients do not fit in registers
UNMASKED_FROM = 2**18  # elements of a CPU's LoRA; with no mask to fuse, fewer gain too little from a backward of ours
SKIPS_FROM = 0.05  # a drop path's rate; below it, skipping saves less than any pass that it adds
COMPILED_SKIPS_FROM = 0.1  # no lower than that. Inductor fuses all of a stock drop path into its neighbours
FORK_FROM = {"cpu": 2**16, "cuda": 2**24}  # elements; with fewer, a pass saved is shorter than a node in Python
UNFUSED = (Backend.STOCK, Backend.REFERENCE)


def _size(tensor: Tensor) -> int:
    return example_size(tensor.numel())


def why_not(backend: Backend, device: torch.device) -> str | None:
    """Why a backend cannot serve a CPU or CUDA device, or None if it can."""
    return (native if backend is Backend.NATIVE else triton).why_not(device)


def is_proven(family: str, x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Ask this last, because the first answer takes seconds. An elementwise family is asked for with no dtype."""
    return x.is_cpu or forced() is not None or proof.holds(family, x.device, dtype)


def obstacle(drop: Drop, x: Tensor, others: tuple[Tensor | None, ...]) -> str | None:
    """Why no kernel of any backend takes these tensors."""
    if not private.is_plain(x):
        return "x is not a plain, strided CPU or CUDA tensor"
    for other in others:
        if other is not None and not private.is_plain(other):
            return "an operand is not a plain, strided CPU or CUDA tensor"
    if x.dtype not in DTYPES:
        return f"there is no kernel for {x.dtype}"
    if len(drop.shared_dims) > 2 and x.dim() > max(6, len(drop.shared_dims) + 3):
        return "shared_dims may cut the dimensions into more than three stretches"
    return "an exported or traced graph holds only stock ops" if private.is_exporting() else None


def backend_for(drop: Drop, key: Tensor | None, x: Tensor, *others: Tensor | None) -> Backend:
    """What makes the mask in an elementwise pass."""
    choice = forced()
    if choice is Backend.REFERENCE or (choice is None and private.is_transformed()):
        return Backend.REFERENCE
    reason = obstacle(drop, x, (key, *others))
    if choice is not None:
        if private.is_transformed():
            reason = "torch.func and forward-mode AD need the reference backend"
        if reason := reason or why_not(choice, x.device):
            raise RuntimeError(f"the {choice.name.lower()} backend cannot serve this call: {reason}")
        return choice
    if reason is None:
        for backend in (Backend.NATIVE,) if x.is_cpu else (Backend.NATIVE, Backend.TRITON):
            family = "CUDA elementwise" if backend is Backend.NATIVE else "Triton elementwise"
            if why_not(backend, x.device) is None and is_proven(family, x):
                return backend
        if why_not(Backend.NATIVE, x.device):  # a failed check gives its own warning
            _warn_once(x.device)
    return Backend.STOCK if key is None else Backend.REFERENCE


@cache
def _warn_once(device: torch.device) -> None:
    lost = "dropout there runs stock torch ops, with their time and memory"
    warnings.warn(f"fastdrop has no kernels for {device}, so {lost}: {native.why_not(device)}", stacklevel=2)


def converts(source: torch.dtype, target: torch.dtype) -> bool:
    """Kernels convert between float32 and the 16-bit types only."""
    return source is target or source.itemsize + target.itemsize == 6


def _triton_serves(x: Tensor) -> bool:
    return forced() is Backend.TRITON or (forced() is None and x.is_cuda and triton.has_tensor_cores(x.device))


def has_kernels(layer: Layer, x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    if not (isinstance(layer, Linear) or (layer.groups == 1 and x.dim() <= 4)) or dtype is torch.float64:
        return False
    if not _triton_serves(x) or not _size(x) or weight.numel() == 0:
        return False
    return not (dtype is torch.bfloat16 and triton.is_interpreting())  # the interpreter has no bf16 matmul


def fuses_lora(drop: Drop, x: Tensor, down: Tensor, input_dtype: torch.dtype, adapter_dtype: torch.dtype) -> bool:
    if x.is_cpu and drop.backend is Backend.NATIVE:
        return cpu_multiplies(down.shape[0], adapter_dtype) and (drop.p > 0 or _size(x) >= UNMASKED_FROM)
    if forced() is not Backend.TRITON and not (input_dtype.itemsize == 2 and x.shape[-1] % 8 == 0):
        return False
    family = "LoRA" if down.shape[0] <= NARROW else "high-rank LoRA"
    family = family if adapter_dtype is input_dtype else f"mixed {family}"
    return has_kernels(Linear(), x, down, input_dtype) and is_proven(family, x, input_dtype)


def backend_for_samples(drop: Drop, key: Tensor | None, x: Tensor, *others: Tensor | None) -> Backend:
    """What orders and moves the samples of a drop path. On a GPU only Triton does."""
    if not x.is_cuda or obstacle(drop, x, (key, *others)) or private.is_transformed():
        return backend_for(drop, key, x, *others)
    if forced() is not Backend.REFERENCE and triton.why_not(x.device) is None and is_proven("samples", x):
        return Backend.TRITON
    return Backend.STOCK if key is None and forced() is None else Backend.REFERENCE


def sums_gradients(x: Tensor) -> bool:
    """Whether the pass that scatters a branch's gradient also adds the residual's."""
    return _size(x) >= FORK_FROM[x.device.type]


def scales_rows(backend: Backend, dtype: torch.dtype) -> bool:
    """Whether a drop path's kernels take a LayerScale. Triton's add up its gradient in float32."""
    return backend is Backend.NATIVE or dtype is not torch.float64


def _masks_tiles(layer: Layer, dtype: torch.dtype, rows: int, columns: int, other: int) -> Method | None:
    """For a dropped tensor of [rows, columns]. A wider layer would draw the mask again for each of its tiles."""
    if isinstance(layer, Conv):
        return Method.CONV if forced() is Backend.TRITON else None
    pays = other <= NARROW and dtype.itemsize == 2 and columns % 16 == 0 and other % 8 == 0 and rows * columns >= 2**24
    return Method.GEMM if forced() is Backend.TRITON or pays else None


def _skipping_pays(drop: Drop, layer: Layer, x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Each group packs its own weights, so it needs many pixels, and enough arithmetic on each to cover packing x."""
    pixels, batch = example_size(math.prod([x.shape[dim] for dim in drop.shared_dims])), example_size(x.shape[0])
    channels, outputs = weight.shape[1], weight.numel() // weight.shape[1]
    if dtype.itemsize == 2:  # for most numbers of channels torch's GEMM is slow, and its convolution outruns ours
        return False
    if isinstance(layer, Conv):
        each = example_size(math.prod(layer.output_shape(x, weight)[2:]))
        large = each >= 192 and batch * each >= 1024 and drop.p * batch * each * weight.numel() >= 2**26
        wide = channels >= 32 and len(weight) >= 64 and outputs >= 512 * math.prod(layer.stride)
        fits = math.prod(x.shape[2:]) < 2**31
        return drop.p >= 0.3 and large and wide and fits and not native.is_outrun_by_torch(dtype)
    return drop.p >= 0.3 and min(pixels, outputs) >= 128 and pixels * weight.numel() >= 2**27


def needs_torch_products(x: Tensor) -> bool:
    """FlopCounterMode knows only torch's own matrix ops, and no kernel can be chosen for a size that is unknown."""
    return (private.is_counting_flops() and forced() is None) or private.has_unknown_size(x)


def is_narrow(layer: Layer, weight: Tensor) -> bool:
    return isinstance(layer, Linear) and 0 < weight.shape[0] <= NARROW


def cpu_multiplies(rank: int, dtype: torch.dtype) -> bool:
    """Whether the CPU's narrow kernel gains. At a low rank its time is in the memory and the mask, not the products."""
    return forced() is Backend.NATIVE or not native.is_outrun_by_torch(dtype) or rank <= 16


def _narrow_pays(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """A few rows do not repay packing a large weight, and many short ones waste most of each vector."""
    outputs, width = map(example_size, weight.shape)
    is_small = _size(x) <= 2**12 and _size(weight) <= 2**12
    return cpu_multiplies(outputs, dtype) and (is_small or (width >= 64 and _size(x) >= 8 * width))


def before(drop: Drop, layer: Layer, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Method:
    """For a dropout on the input of a layer that runs in `dtype`."""
    if x.is_cpu and drop.backend is Backend.NATIVE:
        if not _size(x) or not weight.numel():
            return Method.LIBRARY
        skippable = bool(drop.shared_dims) and layer.drops_whole_channels(x, drop.shared_dims)
        if skippable and _skipping_pays(drop, layer, x, weight, dtype):
            return Method.SKIP_CONV if isinstance(layer, Conv) else Method.SKIP
        fuses = is_narrow(layer, weight) and not drop.shared_dims and x.is_contiguous()
        return Method.NARROW if fuses and _narrow_pays(x, weight, dtype) else Method.LIBRARY
    if not has_kernels(layer, x, weight, dtype):
        return Method.LIBRARY
    if isinstance(layer, Linear) and not x.is_contiguous():
        return Method.LIBRARY
    wider = x.dtype if x.dtype.itemsize > 2 else dtype
    method = _masks_tiles(layer, wider, _size(x) // weight.shape[1], weight.shape[1], weight.shape[0])
    return method if method and is_proven("dropout-Linear", x, dtype) else Method.LIBRARY


def after(drop: Drop, layer: Layer, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Method:
    """For a dropout on the layer's output. Each of the three kernels would work out a costly activation again."""
    costly = drop.activation not in (None, "relu") and forced() is not Backend.TRITON
    if costly or not has_kernels(layer, x, weight, dtype):
        return Method.LIBRARY
    method = _masks_tiles(layer, dtype, _size(x) // weight.shape[1], weight.shape[0], weight.shape[1])
    return method if method and is_proven("Linear-dropout", x, dtype) else Method.LIBRARY


def sums_bias(drop: Drop, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether backward's pass over a tensor of this shape also sums the bias's gradient, and saves reading it again."""
    if not _triton_serves(like) or dtype is torch.float64:
        return False
    sizes, fewest = [example_size(size) for size in shape], 1 if forced() is Backend.TRITON else BIAS_FROM
    return math.prod(sizes) >= fewest and elementwise.can_sum(drop, sizes) and is_proven("bias", like, dtype)


def adds_bias(drop: Drop, layer: Layer, x: Tensor, dtype: torch.dtype) -> bool:
    """Whether the elementwise pass takes the bias: where torch would spend a pass on it, and round no less often."""
    if isinstance(layer, Conv):
        return (x.is_cuda or drop.backend is Backend.TRITON) and layer.groups == 1
    return x.is_cpu and dtype.itemsize > 2 and _size(x) >= 2**16


def adds_bias_alone(layer: Layer, x: Tensor, weight: Tensor) -> bool:
    """Whether a pass of ours adds the bias of a layer that no dropout follows. A compiler has as good a one."""
    if not x.is_cuda or not isinstance(layer, Conv) or layer.groups != 1 or private.is_compiling():
        return False
    return math.prod(layer.output_shape(x, weight)) >= BIAS_FROM


def runs_as_linear(conv: Conv, x: Tensor, weight: Tensor, dtype: torch.dtype, dropout_first: bool) -> bool:
    """Whether a convolution gains as a Linear over its pixels. fp32 may not be one: each has its own TF32 flag."""
    pointwise = x.dim() == 4 and weight.shape[2:] == (1, 1) and max(conv.stride) == 1 and max(conv.padding) == 0
    if not pointwise or dtype.itemsize != 2 or not has_kernels(conv, x, weight, dtype):
        return False
    if not x.movedim(1, -1).is_contiguous() or conv.output_order(x, weight)[-1] != 1:
        return False
    outputs, channels = weight.shape[:2]
    widths = (channels, outputs) if dropout_first else (outputs, channels)
    return _masks_tiles(Linear(), dtype, _size(x) // channels, *widths) is not None


def has_flash_kernel(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Whether the Triton kernels take attention in this dtype."""
    fits = dtype.itemsize == 2 and all(0 < tensor.shape[-1] <= WIDEST_HEAD for tensor in (query, value))
    return fits and _triton_serves(query) and not (dtype is torch.bfloat16 and triton.is_interpreting())


def is_flash_proven(query: Tensor, keys: Tensor, value: Tensor, *terms: Tensor | None) -> bool:
    is_wide = max(keys.shape[-1], value.shape[-1]) > WIDEST_HEAD // 2
    is_additive = any(term is not None and term.is_floating_point() for term in terms)
    return is_proven("wide " * is_wide + "biased " * is_additive + "attention", query, query.dtype)


def fuses_norm(x: Tensor, dtype: torch.dtype, width: int) -> bool:
    """For an x whose sum with the residual has this dtype."""
    fits = _triton_serves(x) and dtype is not torch.float64 and _size(x) > 0 and width <= WIDEST_NORM
    return fits and is_proven("norm", x, x.dtype)
