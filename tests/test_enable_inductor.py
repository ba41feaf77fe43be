"""The values of dropout that Inductor fuses under `enable`. null_gpu/test_fused_dropout.py has its costs."""

import dropout_programs as programs
import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from torch.utils.checkpoint import checkpoint

import fastdrop
from fastdrop.ops import fusable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("enabled")]


@pytest.fixture
def enabled(fresh_compiler, disabled_afterwards):
    fastdrop.enable()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


def _input(device, extra=0):
    """A CPU fuses only small tensors."""
    shape = (9 + extra, 13, 5) if device == "cpu" else (6 + extra, 256, 328)
    return (torch.rand(shape, device=device) + 1).requires_grad_()


def _assert_backward_has_forwards_mask(function, x):
    out = function(x)
    grad = torch.rand_like(out) + 1
    expected = (grad * out / x).sum_to_size(x.shape)
    torch.testing.assert_close(torch.autograd.grad(out, x, grad)[0], expected)
    masks = (out != 0).reshape(-1, x.numel())
    assert all(0.3 < mask.float().mean() < 0.7 for mask in masks) and len(masks.unique(dim=0)) == len(masks)
    assert not torch.equal(function(x), out)


@pytest.mark.torch_version
def test_a_checkpoint_of_a_transposed_dropout(device):
    _assert_backward_has_forwards_mask(torch.compile(programs.checkpointed, fullgraph=True), _input(device))


@pytest.mark.parametrize(("budget", "dynamic"), [(0.0, False), (0.01, False), (1.0, True)])
def test_backward_has_forwards_mask(device, budget, dynamic):
    compiled = torch.compile(programs.all_kinds, fullgraph=True, dynamic=dynamic)
    with torch._functorch.config.patch(activation_memory_budget=budget), torch._dynamo.config.patch(recompile_limit=1):
        for extra in (0, 7)[: 1 + dynamic]:
            _assert_backward_has_forwards_mask(compiled, _input(device, extra))


def test_a_size_that_depends_on_data(device):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled, x = torch.compile(programs.selected, fullgraph=True), _input(device)
        is_wanted = torch.ones(len(x), dtype=torch.bool)
        _assert_backward_has_forwards_mask(lambda x: compiled(x, is_wanted), x)
        assert not compiled(x, ~is_wanted).any()


def test_a_reentrant_checkpoint_around_a_compiled_graph(device):
    """Forward runs a graph compiled for inference, and backward one compiled for training."""
    x = _input(device)
    compiled = torch.compile(lambda x: programs.in_place(x) + programs.checkpointed(x), fullgraph=True)
    out = checkpoint(compiled, x, use_reentrant=True)
    out.sum().backward()
    torch.testing.assert_close(x.grad, out / x)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
def test_each_replay_of_a_cuda_graph_has_new_masks(device):
    compiled, x, seen = torch.compile(programs.all_kinds, mode="reduce-overhead"), _input(device), []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        out = compiled(x)
        seen.append(out.detach().clone())
        torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], seen[-1].sum(0) / x)
    assert not torch.equal(seen[-1], seen[-2])


def _layouts(x):
    last = x[..., None].expand(-1, -1, -1, 2).contiguous(memory_format=torch.channels_last)[:4]
    outs = [F.dropout2d(last, 0.3), F.dropout(last, 0.1), F.dropout(x.permute(2, 0, 1)[::2], 0.9)]
    return [*outs, F.dropout(x[:, :1].expand(x.shape)), programs.in_place(x), F.dropout(x, 1.0)]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_with_fallback_random_compiled_equals_eager(device, backend):
    def run(function):
        torch.manual_seed(1)
        outs = function(x)
        grads = torch.autograd.grad([out.sum() for out in outs], x)
        return outs, [out.stride() for out in outs], grads, torch.rand(1, device=device)

    x = _input(device)
    with torch._inductor.config.patch(fallback_random=True):
        torch.testing.assert_close(run(torch.compile(_layouts, backend=backend, fullgraph=True)), run(_layouts))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_key_and_a_dropout_by_themselves(device, backend):
    @torch.compiler.allow_in_graph
    def drop(x):
        key = fastdrop.new_key(x.device)
        return fusable.dropout(x, key, 0.25, (1,), (0, 1, 2)), key

    x = _input(device).detach().bfloat16().requires_grad_()
    out, key = torch.compile(lambda x: drop(x), backend=backend, fullgraph=True)(x)
    expected = fastdrop.functional.dropout(x, 0.25, shared_dims=(1,), key=key)
    grads = [torch.autograd.grad(each, x, x.detach()) for each in (out, expected)]
    torch.testing.assert_close((out, grads[0]), (expected, grads[1]), rtol=0, atol=0)
