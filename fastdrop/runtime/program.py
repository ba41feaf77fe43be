"""One pass of an op as a list of steps, and their runner in Python. csrc/runtime/program.h runs the same steps.

Steps read and write a row of tensors called slots, which starts with the inputs. Slot -1 stands for None.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdrop.runtime.drop import Dims
from fastdrop.runtime.private import address, current_stream

Key = Tensor | int  # a number where the host knows it
Slots = list[Any]


class Layout(NamedTuple):
    shape: Dims
    strides: Dims
    dtype: torch.dtype
    aligned: bool = True  # whether it starts at a multiple of 16 bytes

    def describes(self, tensor: Tensor) -> bool:
        """Apart from alignment."""
        if tensor.dtype is not self.dtype or tensor.shape != self.shape:
            return False
        strides = tensor.stride()
        return strides == self.strides or all(
            has == wants or size < 2 for size, has, wants in zip(self.shape, strides, self.strides, strict=True)
        )

    def fits(self, tensor: Tensor) -> bool:
        return self.describes(tensor) and not (self.aligned and address(tensor) % 16)


class Function(NamedTuple):
    """An op of torch's, as Python calls it and by its name in the dispatcher. Both take the same arguments."""

    call: Callable[..., Any]
    name: str
    overload: str = ""


class Allocate(NamedTuple):
    """The C++ runtime takes the donor's memory instead, if nobody else holds it."""

    slot: int
    layout: Layout
    donor: int

    @property
    def kind(self) -> int:
        return 0

    def run(self, slots: Slots, key: Key, device: torch.device) -> None:
        shape, strides, dtype, _ = self.layout
        slots[self.slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Conform(NamedTuple):
    """Copies the source unless it has the layout."""

    slot: int
    layout: Layout
    source: int

    @property
    def kind(self) -> int:
        return 1

    def run(self, slots: Slots, key: Key, device: torch.device) -> None:
        tensor, layout = slots[self.source], self.layout
        slots[self.slot] = tensor if layout.fits(tensor) else laid_out(tensor, layout)


class Call(NamedTuple):
    function: Function
    arguments: tuple[Any, ...]
    tensors: tuple[tuple[int, int], ...]  # a position among the arguments, and the slot that goes there
    results: Dims

    @property
    def kind(self) -> int:
        return 2

    def run(self, slots: Slots, key: Key, device: torch.device) -> None:
        arguments, results = list(self.arguments), self.results
        for position, slot in self.tensors:
            arguments[position] = slots[slot]
        returned = self.function.call(*arguments)
        slots[results[0] : results[-1] + 1] = (returned,) if len(results) == 1 else returned


class Kernel(NamedTuple):
    launch: Callable[..., None]  # from fastdrop._C
    operands: Dims

    @property
    def kind(self) -> int:
        return 3

    def run(self, slots: Slots, key: Key, device: torch.device) -> None:
        index = device.index
        arguments = [key, 0] if type(key) is int else [-1, address(key)]
        arguments.append(torch.get_num_threads() if index is None else current_stream(index))
        for slot in self.operands:
            arguments.append(0 if slot < 0 else address(slots[slot]))
        self.launch(*arguments)


Step = Allocate | Conform | Call | Kernel


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype).copy_(tensor)


class Program(NamedTuple):
    steps: Sequence[tuple[Step, Sequence[int]]]  # each with the slots that are freed after it
    results: Dims
    slot_count: int
    device: torch.device

    def run(self, key: Key, *inputs: Tensor | None) -> list[Any]:
        steps, results, count, device = self
        slots: Slots = [None] * (count + 1)
        slots[: len(inputs)] = inputs
        for step, frees in steps:
            step.run(slots, key, device)
            for slot in frees:
                slots[slot] = None
        return [slots[slot] for slot in results]
