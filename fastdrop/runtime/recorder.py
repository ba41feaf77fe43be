"""Turns an op's forward or backward into a Program, by running its code on Buffers in place of tensors.

That code is written for tensors. It moves data only through the functions at the end of this file, which do the work
at once when they are given real ones.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fastdrop.runtime.drop import Dims, strides_in
from fastdrop.runtime.private import address
from fastdrop.runtime.program import (
    STEPS,
    Allocate,
    Call,
    Conform,
    Function,
    Kernel,
    Layout,
    Program,
    Step,
    laid_out,
    where,
)

_AS_STRIDED = Function(torch.as_strided, "as_strided")


class Buffer:
    """A tensor that a program will hold. Its layout is None where only a run can tell."""

    def __init__(self, recorder: "Recorder", slot: int, layout: Layout | None, is_view: bool = False) -> None:
        self.recorder, self.slot, self.layout, self.is_view, self.device = (
            recorder,
            slot,
            layout,
            is_view,
            recorder.device,
        )
        if layout is not None:
            self.shape, self.strides, self.dtype, self.aligned = layout
            self.itemsize, self.is_cuda = self.dtype.itemsize, self.device.type == "cuda"

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self) -> Dims:
        return self.strides

    def data_ptr(self) -> int:
        """Triton specialises a kernel on this."""
        return 0 if self.aligned else self.itemsize

    def t(self) -> "Buffer":
        return self._view(self.shape[::-1], self.strides[::-1])

    def reshape(self, shape: Dims) -> "Buffer":
        return contiguous(self)._view(shape, strides_in(range(len(shape)), shape))

    def _view(self, shape: Dims, strides: Dims) -> "Buffer":
        return Buffer(self.recorder, self.slot, Layout(shape, strides, self.dtype, self.aligned), True)


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device, self.input_count = device, 0
        self.layouts: list[Any] = []
        self.steps: list[tuple[Step, Sequence[int]]] = []  # each with the slots that it uses
        self.borrowed: set[int] = set()  # the slots that may hold memory from outside the node

    def buffer(self, layout: Layout | None) -> Any:
        self.layouts.append(layout)
        return Buffer(self, len(self.layouts) - 1, layout)

    def inputs(self, layouts: Sequence[Layout | None]) -> list[Any]:
        """Here a layout of None is an operand that is absent."""
        self.input_count = len(self.layouts) + len(layouts)
        self.borrowed.update(range(self.input_count))
        return [buffer if buffer.layout else None for buffer in map(self.buffer, layouts)]

    def key(self) -> Any:
        return Buffer(self, -1, Layout((1,), (1,), torch.int64))

    def slot_of(self, buffer: Any) -> int:
        """A view costs a step only here: a kernel takes the address of its base."""
        if buffer is not None and buffer.is_view:
            buffer = call(_AS_STRIDED, Buffer(self, buffer.slot, None), buffer.shape, buffer.strides)
            self.borrowed.add(buffer.slot)
        return -1 if buffer is None else buffer.slot

    def finish(self, results: Sequence[Any]) -> Program:
        wanted = tuple(map(self.slot_of, results))
        alive, steps = {-1, *wanted}, []
        for step, used in reversed(self.steps):
            steps.append((STEPS.index(type(step)), step, [slot for slot in used if slot not in alive]))
            alive.update(used)
        return Program(steps[::-1], wanted, self.input_count, len(self.layouts), self.device)


def layout_of(tensor: Any) -> Layout | None:
    if tensor is None or isinstance(tensor, Buffer):
        return None if tensor is None else tensor.layout
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, address(tensor) % 16 == 0)


def is_recording(tensor: object) -> bool:
    return isinstance(tensor, Buffer)


def benchmark_fn(like: Any, work: Callable[[], object]) -> Callable[[], object]:
    """Something that does the work at each call, for timing. While recording, it does so on tensors of its own."""
    if not isinstance(like, Buffer):
        return work
    recorder = like.recorder
    earlier, known, recorder.steps = recorder.steps, len(recorder.layouts), []
    work()
    read = {slot for _, used in recorder.steps for slot in used if 0 <= slot < known}
    recorder.steps[:0] = [(Allocate(slot, recorder.layouts[slot], -1), [slot]) for slot in read]
    program, recorder.steps = recorder.finish([])._replace(input_count=0), earlier
    return partial(program.in_python(), torch.zeros(1, dtype=torch.int64, device=like.device), 0.1)


def empty(like: Any, shape: Sequence[int], dtype: torch.dtype, order: Dims | None = None, donor: Any = None) -> Any:
    """A tensor on the device of `like`. It may lie over `donor`, whose last reader must be the kernel that fills it."""
    strides = strides_in(range(len(shape)) if order is None else order, shape)
    if not isinstance(like, Buffer):
        return like.new_empty_strided(shape, strides, dtype=dtype)
    layout = Layout(tuple(shape), strides, dtype)
    buffer, giver = like.recorder.buffer(layout), -1 if donor is None else donor.slot
    if like.device.type == "cuda" and giver in like.recorder.borrowed:
        giver = -1  # another stream may still read it, and holds no reference
    like.recorder.steps.append((Allocate(buffer.slot, layout, giver), (buffer.slot, giver)))
    return buffer


def conform(tensor: Any, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Any:
    """The tensor, dense in this order and dtype. It is copied only if it is not so already."""
    layout = Layout(tuple(shape), strides_in(order, shape), dtype)
    if not isinstance(tensor, Buffer):
        return tensor if layout.describes(tensor) else laid_out(tensor, layout)
    if tensor.layout and layout.describes(tensor):
        return tensor
    source, buffer = tensor.recorder.slot_of(tensor), tensor.recorder.buffer(layout)
    if source in tensor.recorder.borrowed:
        tensor.recorder.borrowed.add(buffer.slot)
    tensor.recorder.steps.append((Conform(buffer.slot, layout, source), (buffer.slot, source)))
    return buffer


def dense(tensor: Any, order: Sequence[int], dtype: torch.dtype | None = None) -> Any:
    return None if tensor is None else conform(tensor, tensor.shape, order, dtype or tensor.dtype)


def contiguous(tensor: Any, dtype: torch.dtype | None = None) -> Any:
    return None if tensor is None else dense(tensor, range(tensor.dim()), dtype)


def call(function: Function, *arguments: Any, results: int = 1) -> Any:
    """Calls torch, with a tensor first. A kernel may read a result only through `conform`."""
    if not isinstance(arguments[0], Buffer):
        return function.call(*arguments)
    recorder = arguments[0].recorder
    tensors = {i: recorder.slot_of(value) for i, value in enumerate(arguments) if isinstance(value, Buffer)}
    constants = tuple(None if i in tensors else value for i, value in enumerate(arguments))
    buffers = [recorder.buffer(None) for _ in range(results)]
    slots = tuple(buffer.slot for buffer in buffers)
    recorder.steps.append((Call(function, constants, tensors, slots), (*tensors.values(), *slots)))
    return buffers[0] if results == 1 else buffers


def issue(launch: Callable[..., None], key: Any, operands: Sequence[Any]) -> None:
    """Runs a launch from fastdrop._C."""
    if isinstance(key, Buffer):
        slots = tuple(-1 if operand is None else operand.slot for operand in operands)
        key.recorder.steps.append((Kernel(launch, slots), slots))
    else:
        addresses = [0 if tensor is None else address(tensor) for tensor in operands]
        launch(address(key), 0.0, where(key.device)(), *addresses)  # it holds its own rate
