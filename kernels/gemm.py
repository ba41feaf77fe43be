"""GEMM kernels with the mask on one operand or on the result, which is S below. `linear.py` launches them.

S is [M, C] and contiguous, so an element's offset in it gives its decision. N is the matmul's third dimension.
S is multiplied as WIDE, whatever it is in memory. The other operands are WIDE or float32.
A GROUPING of None means no mask.
"""

import triton.language as tl

from fastdrop.kernels.activation import activate
from fastdrop.kernels.launch import kernel, unpack_scale
from fastdrop.kernels.mask import drop_both, drop_tile, read_key
from fastdrop.kernels.tile import activate_input, activate_output, dot, only_if, store_dropped, zero_sums


@kernel
def masked_input_kernel(
    s_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    N: tl.tensor,
    stride_bk: tl.tensor,
    stride_bn: tl.tensor,
    stride_or: tl.tensor,
    stride_on: tl.tensor,
    part_length: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WIDE: tl.constexpr,
    TF32: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out[part] = S @ B + bias, or S.T @ B with S's column sums, over one part of the summed dimension."""
    BLOCK_R: tl.constexpr = BLOCK_C if TRANSPOSED else BLOCK_M
    BLOCK_K: tl.constexpr = BLOCK_M if TRANSPOSED else BLOCK_C
    R, K = (C, M) if TRANSPOSED else (M, C)
    pid = tl.program_id(0).to(OFFSET)
    tiles_n, tiles_r = tl.cdiv(N, BLOCK_N), tl.cdiv(R, BLOCK_R)
    first_n, first_r, part = pid % tiles_n * BLOCK_N, pid // tiles_n % tiles_r * BLOCK_R, pid // tiles_n // tiles_r
    offs_n = first_n + tl.arange(0, BLOCK_N)
    mask = (read_key(key_ptr, key_value), threshold, runs)

    acc = zero_sums(BLOCK_R, BLOCK_N, WIDE)
    sums = zero_sums(BLOCK_M, BLOCK_C, WIDE)
    for step in range(tl.cdiv(tl.minimum(part_length, K - part * part_length), BLOCK_K)):
        first_k = part * part_length + step * BLOCK_K
        first_m, first_c = (first_k, first_r) if TRANSPOSED else (first_r, first_k)
        offs_m, offs_c = first_m + tl.arange(0, BLOCK_M), first_c + tl.arange(0, BLOCK_C)
        offs, inside = offs_m[:, None] * C + offs_c[None, :], (offs_m < M)[:, None] & (offs_c < C)[None, :]
        s = tl.load(s_ptr + offs, inside, 0)
        if copy_ptr is not None:
            tl.store(copy_ptr + offs, s, only_if(first_n == 0, inside))
        s = activate_input(s, saved_ptr, offs, inside, ACTIVATION, WIDE)
        if GROUPING is not None:
            s = drop_tile(s, mask, offs_m * C + first_c, 1, GROUPING)
        if sums_ptr is not None:
            sums += s.to(sums.dtype)
        offs_k = first_k + tl.arange(0, BLOCK_K)
        b_inside = (offs_k < K)[:, None] & (offs_n < N)[None, :]
        b = tl.load(b_ptr + offs_k[:, None] * stride_bk + offs_n[None, :] * stride_bn, b_inside, 0)
        acc = dot(tl.trans(s) if TRANSPOSED else s, b, acc, TF32)

    scale = unpack_scale(scale_bits, tl.float32)
    acc *= scale
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, only_if(part == 0, offs_n < N), 0).to(tl.float32)[None, :]
    offs_r = first_r + tl.arange(0, BLOCK_R)
    out_ptr += part * R * N + offs_r[:, None] * stride_or + offs_n[None, :] * stride_on
    tl.store(out_ptr, acc, (offs_r < R)[:, None] & (offs_n < N)[None, :])
    if sums_ptr is not None:
        tl.store(sums_ptr + part * R + offs_r, tl.sum(sums, 0) * scale, only_if(first_n == 0, offs_r < R))


