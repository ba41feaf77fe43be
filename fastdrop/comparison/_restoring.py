"""Puts back whatever `compare` and the user's steps change."""

import copy
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastdrop.conversion._convert import remember_classes, revert
from fastdrop.enabling import disable, enable, is_enabled

Undo = Callable[[], object]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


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
        if not torch.equal(_bytes(data.cpu().contiguous()), _bytes(saved.contiguous())):
            data.copy_(saved)

    return undo


def _keep_tensors(undo: ExitStack, tensors: Iterable[Tensor], seen: dict[int, Tensor]) -> None:
    for tensor in tensors:
        if id(tensor) not in seen:
            seen[id(tensor)] = tensor
            undo.callback(_remember_values(tensor))


def _keep_optimizers(undo: ExitStack, seen: dict[int, Tensor]) -> None:
    """An optimizer is known only when it first steps."""
    known: list[torch.optim.Optimizer] = []

    def before_step(optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
        if optimizer in known:
            return
        known.append(optimizer)
        for group in optimizer.param_groups:
            undo.callback(group.update, dict(group))
            _keep_tensors(undo, [*group["params"], *filter(torch.is_tensor, group.values())], seen)
        undo.callback(optimizer.state.update, {owner: copy.copy(state) for owner, state in optimizer.state.items()})
        undo.callback(optimizer.state.clear)
        for state in optimizer.state.values():
            _keep_tensors(undo, filter(torch.is_tensor, state.values()), seen)

    undo.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(before_step)))


def _keep_generators(undo: ExitStack, model: nn.Module) -> None:
    undo.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        undo.callback(numpy.random.set_state, numpy.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    devices = {tensor.device for tensor in model.parameters() if not (tensor.is_cpu or tensor.is_meta)}
    if torch.cuda.is_initialized():
        devices |= {torch.device("cuda", index) for index in range(torch.cuda.device_count())}
    for device in devices:
        module = torch.get_device_module(device)
        undo.callback(module.set_rng_state, module.get_rng_state(device), device)


def _rebind(module: nn.Module, name: str, tensor: Tensor) -> None:
    if getattr(module, name, None) is not tensor:
        setattr(module, name, tensor)


@contextmanager
def restored(model: nn.Module) -> Iterator[list[Tensor]]:
    """Inside, the model is stock, `enable` is off, and the gradients, which this yields, are set aside."""
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy parameters, which its first call would fill for good: call it once first")
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    seen: dict[int, Tensor] = {}
    with ExitStack() as undo:
        _keep_generators(undo, model)
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
        _keep_tensors(undo, (*model.parameters(), *model.buffers(), *grads), seen)  # DDP may write to the gradients
        for module in model.modules():
            undo.callback(partial(setattr, module, "training", module.training))
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                undo.callback(_rebind, module, name, tensor)
        _keep_optimizers(undo, seen)
        undo.callback(remember_classes(model))
        undo.callback(enable if is_enabled() else disable)
        disable()
        revert(model)
        yield grads
