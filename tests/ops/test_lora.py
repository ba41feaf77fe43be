"""dropout_lora, and the same op around a frozen base layer."""

import itertools
from functools import partial

import lora_oracle
import pytest
import torch
from conftest import GPU
from lora_oracle import BF16, F16, F32, F64, SCALE, check, operands, ours, stock
from oracle import Masked, Watching, error_of, kept_for_backward, results, widen
from torch.utils.checkpoint import checkpoint

import fastdrop
from fastdrop.backends import rule
from fastdrop.functional import dropout_lora

EXTRAS = ["", "residual", "residual up_bias", "weight", "weight bias up_bias"]
# The dtypes of x, of the adapter and of autocast.
TYPES = [(F32, F32, None), (F16, F16, None), (F16, F32, None), (F32, F32, F16), (F16, F32, F16)]
TYPES += [tuple(BF16 if dtype is F16 else dtype for dtype in row) for row in TYPES[1:]]


@pytest.fixture(autouse=True)
def _fused_at_any_size(monkeypatch):
    monkeypatch.setattr(rule, "UNMASKED_FROM", 0)


def fuses(target, *dtypes):
    """With the native backend forced, a GPU has no GEMM kernels. The interpreter has none for bf16."""
    return not (target.interpreted and BF16 in dtypes) and (target.device == "cpu" or target.backend == "triton")


@pytest.mark.parametrize("p", [0, 0.3])
@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("types", TYPES, ids=str)
def test_values(kernels, types, extras, p):
    tensors = operands(kernels.device, *types[:2], extras=extras, shape=(3, 25, 24))
    check(tensors, p, types[2], fused=fuses(kernels, *types) and (p > 0 or "up_bias" not in extras))


@pytest.mark.parametrize("adapter", [F16, F32], ids=str)
@pytest.mark.parametrize("rank", [1, 7, 16, 24, 64, 65, 256])
def test_ranks(kernels, rank, adapter):
    check(operands(kernels.device, F16, adapter, rank, "weight"), fused=fuses(kernels))


@pytest.mark.parametrize("types", TYPES[-4:], ids=str)
@pytest.mark.parametrize("rank", [8, 16, 64, 256])
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=GPU)])
def test_default_path_at_a_real_size(device, rank, types, monkeypatch):
    monkeypatch.undo()
    fused = device == "cuda" or rule.cpu_multiplies(rank, types[2] or types[1])
    check(operands(device, *types[:2], rank, "weight", (2, 533, 1024), 1040), 0.1, types[2], fused=fused)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [16, 64])
@pytest.mark.parametrize("adapter", [F16, F32], ids=str)
def test_each_tile_over_several_parts(triton_target, each_tile, adapter, rank):
    check(operands(triton_target.device, F16, adapter, rank, "weight", (530 if rank == 16 else 70, 136), 136))


@pytest.mark.slow
@pytest.mark.parametrize("p", [0, 0.3])
@pytest.mark.parametrize("extras", ["residual up_bias", "weight bias"])
def test_each_subset_of_gradients(kernels, extras, p):
    tensors = operands(kernels.device, F16, F32, extras=extras, shape=(5, 16), outputs=16)
    for wanted in itertools.product([False, True], repeat=len(tensors)):
        if any(wanted):
            pairs = zip(tensors.items(), wanted, strict=True)
            check({name: tensor.detach().requires_grad_(want) for (name, tensor), want in pairs}, p, fused=None)


@pytest.mark.parametrize("p", [0.3, 1])
@pytest.mark.parametrize("shape", [(24,), (1, 1), (9, 7), (2, 3, 4, 65), (0, 8), (3, 0)], ids=str)
def test_shapes(kernels, shape, p):
    check(operands(kernels.device, shape=shape, outputs=9), p, fused=None)


LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x", "down", "up", "residual", "weight", "grad"])
def test_layouts(kernels, name, layout):
    tensors = operands(kernels.device, F16, extras="weight" if name == "weight" else "residual")
    if name != "grad":
        tensors[name] = LAYOUTS[layout](tensors[name].detach()).requires_grad_(name != "weight")
    check(tensors, fused=None, grad=(lambda out: LAYOUTS[layout](torch.randn_like(out))) if name == "grad" else None)


@pytest.mark.parametrize("p", [0, 0.3])
def test_a_float32_residual_stays_so_under_autocast(kernels, p):
    tensors = operands(kernels.device, F16, F32)
    tensors["residual"] = tensors["residual"].detach().float().requires_grad_()
    assert check(tensors, p, F16, fused=fuses(kernels))["out"].dtype is F32


