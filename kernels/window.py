"""Implicit-GEMM 2-D convolution kernels. `conv.py` launches them.

An image is passed as (sizes, strides) = ((C, H, W), (N, C, H, W)), and `geometry` as (stride, padding, dilation) for
each axis. DROPPED names the tensor that dropout applies to. That tensor is dense, so an element's offset in it gives
its decision, whichever window reads it. M counts the pixels of the result, or of the gradient.
"""

import triton
import triton.language as tl

from fastdrop.kernels.launch import kernel, unpack_scale
from fastdrop.kernels.mask import drop_tile, read_key
from fastdrop.kernels.tile import activate_input, activate_output, dot, only_if, store_dropped, zero_sums


@triton.jit
def _pixel(index: tl.tensor, image: tl.tuple) -> tl.tuple:
    line = index // image[0][2]
    return line // image[0][1], line % image[0][1], index % image[0][2]


@triton.jit
def _offset(n: tl.tensor, h: tl.tensor, w: tl.tensor, image: tl.tuple) -> tl.tensor:
    return n * image[1][0] + h * image[1][2] + w * image[1][3]


@triton.jit
def _reach(at: tl.tensor, tap: tl.tensor, size: tl.tensor, axis: tl.tuple, BACKWARD: tl.constexpr) -> tl.tuple:
    """The input coordinate that a tap joins to output `at`, or the reverse, and whether there is one."""
    if BACKWARD:
        spread = at + axis[1] - tap * axis[2]
        other = spread // axis[0]
        exists = (spread >= 0) & (other * axis[0] == spread)
    else:
        other = at * axis[0] - axis[1] + tap * axis[2]
        exists = other >= 0
    return other, exists & (other < size)


