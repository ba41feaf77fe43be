"""Draws keys from torch's generators. Backward must get forward's key, so a compiler may never draw one again."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointPolicy

from fastdrop.runtime import private
from fastdrop.runtime.traced import LIBRARY, opaque_copy

_LIMIT = 2**63 - 1


def new_key(device: torch.device | str | int, generator: torch.Generator | None = None) -> Tensor:
    """A fresh key: one int64 on `device`, from `generator` or that device's default one."""
    if generator is not None:
        return torch.randint(_LIMIT, (1,), device=generator.device, generator=generator).to(device)
    if not private.is_compiling():
        return _draw(device)
    if not private.can_compile():
        return torch.compiler.disable(_draw)(device)
    if not private.is_transformed():
        return torch.ops.fastdrop.new_key.default(torch.empty(1, dtype=torch.int64, device=device))
    if private.memory_budget() == 1 or not is_dynamo_compiling():  # vmap knows only torch's own random ops
        return _draw(device)
    # Between two breaks, the draw is in a graph that has no backward.
    private.graph_break("under torch.func, an activation_memory_budget below 1 must not reach fastdrop's key")
    key = _draw(device)
    private.graph_break("the key is drawn")
    return key


def own_key(key: Tensor | None, device: torch.device) -> Tensor:
    """A key that the caller cannot change before backward."""
    if key is None:
        return new_key(device)
    return opaque_copy(key) if private.is_compiling() and not private.is_transformed() else key.clone()


def _draw(device: torch.device | str | int) -> Tensor:
    return torch.randint(_LIMIT, (1,), device=device)


def _draw_once(like: Tensor) -> Tensor:
    """Inductor draws all of a graph's keys with one launch, unless `fallback_random` is set.

    The key is saved for backward. At a memory budget of 0 the compiler saves only inputs: there it replays the
    generator, as it does for any random op that is marked for recomputation.
    """
    op = torch.ops.fastdrop.draw_key.default
    if private.is_traced_for_inductor(like):
        private.lower_as_seeds(op)
    with private.marked(CheckpointPolicy.MUST_SAVE if private.memory_budget() else CheckpointPolicy.MUST_RECOMPUTE):
        return op(like)


# Each call gets a new empty tensor, which names the device and keeps the compiler from merging two calls.
LIBRARY.define("draw_key(Tensor like) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
LIBRARY.impl("draw_key", lambda like: _draw(like.device), "CompositeExplicitAutograd")
torch.library.register_fake("fastdrop::draw_key", torch.empty_like, lib=LIBRARY)
LIBRARY.define("new_key(Tensor like) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
LIBRARY.impl("new_key", _draw_once, "CompositeImplicitAutograd")
