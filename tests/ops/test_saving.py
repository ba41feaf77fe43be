"""Whatever a caller may do to a tensor between the passes with stock layers, it may do with ours."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from conftest import INDUCTOR
from oracle import Masked, Watching, kept_bytes, kept_for_backward, operands, results, stock, storage_address
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import fastdrop
from fastdrop import functional
from fastdrop.ops import saving

# A narrow Linear saves a copy of its input, and a wide one the dropped tensor.
LAYERS = [("dropout", 0), ("dropout_linear", 8), ("dropout_linear", 72), ("linear_dropout", 8), ("dropout_conv", 8)]
layers = pytest.mark.parametrize(("op", "outputs"), [*LAYERS, ("conv_dropout", 8)])
activations = pytest.mark.parametrize("activation", [None, "relu", "gelu"])


def both(op, device, **options):
    key = fastdrop.new_key(device)
    drop = Masked(0.5, key)
    return lambda **t: getattr(functional, op)(**t, key=key, **options), lambda **t: stock(op, drop, **t, **options)


@layers
@activations
@pytest.mark.parametrize("frozen", [None, "x", "weight"])
def test_a_change_is_harmless_wherever_it_is_for_stock_layers(kernels, op, outputs, activation, frozen):
    original = operands(op, kernels.device, outputs=outputs, rows=(2, 3))
    functions = both(op, kernels.device, activation=activation)

    def gradients(function, changed):
        leaves = {name: t.detach().requires_grad_(name != frozen) for name, t in original.items()}
        tensors = {name: leaf * 1 for name, leaf in leaves.items()}
        out = function(**tensors)
        loss = out.sin().sum() if changed != "out" else out.sum()
        with torch.no_grad():
            (tensors | {"out": out})[changed].zero_()
        return torch.autograd.grad(loss, [leaf for leaf in leaves.values() if leaf.requires_grad])

    for changed in [*original, "out"]:
        try:
            expected = gradients(functions[1], changed)
        except RuntimeError as error:
            assert "inplace operation" in str(error)
        else:
            torch.testing.assert_close(gradients(functions[0], changed), expected, rtol=1e-4, atol=1e-4)


def from_numpy(values):
    buffer = values.numpy().copy()
    return torch.from_numpy(buffer), lambda: buffer.fill(np.nan)


def seen_by_numpy(values):
    x = values.clone()
    buffer = x.numpy()
    return x, lambda: buffer.fill(np.nan)


def from_inference(values):
    with torch.inference_mode():
        x = values * 1
    return x, torch.inference_mode()(x.zero_)


def shared(values):
    x = values.clone().share_memory_()
    return x, x.zero_


def seen_through_dlpack(values):
    x = values.clone()
    buffer = torch.from_dlpack(x)
    return x, lambda: buffer.fill_(np.nan)


def resized(values):
    x = values.clone()
    return x, lambda: x.resize_(2 * x.numel()).zero_()


def through_data(values):
    x = values.clone()
    return x, lambda: x.data.zero_()


@pytest.mark.parametrize(
    "source", [from_numpy, seen_by_numpy, from_inference, shared, seen_through_dlpack, resized, through_data]
)
@pytest.mark.parametrize(("op", "outputs"), [layer for layer in LAYERS if layer[0].startswith("dropout_")])
@activations
@pytest.mark.parametrize("compiled", [False, True])
def test_an_input_that_autograd_cannot_watch(source, op, outputs, activation, compiled, fresh_compiler):
    tensors, (ours, theirs) = operands(op, outputs=outputs), both(op, "cpu", activation=activation)
    values = tensors.pop("x").detach()
    expected, grad = results(lambda **t: theirs(x=values, **t), tensors)
    x, overwrite = source(values)
    out = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(x=x, **tensors)
    overwrite()
    torch.testing.assert_close(torch.autograd.grad(out, tensors["weight"], grad)[0], expected["weight"])


EXPORTS = {
    "detached": lambda x: torch.from_dlpack(x.detach()),
    "capsule": lambda x: torch.from_dlpack(to_dlpack(x)),
    "base": lambda x: torch.from_dlpack(to_dlpack(x if x._base is None else x._base)),
    "view": lambda x: torch.from_dlpack(to_dlpack(x.flatten())),
}
SHARERS = {
    "linear": lambda x, down, key: functional.dropout_linear(x, down, key=key),
    "relu": lambda x, down, key: functional.dropout(x, activation="relu", key=key) * down[0],
    "lora": lambda x, down, key: functional.dropout_lora(x, down, down.t().contiguous(), key=key),
}


@pytest.mark.torch_version
@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("op", SHARERS)
@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_activation_that_another_library_overwrites(device, export, op, is_view, when):
    x, down = (torch.randn(shape, device=device, requires_grad=True) for shape in ((12, 64), (4, 64)))
    key, h = fastdrop.new_key(device), (x * 1).view(2, 6, 64) if is_view else x * 1
    expected = torch.autograd.grad(SHARERS[op](x.view(h.shape) * 1, down, key).sum(), [x, down])
    alias = EXPORTS[export](h) if when == "before" else None
    loss = SHARERS[op](h, down, key).sum()
    (EXPORTS[export](h) if alias is None else alias).fill_(np.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, [x, down]), expected)


@pytest.mark.torch_version
def test_an_export_of_a_result_that_a_checkpoint_did_not_keep(device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((12, 64), (4, 64)))
    h = checkpoint(torch.relu, x, use_reentrant=False)
    alias = torch.from_dlpack(h.detach())
    loss = functional.dropout_linear(h, weight).sum()
    alias.fill_(np.nan)
    assert torch.autograd.grad(loss, weight)[0].isfinite().all()


# Each has a kernel that reads the weight, with the shapes of x and the weight.
READERS = {
    "conv": (partial(functional.dropout_conv, padding=1, shared_dims=(2, 3)), (4, 128, 16, 16), (128, 128, 3, 3)),
    "linear": (functional.dropout_linear, (64, 512), (8, 512)),
    "lora": (lambda x, down: functional.dropout_lora(x, down, torch.ones_like(down).t()), (64, 512), (8, 512)),
}


@pytest.mark.parametrize("op", READERS)
@pytest.mark.parametrize("change", ["hook", "dtype", "shape"])
@pytest.mark.parametrize("mode", [nullcontext, Watching], ids=["plain", "mode"])
def test_a_kept_tensor_that_is_replaced(device, op, change, mode):
    function, *shapes = READERS[op]
    x, weight = (torch.randn(shape).bfloat16().to(device, torch.float64).requires_grad_() for shape in shapes)

    def loss():
        torch.manual_seed(0)
        with mode():
            return function(x * 1, weight).sum()

    expected = torch.autograd.grad(loss(), x)
    if change == "hook":
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda tensor: tensor):
            out = loss()
    else:
        out = loss()
        weight.data = weight.data.bfloat16() if change == "dtype" else weight.data[:2].clone()  # as Module.to does
    with pytest.raises(RuntimeError, match="kept for backward was") if change == "shape" else nullcontext():
        torch.testing.assert_close(torch.autograd.grad(out, x), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activation", [[], [nn.ReLU()]], ids=["plain", "relu"])
def test_a_residual_added_in_place(device, compiled, activation, fresh_compiler):
    model = fastdrop.Sequential(*activation, nn.Dropout(), nn.Linear(8, 8, device=device))
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    x, found = torch.randn(5, 8, device=device, requires_grad=True), []
    for add in (torch.Tensor.add, torch.Tensor.add_):
        torch.manual_seed(1)
        h = x * 1
        found.append(torch.autograd.grad(add(h, run(h)).sin().sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*found)


def test_adapters_in_a_wider_dtype_share_an_input_that_then_changes(device):
    x = torch.randn(6, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight, key, found = torch.randn(4, 32, device=device, requires_grad=True), fastdrop.new_key(device), []
    for changes in (False, True):
        h = x * 1
        out = functional.dropout_linear(h, weight, compute_dtype=torch.float32, key=key)
        if changes:
            h.relu_()
        found.append(torch.autograd.grad(out.sum(), [x, weight]))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("outputs", [4, 72])
@pytest.mark.parametrize("activation", [[], [nn.ReLU()]], ids=["plain", "relu"])
def test_a_head_on_the_first_token_keeps_only_that(device, outputs, activation):
    head = fastdrop.Sequential(*activation, nn.Dropout(), nn.Linear(32, outputs, device=device))
    h = torch.randn(4, 50, 32, device=device, requires_grad=True) * 1
    assert kept_bytes(lambda: head(h[:, 0]), head.parameters()) == h[:, 0].nbytes


@pytest.mark.parametrize("outputs", [4, 72])
def test_a_frozen_linear_keeps_nothing(kernels, outputs):
    model = fastdrop.Sequential(nn.Dropout2d(), nn.Linear(8, outputs, device=kernels.device)).requires_grad_(False)
    x = torch.randn(2, 3, 8, 8, device=kernels.device, requires_grad=True)
    assert kept_bytes(lambda: model(x), model.parameters()) == 0


@pytest.mark.parametrize("op", ["linear_dropout", "conv_dropout"])
def test_a_bias_is_not_kept_without_an_activation(kernels, op):
    tensors = operands(op, kernels.device)
    kept = kept_for_backward(lambda: getattr(functional, op)(**tensors))
    assert all(tensor.dim() > 1 for tensor in kept)


@pytest.mark.parametrize("outputs", [16, 128])
@activations
def test_an_unrolled_layer_keeps_one_cast_weight(device, outputs, activation):
    layers = [{"relu": nn.ReLU(), "gelu": nn.GELU(), None: nn.Identity()}[activation], nn.Dropout()]
    layers.append(nn.Linear(128, outputs, device=device))
    inputs = torch.randn(20, 2, 128, device=device, requires_grad=True).clone().unbind()
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (
            kept_bytes(lambda model=model: [model(x) for x in inputs])
            for model in (fastdrop.Sequential(*layers), nn.Sequential(*layers))
        )
    assert ours <= theirs


def test_a_checkpoint_may_recompute_on_memory_of_another_kind(device):
    """The hook makes the second call's x a part of something larger, which cannot be shared."""
    tensors, (ours, theirs) = operands("dropout_linear", device), both("dropout_linear", device)
    expected, grad = results(theirs, tensors)

    def checkpointed(x, **others):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t.detach()] * 2), lambda t: t[0]):
            return checkpoint(lambda x: ours(x=x, **others), x * 1, use_reentrant=False)

    torch.testing.assert_close(results(checkpointed, tensors, grad)[0], expected)


