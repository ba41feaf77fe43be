"""Dropout for a graph that AOTAutograd is tracing, in a form that Inductor fuses with the ops around it.

One launch draws the mask as bits. Plain torch ops unpack and apply it, and backward keeps only the bits.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from fastdrop.backends import reference, rule, triton
from fastdrop.runtime import private
from fastdrop.runtime.drop import DTYPES, Dims, scale, threshold
from fastdrop.runtime.forcing import forced

CPU_KERNEL_FROM = 1024  # elements; with fewer, calling our kernel costs a compiled graph more than it saves


def pays(x: Tensor, shared_dims: Dims) -> bool:
    """Whether `dropout` beats a kernel of ours. It does only where Inductor compiles it."""
    if forced() or not private.is_traced_for_inductor(x) or x.dtype not in DTYPES or private.is_known(x.numel() == 0):
        return False
    if x.is_cpu:
        return bool(shared_dims) or private.example_size(x.numel()) < CPU_KERNEL_FROM
    return x.is_cuda and triton.why_not(x.device) is None and rule.is_proven("bits", x)


def dropout(x: Tensor, key: Tensor, p: float, shared_dims: Dims, order: Dims) -> Tensor:
    """`order` is that of the dimensions in memory, outermost first. A GPU needs Triton."""
    keep = (_keep_from_philox if x.is_cpu else keep_from_bits)(x, key, p, shared_dims, order)
    return torch.where(keep, x, 0) * scale(p)


def _mask_sizes(x: Tensor, shared_dims: Dims, order: Dims) -> list[int]:
    return [1 if dim in shared_dims else x.shape[dim] for dim in order]


def _as_mask(decisions: Tensor, sizes: list[int], order: Dims) -> Tensor:
    """It has the layout of x, which `where` passes on to its result."""
    in_memory = decisions.flatten().narrow(0, 0, math.prod(sizes)).view(sizes)
    return in_memory.permute([order.index(dim) for dim in range(len(order))])


def _keep_from_philox(x: Tensor, key: Tensor, p: float, shared_dims: Dims, order: Dims) -> Tensor:
    sizes, low = _mask_sizes(x, shared_dims, order), key.to(torch.int16)
    key = key ^ low ^ low  # Inductor keeps a loop with an int16 in it scalar; Philox in vectors takes gcc minutes
    blocks = torch.arange((math.prod(sizes) + 7) // 8, device=x.device)
    return _as_mask(reference.keep_blocks(blocks, p, key), sizes, order)


def keep_from_bits(x: Tensor, key: Tensor, p: float, shared_dims: Dims, order: Dims) -> Tensor:
    """The mask, with size 1 along the shared dimensions."""
    from fastdrop.kernels import bits as kernels  # Triton takes long to import

    sizes = _mask_sizes(x, shared_dims, order)
    bits = kernels.draw_bits(key, math.prod(sizes), threshold(p))
    with private.marked(CheckpointPolicy.MUST_RECOMPUTE):  # so that backward keeps the bits, and not the mask
        return _as_mask(kernels.unpack(bits), sizes, order)
