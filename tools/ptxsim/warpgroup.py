"""sm_90's wgmma: four warps multiply 64 rows, reading shared memory through descriptors, while the threads go on."""

from functools import cache

import numpy as np

from tools.ptxsim.formats import Array, decode, encode, width
from tools.ptxsim.machine import Block, Product, define
from tools.ptxsim.memory import Fault
from tools.ptxsim.parse import Instruction
from tools.ptxsim.transfers import fragments

_SHAPES = " ".join(f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16))
_SWIZZLES = (16, 128, 64, 32)  # by a descriptor's top two bits, the bytes in a row of its pattern; 16 is no swizzle


@cache
def _chunks(descriptor: int, lines: int, length: int, transposed: bool) -> Array:
    """The address of each 16 bytes of a matrix that is stored as lines of `length` bytes.

    A pattern is eight lines, each cut to the swizzle's bytes. The two offsets lead to the next pattern each way.
    """
    start, along, across = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = _SWIZZLES[descriptor >> 62]
    if descriptor >> 49 & 7 and swizzle > 16:  # it shifts the swizzle, and means nothing without one
        raise NotImplementedError("a descriptor's base offset")
    if transposed and swizzle == 16:
        along, across = across, along
    line, byte = np.arange(lines)[:, None], np.arange(0, length, 16)
    addresses = start + line // 8 * across + line % 8 * swizzle + byte // swizzle * along + byte % swizzle
    return (addresses ^ addresses >> 3 & swizzle - 16).ravel()


def _shared_matrix(block: Block, product: Product, operand: str, rows: int, type: str, transposed: bool) -> Array:
    """[warpgroup, rows, k], where k spans 32 bytes. A stored line runs along k, unless it is transposed."""
    descriptors, size = block.bits(operand).reshape(-1, 128), width(type) // 8
    if (descriptors != descriptors[:, :1]).any():
        raise Fault("the threads of a warpgroup have different descriptors")
    lines, length = (32 // size, rows * size) if transposed else (rows, 32)
    addresses = np.concatenate([_chunks(int(first), lines, length, transposed) for first in descriptors[:, 0]])
    data = block.shared_memory.load(addresses, 16)
    if block.unfenced[addresses // 16].any():
        raise Fault("an operand was stored with no fence.proxy.async since")
    product.reads.append((addresses, data))
    values = decode(data.view(f"u{size}").astype(np.uint64), type).reshape(len(descriptors), lines, -1)
    return values.swapaxes(1, 2) if transposed else values


def _multiply(block: Block, i: Instruction) -> None:
    """Rounds as mma does. Until the wait, the accumulators are poison to all but another wgmma."""
    if i.types not in [("f32", type, type) for type in ("f16", "bf16", "tf32")]:
        raise NotImplementedError("these types")
    names, a, b, accumulates, sign_a, sign_b, *flags = i.operands
    transposes_a, transposes_b = [0, 0, *flags][-2:]  # A in registers has no flag, and tf32 has neither
    product = Product(i.source, [])
    if isinstance(a, list):
        halves = fragments(block, a, i.type).reshape(block.threads // 32, 2, 16, -1)
        left = halves.swapaxes(1, 2).reshape(block.threads // 128, 64, -1)
    else:
        left = _shared_matrix(block, product, a, 64, i.type, bool(transposes_a))
    right = _shared_matrix(block, product, b, 2 * len(names), i.type, bool(transposes_b))
    # A warp has 16 rows. Each four registers hold 8 columns of them, as mma's do.
    sums = (sign_a * sign_b * left @ right.swapaxes(1, 2)).reshape(block.threads // 32, 2, 8, -1, 4, 2)
    sums = sums.transpose(3, 1, 5, 0, 2, 4).reshape(len(names), block.threads)
    before = np.stack([block.awaited[name][1] if name in block.awaited else block.bits(name) for name in names])
    totals = encode(np.where(block.read(accumulates, "pred"), sums + decode(before, "f32"), sums), "f32", "rz")
    block.registers |= dict.fromkeys(names, block.bits(-1))
    block.awaited |= {name: (product, bits) for name, bits in zip(names, totals, strict=True)}
    block.products[-1].append(product)


def _land(block: Block, product: Product) -> None:
    if any((block.shared_memory.load(addresses, 16) != data).any() for addresses, data in product.reads):
        raise Fault(f"shared memory changed under the wgmma at {product.source} before its wait")
    for name in [name for name, (latest, _) in block.awaited.items() if latest is product]:
        block.registers[name] = block.awaited.pop(name)[1]


@define("wgmma", f"mma_async fence commit_group wait_group sync aligned {_SHAPES}", together="block")
def _warpgroup(block: Block, i: Instruction) -> None:
    """Without warp specialisation, every warpgroup runs each one. wgmma.fence has nothing to order here."""
    if "mma_async" in i.modifiers:
        _multiply(block, i)
    elif "commit_group" in i.modifiers:
        block.products.append([])
    elif "wait_group" in i.modifiers:
        while len(block.products) > 1 + i.operands[0]:
            for product in block.products.pop(0):
                _land(block, product)


@define("fence", "proxy async shared::cta")
def _fence(block: Block, i: Instruction) -> None:
    block.unfenced[:] = False
