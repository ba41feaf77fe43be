"""The mask: known answers, one result from every backend, its statistics, and its keys."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from oracle import DTYPES

import fastdrop
from fastdrop import functional
from fastdrop.backends import reference
from fastdrop.kernels import mask as triton_mask
from fastdrop.runtime.drop import threshold as threshold_of

# Counter, key and output of Philox4x32-10, from Random123's known-answer tests.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def drawn(shape, p, key=None, device="cpu", dtype=torch.float32, **options):
    return functional.dropout(torch.ones(shape, device=device, dtype=dtype), p, key=key, **options) != 0


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_reference_philox(counter, key, output):
    assert [int(word) for word in reference.philox(torch.tensor(counter), torch.tensor(key))] == output


@triton.jit
def philox_kernel(ptr):
    c0, c1 = tl.load(ptr).to(tl.uint32), tl.load(ptr + 1).to(tl.uint32)
    c2, c3 = tl.load(ptr + 2).to(tl.uint32), tl.load(ptr + 3).to(tl.uint32)
    words = triton_mask.philox(c0, c1, c2, c3, tl.load(ptr + 4).to(tl.uint32), tl.load(ptr + 5).to(tl.uint32))
    for i in tl.static_range(4):
        tl.store(ptr + i, words[i])


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
@pytest.mark.torch_version
def test_triton_philox(triton_target, counter, key, output):
    words = torch.tensor(counter + key, device=triton_target.device)
    philox_kernel[(1,)](words)
    assert words[:4].tolist() == output


def test_known_answer_decides_the_first_block(target):
    lanes = [word >> shift & 0xFFFF for word in KNOWN_ANSWERS[0][2] for shift in (0, 16)]
    key = torch.zeros(1, dtype=torch.int64, device=target.device)
    for threshold in [lane + step for lane in lanes for step in (0, 1)]:
        assert drawn(8, threshold / 65536, key, target.device).tolist() == [lane >= threshold for lane in lanes]


@triton.jit
def far_tile_kernel(out_ptr, key_ptr, first, threshold, GROUPING: tl.constexpr):
    rows = tl.arange(0, 16) * 16
    ones = tl.full((16, 16), 1, tl.float16)
    tile = triton_mask.drop_tile(ones, (tl.load(key_ptr), threshold, ()), first + rows, 1, GROUPING)
    tl.store(out_ptr + rows[:, None] + tl.arange(0, 16)[None, :], tile)


@pytest.mark.parametrize("first", [2**31, 2**32 - 128, 2**35 - 128, 2**50])
@pytest.mark.parametrize("grouping", [triton_mask.BLOCKS.value, triton_mask.SCATTERED.value])
@pytest.mark.torch_version
def test_triton_positions_are_64_bit(triton_target, first, grouping):
    key, out = fastdrop.new_key(triton_target.device), torch.empty(32, 8, device=triton_target.device)
    far_tile_kernel[(1,)](out, key, first, threshold_of(0.3), grouping)
    assert torch.equal(out != 0, reference.keep_blocks(first // 8 + torch.arange(32, device=key.device), 0.3, key))


@pytest.mark.parametrize("p", [1e-5, 0.1, 0.5, 1 - 2**-17, 1 - 2**-16])
@pytest.mark.parametrize("key", [7, -1, 2**63 - 1, 0x299F31D0A4093822])
@pytest.mark.torch_version
def test_one_mask_on_every_backend_and_dtype(target, p, key):
    key, size = torch.tensor([key]), 2**13 if target.interpreted else 2**19
    expected = fastdrop.keep_mask(torch.empty(size), p, key)
    for dtype in DTYPES:
        assert torch.equal(drawn(size, p, key.to(target.device), target.device, dtype).cpu(), expected)


def test_threshold_rounds_per_block(target):
    """With p half a step above a lane's value, the blocks' dither alone decides the lanes that equal it."""
    key, blocks = fastdrop.new_key(target.device), torch.arange(2**19 // 8, device=target.device)
    p = 30000.5 / 65536
    below, middle, above = (reference.keep_blocks(blocks, q / 65536, key) for q in (30000, 30000.5, 30001))
    assert below.sum() > middle.sum() > above.sum()
    assert torch.equal(drawn(2**19, p, key, target.device), middle.flatten())


def test_positions_follow_memory_order():
    key, x = fastdrop.new_key("cpu"), torch.empty(2, 3, 4, 5)
    flat = fastdrop.keep_mask(x.flatten(), 0.5, key)
    channels_last = fastdrop.keep_mask(x.contiguous(memory_format=torch.channels_last), 0.5, key)
    assert torch.equal(channels_last.permute(0, 2, 3, 1).flatten(), flat)
    assert torch.equal(fastdrop.keep_mask(x, 0.5, key, (2, 3)), flat[:6].view(2, 3, 1, 1).expand(x.shape))


@pytest.mark.parametrize("p", [1e-6, 1e-4, 0.1, 0.5, 0.9, 0.9999])
def test_drop_rate(device, p):
    count = 8 * 2**23
    dropped = count - sum(int(drawn(2**23, p, device=device).count_nonzero()) for _ in range(8))
    assert abs(dropped - count * p) < 5 * math.sqrt(count * p * (1 - p))


def test_tiny_p_drops_nothing(target):
    assert drawn(10_000, 1e-10, device=target.device).all()


def assert_independent(a, b):
    """For masks at p = 0.5."""
    assert abs((a == b).double().mean().item() - 0.5) < 5 * 0.5 / math.sqrt(a.numel())


def test_no_correlation(device):
    mask = drawn((1024, 1024), 0.5, device=device)
    for shift in [*range(1, 18), 64, 256, 1024, 4096, 2**16, 2**19]:
        assert_independent(mask.flatten()[shift:], mask.flatten()[:-shift])
    for sums in (mask.sum(0), mask.sum(1)):
        chi_square = ((sums - 512.0) ** 2 / 256).sum().item()
        assert abs(chi_square - 1024) < 5 * math.sqrt(2 * 1024)
    key = fastdrop.new_key(device)
    for step in (1, 2**32):
        assert_independent(drawn(2**18, 0.5, key, device), drawn(2**18, 0.5, key + step, device))


@pytest.mark.torch_version
def test_seeding_reproduces_masks(device):
    generator = torch if device == "cpu" else torch.cuda
    torch.manual_seed(3)
    state, first = generator.get_rng_state(), drawn(999, 0.5, device=device)
    torch.manual_seed(3)
    assert torch.equal(drawn(999, 0.5, device=device), first)
    generator.set_rng_state(state)
    with torch.random.fork_rng():
        assert torch.equal(drawn(999, 0.5, device=device), first)
    assert torch.equal(drawn(999, 0.5, device=device), first)


def test_calls_copies_threads_and_seeds_are_independent(device):
    layer, x = fastdrop.Dropout(), torch.ones(2**16, device=device)
    outs = [layer(x), layer(x), copy.deepcopy(layer)(x), fastdrop.Dropout()(x)]
    with ThreadPoolExecutor(4) as pool:
        outs += pool.map(layer, [x] * 4)
    for rank in (1, 2):
        torch.manual_seed(rank)
        outs.append(layer(x))
    for index, out in enumerate(outs):
        for other in outs[:index]:
            assert_independent(out, other)


def test_a_key_or_a_generator_leaves_the_default_generator_alone(device):
    generator = torch if device == "cpu" else torch.cuda
    before = generator.get_rng_state()
    first, second = (fastdrop.new_key(device, torch.Generator().manual_seed(5)) for _ in range(2))
    assert first.device.type == device
    assert torch.equal(drawn(99, 0.5, first, device).cpu(), drawn(99, 0.5, second.cpu()))
    assert torch.equal(generator.get_rng_state(), before)
