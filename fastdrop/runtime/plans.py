"""The cache of plans. A planner checks a call and makes every decision; what it returns only does the work."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime import forcing, private
from fastdrop.runtime.private import form

# It takes the planner's tensors. It must not hold on to those that the planner saw.
Plan = Callable[..., Any]

MOST_PLANS = 4096
_plans: dict[tuple, Plan] = {}
_lock = threading.Lock()


def _signature(*tensors: Any) -> object:
    """All that a plan may depend on but the options; None if no kernel could read the tensors."""
    found: Any = private.settings()
    if found is None:
        return None
    for tensor in tensors:
        if tensor is None:
            found = (found,)
        elif layout := form(tensor):
            found = found, layout, tensor.requires_grad
        else:
            return None
    return found


signature: Callable[..., object] = _signature  # the loader puts the runtime's here


@private.never_compiled  # by itself, that is: Dynamo traces it from its caller, or else leaves the whole call eager
def run(planner: Callable[..., Plan], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """planner(*tensors, *options)(*tensors), with the planner called once for each signature."""
    if is_dynamo_compiling():
        return planner(*tensors, *options)(*tensors)
    entry = planner, options, signature(*tensors), _forced() if forcing.blocks else None
    try:
        plan = _plans[entry]
    except (KeyError, TypeError):
        plan = None
    return (plan or _plan(entry, tensors))(*tensors)


def _forced() -> object:
    """Only a forced backend does float32 matrix work itself."""
    return forcing.forced(), torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]


def _plan(entry: tuple, tensors: tuple[Any, ...]) -> Plan:
    planner, options, found, forced = entry
    if found is None or any(isinstance(option, Tensor) for option in options):  # a tensor can change
        return planner(*tensors, *options)
    entry = planner, tuple(tuple(option) if type(option) is list else option for option in options), found, forced
    try:
        plan = _plans.get(entry)
    except TypeError:  # an option cannot be hashed
        return planner(*tensors, *options)
    if plan is None:
        # A selective checkpoint counts ops, and its second run would lack the views that a planner looks at.
        with private.unseen_by_modes():
            plan = planner(*tensors, *options)
        with _lock:
            _plans[entry] = plan
            if len(_plans) > MOST_PLANS:
                del _plans[next(iter(_plans))]
    return plan


def forget() -> None:
    _plans.clear()
