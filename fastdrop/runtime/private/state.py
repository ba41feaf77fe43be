"""What is going on around a call: transforms, tracers, dispatch modes and autocast."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad

from fastdrop.runtime.private.names import COMPILER, FLOP_COUNTS, KERNELS, constant, find, has, needs

mode_count = find("torch._C._len_torch_dispatch_stack", int)
without_autocast = find("torch._C._DisableAutocast")
is_any_autocast_on = find("torch._C._is_any_autocast_enabled")
_is_in_transform = find("torch._C._are_functorch_transforms_active")
_is_included = find("torch._C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = find("torch._C.DispatchKey.PreDispatch")
_is_jit_tracing = find("torch._C._is_tracing")
_is_deterministic = find("torch._C._get_deterministic_algorithms")


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode, such as selective checkpointing, must see each op that runs."""
    return mode_count() > 0


@needs(KERNELS, otherwise=False)
def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    return _is_in_transform() or forward_ad._current_level >= 0


def is_plain_backward() -> bool:
    """Whether nobody is differentiating, batching, tracing or casting this backward."""
    is_seen = torch.is_grad_enabled() or mode_count() or is_any_autocast_on()
    return not (is_seen or _is_in_transform() or forward_ad._current_level >= 0)


def is_in_backward() -> bool:
    """It needs REPEATS."""
    return _C._current_graph_task_id() != -1


def without_modes() -> AbstractContextManager[Any]:
    """Hides what runs inside from tracers and dispatch modes. It needs ATTENTION or REPEATS."""
    return torch.utils._python_dispatch._disable_current_modes() if mode_count() else nullcontext()


def is_counting_flops() -> bool:
    if not (mode_count() and has(FLOP_COUNTS)):
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


@needs(KERNELS, otherwise=None)
def settings() -> tuple[Any, ...] | None:
    """The state that a plan may depend on; None under a transform, a trace or a dispatch mode."""
    if is_transformed() or mode_count() or _is_jit_tracing() or _is_included(_PRE_DISPATCH):
        return None
    casts = is_any_autocast_on() and [
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    ]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), _is_deterministic(), casts and tuple(casts)


def is_in_compiler() -> bool:
    """Whether a dispatch mode is active below torch.compile."""
    return mode_count() > 0 and has(COMPILER) and torch._guards.CompileContext.try_get() is not None


@constant  # in torch 2.11, Dynamo takes torch.compiler.is_exporting() for true in any compilation
@needs(KERNELS, otherwise=False)
def is_exporting() -> bool:
    """Whether a graph is being made that someone else will run, and perhaps differentiate."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or _is_included(_PRE_DISPATCH):
        return True
    modes = _C._TorchDispatchModeKey
    if not mode_count() or _C._get_dispatch_mode(modes.PROXY) is None:
        return False
    # make_fx is tracing. Only torch.compile's own trace, which is functional, already includes backward.
    return not is_in_compiler() or _C._get_dispatch_mode(modes.FUNCTIONAL) is None
