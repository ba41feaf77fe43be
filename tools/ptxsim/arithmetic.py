"""The instructions that stay within one thread's registers."""

import operator
from collections.abc import Callable

import numpy as np

from tools.ptxsim.formats import INTEGERS, ROUNDINGS, Array, raw, sticky_sum, width
from tools.ptxsim.machine import Block, define
from tools.ptxsim.parse import Instruction

_FLOAT = "rn rz rm rp ftz sat"
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ORDERS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


def elementwise(opcode: str, modifiers: str, function: Callable[..., Array]) -> None:
    """Defines an instruction whose operands all have its type. The function takes the instruction, then the values."""

    @define(opcode, modifiers)
    def run(block: Block, i: Instruction) -> None:
        sources = [block.read(operand, i.type, i.modifiers) for operand in i.operands[1:]]
        block.write(i.operands[0], i.type, function(i, *sources), i.modifiers)


def _add(i: Instruction, a: Array, b: Array) -> Array:
    return a + b if a.dtype.kind != "f" or i.type == "f64" else sticky_sum(a, b)


def _fma(i: Instruction, a: Array, b: Array, c: Array) -> Array:
    if i.type != "f64":
        return sticky_sum(a * b, c)  # the product is exact
    a1, b1 = ((x.view(np.uint64) >> 27 << 27).view(np.float64).astype(np.longdouble) for x in (a, b))
    a0, b0 = a - a1, b - b1  # in halves, each partial product is exact
    return np.where(np.isfinite(a * b), a1 * b1 + c + (a1 * b0 + a0 * b1) + a0 * b0, a * b + c).astype(np.float64)


def _extreme(i: Instruction, a: Array, b: Array) -> Array:
    keeps_nan, skips_nan = (np.minimum, np.fmin) if i.opcode == "min" else (np.maximum, np.fmax)
    choose = keeps_nan if "NaN" in i.modifiers else skips_nan
    if "xorsign" in i.modifiers:  # it always comes with .abs
        return np.where(np.signbit(a) ^ np.signbit(b), -1, 1) * choose(np.abs(a), np.abs(b))
    return choose(a, b)


