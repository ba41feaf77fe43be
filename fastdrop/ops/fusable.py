"""Keys and dropout for a graph that AOTAutograd is tracing, in a form that Inductor fuses with the ops around it.

One launch draws the mask as bits. Plain torch ops unpack and apply it, and backward keeps only the bits.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from fastdrop.backends import reference, triton
from fastdrop.runtime import private
from fastdrop.runtime.drop import DTYPES, Dims, Drop, scale, threshold
from fastdrop.runtime.key import new_key

CPU_KERNEL_FROM = 1024  # elements; with fewer, calling our kernel costs a compiled graph more than it saves

_LIBRARY = torch.library.Library("fastdrop", "FRAGMENT")
# Each call gets a new empty tensor, which names the device and keeps the compiler from merging two calls.
_LIBRARY.define("draw_key(Tensor like) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
_LIBRARY.impl("draw_key", lambda like: new_key(like.device), "CompositeExplicitAutograd")
torch.library.register_fake("fastdrop::draw_key", torch.empty_like, lib=_LIBRARY)


def draw_key(device: torch.device) -> Tensor:
    """The value of `new_key`, except that Inductor draws all of a graph's keys at once unless `fallback_random` is set.

    Backward gets the same key. It is saved, but at a memory budget of 0 the compiler saves only inputs: there it
    replays the generator, as it does for any random op that is marked for recomputation.
    """
    op, like = torch.ops.fastdrop.draw_key.default, torch.empty(1, dtype=torch.int64, device=device)
    if private.is_traced_for_inductor(like):
        private.lower_as_seeds(op)
    with private.marked(CheckpointPolicy.MUST_SAVE if private.memory_budget() else CheckpointPolicy.MUST_RECOMPUTE):
        return op(like)


def pays(x: Tensor, shared_dims: Dims) -> bool:
    """Whether `dropout` beats a kernel of ours. It does only where Inductor compiles it."""
    if not private.is_traced_for_inductor(x) or x.dtype not in DTYPES or private.is_known(x.numel() == 0):
        return False
    if x.is_cpu:
        return bool(shared_dims) or (private.example_of(x.numel()) or 0) < CPU_KERNEL_FROM
    return x.is_cuda and triton.why_not(x.device) is None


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
    kernels, sizes = triton.kernels("bits"), [1 if dim in shared_dims else x.shape[dim] for dim in order]
    bits = kernels.draw_bits(key, math.prod(sizes), threshold(p))
    with private.marked(CheckpointPolicy.MUST_RECOMPUTE):  # so that backward keeps the bits, and not the mask
        return kernels.unpack(bits, math.prod(sizes)).view(sizes).permute([order.index(dim) for dim in range(x.dim())])