@pytest.mark.parametrize(("dtype", "adapter"), [(F64, F64), (F32, BF16), (F16, BF16), (F32, F64)], ids=str)
def test_other_pairs_of_dtypes(device, dtype, adapter):
    check(operands(device, dtype, adapter, extras="weight"), fused=None)


def test_an_adapter_too_small_for_float16(kernels):
    tensors = operands(kernels.device, F16, F32)
    tensors["up"] = (tensors["up"].detach() * 1e-9).requires_grad_()
    key = fastdrop.new_key(kernels.device)
    found, grad = results(lambda **t: ours(**t, key=key), tensors)
    expected = results(lambda **t: stock(Masked(0.3, key), **t), tensors, grad)[0]
    torch.testing.assert_close(found["down"] * 1e9, expected["down"] * 1e9, rtol=1e-4, atol=1e-4)


def test_without_dropout_nothing_is_drawn_and_eval_is_torchs(device):
    tensors, generator = operands(device, BF16), torch.get_device_module(device) if device == "cuda" else torch
    state = generator.get_rng_state()
    ours(**tensors, p=0).sum().backward()
    out = dropout_lora(**tensors, scale=SCALE, training=False)
    assert torch.equal(generator.get_rng_state(), state)
    assert torch.equal(out, stock(lambda x: x, **tensors))


@pytest.mark.parametrize("scale", [1, 0.5, 2, 1.7])
@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("types", TYPES, ids=str)
def test_without_dropout_the_output_is_pefts_bit_for_bit(device, types, extras, scale, monkeypatch):
    monkeypatch.setattr(lora_oracle, "SCALE", scale)
    tensors = operands(device, *types[:2], 8, extras, (3, 25, 72))
    if scale == 2:
        tensors |= {name: LAYOUTS["transposed"](tensors[name]) for name in ("down", "up")}
    with torch.autocast(device, types[2], enabled=types[2] is not None):
        assert torch.equal(ours(**tensors, p=0), stock(lambda x: x, **tensors))


@pytest.mark.parametrize("p", [0, 0.3])
def test_under_autocast_an_adapter_may_change_before_backward(device, p):
    tensors, key = operands(device, extras="weight", shape=(64, 24)), fastdrop.new_key(device)
    leaves = [tensors[name] for name in ("x", "down", "up")]
    with torch.autocast(device, BF16):
        first, second = (ours(**tensors, p=p, key=key).sum() for _ in range(2))
    expected = torch.autograd.grad(first, leaves)
    with torch.no_grad():
        tensors["down"].zero_(), tensors["up"].zero_()
    torch.testing.assert_close(torch.autograd.grad(second, leaves), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("p", "rows", "calls"), [(0, 256, 1), (0, 1024, 1), (0.1, 16, 4), (0.1, 1024, 4)])
def test_under_autocast_no_more_is_kept_than_by_peft(device, p, rows, calls):
    tensors = operands(device, F32, None, 64, "residual", (rows, 256), 256)

    def kept(function):
        with torch.autocast(device, BF16):
            found = kept_for_backward(lambda: [function(**tensors | {"x": tensors["x"] * 1}) for _ in range(calls)])
        return sum(tensor.nbytes for tensor in found)

    assert kept(partial(ours, p=p)) <= kept(partial(stock, torch.nn.Dropout(p)))


def test_a_scale_that_is_a_tensor_gets_its_gradient(device):
    tensors, scale = operands(device, extras=""), torch.tensor(2.0, device=device, requires_grad=True)
    out = dropout_lora(**tensors, scale=scale)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), scale)[0], out.sum() / 2)


@pytest.mark.parametrize("extras", ["residual", "weight"])
def test_later_writes_and_a_shared_gradient(device, extras):
    tensors, key = operands(device, BF16, F32, extras=extras, outputs=24), fastdrop.new_key(device)
    grad = torch.randn_like(tensors["x"])
    original = grad.clone()

    def block(function, x, **others):
        h = x * 1
        out = function(x=h, **others)
        out += h
        h.zero_()
        return out

    found = results(lambda **t: block(lambda **t: ours(**t, key=key), **t), tensors, grad)[0]
    expected = results(lambda **t: block(lambda **t: stock(Masked(0.3, key), **t), **t), tensors, grad)[0]
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.05)
    assert torch.equal(grad, original)


def test_backward_twice_and_after_another_forward(device):
    tensors = operands(device, BF16, extras="weight")
    leaves, out = [tensors[name] for name in ("x", "down", "up")], ours(**tensors)
    first = torch.autograd.grad(out.sum(), leaves, retain_graph=True)
    assert not torch.equal(ours(**tensors), out)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), first, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [4, 128])
