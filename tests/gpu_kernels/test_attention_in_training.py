"""The Triton attention kernels with the rest of PyTorch, on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from attention_oracle import KEY, check, ours
from conftest import GPU
from flash_cases import case, check_case, on
from oracle import assert_as_exact, error_of, results, widen
from torch.utils.checkpoint import checkpoint

import fastdrop
from fastdrop.functional import scaled_dot_product_attention as attend

pytestmark = [*GPU, pytest.mark.usefixtures("disabled_afterwards", "without_cudnn_attention")]
MASKED = pytest.mark.parametrize("mask", ["padding", "learned_and_padded"])


def on_gpu(mask, dtype=torch.bfloat16, **sizes):
    return {
        name: t.detach().cuda().requires_grad_(t.requires_grad) for name, t in case(dtype, mask, **sizes)[0].items()
    }


def by_torch(query, keys, value, attn_mask, dropout_p=0.3):
    return F.scaled_dot_product_attention(query, keys, value, attn_mask, dropout_p)


def seeded(function, tensors):
    torch.manual_seed(1)
    return results(function, tensors, torch.sin)[0]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mask", ["padding", "causal", "learned_and_padded"])
@pytest.mark.parametrize("width", [64, 128])
def test_with_every_multiprocessor_busy(mask, width):
    """A race shows as a wrong value, or as one that differs between runs."""
    tensors = on_gpu(mask, batch=8, heads=(8, 8), queries=520, keys=520, widths=(width, width))
    options = {"is_causal": mask == "causal", "dropout_p": 0.1}
    found, grad = results(lambda **tensors: ours(**tensors, **options), tensors)
    for _ in range(3):
        assert_equal(results(lambda **tensors: ours(**tensors, **options), tensors, grad)[0], found)
    with fastdrop.use_backend("reference"):
        exact, rounded = (results(lambda **t: ours(**t, **options), t, grad)[0] for t in (widen(tensors), tensors))
    for name in exact:
        assert_as_exact(found[name], exact[name], error_of(rounded[name], exact[name]), name)


@pytest.mark.parametrize("mask", ["hidden_rows", "minus_infinity", "lowest"])
def test_hidden_rows_are_torchs(mask):
    tensors = on_gpu(mask)
    theirs = seeded(lambda **tensors: by_torch(**tensors, dropout_p=0.0), tensors)
    torch.testing.assert_close(seeded(lambda **t: ours(**t, dropout_p=1e-10), tensors), theirs, rtol=0.03, atol=0.03)


@MASKED
def test_enable_gives_the_keyed_functions_values_in_torchs_layout(mask):
    tensors = on_gpu(mask)
    strides = by_torch(**tensors).stride()
    expected = seeded(lambda **tensors: ours(**tensors, key=fastdrop.new_key("cuda")), tensors)
    fastdrop.enable()
    assert_equal(seeded(by_torch, tensors), expected)
    assert by_torch(**tensors).stride() == strides


@MASKED
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(mask, reentrant):
    fastdrop.enable()
    gradients = []
    for run in (by_torch, lambda *inputs: checkpoint(by_torch, *inputs, use_reentrant=reentrant)):
        torch.manual_seed(1)
        tensors = on_gpu(mask)
        run(*tensors.values()).sin().sum().backward()
        gradients.append([tensor.grad for tensor in tensors.values() if tensor.requires_grad])
    assert_equal(*gradients)


@MASKED
def test_compiled_with_new_lengths(mask, fresh_compiler):
    fastdrop.enable()
    compiled = torch.compile(by_torch, fullgraph=True, dynamic=True, options={"fallback_random": True})
    for keys in (203, 128, 71):
        tensors = on_gpu(mask, keys=keys)
        assert_equal(seeded(compiled, tensors), seeded(by_torch, tensors))


def test_each_replay_of_a_cuda_graph_reads_the_mask_and_drops_anew():
    fastdrop.enable()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        tensors = on_gpu("padding")
        results(by_torch, tensors, torch.sin)
        with torch.cuda.graph(graph, stream=stream):
            replayed = results(by_torch, tensors, torch.sin)[0]
        seen = []
        for seed in (1, 2):
            tensors["attn_mask"].copy_(tensors["attn_mask"].flip(0))
            torch.manual_seed(seed)
            graph.replay()
            torch.manual_seed(seed)
            assert_equal(replayed, results(by_torch, tensors, torch.sin)[0])
            seen.append(replayed["out"].clone())
        assert not torch.equal(*seen)


def test_autocast():
    tensors = on_gpu("learned", torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        out = ours(**tensors)
    assert_equal(out, ours(**{name: tensor.bfloat16() for name, tensor in tensors.items()}))
    assert {grad.dtype for grad in torch.autograd.grad(out.sum(), list(tensors.values()))} == {torch.float32}


def test_what_torchs_math_kernel_lets_a_caller_change():
    """Grouped heads with a mask go to that kernel."""
    tensors = on_gpu("padding", heads=(4, 2), widths=(20, 20))
    expected = seeded(lambda **tensors: ours(**tensors, enable_gqa=True), tensors)

    def overwriting(**leaves):
        inputs = {name: tensor.clone() for name, tensor in leaves.items()}
        out = ours(**inputs, enable_gqa=True)
        for tensor in inputs.values():
            tensor.detach().zero_()
        return out.mul_(1)

    assert_equal(seeded(overwriting, tensors), expected)


@MASKED
def test_second_derivatives(mask):
    tensors = on_gpu(mask, torch.float16, queries=20)

    def penalty(**tensors):
        (grad,) = torch.autograd.grad(ours(**tensors).sin().sum(), tensors["query"], create_graph=True)
        return grad

    found = results(penalty, tensors, torch.cos)[0]
    torch.testing.assert_close(
        found, results(penalty, widen(tensors), torch.cos)[0], rtol=0.02, atol=0.02, check_dtype=False
    )


def test_inputs_of_other_ranks():
    tensors, _ = case(torch.bfloat16, "window")
    check(
        {name: t if name == "attn_mask" else t[0].detach().requires_grad_() for name, t in tensors.items()},
        wrap=on("cuda"),
    )


def test_more_heads_than_a_grids_second_axis_holds():
    check_case("cuda", torch.bfloat16, "padding_row", batch=33_000, queries=2, keys=4, widths=(8, 8))


@pytest.mark.huge
def test_blocks_past_32_bits():
    """Equal scores and a one-hot value show the last row's mask."""
    length, heads = 2**15, 33
    query = torch.zeros(1, heads, length, 16, dtype=torch.bfloat16, device="cuda")
    value = torch.eye(length, 16, dtype=torch.bfloat16, device="cuda").expand(1, heads, -1, -1)
    out = attend(query, query, value, dropout_p=0.5, key=KEY.cuda())
    first = (heads * length - 1) * length // 8
    expected = fastdrop.backends.reference.keep_blocks(torch.tensor([first, first + 1]), 0.5, KEY)
    assert first > 2**32 and torch.equal(out[0, -1, -1].cpu() != 0, expected.flatten())
