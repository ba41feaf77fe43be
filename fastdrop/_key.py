"""Draws keys from torch's generators."""

from typing import Any

import torch
import torch._functorch.config
import torch.fx.traceback
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fastdrop._dispatch import constant, is_transformed

_LIMIT = 2**63 - 1


def new_key(device: torch.device | str | int, generator: torch.Generator | None = None) -> Tensor:
    """A fresh key: one int64 on `device`, from `generator` or that device's default one."""
    if generator is not None:
        return torch.randint(_LIMIT, (1,), device=generator.device, generator=generator).to(device)
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        return _draw_once(device)
    return _draw(device)


def _draw(device: torch.device | str | int) -> Tensor:
    return torch.randint(_LIMIT, (1,), device=device)


def _must_save(*_args: object, **_kwargs: object) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE


def _saving_contexts() -> tuple[Any, Any]:
    return create_selective_checkpoint_contexts(_must_save)


@constant
def _memory_budget() -> float:
    region = torch.fx.traceback.get_current_meta().get("custom", {})
    return region.get("_region_activation_memory_budget", torch._functorch.config.activation_memory_budget)


def _draw_once(device: torch.device | str | int) -> Tensor:
    """Below a budget of 1 the compiler may run a random op again in backward, which would change the mask."""
    budget = _memory_budget()
    if budget == 1:
        return _draw(device)
    if budget > 0 and not is_transformed():  # at 0 no policy counts, and torch.func refuses checkpoints
        return checkpoint(lambda: _draw(device), use_reentrant=False, context_fn=_saving_contexts)
    # Between two breaks, the draw is in a graph that has no backward.
    torch._dynamo.graph_break(msg="at this activation_memory_budget, fastdrop must draw its key outside the graph")
    key = _draw(device)
    torch._dynamo.graph_break()
    return key
