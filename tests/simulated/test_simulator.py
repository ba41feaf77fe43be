"""Checks ptxsim itself, on plain Triton kernels.

The comparisons with torch take minutes, and this folder's other tests make similar ones, so they wait for --exhaustive.
"""

import re

import pytest
import torch
import triton
import triton.language as tl
from product_kernels import attention, chained_kernel, matmul
from torch.testing import assert_close
from triton.language.extra import libdevice

from tools import ptxsim
from tools.ptxsim import launch

FLOATS = F32, F16, BF16 = (torch.float32, torch.float16, torch.bfloat16)
pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
each_chip = pytest.mark.parametrize("arch", [80, 90])


@pytest.fixture
def arch():
    return 90


@pytest.fixture(autouse=True)
def simulator(arch):
    with ptxsim.simulate(arch) as launched:
        yield launched


@triton.jit
def map_kernel(a_ptr, b_ptr, out_ptr, size, FUNCTION: tl.constexpr):
    offs = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    a, b = tl.load(a_ptr + offs, offs < size), tl.load(b_ptr + offs, offs < size, 1)
    tl.store(out_ptr + offs, FUNCTION(a, b), offs < size)


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def integer_mix(a, b):
    return (a // b) ^ (a % b << 3) ^ (a >> (b & 15)) ^ tl.maximum(a * b, -a)


@triton.jit
def special(a, b):
    return tl.erf(a) + libdevice.exp(b) + libdevice.tanh(a) + tl.rsqrt(1 + a * a) + tl.log(tl.abs(b))


@triton.jit
def assembly_kernel(out_ptr, TEXT: tl.constexpr):
    tl.store(out_ptr, tl.inline_asm_elementwise(TEXT, "=r", [], tl.uint32, is_pure=True, pack=1))


@triton.jit
def rows_kernel(x_ptr, softmax_ptr, scan_ptr, count_ptr, sums_ptr, size, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offs, inside = tl.program_id(0) * size + columns, columns < size
    x = tl.load(x_ptr + offs, inside, -float("inf")).to(tl.float32)
    powers = tl.exp(x - tl.max(x))
    tl.store(softmax_ptr + offs, powers / tl.sum(powers), inside)
    tl.store(scan_ptr + offs, tl.cumsum((x > 0).to(tl.int32)), inside)
    tl.atomic_add(count_ptr, tl.sum((x > 0).to(tl.int32)))
    tl.atomic_add(sums_ptr + columns, x, inside)


@triton.jit
def matmul_kernel(a_ptr, b_ptr, out_ptr, M, N, K, stride_bk, stride_bn, BLOCK: tl.constexpr):
    offs_m, offs_n = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.program_id(1) * 64 + tl.arange(0, 64)[None]
    acc = tl.zeros((64, 64), tl.float32)
    for first in range(0, K, BLOCK):
        offs_k = first + tl.arange(0, BLOCK)
        a = tl.load(a_ptr + offs_m * K + offs_k[None], (offs_m < M) & (offs_k[None] < K), 0)
        b = tl.load(b_ptr + offs_k[:, None] * stride_bk + offs_n * stride_bn, (offs_k[:, None] < K) & (offs_n < N), 0)
        acc = tl.dot(a, b, acc)
    tl.store(out_ptr + offs_m * N + offs_n, acc, (offs_m < M) & (offs_n < N))


@triton.jit
def misaligned_kernel(x_ptr, offset):
    offs = tl.multiple_of(tl.arange(0, 512) + offset, 16)
    tl.store(x_ptr + offs, tl.load(x_ptr + offs) + 1)


def apply(function, a, b, dtype=None):
    out = torch.empty_like(a, dtype=dtype)
    map_kernel[(triton.cdiv(len(a), 1024),)](a, b, out, len(a), function)
    return out


def evaluate(opcode, operands):
    out = torch.zeros(1, dtype=torch.uint32)
    assembly_kernel[(1,)](out, f"{opcode} $0, {operands};")
    return int(out.item())


def check_matmul(dtype, tile, layouts, **options):
    """Small integers make every sum exact. `layouts` has a "t" for each operand that is stored transposed."""
    M, N, K = tile[0] + 16, max(tile[1] - 16, 16), 4 * tile[2] + 16
    a, b = (torch.randint(-8, 9, shape).to(dtype) for shape in ((M, K), (K, N)))
    a, b = (x.t().contiguous().t() if layout == "t" else x for x, layout in zip((a, b), layouts, strict=True))
    expected = (a.double().abs() if options.get("ABS") else a.double()) @ b.double()
    assert_close(matmul(a, b, tile, **options), expected.to(dtype), rtol=0, atol=0)


@exhaustive
@each_chip
@pytest.mark.parametrize("size", [4096, 1001])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_arithmetic_and_rounding_are_exact(size, dtype):
    """Random bits, so subnormal numbers and NaNs take part."""
    a, b = torch.randint(256, (2, size * dtype.itemsize), dtype=torch.uint8).view(dtype)
    assert_close(apply(add, a, b), a + b, rtol=0, atol=0, equal_nan=True)
    assert_close(apply(multiply, a, b), a * b, rtol=0, atol=0, equal_nan=True)
    a, b = torch.randn(2, size) * 2.0 ** torch.randint(-30, 20, (size,))
    assert_close(apply(add, a, b, dtype), (a + b).to(dtype), rtol=0, atol=0)


@exhaustive
@each_chip
@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(dtype):
    a = torch.randint(-torch.iinfo(dtype).max, torch.iinfo(dtype).max, (1024,), dtype=dtype)
    b = torch.randint(-500, 500, (1024,), dtype=dtype) | 1
    expected = a.div(b, rounding_mode="trunc") ^ (a.fmod(b) << 3) ^ (a >> (b & 15)) ^ torch.maximum(a * b, -a)
    assert torch.equal(apply(integer_mix, a, b), expected)


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("prmt.b32", "0x33221100, 0x87665544, 0xF742", 0xFF874422),
        ("lop3.b32", "0xF0F0, 0xCCCC, 0xAAAA, 0x6A", 0x6A6A),
        ("dp2a.lo.u32.u32", "0xFFFF0002, 0x09090103, -7", 0xFFFE),
        ("bfe.s32", "0x0A50, 4, 8", 0xFFFFFFA5),
        ("bfi.b32", "0x1AB, 0x12345678, 8, 8", 0x1234AB78),
        ("shf.l.wrap.b32", "0xAB000000, 0x00123456, 40", 0x123456AB),
        ("popc.b32", "0xF00F1", 9),
        ("copysign.f32", "0fBF800000, 0f40000000", 0xC0000000),
        ("lg2.approx.f32", "0f41000000", 0x40400000),
        ("tanh.approx.f32", "0fFF800000", 0xBF800000),
        ("cvt.rzi.s32.f32", "0f7F800000", 0x7FFFFFFF),
        ("cvt.rn.bf16x2.f32", "0f3F808000, 0f3F818000", 0x3F803F82),  # two ties, each to even
        ("fma.rn.f32", "0f3F800800, 0f3F800800, 0f00000001", 0x3F801001),  # a tiny addend breaks a tie
        ("min.xorsign.abs.f32", "0fC0400000, 0f40000000", 0xC0000000),  # what tl.clamp becomes on sm_90
    ],
)
def test_known_answers(opcode, operands, expected):
    """They follow from the PTX manual's definitions."""
    assert evaluate(opcode, operands) == expected


