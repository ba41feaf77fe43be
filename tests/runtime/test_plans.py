"""The cache of plans, and the two runners against each other."""

import contextlib
import functools
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from conftest import without_runtime
from oracle import EVERY_OP, OPS, Watching, call, check, operands, results
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fastdrop
from fastdrop import functional
from fastdrop.runtime import forcing, node, plans

ops = pytest.mark.parametrize("op", EVERY_OP)
pytestmark = pytest.mark.torch_version


def activated(op, activation):
    return {"activation": activation} if op in OPS else {}


@ops
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_path_gives_the_same_bits_for_a_seed(op, activation, dtype, monkeypatch):
    tensors = operands(op, dtype=dtype)

    def step():
        torch.manual_seed(1)
        return results(lambda **t: call(op, t, **activated(op, activation)), tensors)[0], torch.get_rng_state()

    expected = step()
    with Watching():
        torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    without_runtime(monkeypatch)
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)


@ops
def test_a_signature_is_planned_once(device, op, monkeypatch):
    planned, plan = [], node.Node.__init__
    monkeypatch.setattr(node.Node, "__init__", lambda *arguments: planned.append(1) or plan(*arguments))
    for _ in range(2):  # loading the runtime changes how signatures are spelt
        planned.clear()
        call(op, operands(op, device)).sum().backward()
    planned.clear()
    call(op, operands(op, device)).sum().backward()
    assert not planned
    call(op, operands(op, device, rows=(4, 5))).sum().backward()
    assert len(planned) == 1


@ops
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_a_plan_holds_no_tensor(device, op, activation):
    tensors = operands(op, device)
    out = call(op, tensors, **activated(op, activation))
    references = [weakref.ref(tensor) for tensor in (out, *tensors.values())]
    gc.disable()
    try:
        del tensors, out
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_the_cache_is_bounded_and_a_node_outlives_its_entry(device, monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 5)
    x = torch.ones(50, device=device, requires_grad=True)
    outs = [functional.dropout(x[:size]) for size in range(1, 20)]
    assert len(plans._plans) == 5
    assert all(torch.equal(torch.autograd.grad(out.sum(), x)[0][: len(out)], out) for out in outs)


@ops
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_new_rate_is_right_and_plans_nothing(device, op, dtype):
    tensors = operands(op, device, dtype)
    for first, *others in ((0.02, 1e-9, 0.05, 0.0999), (0.9, 0.95, 1)):
        for _ in range(2):  # loading the runtime changes how signatures are spelt
            check(op, tensors, first, **activated(op, "gelu"))
        planned = len(plans._plans)
        for p in others:
            check(op, tensors, p, **activated(op, "gelu"))
        assert len(plans._plans) == planned


