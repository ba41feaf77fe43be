"""Programs whose compiled backward could get another mask than forward. Each multiplies x, of [N, C, L], by a mask."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


def _transposed(x):
    """Inductor tiles one pass and not the other, and its own dropout draws differently in the two."""
    return F.dropout(x.transpose(1, 2), 0.5).contiguous()


def checkpointed(x):
    return checkpoint(_transposed, x, use_reentrant=False).transpose(1, 2)


def selectively_checkpointed(x):
    contexts = partial(create_selective_checkpoint_contexts, _prefer_recompute)
    return checkpoint(_transposed, x, use_reentrant=False, context_fn=contexts).transpose(1, 2)


def _prefer_recompute(*_args, **_kwargs):
    return CheckpointPolicy.PREFER_RECOMPUTE


def in_place(x):
    y = x * 2
    F.dropout(y, 0.5, inplace=True)
    return y


def by_channel(x):
    return F.dropout2d(x[..., None], 0.5)[..., 0]


def all_kinds(x):
    return torch.stack([program(x) for program in (checkpointed, selectively_checkpointed, in_place, by_channel)])


def selected(x, is_wanted):
    """The number of rows depends on data."""
    rows = is_wanted.nonzero()[:, 0].to(x.device)
    return torch.zeros_like(x).index_copy(0, rows, F.dropout(x[rows], 0.5))
