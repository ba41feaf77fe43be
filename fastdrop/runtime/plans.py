"""The cache of plans. A planner checks a call and makes every decision; what it returns only does the work."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime import forcing, private
from fastdrop.runtime.private import form

# plan(key, p, *tensors). It must not hold on to the tensors that its planner saw, nor drop at the rate that it saw.
Plan = Callable[..., Any]

MOST_PLANS, MOST_NEW_PLANS = 4096, 12
_plans: dict[tuple, Plan] = {}
_new: deque[tuple] = deque()  # the entries of _plans, oldest first
_established: deque[tuple] = deque()
_planned: deque[int] = deque(maxlen=2048)  # the hashes of the latest entries, also of those that are gone
_lock = threading.Lock()


def _signature(*tensors: Any) -> object:
    """All that a plan may depend on but the rate and the options; None if the call must be planned anew."""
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


@private.never_compiled
def run(planner: Callable[..., Plan], key: Any, p: float, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """planner(key, p, *tensors, *options)(key, p, *tensors), with the planner called once for each signature.

    All rates within one tenth share a plan, whose planner is shown the middle of that tenth. A rate of 0 stays 0.
    """
    if is_dynamo_compiling():  # what `door` leaves to Dynamo
        return planner(key, p, *tensors, *options)(key, p, *tensors)
    nominal = p and (p * 10 // 1 + 0.5) / 10 if p < 1 else 0.95
    entry = planner, nominal, options, signature(key, *tensors), _forced() if forcing.blocks else None
    try:
        plan = _plans[entry]
    except (KeyError, TypeError):
        plan = None
    return (plan or _plan(entry, key, tensors))(key, p, *tensors)


def _forced() -> object:
    """The TF32 settings matter only here, as by default all float32 products are torch's."""
    return forcing.forced(), torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]


def _plan(entry: tuple, key: Any, tensors: tuple[Any, ...]) -> Plan:
    planner, p, options, found, forced = entry
    if found is None or any(isinstance(option, Tensor) for option in options):  # a tensor can change
        return planner(key, p, *tensors, *options)
    entry = planner, p, tuple([tuple(option) if type(option) is list else option for option in options]), found, forced
    try:
        plan = _plans.get(entry)
    except TypeError:  # an option cannot be hashed
        return planner(key, p, *tensors, *options)
    if plan is None:
        plan = planner(key, p, *tensors, *options)
        _remember(entry, plan, tensors[0].is_cpu)
    return plan


def _remember(entry: tuple, plan: Plan, is_cpu: bool) -> None:
    """A plan's small allocations split the free blocks of the heap, which CPU tensors then cannot reuse.

    So few plans for a CPU are kept, but for those whose signatures keep coming back.
    """
    with _lock:
        _plans[entry] = plan
        _planned.append(hash(entry))
        is_new = is_cpu and _planned.count(_planned[-1]) < 3
        entries, most = (_new, MOST_NEW_PLANS) if is_new else (_established, MOST_PLANS)
        entries.append(entry)
        if len(entries) > most:
            _plans.pop(entries.popleft(), None)


def forget() -> None:
    with _lock:
        for held in (_plans, _new, _established, _planned):
            held.clear()