@ops
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_each_gradient_alone(kernels, op, activation, create_graph):
    tensors = operands(op, kernels.device)
    out = call(op, tensors, **activated(op, activation))
    gradient = functools.partial(torch.autograd.grad, out, grad_outputs=torch.randn_like(out), retain_graph=True)
    alone = [gradient(inputs=tensor, create_graph=create_graph)[0] for tensor in tensors.values()]
    torch.testing.assert_close(alone, list(gradient(inputs=list(tensors.values()))), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_that_nobody_asked_for_is_not_computed(create_graph):
    tensors = operands("dropout_linear", outputs=72, rows=(8,))
    out = call("dropout_linear", tensors, activation="gelu")
    with torch.profiler.profile() as profile:
        torch.autograd.grad(out, tensors["x"], torch.ones_like(out), create_graph=create_graph)
    assert [event.name for event in profile.events()].count("aten::mm") == 1


@ops
def test_inference_mode_with_grad_enabled(device, op):
    tensors, key = operands(op, device), fastdrop.new_key(device)
    expected = call(op, tensors, key=key, **activated(op, "gelu"))
    with torch.inference_mode(), torch.enable_grad():
        out = call(op, tensors, key=key, **activated(op, "gelu"))
    assert not out.requires_grad
    torch.testing.assert_close(out, expected)


def test_each_setting_gets_its_own_plan(device):
    tensors = operands("dropout_linear", device)
    settings = {
        contextlib.nullcontext: (torch.float32, True),
        torch.no_grad: (torch.float32, False),
        torch.inference_mode: (torch.float32, False),
        lambda: torch.autocast(device, torch.bfloat16): (torch.bfloat16, True),
        lambda: torch.autocast(device, torch.float16): (torch.float16, True),
    }
    for setting, expected in [*settings.items()] * 2:
        with setting():
            out = call("dropout_linear", tensors)
        assert (out.dtype, out.requires_grad) == expected


def test_a_p_that_changes_in_place_is_read_again(device):
    p, x = torch.tensor(0.5), torch.ones(200, device=device)
    assert functional.dropout(x, p).max() == 2
    assert functional.dropout(x, p.fill_(0.75)).max() == 4


def test_numpy_numbers_lists_and_torchs_keyword(device):
    key = fastdrop.new_key(device)
    tensors = operands("dropout_conv", device)
    tensors["weight"] = tensors["weight"][:, :12]
    plain = {"groups": 2, "stride": (2, 1), "p": 0.25, "shared_dims": (2, 3)}
    numpy = {"groups": np.int64(2), "stride": [np.int32(2), 1], "p": np.float32(0.25), "shared_dims": [np.int64(2), 3]}
    assert torch.equal(*(call("dropout_conv", tensors, key=key, **options) for options in (numpy, plain)))
    plans.forget()
    tensors = operands("dropout_add_layer_norm", device)
    assert torch.equal(*(call("dropout_add_layer_norm", tensors, key=key, eps=eps) for eps in (np.float32(0.5), 0.5)))
    assert torch.equal(functional.dropout(input=tensors["x"], key=key), functional.dropout(x=tensors["x"], key=key))


@pytest.mark.parametrize("op", ["dropout_linear", "linear_dropout"])
@pytest.mark.parametrize("shape", [(1, 16), (1,), (), (15, 16)], ids=str)
def test_a_bias_that_broadcasts(kernels, op, shape):
    tensors = operands(op, kernels.device, rows=(15,))
    check(op, tensors | {"bias": torch.randn(shape, device=kernels.device, requires_grad=True)}, activation="gelu")


@pytest.mark.parametrize("holder", ["hook", "post_hook", "residual", "retained"])
def test_a_gradient_that_anyone_holds_is_not_reused(device, holder):
    x, held = torch.randn(64, device=device, requires_grad=True), []
    other = torch.zeros_like(x, requires_grad=True)
    out = functional.dropout(x)
    if holder == "hook":
        out.register_hook(held.append)
    if holder == "post_hook":
        out.grad_fn.register_hook(lambda _, grads: held.append(grads[0]))
    if holder == "retained":
        out.retain_grad()
    ((out + other if holder == "residual" else out) * 3).sum().backward()
    seen = other.grad if holder == "residual" else out.grad if holder == "retained" else held[0]
    assert torch.equal(seen, torch.full_like(x, 3)) and torch.equal(x.grad, (out != 0) * 6.0)


def test_a_second_backward_raises_as_in_torch(device):
    out = functional.dropout(torch.randn(9, device=device, requires_grad=True), activation="gelu").sum()
    out.backward()
    with pytest.raises(RuntimeError, match="second time"):
        out.backward()


def test_an_error_in_the_general_backward_reaches_the_caller(device, monkeypatch):
    x = torch.randn(9, device=device, requires_grad=True)
    monkeypatch.setattr("fastdrop.ops.dropout.gradient_through", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(functional.dropout(x).sum(), x, create_graph=True)


@pytest.mark.usefixtures("fresh_compiler")
@ops
def test_compiled_autograd(kernels, op):
    graphs = []

    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="aot_eager", fullgraph=True)

    for _ in range(3):
        tensors, state = operands(op, kernels.device), torch.get_rng_state()
        with torch.random.fork_rng():
            expected = results(lambda **t: call(op, t, **activated(op, "gelu")), tensors, torch.ones_like)[0]
        out = call(op, tensors, **activated(op, "gelu"))
        assert not torch.equal(state, torch.get_rng_state()) or kernels.device == "cuda"
        with torch._dynamo.compiled_autograd._enable(compiler):
            out.sum().backward()
        torch.testing.assert_close({"out": out, **{name: t.grad for name, t in tensors.items()}}, expected)
    assert len(graphs) == 1


def test_use_backend_blocks_may_overlap_in_two_threads():
    entered, left, seen = threading.Event(), threading.Event(), []

    def other():
        seen.append(forcing.forced())  # a thread with no block of its own follows
        with fastdrop.use_backend("native"):
            entered.set()
            left.wait()
            seen.append(forcing.forced())

    thread = threading.Thread(target=other)
    with fastdrop.use_backend("reference"):
        thread.start()
        entered.wait()
        seen.append(forcing.forced())
    left.set()
    thread.join()
    assert [backend.name for backend in seen] == ["REFERENCE", "REFERENCE", "NATIVE"] and forcing.forced() is None


def test_a_selective_checkpoint_does_not_see_the_planner(device):
    def function(x):
        h = x.transpose(0, 1)
        return (functional.dropout_add_layer_norm(h, h * 2, 8).transpose(0, 1) * x).sin()

    x, found = torch.randn(4, 4, 8, device=device, requires_grad=True), []
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    for run in (lambda x: checkpoint(function, x, use_reentrant=False, context_fn=contexts), function):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(run(x).sum(), x))
    torch.testing.assert_close(*found)


def test_a_trace_before_dispatch_holds_stock_ops(device):
    x = torch.ones(64, device=device)
    functional.dropout(x, 0.5)
    graph = make_fx(lambda x: functional.dropout(x, 0.5), pre_dispatch=True)(x)
    assert set(graph(x * 7).tolist()) == {0, 14} and "fastdrop" not in graph.code


def test_a_sparse_gradient(device):
    table = torch.ones(6, 40, device=device, requires_grad=True)
    out = torch.nn.functional.embedding(torch.tensor([1, 2], device=device), functional.dropout(table), sparse=True)
    assert torch.equal(torch.autograd.grad(out.sum(), table)[0][1:3], out)