@triton.jit
def _load_channels(
    value_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    image: tl.tuple,
    rows: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    mask: tl.tuple,
    dtype: tl.constexpr,
    MASKED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUPING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """WIDTH channels from `first` of the pixels at offsets `rows`."""
    channels, step = first + tl.arange(0, WIDTH).to(rows.dtype), image[1][1]
    offs, inside = rows[:, None] + channels[None, :] * step, exists[:, None] & (channels < image[0][0])[None, :]
    tile = tl.load(value_ptr + offs, inside, 0)
    if MASKED:
        tile = activate_input(tile, saved_ptr, offs, inside, ACTIVATION, dtype)
        tile = drop_tile(tile, mask, rows + first * step, step, GROUPING)
    return tile


@kernel
def conv_kernel(
    source_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    result_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    source: tl.tuple,
    result: tl.tuple,
    weight_strides: tl.tuple,
    geometry: tl.tuple,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DROPPED: tl.constexpr,
    BACKWARD: tl.constexpr,
    TAPS_H: tl.constexpr,
    TAPS_W: tl.constexpr,
    TF32: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The output from the input, or BACKWARD the input's gradient from the output's.

    `weight_strides` are by (result channel, source channel, tap), and taps lie in row-major order.
    """
    BLOCK_S: tl.constexpr = BLOCK_C if DROPPED == "source" else BLOCK_N
    BLOCK_R: tl.constexpr = BLOCK_N if DROPPED == "source" else BLOCK_C
    pid = tl.program_id(0).to(OFFSET)
    tiles_r, steps = tl.cdiv(result[0][0], BLOCK_R), tl.cdiv(source[0][0], BLOCK_S)
    first_r = pid % tiles_r * BLOCK_R
    offs_m, offs_r = pid // tiles_r * BLOCK_M + tl.arange(0, BLOCK_M), first_r + tl.arange(0, BLOCK_R)
    in_m, in_r = offs_m < M, offs_r < result[0][0]
    n, h, w = _pixel(offs_m, result)
    mask = (read_key(key_ptr, key_value), threshold, runs)
    dtype: tl.constexpr = weight_ptr.dtype.element_ty
    weight_ptr += offs_r[None, :] * weight_strides[0]

    acc = zero_sums(BLOCK_M, BLOCK_R, dtype)
    for step in range(steps * (TAPS_H * TAPS_W)):
        tap, first_s = step % (TAPS_H * TAPS_W), tl.cast(step // (TAPS_H * TAPS_W), OFFSET) * BLOCK_S
        source_h, in_h = _reach(h, tap // TAPS_W, source[0][1], geometry[0], BACKWARD)
        source_w, in_w = _reach(w, tap % TAPS_W, source[0][2], geometry[1], BACKWARD)
        rows, exists = _offset(n, source_h, source_w, source), in_m & in_h & in_w
        a = _load_channels(
            source_ptr, saved_ptr, source, rows, exists, first_s, mask, dtype,
            DROPPED == "source", ACTIVATION, GROUPING, BLOCK_S,
        )  # fmt: skip
        offs_s = first_s + tl.arange(0, BLOCK_S)[:, None]
        offs = offs_s * weight_strides[1] + tap * weight_strides[2]
        b = tl.load(weight_ptr + offs, (offs_s < source[0][0]) & in_r[None, :], 0)
        acc = dot(a, b, acc, TF32, A_IS_LOADED=DROPPED != "source")

    scale = unpack_scale(scale_bits, tl.float32)
    if DROPPED != "result":
        acc *= scale
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_r, in_r).to(tl.float32)[None, :]
    rows, step_r = _offset(n, h, w, result), result[1][1]
    offs, inside = rows[:, None] + offs_r[None, :] * step_r, in_m[:, None] & in_r[None, :]
    if DROPPED == "result":
        acc = activate_output(acc.to(tl.float32), saved_ptr, offs, inside, ACTIVATION, BACKWARD) * scale
        store_dropped(acc, result_ptr, None, offs, inside, mask, rows + first_r * step_r, step_r, GROUPING)
    else:
        tl.store(result_ptr + offs, acc, inside)


@kernel
def conv_weight_kernel(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    x: tl.tuple,
    grad: tl.tuple,
    geometry: tl.tuple,
    part_length: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DROPPED: tl.constexpr,
    DTYPE: tl.constexpr,
    TAPS_H: tl.constexpr,
    TAPS_W: tl.constexpr,
    TF32: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out[part, K, tap, C] is the weight's gradient from one part of the pixels, and sums[part, K] the bias's."""
    BLOCK_X: tl.constexpr = BLOCK_N if DROPPED == "grad" else BLOCK_C
    BLOCK_G: tl.constexpr = BLOCK_C if DROPPED == "grad" else BLOCK_N
    TAPS: tl.constexpr = TAPS_H * TAPS_W
    C, K = x[0][0], grad[0][0]
    pid = tl.program_id(0).to(OFFSET)
    tiles_x, tiles_g = tl.cdiv(C, BLOCK_X), tl.cdiv(K, BLOCK_G)
    tap, tile = pid % TAPS, pid // TAPS
    first_x, first_g, part = tile % tiles_x * BLOCK_X, tile // tiles_x % tiles_g * BLOCK_G, tile // tiles_x // tiles_g
    first_m = part * part_length
    mask = (read_key(key_ptr, key_value), threshold, runs)
    length = tl.minimum(part_length, M - first_m)
    n, h, w = _pixel(first_m + tl.arange(0, BLOCK_M), grad)
    step_n, step_h, step_w = _pixel(tl.cast(BLOCK_M, OFFSET), grad)

    acc = zero_sums(BLOCK_G, BLOCK_X, DTYPE)
    sums = zero_sums(BLOCK_M, BLOCK_G, DTYPE)
    for done in range(0, length, BLOCK_M):
        in_m = tl.arange(0, BLOCK_M) < length - done
        x_h, in_h = _reach(h, tap // TAPS_W, x[0][1], geometry[0], False)
        x_w, in_w = _reach(w, tap % TAPS_W, x[0][2], geometry[1], False)
        a = _load_channels(
            grad_ptr, saved_ptr, grad, _offset(n, h, w, grad), in_m, first_g, mask, DTYPE,
            DROPPED == "grad", ACTIVATION, GROUPING, BLOCK_G,
        )  # fmt: skip
        b = _load_channels(
            x_ptr, None, x, _offset(n, x_h, x_w, x), in_m & in_h & in_w, first_x, mask, DTYPE,
            DROPPED == "x", ACTIVATION, GROUPING, BLOCK_X,
        )  # fmt: skip
        if sums_ptr is not None:
            sums += a.to(sums.dtype)
        acc = dot(tl.trans(a), b, acc, TF32)
        # Long addition, because dividing afresh would cost more than the product.
        carry = (w + step_w >= grad[0][2]).to(OFFSET)
        w, h = w + step_w - carry * grad[0][2], h + step_h + carry
        carry = (h >= grad[0][1]).to(OFFSET)
        h, n = h - carry * grad[0][1], n + step_n + carry

    scale = unpack_scale(scale_bits, tl.float32)
    offs_g, offs_x = first_g + tl.arange(0, BLOCK_G), first_x + tl.arange(0, BLOCK_X)
    offs = ((part * K + offs_g[:, None]) * TAPS + tap) * C + offs_x[None, :]
    tl.store(out_ptr + offs, acc * scale, (offs_g < K)[:, None] & (offs_x < C)[None, :])
    if sums_ptr is not None:
        is_first = (tap == 0) & (first_x == 0)
        tl.store(sums_ptr + part * K + offs_g, tl.sum(sums, 0) * scale, only_if(is_first, offs_g < K))