@exhaustive
@each_chip
@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-6), (torch.float64, 1e-14)], ids=str)
def test_libdevice_with_divergent_branches(dtype, tolerance):
    a, b = (torch.randn(2, 1024) * 2).to(dtype).double()
    expected = a.erf() + b.exp() + a.tanh() + (1 + a * a).rsqrt() + b.abs().log()
    assert_close(apply(special, a.to(dtype), b.to(dtype)).double(), expected, rtol=tolerance, atol=tolerance)


@exhaustive
@each_chip
@pytest.mark.parametrize(("dtype", "size"), [(F32, 100), (F16, 777), (BF16, 1024)], ids=str)
def test_softmax_scan_and_atomics(dtype, size):
    x, scan = torch.randn(3, size).to(dtype), torch.empty(3, size, dtype=torch.int64)
    softmax, count, sums = torch.empty_like(x), torch.zeros(1, dtype=torch.int32), torch.zeros(size)
    rows_kernel[(3,)](x, softmax, scan, count, sums, size, triton.next_power_of_2(size))
    assert_close((softmax, scan, sums), (x.float().softmax(1).to(dtype), (x > 0).cumsum(1), x.float().sum(0)))
    assert count == (x > 0).sum()


@exhaustive
@each_chip
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("M, N, K, transposed", [(128, 64, 160, False), (80, 96, 144, True), (70, 33, 45, False)])
def test_matmul(dtype, M, N, K, transposed):
    a, b = torch.randn(M, K).bfloat16().to(dtype), torch.randn(K, N).bfloat16().to(dtype)  # exact in tf32
    b, out = b.t().contiguous().t() if transposed else b, torch.empty(M, N)
    matmul_kernel[(triton.cdiv(M, 64), triton.cdiv(N, 64))](a, b, out, M, N, K, *b.stride(), 32, num_stages=3)
    assert_close(out.double(), a.double() @ b.double(), rtol=0, atol=5e-5)


