"""Dropout for a graph that AOTAutograd is tracing, in a form that Inductor fuses with the ops around it.

One launch draws the mask as bits. Plain torch ops unpack and apply it, and backward keeps only the bits.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from fastdrop.backends import reference, rule, triton
from fastdrop.runtime import private
from fastdrop.runtime.drop import DTYPES, Dims, Drop, scale, threshold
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
    if x.is_cpu:
        keep = reference.keep(Drop(p, None, shared_dims, order), _unvectorised(key), x.shape)
    else:
        keep = keep_from_bits(x, key, p, shared_dims, order)
    return torch.where(keep, x, 0) * scale(p)


def _unvectorised(key: Tensor) -> Tensor:
    """The same key. Inductor keeps a loop with an int16 in it scalar; Philox in vectors takes gcc minutes."""
    low = key.to(torch.int16)
    return key ^ low ^ low


def keep_from_bits(x: Tensor, key: Tensor, p: float, shared_dims: Dims, order: Dims) -> Tensor:
    """The mask, with size 1 along the shared dimensions."""
    from fastdrop.kernels import bits as kernels  # Triton takes long to import

    sizes = [1 if dim in shared_dims else x.shape[dim] for dim in order]
    bits = kernels.draw_bits(key, math.prod(sizes), threshold(p))
    with private.marked(CheckpointPolicy.MUST_RECOMPUTE):  # so that backward keeps the bits, and not the mask
        return kernels.unpack(bits, math.prod(sizes)).view(sizes).permute([order.index(dim) for dim in range(x.dim())])
