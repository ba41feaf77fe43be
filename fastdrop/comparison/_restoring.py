"""Puts back whatever `compare` and the user's steps change."""

import gc
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastdrop.comparison._measuring import accelerators
from fastdrop.conversion._convert import own_class, remember_classes, revert
from fastdrop.enabling import disable, enable, is_enabled

Undo = Callable[[], object]
# These wrappers' attributes go with state that lies elsewhere, such as DDP's buckets, and must move on with it.
_WRAPPERS = ("torch.nn.parallel.", "torch.distributed.", "deepspeed.")


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1).view(torch.uint8)


def _remember_values(tensor: Tensor) -> Undo:
    """The copy is on the CPU, where it takes no GPU memory. A tensor that is unchanged is not written to."""
    data = tensor.data
    if data.is_meta:
        return lambda: None
    saved = data.to("cpu", copy=True)
    is_ordinary = type(data) is Tensor and data.layout is torch.strided and not (data.is_quantized or data.is_nested)

    def undo() -> None:
        if not is_ordinary:
            data.copy_(saved)
            return
        tensor.data = data  # the step may have assigned another
        if not torch.equal(_bytes(data), _bytes(saved)):
            data.copy_(saved)

    return undo


def _refill(container: Any, entries: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(entries)


def _remember_entries(state: dict[Any, Any]) -> list[Undo]:
    """Those of a dict, and of the dicts, sets and lists in it: a module's parameters and hooks are among them."""
    containers = [state, *[value for value in state.values() if type(value) in (dict, OrderedDict, set, list)]]
    return [partial(_refill, container, container.copy()) for container in containers]


def _remember_tensors(values: Iterable[Any], seen: set[int]) -> list[Undo]:
    """`seen` has the ids of those that are remembered already, and gains these."""
    new = {id(value): value for value in values if isinstance(value, Tensor) and id(value) not in seen}
    seen.update(new)
    return [_remember_values(tensor) for tensor in new.values()]


def _run_all(undos: Iterable[Undo]) -> None:
    with ExitStack() as stack:  # one that fails does not stop the others
        for undo in undos:
            stack.callback(undo)


def _keep_optimizers(stack: ExitStack, seen: set[int]) -> None:
    """An optimizer is known only when it first steps. One that the step makes anew must not be kept alive."""
    states: WeakKeyDictionary[torch.optim.Optimizer, list[Undo]] = WeakKeyDictionary()

    def before_step(optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
        if optimizer in states:
            return
        groups = optimizer.param_groups
        stack.callback(_run_all, _remember_tensors([tensor for group in groups for tensor in group["params"]], seen))
        undos = states[optimizer] = _remember_entries(optimizer.state)
        for state in (*groups, *optimizer.state.values()):
            undos += _remember_entries(state) + _remember_tensors(state.values(), set())
        if any("initial_lr" in group for group in groups):  # it has a scheduler, but no reference to it
            for each in gc.get_objects():
                if issubclass(type(each), LRScheduler) and getattr(each, "optimizer", None) is optimizer:
                    stack.callback(_run_all, _remember_entries(vars(each)))

    stack.callback(lambda: _run_all([undo for undos in states.values() for undo in undos]))
    stack.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(before_step)))


def _keep_generators(undo: ExitStack, model: nn.Module) -> None:
    undo.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        undo.callback(numpy.random.set_state, numpy.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    devices = accelerators(model)
    if torch.cuda.is_initialized():
        devices |= {torch.device("cuda", index) for index in range(torch.cuda.device_count())}
    for device in devices:
        module = torch.get_device_module(device)
        undo.callback(module.set_rng_state, module.get_rng_state(device), device)


@contextmanager
def restored(model: nn.Module) -> Iterator[list[Tensor]]:
    """Inside, the model is stock, `enable` is off, and the gradients, which this yields, are set aside."""
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy parameters, which its first call would fill for good: call it once first")
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    seen: set[int] = set()
    with ExitStack() as undo:
        _keep_generators(undo, model)
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
        tensors = *model.parameters(), *model.buffers(), *grads  # DDP may write to the gradients
        undo.callback(_run_all, _remember_tensors(tensors, seen))
        for module in model.modules():  # a buffer that is put back needs the attributes that describe it
            if own_class(module).__module__.startswith(_WRAPPERS):
                undo.callback(setattr, module, "training", module.training)
            else:
                undo.callback(_run_all, _remember_entries(vars(module)))
        _keep_optimizers(undo, seen)
        undo.callback(remember_classes(model))
        undo.callback(enable if is_enabled() else disable)
        disable()
        revert(model)
        yield grads