@pytest.mark.parametrize("op", SHARERS)
def test_an_input_stays_as_it_was_and_may_be_offloaded(device, op):
    x, down = (torch.randn(shape, device=device, requires_grad=True) for shape in ((12, 64), (4, 64)))
    key, h = fastdrop.new_key(device), x * 1
    expected = torch.autograd.grad(SHARERS[op](x * 1, down, key).sum(), [x, down])
    storage, before = h.untyped_storage(), h.data_ptr()
    loss = SHARERS[op](h, down, key).sum()
    assert not torch._C._is_cow_tensor(h) and h.data_ptr() == before
    storage.resize_(0)
    storage.resize_(h.nbytes)
    h.data.fill_(np.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, [x, down]), expected)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_convolution_that_pads_by_nothing_keeps_a_copy(device, mode):
    model = fastdrop.Sequential(nn.Conv2d(4, 4, 1, padding_mode=mode, device=device), nn.Dropout())
    x = torch.randn(2, 4, 3, 3, device=device)
    assert storage_address(x) not in map(storage_address, kept_for_backward(lambda: model(x)))


def test_an_output_with_no_history_can_be_changed_in_place(device):
    layer = fastdrop.DropoutLinear(8, 4, device=device).requires_grad_(False)
    out, shift = layer(torch.randn(2, 3, 8, device=device)), torch.zeros(4, device=device, requires_grad=True)
    assert torch.autograd.grad(out.add_(shift).sum(), shift)[0].tolist() == [6] * 4