@exhaustive
@each_chip
@pytest.mark.parametrize(
    ("dtype", "tile", "layouts", "warps", "stages", "computed"),
    [
        (BF16, (64, 64, 64), "nn", 4, 3, False),
        (F16, (64, 32, 32), "nt", 4, 1, False),
        (BF16, (64, 16, 16), "nn", 4, 2, False),
        (BF16, (64, 8, 32), "nn", 4, 1, False),
        (F16, (128, 32, 16), "tn", 4, 4, False),
        (BF16, (128, 128, 64), "tt", 8, 3, False),
        (F16, (64, 256, 16), "nt", 4, 2, False),
        (BF16, (64, 128, 128), "nn", 8, 2, False),
        (F16, (32, 32, 32), "tn", 2, 2, False),  # too small for wgmma
        (BF16, (128, 64, 64), "nn", 8, 3, True),
        (F16, (64, 64, 32), "tt", 4, 2, True),
        (F32, (64, 64, 32), "nt", 4, 3, False),
        (F32, (128, 32, 16), "tn", 8, 2, False),
        (F32, (64, 32, 32), "nn", 4, 2, True),
    ],
    ids=str,
)
def test_matmul_tiles(simulator, arch, dtype, tile, layouts, warps, stages, computed):
    """On sm_90 these reach each swizzle along each axis, and A in registers and in shared memory."""
    check_matmul(dtype, tile, layouts, ABS=computed, num_warps=warps, num_stages=stages)
    if tile[1] > 8:  # for 8 columns, the one case with no swizzle, Triton 3.8 uses wgmma and 3.6 does not
        assert ("wgmma" in simulator[-1].ptx) == (arch == 90 and warps >= 4)


@exhaustive
@each_chip
@pytest.mark.parametrize(("dtype", "warps"), [(BF16, 4), (F16, 8)], ids=str)
def test_a_product_as_an_operand(simulator, arch, dtype, warps):
    """On sm_90 it returns to shared memory through stmatrix, plain and transposed."""
    a, b, c = inputs = torch.randint(-1, 2, (3, 64, 64)).float()
    out, product = torch.empty(4, 64, 64, dtype=dtype), a @ b
    chained_kernel[(1,)](*inputs.to(dtype), out, 64, num_warps=warps)
    assert torch.equal(out, torch.stack([product.T @ c, c @ product, c @ product.T, product.T]).to(dtype))
    assert bool(re.search(r"stmatrix\S*trans", simulator[-1].ptx)) == (arch == 90)


@exhaustive
@each_chip
@pytest.mark.parametrize(
    ("dtype", "size", "own", "step", "causal", "warps", "stages"),
    [
        (BF16, 64, 64, 32, True, 4, 3),
        (F16, 32, 128, 64, False, 8, 2),
        (BF16, 128, 64, 64, False, 4, 1),
        (F32, 16, 64, 32, True, 4, 2),
    ],
    ids=str,
)
def test_attention(dtype, size, own, step, causal, warps, stages):
    """Each result is within two roundings of float64's, measured by the norm of each row."""
    *inputs, grad = torch.randn(4, 2, 150, size).half().to(dtype)  # exact in tf32
    q, k, v = (x.double().requires_grad_() for x in inputs)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    exact = out, *torch.autograd.grad(out, (q, k, v), grad.double())
    found = attention(*inputs, grad, own, STEP=step, CAUSAL=causal, num_warps=warps, num_stages=stages)
    for name, ours, theirs in zip(("out", "dq", "dk", "dv"), found, exact, strict=True):
        norms = theirs.norm(dim=2)
        error = ((ours - theirs).norm(dim=2) / norms.clamp(norms.mean())).max()
        assert error < 2 * max(torch.finfo(dtype).eps, 2**-10), name


WRONG = AssertionError, "not equal"
# (arch, stages, a pattern in the PTX, its replacement, the error, its words)
EDITS = {
    "copy read early": (80, 3, r"cp.async.wait_group\s+2", "cp.async.wait_group 4", *WRONG),
    "product read early": (90, 3, r"(wgmma.wait_group\S+) 0", r"\1 1", *WRONG),
    "stage refilled early": (90, 3, r"(wgmma.wait_group\S+) 1", r"\1 2", ptxsim.Fault, "changed under"),
    "swizzle": (90, 3, r"(wgmma.mma_async.*?\}, (%rd\d+))", r"xor.b64 \2, \2, 0xC000000000000000; \1", *WRONG),
    "no fence": (90, 1, r"fence.proxy\S+;", "", ptxsim.Fault, "no fence"),
    "fp8": (90, 3, r"k16.f32.bf16.bf16", "k32.f32.e4m3.e4m3", NotImplementedError, "e4m3"),
}


@pytest.mark.parametrize(("arch", "stages", "old", "new", "error", "words"), EDITS.values(), ids=EDITS)
def test_a_planted_fault_shows(monkeypatch, stages, old, new, error, words):
    load = launch._load
    monkeypatch.setattr(launch, "_load", lambda ptx: load(re.sub(old, new, ptx)))
    with pytest.raises(error, match=words):
        check_matmul(BF16, (64, 64, 64), "nn", ABS=False, num_stages=stages)


@each_chip
def test_bad_accesses_and_unknown_instructions_raise():
    with pytest.raises(ptxsim.Fault, match="overrun"):
        apply(add, torch.zeros(1024), torch.zeros(1023))
    with pytest.raises(ptxsim.Fault, match="not aligned"):
        misaligned_kernel[(1,)](torch.zeros(1024), 3)
    with pytest.raises(NotImplementedError, match=r"sad\.u32"):
        evaluate("sad.u32", "1, 2, 3")
