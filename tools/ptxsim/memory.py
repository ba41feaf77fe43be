"""Address spaces in which every access is checked."""

from collections.abc import Iterator

import numpy as np

from tools.ptxsim.formats import Array

_SPACING = 40  # buffers lie 2**40 bytes apart, so that overrunning one never lands in another


class Fault(RuntimeError):
    """The kernel did something that is undefined on a GPU."""


class Memory:
    def __init__(self, name: str) -> None:
        self.name = name
        self.buffers: dict[int, tuple[int, Array]] = {}

    def map(self, data: Array, slot: int, offset: int = 0) -> int:
        """Places these bytes and returns their address."""
        self.buffers[slot] = (slot << _SPACING) + offset, data
        return self.buffers[slot][0]

    def _locate(self, addresses: Array, size: int, alignment: int) -> Iterator[tuple[Array, Array, Array]]:
        """For each buffer that is touched: its bytes, which addresses fall in it, and the indices of their bytes."""
        if (addresses % alignment).any():
            raise Fault(f"a {self.name} access is not aligned to {alignment} bytes")
        slots = (addresses + (1 << _SPACING - 1)) >> _SPACING
        for slot in set(slots.tolist()):
            if slot not in self.buffers:
                raise Fault(f"{self.name} address {addresses[slots == slot][0]:#x} is in no buffer")
            start, data = self.buffers[slot]
            offsets = addresses[slots == slot] - start
            if (outside := (offsets < 0) | (offsets + size > len(data))).any():
                raise Fault(f"{size} bytes at offset {offsets[outside][0]} overrun a {self.name} buffer of {len(data)}")
            yield data, slots == slot, offsets[:, None] + np.arange(size)

    def load(self, addresses: Array, size: int, alignment: int | None = None) -> Array:
        """[len(addresses), size] bytes."""
        result = np.empty((len(addresses), size), np.uint8)
        for data, chosen, indices in self._locate(addresses, size, alignment or size):
            result[chosen] = data[indices]
        return result

    def store(self, addresses: Array, rows: Array) -> None:
        for data, chosen, indices in self._locate(addresses, rows.shape[1], rows.shape[1]):
            data[indices] = rows[chosen]