def test_a_parameter_is_dropped_in_place_without_grad(device):
    weight = torch.ones(99, device=device, requires_grad=True)
    with torch.no_grad():
        assert functional.dropout(weight, inplace=True) is weight and set(weight.tolist()) == {0, 2}


ADAPTERS = {
    "lora": lambda x, down: functional.dropout_lora(x, down, down.t().contiguous()),
    "compute_dtype": lambda x, down: functional.dropout_linear(x, down, compute_dtype=down.dtype) @ down,
}


@pytest.mark.torch_version
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_share_one_copy_and_free_it(device, name):
    x, down = (torch.randn(shape, device=device, requires_grad=True) for shape in ((64, 128), (2, 128)))
    h = x * 1
    kept = kept_for_backward(lambda: [ADAPTERS[name](h, down) for _ in range(3)], [down])
    assert [torch.equal(tensor, h) for tensor in kept if tensor.shape == h.shape] == [True]
    assert storage_address(h) not in map(storage_address, kept)
    h = x * 3  # other values than in any copy that an earlier test's hook still holds
    out, identity = ADAPTERS[name](h, down), saving._identity(h, (0, 1))
    assert identity in saving._copies
    out.sum().backward()
    assert identity not in saving._copies


CHANGES = {
    "nothing": lambda h: None,
    "in_place": lambda h: h.mul_(2),
    "no_grad": torch.no_grad()(lambda h: h.mul_(2)),
    "data": lambda h: h.data.mul_(2),
    "numpy": lambda h: h.detach().numpy().__imul__(2),
}


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("order", [1, 2])
def test_adapters_that_share_get_their_own_gradients(runner, name, change, order):
    """The first one's backward has freed what it saved before the second one's runs."""
    x, down = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((9, 64), (2, 64)))

    def gradients(own):
        torch.manual_seed(1)
        h = x + 1
        first = ADAPTERS[name](own(h), down)
        CHANGES[change](h)
        second = ADAPTERS[name](own(h), down)
        of_first = torch.autograd.grad(first.sum(), down)
        of_second = torch.autograd.grad(second.square().sum(), [x, down], create_graph=order == 2)
        return of_first, torch.autograd.grad(of_second[1].square().sum(), [x, down]) if order == 2 else of_second

    torch.testing.assert_close(gradients(lambda h: h), gradients(torch.clone))


