"""torch.compile: no graph break, and backward always uses forward's mask."""

import numpy as np
import pytest
import torch
import torch._functorch.config
from conftest import INDUCTOR
from oracle import EVERY_OP, OPS, call, check, operands, results
from torch import nn
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastdrop
from fastdrop import functional
from fastdrop.backends import rule

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("op", EVERY_OP)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_matches_oracle(kernels, op, dynamic):
    options = {"activation": "gelu"} if op in OPS else {}
    backend = "aot_eager" if kernels.interpreted else "inductor"
    wrap = lambda f: torch.compile(f, fullgraph=True, dynamic=dynamic, backend=backend)  # noqa: E731
    check(op, operands(op, kernels.device), wrap=wrap, **options)


@pytest.mark.parametrize("op", ["dropout", "dropout_conv", "conv_dropout"])
@pytest.mark.parametrize("shared_dims", [(), (2, 3)], ids=str)
@pytest.mark.slow
def test_channels_last(device, op, shared_dims):
    tensors = operands("dropout_conv", device)
    tensors["x"] = tensors["x"].detach().to(memory_format=torch.channels_last).requires_grad_()
    tensors = {"x": tensors["x"]} if op == "dropout" else tensors
    check(op, tensors, shared_dims=shared_dims, wrap=lambda f: torch.compile(f, fullgraph=True))


def network():
    return fastdrop.Sequential(
        fastdrop.DropoutConv1d(4, 8, 3, padding=1, p=0.2, channelwise=True),
        fastdrop.ConvDropout1d(8, 6, 1, p=0.2),
        fastdrop.Dropout1d(0.1),
        nn.Flatten(),
        fastdrop.DropoutLinear(30, 16, p=0.1),
        nn.GELU(),
        nn.Dropout(0.3),
        nn.Linear(16, 16),
        fastdrop.LinearDropout(16, 3, p=0.1),
        fastdrop.Dropout(0.1, inplace=True),
    )


@pytest.mark.torch_version
def test_modules_compile_once_for_all_batch_sizes(device):
    """This backend runs eager's ops, so the same seed gives the same masks."""
    model, counter = network().to(device), CompileCounter()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for batch in (3, 7, 10):
        x, results = torch.randn(batch, 4, 5, device=device), []
        for run in (compiled, model):
            torch.manual_seed(batch)
            out = run(x)
            results.append([out, *torch.autograd.grad(out.sin().sum(), list(model.parameters()))])
        torch.testing.assert_close(*results)
    assert counter.frame_count == 1
    assert torch.equal(compiled.eval()(x), model(x))


@pytest.mark.parametrize("op", EVERY_OP)
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.slow
def test_two_calls_are_not_merged(device, op, grad):
    difference = torch.compile(lambda t: call(op, t) - call(op, t), fullgraph=True)
    tensors = operands(op, device)
    with torch.set_grad_enabled(grad):
        first, second = difference(tensors), difference(tensors)
    assert first.any() and not torch.equal(first, second)


def through_identity(x, w):
    """With w the identity and x ones, the gradient of the sum is the output."""
    hidden = functional.dropout((x @ w).abs(), 0.25)
    hidden = functional.linear_dropout(hidden, w, p=0.25, activation="relu")
    return functional.dropout_linear(hidden, w, p=0.25).abs()


def assert_one_mask(function, device):
    x, w = torch.ones(64, 128, device=device, requires_grad=True), torch.eye(128, device=device, requires_grad=True)
    outs = [function(x, w) for _ in range(2)]
    assert not torch.equal(*outs)
    for out in outs:
        grad_x, grad_w = torch.autograd.grad(out.sum(), (x, w))
        torch.testing.assert_close(grad_x, out)
        torch.testing.assert_close(grad_w.diagonal(), 3 * out.sum(0))


