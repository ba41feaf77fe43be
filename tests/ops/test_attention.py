"""Attention with dropout, against float64 with the mask that docs/mask.md specifies."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from attention_oracle import KEY, LAYOUTS, LONG, check, keep_of, of_shapes, operands, ours, stock, using_threads
from conftest import GPU
from oracle import DTYPES, kept_for_backward, results, storage_address
from torch.nn.attention.bias import causal_lower_right

import fastdrop
from fastdrop.functional import scaled_dot_product_attention as attend
from fastdrop.ops import attention


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 70), (50, 50), (LONG, LONG), (40, LONG), (LONG, 40)], ids=str)
def test_values(implementation, dtype, is_causal, lengths):
    """Causal attention is aligned top-left, and the softmax sums the dropped weights too."""
    check(operands(dtype, *lengths, batch=1, widths=(32, 40)), is_causal=is_causal)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("scale", [1.0, 8.0])
def test_peaked_softmax_over_several_tiles(implementation, dtype, scale):
    """The gradient of the scores is a small difference here, which the rounded output cannot give."""
    check(operands(dtype, 100, 600, batch=1, widths=(64, 64)), scale=scale)


@pytest.mark.parametrize("widths", [(1, 3), (7, 1), (63, 65), (128, 170)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_widths(implementation, widths, dtype):
    check(operands(dtype, widths=widths))


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=4)), ids=str)
def test_each_subset_of_gradients(runner, wanted):
    for dtype in (torch.float32, torch.bfloat16):
        tensors = operands(dtype, 9, LONG) | of_shapes({"attn_mask": (2, 9, LONG)}, dtype)
        check({name: t.requires_grad_(on) for (name, t), on in zip(tensors.items(), wanted, strict=True)})


@pytest.mark.parametrize("hidden", [None, -math.inf, torch.finfo(torch.float32).min], ids=str)
@pytest.mark.parametrize("keys", [27, LONG])
def test_masked_rows_and_tiles(implementation, hidden, keys):
    visible = torch.rand(2, 1, 19, keys) > 0.3
    visible[:, :, 1::5] = False
    visible[:, :, 2::5, : keys * 3 // 4] = False
    mask = visible if hidden is None else torch.zeros(visible.shape).masked_fill(~visible, hidden)
    found = check(operands(keys=keys), attn_mask=mask)
    if hidden in (None, -math.inf):
        assert not found["out"][:, :, 1::5].any() and not found["query"][:, :, 1::5].any()


@pytest.mark.parametrize("dims", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_broadcast_masks_and_learned_biases(runner, dims):
    """With grouped heads, and with several threads adding to each gradient."""
    tensors = operands(queries=61, keys=90, heads=(4, 2), batch=3)
    shape = [size if full else 1 for size, full in zip((3, 4, 61, 90), dims, strict=True)]
    check(tensors, attn_mask=torch.rand(shape) > 0.3, threads=3, enable_gqa=True)
    check(tensors | of_shapes({"attn_mask": shape}), threads=3, enable_gqa=True)


def test_bias_that_thousands_of_rows_share(implementation):
    check(operands(queries=256, keys=64, heads=(8, 8), batch=4) | of_shapes({"attn_mask": (64,)}))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("is_float32", [False, True])
def test_dtypes_of_a_bias(implementation, dtype, is_float32):
    bias = torch.randn(2, 19, 27).to(torch.float32 if is_float32 else dtype)
    check(operands(dtype) | {"attn_mask": bias.requires_grad_()})


@pytest.mark.parametrize("p", [1e-5, 0.1, 0.75, 0.99999, 1])
@pytest.mark.parametrize(("length", "is_causal"), [(77, False), (LONG, False), (LONG, True)])
@pytest.mark.parametrize("count", [1, 5])
def test_mask_is_the_same_for_any_tiles_and_threads(implementation, p, length, is_causal, count):
    """With equal scores and an identity as the value, each pass shows every decision."""
    query, eye = torch.zeros(2, 2, length, 8), torch.eye(length).expand(2, 2, -1, -1)
    value = eye.clone().requires_grad_()
    with using_threads(count):
        out = attend(query, query, value, None, p, is_causal, key=KEY)
        (grad,) = torch.autograd.grad(out, value, eye)
    expected = keep_of(out.shape, p).tril(0 if is_causal else length)
    assert torch.equal(out != 0, expected)
    assert torch.equal(grad.mT != 0, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_strided_inputs(implementation, layout, dtype):
    tensors = operands(dtype, widths=(16, 16)) | of_shapes({"attn_mask": (2, 2, 19, 27)}, dtype)
    tensors = {name: LAYOUTS[layout](t.detach()).requires_grad_() for name, t in tensors.items()}
    found = check(tensors, grad=lambda out: LAYOUTS[layout](torch.randn(out.shape).to(out)))
    like = tensors["query"] if layout in ("heads_inside", "time_first") else tensors["query"].contiguous()
    assert found["out"].stride() == like.stride()


@pytest.mark.parametrize(
    ("leading", "mask", "enable_gqa"),
    [
        (((), (), ()), (5, 9), False),
        (((3,), (3,), (3,)), (9,), False),
        (((2, 3, 4), (2, 3, 4), (2, 3, 4)), (3, 1, 5, 9), False),
        (((2, 3, 4), (3, 2), (2, 1, 2)), (1, 1, 4, 1, 9), True),
        (((2, 4), (1, 4), (4,)), (), False),
        (((2, 4), (2, 1), (2, 4)), None, False),
        (((2, 4), (2, 1), (2, 1)), None, False),
        (((), (2, 4), (2, 4)), (2, 1, 1, 9), False),
        (((2, 1), (2, 4), (2, 1)), None, False),
        (((2, 6), (2, 2), (2, 3)), None, True),
        (((2, 8), (2, 2), (2, 4)), None, True),
        (((1, 4), (1, 4), (3, 4)), (4, 5, 9), False),
        (((1,), (), (2, 3)), None, False),
        (((4,), (4,), (1, 1, 4)), None, False),
    ],
    ids=str,
)
def test_leading_dimensions_broadcast_as_in_torch(leading, mask, enable_gqa):
    shapes = {"query": (*leading[0], 5, 8), "keys": (*leading[1], 9, 8), "value": (*leading[2], 9, 6)}
    tensors = of_shapes(shapes if mask is None else shapes | {"attn_mask": mask}, torch.float64)
    found = check(tensors, enable_gqa=enable_gqa)
    assert (
        found["out"].shape
        == F.scaled_dot_product_attention(*tensors.values(), dropout_p=0.3, enable_gqa=enable_gqa).shape
    )
    with fastdrop.use_backend("reference"):
        check(tensors, enable_gqa=enable_gqa)


def test_output_of_five_dimensions_lies_as_the_query_does(implementation):
    query = torch.randn(2, 7, 3, 4, 8).permute(0, 2, 3, 1, 4)
    assert check({"query": query, "keys": query, "value": query})["out"].stride() == query.stride()


@pytest.mark.parametrize(
    "sizes",
    [{"batch": 0}, {"heads": (0, 0)}, {"queries": 0}, {"keys": 0}, {"widths": (0, 8)}, {"widths": (8, 0)}],
    ids=str,
)
def test_empty_tensors(implementation, sizes):
    tensors = operands(**sizes)
    check(tensors | of_shapes({"attn_mask": (1, tensors["keys"].shape[2])}))


def test_p_of_one_gives_zeros(implementation):
    assert not any(found.any() for found in check(operands(keys=LONG), dropout_p=1).values())


def test_key_is_torchs_keys_unless_those_came_by_position():
    query, keys, value = operands().values()
    calls = [
        lambda: attend(query, keys, value, None, 0.3),
        lambda: attend(query, key=keys, value=value, dropout_p=0.3),
        lambda: attend(query=query, key=keys, value=value, attn_mask=None, dropout_p=torch.tensor(0.3).double()),
        lambda: attend(query, keys, value=value, dropout_p=0.3, key=fastdrop.new_key("cpu")),
    ]
    outputs = [torch.manual_seed(1) and call() for call in calls]
    assert all(torch.equal(out, outputs[0]) for out in outputs)
    assert not torch.equal(calls[0](), outputs[0])


def test_two_forwards_keep_their_own_masks(runner):
    tensors, keys = operands(), [torch.manual_seed(seed) and fastdrop.new_key("cpu") for seed in (1, 2)]
    outputs = [torch.manual_seed(seed) and ours(**tensors, key=None) for seed in (1, 2)]
    for out, key in [*zip(outputs, keys, strict=True)] * 2:
        found = torch.autograd.grad(out.sum(), list(tensors.values()), retain_graph=True)
        torch.testing.assert_close(found, torch.autograd.grad(stock(**tensors, key=key).sum(), list(tensors.values())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_output_may_be_changed_in_place(runner, dtype):
    tensors = operands(dtype, keys=LONG)
    found, grad = results(lambda **t: ours(**t).add_(5), tensors)
    expected = results(ours, tensors, grad)[0]
    assert all(torch.equal(found[name], expected[name]) for name in tensors)


def test_an_input_may_change_before_backward(runner):
    leaves, key = operands(), fastdrop.new_key("cpu")
    expected = torch.autograd.grad(attend(**leaves, dropout_p=0.3, key=key).sum(), leaves["query"])
    tensors = {name: leaf.clone() for name, leaf in leaves.items()}
    out = attend(**tensors, dropout_p=0.3, key=key)
    tensors["query"].zero_(), tensors["keys"].zero_()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves["query"]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("mask", [None, "boolean", "additive"])
def test_keeps_no_more_than_torchs_flash_kernel(runner, dtype, mask):
    """With the projections on both sides, which keep some of the same tensors."""
    fused, weight = torch.randn(2, 64, 3, 4, 16).to(dtype).requires_grad_(), torch.randn(8, 64).to(dtype)
    attn_mask = {None: None, "boolean": torch.rand(64, 64) > 0.5, "additive": torch.randn(2, 1, 1, 64).to(dtype)}[mask]

    def kept(function, p):
        def block():
            out = function(*fused.permute(2, 0, 3, 1, 4), attn_mask, p)
            return F.linear(out.transpose(1, 2).flatten(2), weight.requires_grad_())

        storages = {storage_address(t): t.untyped_storage().nbytes() for t in kept_for_backward(block)}
        return sum(storages.values())

    assert kept(attend, 0.1) <= kept(F.scaled_dot_product_attention, 0) < kept(F.scaled_dot_product_attention, 0.1)


def test_runs_as_one_node_of_the_runtime():
    assert ours(**operands()).grad_fn.name() == "FastdropAttentionBackward"


def test_p_of_zero_is_torchs_and_draws_nothing():
    tensors, state = operands(), torch.get_rng_state()
    out = ours(**tensors, dropout_p=0.0, is_causal=True, scale=0.3)
    assert torch.equal(out, F.scaled_dot_product_attention(*tensors.values(), is_causal=True, scale=0.3))
    assert torch.equal(torch.get_rng_state(), state)


class Subclass(torch.Tensor):
    pass


def _jagged(tensor):
    return torch.nested.nested_tensor(list(tensor.detach().transpose(1, 2)), layout=torch.jagged).transpose(1, 2)


OTHER_TENSORS = {
    "subclass": lambda *inputs: (*[t.as_subclass(Subclass) for t in inputs], None),
    "causal_bias": lambda *inputs: (*inputs, causal_lower_right(19, 27)),
    "nested": lambda *inputs: (*map(_jagged, inputs), None),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", OTHER_TENSORS)
def test_other_tensors_go_to_torch(kind):
    inputs = OTHER_TENSORS[kind](*operands().values())
    found, expected = (torch.manual_seed(0) and f(*inputs, 0.3) for f in (attend, F.scaled_dot_product_attention))
    assert type(found) is type(expected) and all(map(torch.equal, found.unbind(), expected.unbind()))
    assert not attention.serves(0.3, inputs, False, None, False)


@pytest.mark.parametrize("key", [None, KEY.to("meta")], ids=["stock", "reference"])
def test_meta_tensors(key):
    out = ours(**{name: tensor.to("meta") for name, tensor in operands().items()}, key=key)
    assert out.is_meta and out.shape == (2, 2, 19, 24)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
def test_gpu_runs_torchs_unless_given_a_key(device):
    tensors = operands()
    inputs = [tensor.to(device) for tensor in tensors.values()]
    assert torch.equal(
        *(torch.manual_seed(0) and f(*inputs, None, 0.3) for f in (attend, F.scaled_dot_product_attention))
    )
    torch.testing.assert_close(attend(*inputs, None, 0.3, key=KEY.to(device)).cpu(), stock(**tensors))


def test_serves_only_what_runs_without_torchs_attention(monkeypatch):
    query, keys, value = operands().values()
    options = 0.3, False, None, False
    assert not attention.serves(0.0, (query, keys, value, None), *options[1:])
    assert not attention.serves(0.3, (query, keys[..., 1:], value, None), *options[1:])
    assert not attention.serves(0.3, (query[:1], keys[:1], value, None), *options[1:])
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    for backend in ("native", "reference"):
        with fastdrop.use_backend(backend):
            assert attention.serves(0.3, (query, keys, value, None), *options[1:])
            assert attend(query, keys, value, None, 0.3).shape == (2, 2, 19, 24)


def test_a_forced_backend_with_no_kernel_raises():
    with fastdrop.use_backend("triton"), pytest.raises(RuntimeError, match="triton backend cannot serve"):
        ours(**operands())


@pytest.mark.parametrize(
    ("name", "error", "bad"),
    [
        ("dropout_p", ValueError, -0.1),
        ("dropout_p", ValueError, 1.1),
        ("dropout_p", ValueError, math.nan),
        ("dropout_p", TypeError, "0.1"),
        ("is_causal", TypeError, None),
        ("enable_gqa", TypeError, "yes"),
        ("scale", TypeError, "1"),
        ("key", ValueError, torch.zeros(2, dtype=torch.int64)),
        ("key", TypeError, 3),
        ("query", TypeError, [1.0]),
        ("query", TypeError, torch.zeros(2, 2, 19, 16, dtype=torch.int32)),
        ("query", ValueError, torch.zeros(16)),
        ("keys", ValueError, torch.zeros(2, 2, 27, 15)),
        ("keys", ValueError, torch.zeros(3, 2, 27, 16)),
        ("keys", ValueError, torch.zeros(2, 4, 27, 16)),
        ("keys", ValueError, torch.zeros(2, 2, 27, 16, device="meta")),
        ("keys", TypeError, torch.zeros(2, 2, 27, 16, dtype=torch.float64)),
        ("value", TypeError, None),
        ("value", ValueError, torch.zeros(2, 2, 26, 24)),
        ("value", ValueError, torch.zeros(2, 3, 27, 24)),
        ("attn_mask", ValueError, torch.zeros(19, 26)),
        ("attn_mask", ValueError, torch.zeros(1, 2, 2, 19, 27)),
        ("attn_mask", TypeError, torch.zeros(19, 27, dtype=torch.int64)),
        ("attn_mask", TypeError, torch.zeros(19, 27, dtype=torch.float16)),
    ],
)
def test_errors_name_the_argument(name, error, bad):
    with pytest.raises(error, match=f"^{name} "):
        ours(**operands() | {"key": None, name: bad})


def test_errors_of_options_that_do_not_suit_the_tensors():
    with pytest.raises(ValueError, match="attn_mask must be None when is_causal"):
        ours(**operands(), attn_mask=torch.zeros(19, 27), is_causal=True)
    with pytest.raises(ValueError, match="keys has 2 heads"):
        ours(**operands(heads=(3, 2)), enable_gqa=True)
    with pytest.raises(ValueError, match="enable_gqa needs"):
        ours(**{name: tensor[0, 0] for name, tensor in operands().items()}, enable_gqa=True)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(implementation, seed):
    pick = random.Random(f"{implementation.build} {seed}").choice
    for _ in range(8):
        dtype, kv_heads, lengths = pick(DTYPES), pick([1, 2, 3]), [pick([1, 2, 7, 17, 50, 97, 257]) for _ in range(2)]
        heads, widths = (kv_heads * pick([1, 2]), kv_heads), [pick([1, 3, 17, 32, 65]) for _ in range(2)]
        tensors = operands(dtype, *lengths, heads, pick([1, 2]), widths)
        options = {"dropout_p": pick([0.1, 0.5]), "scale": pick([None, -0.1]), "enable_gqa": True}
        shape = [pick([1, size]) for size in (*tensors["query"].shape[:3], lengths[1])]
        options |= pick([{}, {"is_causal": True}, {"attn_mask": torch.rand(shape) > 0.3}])
        tensors |= of_shapes({"attn_mask": shape}, dtype) if len(options) == 3 and pick([False, True]) else {}
        layouts = [torch.clone, *LAYOUTS.values()]
        check(
            {n: pick(layouts)(t.detach()).requires_grad_(pick([True, True, False])) for n, t in tensors.items()},
            threads=pick([1, 2, 3]),
            **options,
        )