@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_three_adapters_keep_one_input(device, backend, rank, fresh_compiler):
    x = torch.randn(6, 136, device=device, dtype=BF16, requires_grad=True)
    adapters = [operands(device, BF16, F32, rank, "weight", x.shape) for _ in range(3)]

    def attention(x):
        x = x * 2
        return [ours(**adapter | {"x": x}) for adapter in adapters]

    function = torch.compile(attention, backend=backend, fullgraph=True) if backend else attention
    kept = kept_for_backward(lambda: function(x))
    assert [(t.shape, t.dtype) for t in kept if t.numel() == x.numel()] == [(x.shape, BF16)]


@pytest.mark.parametrize("extras", ["residual up_bias", "weight bias"])
@pytest.mark.parametrize("p", [0, 0.3])
def test_double_backward(device, p, extras):
    tensors = operands(device, F64 if device == "cpu" else F16, extras=extras, shape=(3, 8), outputs=8)
    key = fastdrop.new_key(device)
    masked, fused = partial(stock, Masked(p, key)), partial(ours, p=p, key=key)

    def second(function, tensors):
        leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
        grads = torch.autograd.grad(function(**tensors).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.sin().sum() for grad in grads), leaves)

    for actual, exact in zip(second(fused, tensors), second(masked, widen(tensors)), strict=True):
        roundings = 50 * torch.finfo(actual.dtype).eps  # each sine turns the rounding of a sum near 10 into its own
        assert error_of(actual, exact) <= max(roundings, 1e-12) * exact.abs().max()


@pytest.mark.torch_version
def test_transforms(device):
    tensors, key = operands(device, F64, extras="weight", shape=(3, 8)), fastdrop.new_key(device)
    x, down = tensors.pop("x"), tensors.pop("down")

    def under(f):
        grad = torch.func.grad(lambda down, x: f(x, down).sin().sum())
        tangent = torch.func.jvp(f, (x, down), (x.cos(), down.cos()))
        return tangent, torch.func.jacrev(f)(x, down), torch.vmap(grad, (None, 0))(down, torch.stack([x, x.cos()]))

    expected = under(lambda x, down: stock(Masked(0.3, key), x, down, **tensors))
    torch.testing.assert_close(under(lambda x, down: ours(x, down, **tensors, key=key)), expected)


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "mode"])
def test_checkpoints_and_dispatch_modes_give_the_plain_gradients(device, way):
    tensors = operands(device, BF16, F32, extras="weight")
    x, leaves = tensors.pop("x"), [tensors["down"], tensors["up"]]

    def watched(f, x):
        with Watching():
            return f(x)

    def step(wrap):
        torch.manual_seed(1)
        for leaf in (x, *leaves):
            leaf.grad = None
        wrap(lambda x: ours(x, **tensors), x * 1).sin().sum().backward()
        return [leaf.grad for leaf in (x, *leaves)]

    wrap = watched if way == "mode" else lambda f, x: checkpoint(f, x, use_reentrant=way == "reentrant")
    torch.testing.assert_close(step(wrap), step(lambda f, x: f(x)), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.torch_version
@pytest.mark.parametrize(
    ("extras", "p", "autocast"), [("weight bias up_bias", 0.3, None), ("residual", 0, None), ("weight", 0.3, BF16)]
)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_one_compiled_graph_serves_every_length(device, backend, extras, p, autocast, fresh_compiler):
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    for length, stance in ((5, "default"), (9, "fail_on_recompile")):
        tensors = operands(device, F32 if autocast else BF16, F32, extras=extras, shape=(3, length, 24))
        with torch.compiler.set_stance(stance):
            check(tensors, p, autocast, fused=None, function=compiled)


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"down": torch.ones(4, 23)}, ValueError, "down"),
        ({"down": torch.ones(4, 24, dtype=torch.int32)}, TypeError, "down"),
        ({"up": torch.ones(40, 5)}, ValueError, "up"),
        ({"up": torch.ones(40, 4).double()}, TypeError, "up"),
        ({"up": torch.ones(40, 4, device="meta")}, ValueError, "up"),
        ({"up": None}, TypeError, "up"),
        ({"residual": torch.ones(40)}, ValueError, "residual"),
        ({"scale": "2"}, TypeError, "scale"),
        ({"p": 1.5}, ValueError, "p"),
        ({"key": torch.ones(1)}, ValueError, "key"),
    ],
)
def test_errors_name_the_argument(change, error, name):
    with pytest.raises(error, match=f"^{name} "):
        dropout_lora(**operands() | change)
