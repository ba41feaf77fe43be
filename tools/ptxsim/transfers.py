"""The instructions that move values between threads and memory, and the tensor cores."""

from typing import Any

import numpy as np

from tools.ptxsim.formats import INTEGERS, Array, decode, encode, raw, width
from tools.ptxsim.machine import POISON, Block, define
from tools.ptxsim.memory import Memory
from tools.ptxsim.parse import Instruction

_SPACES = "global shared shared::cta"
_ORDERINGS = "weak volatile relaxed acquire release acq_rel cta gpu sys"
_HINTS = "nc ca cg cs cv wb wt L1::evict_first L1::evict_last L2::128B"
_COMBINE: dict[str, Any] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_COMBINE |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_LANES = np.arange(32)


def _memory(block: Block, i: Instruction) -> Memory:
    return block.shared_memory if any(m.startswith("shared") for m in i.modifiers) else block.global_memory


def _listed(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def _put(block: Block, memory: Memory, addresses: Array, rows: Array) -> None:
    """A thread's own store, which wgmma does not see until a proxy fence."""
    memory.store(addresses, rows)
    if memory is block.shared_memory:
        block.unfenced[addresses // 16] = True


@define("ld", f"{_SPACES} {_ORDERINGS} {_HINTS} L2::cache_hint param param::entry v2 v4")
def _load(block: Block, i: Instruction) -> None:
    names, address, type, memory = _listed(i.operands[0]), i.operands[1], raw(i.type), _memory(block, i)
    values = np.zeros((block.threads, len(names)), INTEGERS[type])
    if any(m.startswith("param") for m in i.modifiers):
        values[:] = block.bits(address.base)[:1].view(np.uint8)[address.offset :][: values[0].nbytes].view(values.dtype)
    else:
        values[block.active] = memory.load(block.addresses(address, memory), values[0].nbytes).view(values.dtype)
    for name, column in zip(names, values.T, strict=True):
        block.write(name, type, column)


@define("st", f"{_SPACES} {_ORDERINGS} {_HINTS} L2::cache_hint v2 v4")
def _store(block: Block, i: Instruction) -> None:
    memory = _memory(block, i)
    values = np.stack([block.read(operand, raw(i.type)) for operand in _listed(i.operands[1])], 1)
    _put(block, memory, block.addresses(i.operands[0], memory), values[block.active].view(np.uint8))


@define("createpolicy", "fractional L2::evict_first L2::evict_last")
def _policy(block: Block, i: Instruction) -> None:
    """There is no cache to advise."""


@define("cp", f"async {_SPACES} {_HINTS} commit_group wait_group wait_all")
def _copy(block: Block, i: Instruction) -> None:
    """A copy lands as late as it may, at the wait that covers it. Until then its destination is poison."""
    if "global" in i.modifiers:
        to, size = block.addresses(i.operands[0], block.shared_memory), i.operands[2]
        origins = block.addresses(i.operands[1], block.global_memory)
        counts, rows = block.read(i.operands[-1], "u32")[block.active], np.zeros((len(to), size), np.uint8)
        for count in set(counts.tolist()) - {0}:
            rows[counts == count, :count] = block.global_memory.load(origins[counts == count], count, size)
        block.shared_memory.store(to, np.full_like(rows, POISON))
        block.unfenced[to // 16] = False  # not held to a fence, since Triton 3.6 never emits one after a copy
        block.copies[-1].append((to, rows))
        return
    if not block.active.all():
        raise NotImplementedError("groups of copies that differ between threads")
    if "wait_group" not in i.modifiers:
        block.copies.append([])
    if "commit_group" not in i.modifiers:
        while len(block.copies) > 1 + (i.operands[0] if i.operands else 0):
            for to, rows in block.copies.pop(0):
                block.shared_memory.store(to, rows)


@define("atom", f"{_SPACES} {_ORDERINGS} {' '.join(_COMBINE)} exch cas noftz v2 v4 v8")
def _atomic(block: Block, i: Instruction) -> None:
    """In the order of the threads, and a vector one element at a time."""
    result, address, *operands = i.operands
    if isinstance(result, list):
        size, memory = width(i.type) // 8, _memory(block, i)
        memory.load(block.addresses(address, memory), size * len(result))  # checks the whole vector's alignment
        for n, (name, operand) in enumerate(zip(result, *operands, strict=True)):
            _atomic(block, i._replace(operands=[name, address._replace(offset=address.offset + n * size), operand]))
        return
    memory, stored = _memory(block, i), np.dtype(f"u{width(i.type) // 8}")
    combine = next((_COMBINE[m] for m in i.modifiers if m in _COMBINE), None)
    sources, before = [block.read(operand, i.type) for operand in operands], np.zeros(block.threads, np.uint64)
    for thread, at in zip(np.flatnonzero(block.active), block.addresses(address, memory)[:, None], strict=True):
        before[thread] = memory.load(at, stored.itemsize).view(stored).item()
        old, (first, *second) = decode(before[[thread]], i.type), (source[..., [thread]] for source in sources)
        new = combine(old, first) if combine else np.where(old == first, second[0], old) if second else first
        memory.store(at, encode(new, i.type).astype(stored).view(np.uint8)[None])
    block.write(result, raw(i.type), before)


@define("shfl", "sync up down bfly idx", together="warp")
def _shuffle(block: Block, i: Instruction) -> None:
    a, b, c = (block.read(operand, "s32") for operand in i.operands[1:4])
    thread = block.thread.astype(np.int32)
    lane, b, segment = thread & 31, b & 31, c >> 8 & 31
    bound, mode = lane & segment | c & 31 & ~segment, i.modifiers[-1]
    source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
    valid = source >= bound if mode == "up" else source <= bound
    names = _listed(i.operands[0])
    block.write(names[0], "b32", a[thread - lane + np.where(valid, source, lane)])
    for name in names[1:]:
        block.write(name, "pred", valid)


@define("redux", f"sync {' '.join(_COMBINE)}", together="warp")
def _reduce(block: Block, i: Instruction) -> None:
    values = block.read(i.operands[1], i.type).reshape(-1, 32).repeat(32, 0)
    members = block.read(i.operands[2], "u32")[:, None] >> _LANES & 1 == 1
    combine = _COMBINE[i.modifiers[-1]]
    block.write(i.operands[0], i.type, np.array([combine.reduce(v[m]) for v, m in zip(values, members, strict=True)]))


@define("ldmatrix", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta", together="warp")
def _load_matrices(block: Block, i: Instruction) -> None:
    """Eight lanes name the rows of each 8x8 matrix, and each lane gets two neighbours of it."""
    names, values = _listed(i.operands[0]), np.zeros(block.threads, np.uint32)
    rows = block.addresses(i.operands[1], block.shared_memory).reshape(-1, 4, 8)
    for n, name in enumerate(names):
        matrices = block.shared_memory.load(rows[:, n].ravel(), 16).view(np.uint16).reshape(-1, 8, 8)
        values[block.active] = (matrices.swapaxes(1, 2) if "trans" in i.modifiers else matrices).ravel().view(np.uint32)
        block.write(name, "b32", values)


@define("stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta", together="warp")
def _store_matrices(block: Block, i: Instruction) -> None:
    """The inverse of ldmatrix."""
    rows = block.addresses(i.operands[0], block.shared_memory).reshape(-1, 4, 8)
    for n, name in enumerate(_listed(i.operands[1])):
        matrices = block.read(name, "b32")[block.active].view(np.uint16).reshape(-1, 8, 8)
        data = (matrices.swapaxes(1, 2) if "trans" in i.modifiers else matrices).ravel().view(np.uint8)
        _put(block, block.shared_memory, rows[:, n].ravel(), data.reshape(-1, 16))


def fragments(block: Block, names: list[Any], type: str) -> Array:
    """[warp, register, group of four lanes, the group's elements in lane order]."""
    values = np.stack([block.read(name, f"{type}x2" if width(type) == 16 else type) for name in names])
    values = values.reshape(len(names), -1, block.threads // 32, 8, 4)
    return values.transpose(2, 0, 3, 4, 1).reshape(block.threads // 32, len(names), 8, -1)


@define("mma", "sync aligned m16n8k16 m16n8k8 row col", together="warp")
def _multiply_matrices(block: Block, i: Instruction) -> None:
    """The sum is exact and then cut towards zero. Hardware also cuts its terms, by a few units in the last place."""
    if i.types not in [("f32", type, type, "f32") for type in ("f16", "bf16", "tf32")]:
        raise NotImplementedError("these types")
    a, b = fragments(block, i.operands[1], i.types[1]), fragments(block, i.operands[2], i.types[2])
    warps, chunks = b.shape[:2]  # a register of B, or two of A (upper rows first), spans one chunk of k
    product = (a.reshape(warps, chunks, 16, -1) @ b.swapaxes(2, 3)).sum(1).reshape(warps, 2, 8, 4, 2)
    totals = [product[:, n // 2, :, :, n % 2].ravel() + block.read(c, "f32") for n, c in enumerate(i.operands[3])]
    for name, total in zip(i.operands[0], totals, strict=True):
        block.write(name, "f32", total, ("rz",))
