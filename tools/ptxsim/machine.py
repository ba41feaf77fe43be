"""One block of threads. A register has an element for each thread, and an instruction runs under a mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tools.ptxsim import formats
from tools.ptxsim.formats import INTEGERS, ROUNDINGS, Array
from tools.ptxsim.memory import Fault, Memory
from tools.ptxsim.parse import Address, Instruction, Kernel

POISON = 0xFF  # fills what has not been written; in every float type it is a NaN
Handler = Callable[["Block", Instruction], None]


class Definition(NamedTuple):
    run: Handler
    modifiers: frozenset[str]
    together: str | None  # "warp" or "block", if those threads must all arrive first


class Product(NamedTuple):
    """A wgmma in flight."""

    source: str
    reads: list[tuple[Array, Array]]  # shared addresses, and the bytes that must stay there


DEFINITIONS: dict[str, Definition] = {}


def define(opcodes: str, modifiers: str = "", together: str | None = None) -> Callable[[Handler], Handler]:
    """Registers a handler. A modifier that is not listed raises, so none is ignored by accident."""

    def register(run: Handler) -> Handler:
        DEFINITIONS.update(dict.fromkeys(opcodes.split(), Definition(run, frozenset(modifiers.split()), together)))
        return run

    return register


def look_up(i: Instruction) -> Definition:
    definition = DEFINITIONS.get(i.opcode)
    if definition is None or not definition.modifiers.issuperset(i.modifiers):
        raise NotImplementedError(f"unknown instruction `{i.text}` at {i.source}")
    return definition


class Block:
    def __init__(self, kernel: Kernel, threads: int, shared_bytes: int, memory: Memory, names: dict[str, int]) -> None:
        """`names` has the bits of the parameters and of the special registers that all threads share."""
        self.kernel, self.threads, self.global_memory = kernel, threads, memory
        self.shared_memory = Memory("shared")
        shared = self.shared_memory.map(np.full(shared_bytes, POISON, np.uint8), 0)
        self.thread = np.arange(threads, dtype=np.uint64)
        unwritten = np.full(8 * threads, POISON, np.uint8).view(np.uint64)
        self.registers: dict[str, Array] = dict.fromkeys(kernel.registers, unwritten)
        self.registers |= {name: self.bits(value) for name, value in {**names, "global_smem": shared}.items()}
        self.registers |= {"%tid.x": self.thread, "%laneid": self.thread % 32, "%warpid": self.thread // 32}
        self.counters = np.zeros(threads, np.int64)  # each thread's next instruction
        self.active = np.ones(threads, bool)
        self.copies: list[list[tuple[Array, Array]]] = [[]]  # cp.async's groups in flight; the last is still open
        self.products: list[list[Product]] = [[]]  # and wgmma's
        self.awaited: dict[str, tuple[Product, Array]] = {}  # the bits that a register gets when a product lands
        self.unfenced = np.zeros(-(-shared_bytes // 16), bool)  # each 16 bytes: stored since the last proxy fence?

    def bits(self, operand: str | int) -> Array:
        if isinstance(operand, int):
            return np.full(self.threads, operand % 2**64, np.uint64)
        if operand not in self.registers:
            raise NotImplementedError(f"unknown name {operand}")
        return self.registers[operand]

    def read(self, operand: Any, type: str, modifiers: tuple[str, ...] = ()) -> Array:
        if isinstance(operand, float):
            return formats.decode(formats.encode(np.full(self.threads, operand), type), type)
        if type == "pred" and str(operand).startswith("!"):
            return ~self.read(operand[1:], type)
        values = formats.decode(self.bits(operand), type)
        return formats.flush(values, type) if "ftz" in modifiers and type not in INTEGERS else values

    def write(self, name: str, type: str, values: Array, modifiers: tuple[str, ...] = ()) -> None:
        """Rounds, flushes and clamps a float as the modifiers say."""
        if "ftz" in modifiers and type not in INTEGERS:
            values = formats.flush(values, type)
        if "sat" in modifiers:
            if type in INTEGERS:
                raise NotImplementedError("integer saturation")
            values = np.fmin(np.fmax(values, 0), 1)
        bits = formats.encode(values, type, next((m for m in modifiers if m in ROUNDINGS), "rn"))
        if name != "_":
            self.registers[name] = np.where(self.active, bits, self.registers[name])
            self.awaited.pop(name, None)

    def addresses(self, address: Address, memory: Memory) -> Array:
        """Those of the active threads."""
        total = self.bits(address.base).astype(np.int64)[self.active] + address.offset
        return total & 0xFFFFFFFF if memory is self.shared_memory else total

    def run(self, definitions: list[Definition]) -> None:
        """Threads that diverge take turns, lowest counter first; those at a collective wait until no other can run."""
        end = len(definitions)
        turns = np.array([n + end * bool(d.together) for n, d in enumerate(definitions)] + [2 * end])
        while (counter := int(self.counters[turns[self.counters].argmin()])) < end:
            i, (run, _, together) = self.kernel.instructions[counter], definitions[counter]
            arrived = self.counters == counter
            self.active = arrived & (self.read(i.guard, "pred") != i.negated) if i.guard else arrived
            self.counters += arrived
            try:
                if together:
                    groups = self.active.reshape(-1, 32 if together == "warp" else self.threads)
                    if (groups.any(1) != groups.all(1)).any():
                        raise Fault(f"only part of a {together} arrived")
                if not i.guard or self.active.any():
                    run(self, i)
            except (Fault, NotImplementedError) as error:
                raise type(error)(f"{error}: `{i.text}` at {i.source}, in {self.kernel.name}") from None


@define("bra", "uni")
def _branch(block: Block, i: Instruction) -> None:
    block.counters[block.active] = block.kernel.labels[i.operands[0]]


@define("ret")
def _return(block: Block, i: Instruction) -> None:
    block.counters[block.active] = len(block.kernel.instructions)


@define("bar", "sync warp", together="block")
def _barrier(block: Block, i: Instruction) -> None:
    """Arriving is all there is to it, since every write is seen at once."""