@pytest.mark.torch_version
@pytest.mark.parametrize("name", ADAPTERS)
def test_compiled_adapters_share_one_copy(name, fresh_compiler):
    x, down, adapter = torch.randn(64, 32, requires_grad=True), torch.randn(2, 32, requires_grad=True), ADAPTERS[name]

    def three(x):
        h = x * 2
        return adapter(h, down) + adapter(h, down) + adapter(h, down)

    compiled = torch.compile(three, backend="aot_eager", fullgraph=True)
    assert x.nbytes <= kept_bytes(lambda: compiled(x), [x]) < 1.5 * x.nbytes
    compiled, found = torch.compile(lambda h: adapter(h.view(64, 32), down), backend="aot_eager", fullgraph=True), []
    for add in (torch.Tensor.add, torch.Tensor.add_):
        torch.manual_seed(1)
        h = x * 1
        found.append(torch.autograd.grad(add(h, compiled(h)).sum(), [x, down]))
    torch.testing.assert_close(*found)


def test_an_adapter_under_autocast_keeps_its_input_in_16_bits(device):
    x, down = (torch.randn(shape, device=device, requires_grad=True) for shape in ((64, 32), (2, 32)))
    with torch.autocast(device, torch.bfloat16):
        assert kept_bytes(lambda: ADAPTERS["lora"](x * 1, down)) < 0.7 * x.nbytes


@pytest.mark.torch_version
@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
def test_a_write_within_the_compiled_graph(name, is_input, backend, fresh_compiler):
    x, down = torch.randn(64, 32, requires_grad=True), torch.randn(2, 32, requires_grad=True)
    branch = ADAPTERS[name]

    def gradients(add):
        def block(h):
            h = h if is_input else h * 2
            return add(h, branch(h, down)).sin()

        torch.manual_seed(1)
        return torch.autograd.grad(torch.compile(block, backend=backend, fullgraph=True)(x * 1).sum(), [x, down])

    torch.testing.assert_close(gradients(torch.Tensor.add_), gradients(torch.Tensor.add), rtol=1e-4, atol=1e-3)


COMPILED_READERS = {
    "linear": lambda h, w, key: functional.dropout_linear(h, w, key=key),
    "lora": lambda h, w, key: functional.dropout_lora(h, w, w.t().contiguous(), key=key),
    "attention": lambda h, w, key: functional.scaled_dot_product_attention(w, h, h * 1, None, 0.5, key=key),
}


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", COMPILED_READERS)
def test_inductor_saves_neither_a_tensor_that_it_returns_nor_the_callers_key(name):
    x, w = (torch.randn(shape, requires_grad=True) for shape in ((32, 64), (4, 64)))
    key = fastdrop.new_key("cpu")

    def function(x, w, key):
        h = x @ x.t() @ x / 64
        return COMPILED_READERS[name](h, w, key), h

    expected = torch.autograd.grad(function(x, w, key)[0].sum(), [x, w])
    out, h = torch.compile(function, fullgraph=True)(x, w, key)
    h.data.zero_(), key.data.add_(1)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), [x, w]), expected, rtol=1e-3, atol=1e-3)
