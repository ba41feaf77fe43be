"""What the GEMM and convolution kernels do to a tile that dropout applies to.

FORWARD is keep * activation(value). BACKWARD is keep * value * slope(saved), where value is a gradient and saved is
the activation's input. The scale 1/(1-p) goes on the fp32 accumulator, once, instead of on each input.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from fastdrop.kernels.activation import activate
from fastdrop.kernels.mask import drop_tile

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def only_if(condition: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """condition & inside, for a scalar condition. Triton 3.9's interpreter makes integers of that, and no mask."""
    return tl.where(condition, inside, False)


@triton.jit
def activate_input(
    value: tl.tensor,
    saved_ptr: tl.tensor,
    offs: tl.tensor,
    inside: tl.tensor,
    ACTIVATION: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A matmul's input. It is BACKWARD if there is a saved tensor; with no activation the two are one."""
    if saved_ptr is not None:
        _, value = activate(tl.load(saved_ptr + offs, inside, 0).to(tl.float32), value.to(tl.float32), ACTIVATION)
    elif ACTIVATION is not None:
        value, _ = activate(value.to(tl.float32), value.to(tl.float32), ACTIVATION)
    return value.to(dtype)


@triton.jit
def activate_output(
    acc: tl.tensor,
    saved_ptr: tl.tensor,
    offs: tl.tensor,
    inside: tl.tensor,
    ACTIVATION: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tensor:
    """A matmul's output. FORWARD writes the saved tensor, if there is one, and BACKWARD reads it."""
    if saved_ptr is not None:
        if BACKWARD:
            _, acc = activate(tl.load(saved_ptr + offs, inside).to(tl.float32), acc, ACTIVATION)
        else:
            # Both passes must see the same rounded value, or ReLU could open in one and close in the other.
            saved = acc.to(saved_ptr.dtype.element_ty)
            tl.store(saved_ptr + offs, saved, inside)
            acc = saved.to(tl.float32)
    if not BACKWARD:
        acc, _ = activate(acc, acc, ACTIVATION)
    return acc


@triton.jit
def store_dropped(
    value: tl.tensor,
    out_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    offs: tl.tensor,
    inside: tl.tensor,
    mask: tl.tuple,
    rows: tl.tensor,
    step: tl.tensor,
    GROUPING: tl.constexpr,
) -> None:
    if residual_ptr is None:
        value = value.to(out_ptr.dtype.element_ty)
    if GROUPING is not None:
        value = drop_tile(value, mask, rows, step, GROUPING)
    if residual_ptr is not None:
        value += tl.load(residual_ptr + offs, inside).to(value.dtype)
    tl.store(out_ptr + offs, value, inside)


@triton.jit
def zero_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """An accumulator that is wider than its terms. One long chain in fp32 would round more than torch does."""
    return tl.zeros((ROWS, COLUMNS), tl.float64 if dtype == tl.float32 else tl.float32)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    rounded = (x.to(tl.uint32, bitcast=True) + 0x1000) & 0xFFFFE000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """An fp32 tile as a bf16 one, and what that leaves."""
    term = x.to(tl.bfloat16)
    return term, x - term.to(tl.float32)


@triton.jit
def _split_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b with fp32's error, for a 16-bit a and an fp32 b, from products of bf16 terms, smallest first.

    fp16 terms would underflow. With TF32 ones a tensor core would round twice as often.
    """
    high, rest = _split(b)
    middle, rest = _split(rest)
    if _IS_INTERPRETED:  # it has no bf16 matmul
        product = tl.dot(a.to(tl.float32), b, input_precision="ieee")
    elif a.dtype == tl.bfloat16:
        product = tl.dot(a, high, tl.dot(a, middle, tl.dot(a, rest.to(tl.bfloat16))))
    else:
        first, left = _split(a.to(tl.float32))
        second = left.to(tl.bfloat16)
        product = tl.dot(second, middle, tl.dot(first, rest.to(tl.bfloat16)))
        product = tl.dot(first, high, tl.dot(second, high, tl.dot(first, middle, product)))
    return product


@triton.jit
def wait_for(product: tl.tensor) -> tl.tensor:
    """Reads a product, so that on sm_90 it is complete before the loop goes on. ptxas drops the move itself.

    There a computed left operand stays in registers while the tensor cores read it. If the product runs on into the
    next iteration, ptxas before 13.3 may hand those registers to other values (triton-lang/triton#9433).
    """
    if not _IS_INTERPRETED and cuda_capability_geq(9) and not cuda_capability_geq(10):
        product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], tl.float32, is_pure=True, pack=1)
    return product


@triton.jit
def dot(
    a: tl.tensor,
    b: tl.tensor,
    acc: tl.tensor,
    TF32: tl.constexpr,
    RESULT: tl.constexpr = None,
    A_IS_LOADED: tl.constexpr = False,
) -> tl.tensor:
    """acc + a @ b, for an accumulator from `zero_sums`. RESULT is the dtype that the sum is bound for.

    A_IS_LOADED promises that `a` comes straight from tl.load. Only then may the product overlap the next iteration.
    """
    if a.dtype != b.dtype:  # added outside the tensor cores, which round towards zero
        acc += _split_dot(a, b)
    elif a.dtype != tl.float32:
        acc = tl.dot(a, b, acc)
        if not A_IS_LOADED:
            acc = wait_for(acc)
    elif tl.float16 == RESULT:  # one TF32 rounding is as large as the result's own
        acc = wait_for(tl.dot(a, b, acc, input_precision="tf32x3"))
    elif acc.dtype == tl.float32:  # bfloat16 hides it
        acc = wait_for(tl.dot(_round_to_tf32(a), _round_to_tf32(b), acc, input_precision="tf32"))
    elif TF32:  # tensor cores cut the low bits off, which would bias every sum towards zero
        acc += tl.dot(_round_to_tf32(a), _round_to_tf32(b), input_precision="tf32").to(tl.float64)
    else:
        acc += tl.dot(a, b, input_precision="ieee").to(tl.float64)
    return acc