def _lop3(i: Instruction, a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros_like(a)
    for row in range(8):
        if table[0] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _prmt(i: Instruction, a: Array, b: Array, selectors: Array) -> Array:
    places = np.arange(4, dtype=np.uint64)[:, None]
    nibbles = selectors >> 4 * places
    picked = (b.astype(np.uint64) << 32 | a) >> 8 * (nibbles & 7) & 0xFF
    return (np.where(nibbles & 8, (picked >> 7) * 0xFF, picked) << 8 * places).sum(0)


def _bfe(i: Instruction, a: Array, start: Array, length: Array) -> Array:
    spare = width(i.type) - np.minimum(length & 0xFF, width(i.type))
    return a >> (start & 0xFF) << spare >> spare


def _bfi(i: Instruction, field: Array, into: Array, start: Array, length: Array) -> Array:
    mask = ((1 << (length & 0xFF)) - 1) << (start & 0xFF)
    return into & ~mask | field << (start & 0xFF) & mask


def _funnel(i: Instruction, low: Array, high: Array, count: Array) -> Array:
    both, count = high.astype(np.uint64) << 32 | low, count & 31 if "wrap" in i.modifiers else np.minimum(count, 32)
    return both << count >> 32 if "l" in i.modifiers else both >> count


elementwise("add", _FLOAT, _add)
elementwise("sub", _FLOAT, lambda i, a, b: _add(i, a, -b))
elementwise("fma", _FLOAT, _fma)
elementwise("div", f"{_FLOAT} full approx", lambda i, a, b: (a - np.fmod(a, b)) // b if i.type in INTEGERS else a / b)
elementwise("rem", "", lambda i, a, b: np.fmod(a, b))
elementwise("min max", "ftz NaN xorsign abs", _extreme)
elementwise("abs", "ftz", lambda i, a: np.abs(a))
elementwise("neg", "ftz", lambda i, a: -a)
elementwise("copysign", "", lambda i, sign, a: np.copysign(a, sign))
elementwise("rcp", f"{_FLOAT} approx", lambda i, a: 1 / a)
elementwise("sqrt", f"{_FLOAT} approx", lambda i, a: np.sqrt(a))
elementwise("rsqrt", "approx ftz", lambda i, a: 1 / np.sqrt(a))
elementwise("ex2", "approx ftz", lambda i, a: np.exp2(a))
elementwise("lg2", "approx ftz", lambda i, a: np.log2(a))
elementwise("tanh", "approx", lambda i, a: np.tanh(a))
elementwise("and", "", lambda i, a, b: a & b)
elementwise("or", "", lambda i, a, b: a | b)
elementwise("xor", "", lambda i, a, b: a ^ b)
elementwise("not", "", lambda i, a: ~a)
elementwise("popc", "", lambda i, a: np.bitwise_count(a))
elementwise("lop3", "", _lop3)
elementwise("prmt", "", _prmt)
elementwise("bfe", "", _bfe)
elementwise("bfi", "", _bfi)
elementwise("shf", "l r wrap clamp", _funnel)


@define("mul mad", f"{_FLOAT} lo hi wide")
def _multiply(block: Block, i: Instruction) -> None:
    a, b = (block.read(operand, i.type, i.modifiers) for operand in i.operands[1:3])
    type = f"{i.type[0]}{2 * width(i.type)}" if "wide" in i.modifiers else i.type
    if "hi" in i.modifiers:
        product = (a.astype(object) * b.astype(object) >> width(type)).astype(a.dtype)
    else:
        product = a.astype(INTEGERS.get(type, np.float64)) * b
    if i.opcode == "mad":
        c = block.read(i.operands[3], type, i.modifiers)
        product = product + c if type in INTEGERS else _fma(i, a, b, c)
    block.write(i.operands[0], type, product, i.modifiers)


@define("shl shr")
def _shift(block: Block, i: Instruction) -> None:
    a = block.read(i.operands[1], i.type)
    count = np.minimum(block.read(i.operands[2], "u32"), width(i.type)).astype(a.dtype)
    block.write(i.operands[0], i.type, a << count if i.opcode == "shl" else a >> count)


@define("dp2a", "lo hi")
def _dot(block: Block, i: Instruction) -> None:
    """c, plus a's two halves times two bytes of b."""
    d, a, b, c = i.operands
    total, first = block.read(c, "u32").astype(np.int64), 2 * ("hi" in i.modifiers)
    for n in range(2):
        half = (block.bits(a) >> 16 * n).astype(INTEGERS[f"{i.types[0][0]}16"]).astype(np.int64)
        total += half * (block.bits(b) >> 8 * (first + n)).astype(INTEGERS[f"{i.types[1][0]}8"])
    block.write(d, "u32", total)


@define("setp", f"{' '.join(_ORDERS)} equ neu ltu leu gtu geu num nan ftz")
def _compare(block: Block, i: Instruction) -> None:
    a, b = (block.read(operand, i.type, i.modifiers) for operand in i.operands[1:])
    test, unordered = i.modifiers[0], (a != a) | (b != b)
    if test in ("num", "nan"):
        result = unordered == (test == "nan")
    else:
        result = np.where(unordered, test.endswith("u"), _ORDERS[test[:2]](a, b))
    names = i.operands[0] if isinstance(i.operands[0], list) else i.operands[:1]
    for name, values in zip(names, result if i.type.endswith("x2") else (result, ~result), strict=False):
        block.write(name, "pred", values)


@define("selp")
def _select(block: Block, i: Instruction) -> None:
    d, a, b, condition = i.operands
    type = raw(i.type)
    block.write(d, type, np.where(block.read(condition, "pred"), block.read(a, type), block.read(b, type)))


@define("mov")
def _move(block: Block, i: Instruction) -> None:
    d, a = i.operands
    if isinstance(d, list):
        size, bits = width(i.type) // len(d), block.bits(a)
        for n, name in enumerate(d):
            block.write(name, f"b{size}", bits >> n * size)
    elif isinstance(a, list):
        size = width(i.type) // len(a)
        parts = [block.read(part, f"b{size}").astype(np.uint64) << n * size for n, part in enumerate(a)]
        block.write(d, raw(i.type), np.bitwise_or.reduce(parts))
    else:
        type = i.type if isinstance(a, float) else raw(i.type)
        awaited = block.awaited.get(a)
        block.write(d, type, block.read(a, type))
        if awaited and block.active.all():  # LLVM copies accumulators in flight, and ptxas gives both one register
            block.awaited[d] = awaited


@define("cvt", f"{_FLOAT} rna rni rzi rmi rpi")
def _convert(block: Block, i: Instruction) -> None:
    to, source = i.types
    sources = [block.read(operand, source, i.modifiers) for operand in i.operands[1:]]
    values = np.stack(sources[::-1]) if to.endswith("x2") else sources[0]
    if whole := next((m for m in i.modifiers if m.endswith("i")), None):
        values = ROUNDINGS[whole[:2]](values)
    if to not in INTEGERS:
        values = values.astype(np.float64)
    elif source not in INTEGERS:
        limits = np.iinfo(INTEGERS[to])
        inside = np.maximum(np.nan_to_num(values), limits.min).astype(limits.dtype)
        values = np.where(values >= limits.max, limits.max, inside)
    block.write(i.operands[0], to, values, tuple(m for m in i.modifiers if m != "ftz" or to == "f32"))
