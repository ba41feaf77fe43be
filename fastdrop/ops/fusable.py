"""Keys and dropout for a graph that AOTAutograd is tracing, in a form that Inductor fuses with the ops around it.

One launch draws the mask as bits. Plain torch ops unpack and apply it, and backward keeps only the bits.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from fastdrop.backends import reference, triton
from fastdrop.runtime import private
from fastdrop.runtime.drop import DTYPES, Dims, scale, threshold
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
    kernels, sizes = triton.kernels("bits"), _mask_sizes(x, shared_dims, order)
    bits = kernels.draw_bits(key, math.prod(sizes), threshold(p))
    with private.marked(CheckpointPolicy.MUST_RECOMPUTE):  # so that backward keeps the bits, and not the mask
        return _as_mask(kernels.unpack(bits), sizes, order)
