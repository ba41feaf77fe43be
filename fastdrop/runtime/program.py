"""One pass of an op as a list of steps. csrc/runtime/program.h runs them, or else a Python function made from them.

Steps read and write a row of tensors called slots, which starts with the inputs. Slot -1 stands for None.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdrop.runtime.drop import Dims
from fastdrop.runtime.private import address, current_stream

Constant = Callable[[object], str]  # gives a value a name in the function's source


class Layout(NamedTuple):
    shape: Dims
    strides: Dims
    dtype: torch.dtype
    aligned: bool = True  # whether it starts at a multiple of 16 bytes

    def describes(self, tensor: Any) -> bool:
        """Apart from alignment."""
        if tensor.dtype is not self.dtype or tensor.shape != self.shape:
            return False
        strides = tensor.stride()
        return strides == self.strides or all(
            has == wants or size < 2 for size, has, wants in zip(self.shape, strides, self.strides, strict=True)
        )

    def fits(self, tensor: Tensor) -> bool:
        shape, strides, dtype, aligned = self
        usual = tensor.stride() == strides and tensor.dtype is dtype and tensor.shape == shape
        return (usual or self.describes(tensor)) and not (aligned and address(tensor) % 16)


class Function(NamedTuple):
    """An op of torch's, as Python calls it and by its name in the dispatcher. Both take the same arguments."""

    call: Callable[..., Any]
    name: str
    overload: str = ""


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype).copy_(tensor)


class Allocate(NamedTuple):
    """The C++ runtime takes the donor's memory instead, if nobody else holds it."""

    slot: int
    layout: Layout
    donor: int

    def line(self, name: Constant) -> str:
        shape, strides, dtype = map(name, self.layout[:3])
        return f"s{self.slot} = empty_strided({shape}, {strides}, dtype={dtype}, device=device)"


class Conform(NamedTuple):
    """Copies the source unless it has the layout."""

    slot: int
    layout: Layout
    source: int

    def line(self, name: Constant) -> str:
        source, layout = f"s{self.source}", name(self.layout)
        return f"s{self.slot} = {source} if {layout}.fits({source}) else laid_out({source}, {layout})"


class Call(NamedTuple):
    function: Function
    arguments: tuple[Any, ...]
    tensors: dict[int, int]  # the slot for each position that takes a tensor
    results: Dims

    def line(self, name: Constant) -> str:
        arguments = [f"s{self.tensors[i]}" if i in self.tensors else name(v) for i, v in enumerate(self.arguments)]
        return f"{_names(self.results)} = {name(self.function.call)}({', '.join(arguments)})"


class Kernel(NamedTuple):
    launch: Callable[..., None]  # from fastdrop._C
    operands: Dims

    def line(self, name: Constant) -> str:
        addresses = ", ".join("0" if slot < 0 else f"address(s{slot})" for slot in self.operands)
        return f"{name(self.launch)}(key_address, p, where, {addresses})"


STEPS = Allocate, Conform, Call, Kernel  # in the order of the C++ runtime's
Step = Allocate | Conform | Call | Kernel


def _names(slots: Sequence[int]) -> str:
    return ", ".join("None" if slot < 0 else f"s{slot}" for slot in slots)


def where(device: torch.device) -> Callable[[], int]:
    """Gives a launch its number of threads or its stream."""
    return torch.get_num_threads if device.type == "cpu" else partial(current_stream, device.index)


@lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<fastdrop program>", "exec")


class Program(NamedTuple):
    steps: Sequence[tuple[int, Step, Sequence[int]]]  # each after its index in STEPS, and before the slots it frees
    results: Dims
    input_count: int
    slot_count: int
    device: torch.device

    def in_python(self) -> Callable[..., list[Any]]:
        """run(key, p, *inputs). A loop over the steps would cost as much as a small kernel's launch."""
        scope: dict[str, Any] = {"empty_strided": torch.empty_strided, "address": address, "laid_out": laid_out}
        scope |= {"device": self.device, "find_where": where(self.device)}

        def name(value: object) -> str:  # sizes stay out of the source, so that new ones compile nothing
            scope[text := f"c{len(scope)}"] = value
            return text

        lines = [
            f"def run(key, p, {_names(range(self.input_count))}):",
            "where, key_address = find_where(), address(key)",
        ]
        for _, step, frees in self.steps:
            lines += [step.line(name), *(f"del s{slot}" for slot in set(frees))]
        exec(_compiled("\n    ".join([*lines, f"return [{_names(self.results)}]"])), scope)
        return scope.pop("run")
