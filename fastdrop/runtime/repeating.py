"""Lets a checkpoint's recomputation take the way that forward took, where another way would draw other masks.

What decided it, such as a hook or a setting, may have changed since. But a checkpoint restores the generator first, so
the generator's state tells which call is being repeated.
"""

from contextlib import suppress

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime import private

MOST_CALLS = 4096


class Exceptions:
    """The latest calls that did not take the usual way. Until there is one, a call costs next to nothing."""

    def __init__(self) -> None:
        self._states: dict[tuple[torch.device, int], None] = {}  # an ordered set

    def holds_for(self, x: Tensor, is_exception: bool, may_be_new: bool = True) -> bool:
        """`is_exception`, or what it was in the forward call that is being repeated.

        Unless its cause `may_be_new`, an exception stays one.
        """
        if is_dynamo_compiling() or not (is_exception or self._states) or not _has_state(x):
            return is_exception
        with private.without_modes():
            words = torch.get_rng_state() if x.is_cpu else torch.cuda.get_rng_state(x.device)
            state = x.device, hash(tuple(words.view(torch.int64).tolist()))
        if private.is_in_backward():
            return state in self._states or (is_exception and not may_be_new)
        self._states.pop(state, None)
        if is_exception:
            self._states[state] = None
            with suppress(KeyError, RuntimeError):  # another thread got there first
                while len(self._states) > MOST_CALLS:
                    del self._states[next(iter(self._states))]
        return is_exception


def _has_state(x: Tensor) -> bool:
    if private.is_compiling() or private.is_exporting() or private.is_transformed():
        return False
    return private.has(private.REPEATS) and (x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing()))
