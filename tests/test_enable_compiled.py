"""torch's own functions under `enable` and `torch.compile`."""

import threading

import pytest
import torch
import torch.nn.functional as F
from enabled import assert_same, seeded
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import fastdrop
from fastdrop import functional
from fastdrop.ops.fusable import CPU_KERNEL_FROM

pytestmark = [pytest.mark.torch_version, pytest.mark.usefixtures("disabled_afterwards")]


def _compiled_ops(function, *inputs):
    found = []

    def note(graph, _inputs):
        found.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.compile(function, backend=aot_autograd(fw_compiler=note), fullgraph=True)(*inputs)
    return found


def test_compiled_graphs_follow_enable_and_disable(device, fresh_compiler):
    x = torch.randn(CPU_KERNEL_FROM, device=device)
    compiled = torch.compile(lambda x: F.dropout(x), backend="aot_eager", fullgraph=True)
    stock = seeded(compiled, x)
    fastdrop.enable()
    assert_same(seeded(compiled, x), seeded(functional.dropout, x))
    fastdrop.disable()
    assert_same(seeded(compiled, x), stock)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_compiler_keeps_what_drops_nothing(device, mode, fresh_compiler):
    def function(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x), training=False) + F.dropout2d(x, 0.0)

    with mode():
        x = torch.randn(1, 2, 64, 64, device=device)
        stock = _compiled_ops(function, x)
        fastdrop.enable()
        assert _compiled_ops(function, x) == stock


def test_sizes_that_depend_on_data_get_our_mask(fresh_compiler):
    x = torch.randn(CPU_KERNEL_FROM, 2)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fastdrop.enable()
        compiled = torch.compile(lambda: F.dropout(x[x > 0]), backend="aot_eager", fullgraph=True)
        assert_same(seeded(compiled), seeded(lambda: F.dropout(x[x > 0])))


@pytest.mark.parametrize(
    ("backend", "budget"),
    [
        *[("aot_eager", budget) for budget in (0.0, 0.5, 1.0)],
        pytest.param("inductor", 0.0, marks=pytest.mark.slow),
    ],
)
def test_compiled_backward_uses_forwards_masks(backend, budget, fresh_compiler):
    def function(x, weight):  # linear in x, so that x . gradient is the sum of the output
        hidden = F.dropout(x * weight) - F.dropout(x * weight, inplace=True)
        hidden = F.dropout1d(checkpoint(lambda x: F.dropout(x) * weight, hidden, use_reentrant=False))
        return hidden, F.scaled_dot_product_attention(weight, weight, x, dropout_p=0.5)

    fastdrop.enable()
    dynamic = budget == 1
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    with torch._functorch.config.patch(activation_memory_budget=budget), torch._dynamo.config.patch(recompile_limit=1):
        for rows in (70, 90)[: 1 + dynamic]:
            x, weight = (torch.randn(2, rows, 64, requires_grad=True) for _ in range(2))
            hidden, attended = compiled(x, weight)
            grad, _ = torch.autograd.grad(hidden.sum() + attended.sum(), (x, weight))
            torch.testing.assert_close((grad * x - hidden).sum(1), attended.sum(1), rtol=1e-4, atol=1e-3)
            assert 0.08 < (hidden != 0).float().mean() < 0.17


def test_compiled_attention_is_ours(device, fresh_compiler):
    fastdrop.enable()
    layer = nn.MultiheadAttention(8, 2, dropout=0.5).requires_grad_(False)
    found = _compiled_ops(lambda x: layer(x, x, x, need_weights=False)[0], torch.randn(5, 3, 8))
    assert found.count("fastdrop.AttentionForward.default") == 1


def test_dynamo_leaves_the_kernels_alone_after_a_graph_break(device, fresh_compiler):
    lstm, x, graphs = nn.LSTM(4, 8, num_layers=2, dropout=0.5), torch.randn(5, 2, 4), []
    fastdrop.enable()
    compiled = torch.compile(lambda x: lstm(x)[0], backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same(seeded(compiled, x), seeded(lambda: lstm(x)[0]))
    assert not graphs


@pytest.mark.slow
def test_graphs_on_disk_are_kept_apart(fresh_compiler):
    x, tag, found = torch.randn(CPU_KERNEL_FROM), torch.compiler.config.cache_key_tag, []

    def is_ours():
        before = counters["aot_autograd"]["autograd_cache_hit"]
        with torch.profiler.profile() as profile:
            torch.compile(lambda x: F.dropout(x) + 1)(x)
        is_hit = counters["aot_autograd"]["autograd_cache_hit"] > before
        found.append((any(event.name == "fastdrop::DropoutForward" for event in profile.events()), is_hit))

    for switch in (fastdrop.disable, fastdrop.enable) * 2:
        switch()
        thread = threading.Thread(target=is_ours)  # torch's settings are for one thread
        thread.start(), thread.join()
    assert [ours for ours, _ in found] == [False, True] * 2 and found[2][1] and found[3][1]
    fastdrop.disable()
    assert torch.compiler.config.cache_key_tag == tag
