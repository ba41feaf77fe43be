"""Draws keys from torch's generators."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fastdrop.runtime import private
from fastdrop.runtime.extension import C

_LIMIT = 2**63 - 1
_lock = threading.Lock()


def new_key(device: torch.device | str | int, generator: torch.Generator | None = None) -> Tensor:
    """A fresh key: one int64 on `device`, from `generator` or that device's default one."""
    if generator is not None:
        return torch.randint(_LIMIT, (1,), device=generator.device, generator=generator).to(device)
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        return _draw_once(device)
    return _draw(device)


def own_key(key: Tensor | None, device: torch.device) -> Tensor:
    """A key that the caller cannot change before backward."""
    return new_key(device) if key is None else key.clone()


def key_on_host(index: int) -> Tensor | int:
    """The value of `new_key` on this GPU, with no launch. A CUDA graph gets one, to draw anew at each replay."""
    stream = private.current_stream(index)
    if stream and C.is_capturing(stream):
        return _draw(index)
    generator = torch.cuda.default_generators[index]
    with _lock:
        generator.set_offset((offset := generator.get_offset()) + 4)
    return C.key_at(generator.initial_seed(), offset)


def _draw(device: torch.device | str | int) -> Tensor:
    return torch.randint(_LIMIT, (1,), device=device)


def _must_save(*_args: object, **_kwargs: object) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE


def _saving_contexts() -> tuple[Any, Any]:
    return create_selective_checkpoint_contexts(_must_save)


def _draw_once(device: torch.device | str | int) -> Tensor:
    """Below a budget of 1 the compiler may run a random op again in backward, which would change the mask."""
    budget = private.memory_budget()
    if budget == 1:
        return _draw(device)
    if budget > 0 and not private.is_transformed():  # at 0 no policy counts, and torch.func refuses checkpoints
        return checkpoint(lambda: _draw(device), use_reentrant=False, context_fn=_saving_contexts)
    # Between two breaks, the draw is in a graph that has no backward.
    private.graph_break("at this activation_memory_budget, fastdrop must draw its key outside the graph")
    key = _draw(device)
    private.graph_break("the key is drawn")
    return key