@kernel
def masked_output_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    s_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    N: tl.tensor,
    stride_am: tl.tensor,
    stride_an: tl.tensor,
    stride_bn: tl.tensor,
    stride_bc: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BACKWARD: tl.constexpr,
    WIDE: tl.constexpr,
    TF32: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """S = A @ B + bias, then masked."""
    pid, tiles_c = tl.program_id(0).to(OFFSET), tl.cdiv(C, BLOCK_C)
    first_c = pid % tiles_c * BLOCK_C
    offs_m, offs_c = pid // tiles_c * BLOCK_M + tl.arange(0, BLOCK_M), first_c + tl.arange(0, BLOCK_C)
    in_m, in_c = (offs_m < M)[:, None], (offs_c < C)[None, :]

    acc = zero_sums(BLOCK_M, BLOCK_C, WIDE)
    for first_n in range(0, N, BLOCK_N):
        offs_n = first_n + tl.arange(0, BLOCK_N).to(OFFSET)
        a = tl.load(a_ptr + offs_m[:, None] * stride_am + offs_n[None, :] * stride_an, in_m & (offs_n < N)[None, :], 0)
        b = tl.load(b_ptr + offs_n[:, None] * stride_bn + offs_c[None, :] * stride_bc, (offs_n < N)[:, None] & in_c, 0)
        acc = dot(a, b, acc, TF32, WIDE, A_IS_LOADED=True)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_c[None, :], in_c).to(tl.float32)

    offs, inside = offs_m[:, None] * C + offs_c[None, :], in_m & in_c
    acc = activate_output(acc.to(tl.float32), saved_ptr, offs, inside, ACTIVATION, BACKWARD) * unpack_scale(
        scale_bits, tl.float32
    )
    mask = (read_key(key_ptr, key_value), threshold, runs)
    store_dropped(acc, s_ptr, residual_ptr, offs, inside, mask, offs_m * C + first_c, 1, GROUPING)


@kernel
def both_gradients_kernel(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    key_ptr: tl.tensor,
    M: tl.tensor,
    C: tl.tensor,
    N: tl.tensor,
    part_length: tl.tensor,
    key_value: tl.int64,
    threshold: tl.int64,
    scale_bits: tl.int64,
    runs: tl.tuple,
    GROUPING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDE: tl.constexpr,
    TF32: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The whole backward of S @ weight.T for N <= BLOCK_N, on one draw of the mask. All is contiguous.

    out[part] is the weight's gradient from one part of the rows. The residual is added to x's gradient.
    """
    pid, tiles_c = tl.program_id(0).to(OFFSET), tl.cdiv(C, BLOCK_C)
    first_c, part = pid % tiles_c * BLOCK_C, pid // tiles_c
    offs_c, offs_n = first_c + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_N).to(OFFSET)
    weight = tl.load(weight_ptr + offs_n[:, None] * C + offs_c[None, :], (offs_n < N)[:, None] & (offs_c < C), 0)
    mask, scale = (read_key(key_ptr, key_value), threshold, runs), unpack_scale(scale_bits, tl.float32)
    # Two 16-bit tiles share one draw.
    ROUNDED: tl.constexpr = WIDE if tl.float32 != WIDE and ACTIVATION is None else grad_x_ptr.dtype.element_ty

    acc = zero_sums(BLOCK_C, BLOCK_N, WIDE)
    for step in range(tl.cdiv(tl.minimum(part_length, M - part * part_length), BLOCK_M)):
        offs_m = part * part_length + step * BLOCK_M + tl.arange(0, BLOCK_M)
        offs, inside = offs_m[:, None] * C + offs_c[None, :], (offs_m < M)[:, None] & (offs_c < C)[None, :]
        grad = tl.load(grad_ptr + offs_m[:, None] * N + offs_n[None, :], (offs_m < M)[:, None] & (offs_n < N), 0)
        x = tl.load(x_ptr + offs, inside, 0)
        grad_x = dot(grad, weight, zero_sums(BLOCK_M, BLOCK_C, WIDE), TF32, WIDE).to(tl.float32) * scale
        if ACTIVATION is not None:
            x, grad_x = activate(x.to(tl.float32), grad_x, ACTIVATION)
        x, grad_x = x.to(WIDE), grad_x.to(ROUNDED)
        if GROUPING is not None:
            x, grad_x = drop_both(x, grad_x, mask, offs_m * C + first_c, GROUPING)
        if residual_ptr is not None:
            grad_x = grad_x.to(tl.float32) + tl.load(residual_ptr + offs, inside).to(tl.float32)
        tl.store(grad_x_ptr + offs, grad_x, inside)
        acc = dot(tl.trans(x), grad, acc, TF32)
    out_ptr += (part * N + offs_n[None, :]) * C + offs_c[:, None]
    tl.store(out_ptr, acc * scale, (offs_c < C)[:, None] & (offs_n < N))
