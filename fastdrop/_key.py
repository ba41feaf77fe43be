"""Draws keys from torch's generators."""

from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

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


def _draw_once(device: torch.device | str | int) -> Tensor:
    """To save memory the compiler may run a random op again in backward, which would change the mask."""
    return checkpoint(lambda: _draw(device), use_reentrant=False, context_fn=_saving_contexts)