@pytest.mark.parametrize("budget", [1, 0.5, 0.05, 0])
@pytest.mark.parametrize("backend", [INDUCTOR, "aot_eager_decomp_partition"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.torch_version
def test_every_memory_budget(device, budget, backend, checkpointed):
    def function(x, w):
        return checkpoint(through_identity, x, w, use_reentrant=False) if checkpointed else through_identity(x, w)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_one_mask(torch.compile(function, fullgraph=True, backend=backend), device)


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs a newer torch")
@pytest.mark.parametrize("budget", [0.3, 0.0])
@pytest.mark.slow
def test_the_budget_of_a_region(budget):
    def function(x, w):
        with torch.autograd.graph.region_activation_memory_budget(budget):
            return through_identity(x, w)

    compiled = torch.compile(function, fullgraph=True)
    assert_one_mask(compiled, "cpu")


@pytest.mark.parametrize("backend", [INDUCTOR, "aot_eager"])
def test_checkpoint_around_and_inside_the_compiled_region(device, backend):
    compiled = torch.compile(through_identity, fullgraph=True, backend=backend)
    assert_one_mask(lambda x, w: checkpoint(compiled, x, w, use_reentrant=False), device)
    inside = lambda x, w: checkpoint(through_identity, x, w, use_reentrant=False)  # noqa: E731
    assert_one_mask(torch.compile(inside, fullgraph=True, backend=backend), device)


@pytest.mark.slow
@pytest.mark.torch_version
def test_a_key_drawn_by_the_caller_is_drawn_once(device):
    def function(x, w):
        key = fastdrop.new_key(x.device)
        return functional.dropout((x @ w).abs() @ w, key=key).abs() @ w

    with torch._functorch.config.patch(activation_memory_budget=0.05):
        assert_one_mask(torch.compile(function, fullgraph=True), device)


@pytest.mark.torch_version
def test_one_tensor_as_input_and_residual(device):
    x = torch.ones(50, device=device, requires_grad=True)
    out = torch.compile(lambda x: functional.dropout(x, residual=x), fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out) and set(out.tolist()) == {1, 3}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastdrop":
            self.calls.append((func, [a.detach() if isinstance(a, torch.Tensor) else a for a in args]))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("op", "shared_dims"), [*((op, ()) for op in EVERY_OP), ("dropout_linear", (0,))], ids=str)
def test_opcheck(kernels, op, shared_dims, monkeypatch):
    monkeypatch.setattr(rule, "_skipping_pays", lambda *arguments: True)
    options = {"activation": "gelu", "shared_dims": shared_dims} if op in OPS else {}
    with Recorder() as recorder:
        call(op, operands(op, kernels.device, width=8, outputs=8, rows=(2, 3)), **options).sum().backward()
    assert len(recorder.calls) >= 2
    for func, arguments in recorder.calls:
        torch.library.opcheck(func, arguments)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.torch_version
def test_symbolic_shared_dims_and_stride(dynamic):
    def function(x, weight, key, dims, stride):
        return functional.dropout_conv(x, weight, None, stride, shared_dims=dims, key=key)

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    operands = torch.randn(3, 4, 9, 8), torch.randn(5, 4, 2, 2), fastdrop.new_key("cpu")
    for options in (((1,), 1), ((2,), 2), ((0,), 3), ((-2,), 2)):
        torch.testing.assert_close(compiled(*operands, *options), function(*operands, *options))


@pytest.mark.torch_version
@pytest.mark.parametrize("op", ["dropout", "dropout_linear", "linear_dropout", "dropout_add_layer_norm"])
def test_a_number_of_rows_that_depends_on_the_data(device, op):
    tensors, key = operands(op, device, rows=(12,), residual=False), fastdrop.new_key(device)

    def function(**tensors):
        chosen = (tensors["x"][:, 0] > 0).nonzero()[:, 0]
        return call(op, {name: t[chosen] if name in ("x", "residual") else t for name, t in tensors.items()}, key=key)

    expected, grad = results(function, tensors)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        actual, _ = results(torch.compile(function, fullgraph=True, backend="aot_eager"), tensors, grad)
    torch.testing.assert_close(actual, expected)


@pytest.mark.torch_version
@pytest.mark.parametrize("outputs", [10, 72])
def test_a_marked_range_of_batch_sizes_takes_one_graph(device, outputs):
    model = fastdrop.convert(nn.Sequential(nn.Dropout(), nn.Linear(128, outputs), nn.Dropout())).to(device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for batch in (4, 2, 40, 512):
        x, found = torch.randn(batch, 128, device=device, requires_grad=True), []
        torch._dynamo.mark_dynamic(x, 0, min=2, max=512)
        for run in (compiled, model):
            torch.manual_seed(1)
            found.append(torch.autograd.grad(run(x).sin().sum(), [x, *model.parameters()]))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.torch_version
@pytest.mark.parametrize("op", EVERY_OP)
def test_dynamo_records_one_op_that_passes_opcheck(op):
    graphs = []
    torch.compile(lambda t: call(op, t), fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward)(
        operands(op)
    )
    (node,) = [node for node in graphs[0].graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    real = {n: torch.randn(n.meta["example_value"].shape, requires_grad=True) for n in node.all_input_nodes}
    tag, _, *arguments = torch.fx.map_arg(node.args, real.get)
    torch.library.opcheck(node.target, (tag, fastdrop.new_key("cpu"), *arguments))


@pytest.mark.torch_version
@pytest.mark.usefixtures("disabled_afterwards")
@pytest.mark.parametrize("converted", [False, True])
def test_a_strided_tensor_whose_size_depends_on_the_data(device, converted):
    head = nn.Sequential(nn.Dropout(), nn.Linear(8, 8), nn.GELU(), nn.Dropout()).to(device)
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, device=device)
    layer.self_attn.dropout = 0.0
    fastdrop.convert(nn.ModuleList([head, layer])) if converted else fastdrop.enable()
    x, chosen = torch.randn(5, 3, 8, device=device, requires_grad=True), torch.arange(5, device=device) != 1

    def function(x):
        return head(x[chosen][:, 0]) + head(x[chosen].transpose(0, 1)).sum(0) + layer(x[chosen])[:, 0]

    found = []
    for run in (torch.compile(function, fullgraph=True, backend="aot_eager"), function):
        torch.manual_seed(1)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            found.append(torch.autograd.grad(run(x).sin().sum(), x))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, key, half: functional.dropout_add_layer_norm(x, x, 4, eps=half, key=key),
        lambda x, key, half: functional.dropout_lora(x, x[0], x[0], scale=half, key=key),
        lambda x, key, half: functional.scaled_dot_product_attention(x, x, x, None, 0.0, scale=half),
        lambda x, key, half: functional.dropout(x, shared_dims=range(1, 2)),
    ],
    ids=["eps", "lora", "attention", "range"],
)
def test_numpy_numbers_and_ranges_as_options(function):
    x, key, half, found = torch.randn(3, 4, 4), fastdrop.new_key("cpu"), np.float64(0.5), []
    for run in (torch.compile(lambda: function(x, key, half), fullgraph=True, backend="aot_eager"), None):
        torch.manual_seed(1)
        found.append(run() if run else function(x, key, half))
    torch.testing.assert_close(*found)
