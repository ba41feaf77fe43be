"""residual_drop_path, against a branch that runs on every sample and is then masked."""

import copy
import itertools
import math
import pickle
from functools import partial

import pytest
import torch
from conftest import BUILDS, CPU_IN_PYTHON, CUDA, CUDA_IN_PYTHON, REFERENCE, _enter
from drop_path_oracle import P, assert_as_exact_as_stock, assert_scales, kept, masked, results
from oracle import DTYPES
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from fastdrop.backends import reference, rule
from fastdrop.functional import residual_drop_path
from fastdrop.ops import drop_path


@pytest.fixture(params=[REFERENCE, *BUILDS[:3], CPU_IN_PYTHON, CUDA, CUDA_IN_PYTHON])
def target(request, monkeypatch):
    """Without Triton's interpreter, which takes a tenth of a second for each sample. It has one test of its own."""
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=["summed by autograd", "forked"])
def each_backward(request, monkeypatch):
    if request.param == "forked":
        monkeypatch.setattr(rule, "FORK_FROM", {"cpu": 0, "cuda": 0})


def assert_matches(x, p=P, branch=torch.sin):
    key = fastdrop.new_key(x.device)
    assert_as_exact_as_stock(
        lambda x: residual_drop_path(branch, x, p=p, key=key), lambda x: x + masked(branch(x), p, key), x
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5,), (6, 3), (7, 5, 13), (3, 41000)])
def test_values(target, dtype, shape, each_backward):
    assert_matches(torch.randn(shape).to(target.device, dtype))


@pytest.mark.parametrize("samples", [1, 2, 3, 70])
@pytest.mark.parametrize("p", [1e-10, 0.02, 0.5, 0.9, 1.0])
def test_any_batch_and_rate(device, samples, p, each_backward):
    seen, x = [], torch.randn(samples, 3, 4, device=device)
    assert_matches(x, p, lambda x: seen.append(len(x)) or x.sin())
    pays = p >= rule.SKIPS_FROM or rule.sums_gradients(x)
    assert seen[0] == (max(1, math.ceil(samples * (1 - p) - 1e-6)) if pays else samples)


LAYOUTS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(1, 3),
    "batch inside": lambda x: x.transpose(0, 2),
    "sliced": lambda x: x[1:, :, ::2, 1:],
    "offset": lambda x: x.flatten()[1:241].view(5, 4, 4, 3),
    "expanded": lambda x: x[:1].expand(5, -1, -1, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("branch", [torch.sin, lambda x: x.sin().contiguous()], ids=["alike", "contiguous"])
def test_layouts(device, layout, branch, each_backward):
    assert_matches(LAYOUTS[layout](torch.randn(6, 4, 5, 3, device=device)), branch=branch)


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.float16, torch.float32),
        (torch.float16, torch.float16, torch.float32),
        (torch.float16, torch.float16, torch.float16),
        (torch.float16, torch.float32, torch.float16),
        (torch.float64, torch.float32, torch.float32),
        (torch.float64, torch.float64, torch.float64),
    ],
    ids=str,
)
@pytest.mark.parametrize(("shape", "dim"), [((5, 7, 96), 2), ((5, 300, 133), 2), ((3, 2, 1), 2), ((5, 6, 4), 1)])
@pytest.mark.parametrize("weighting", ["SCALED", "KEPT"])
def test_layer_scale_and_mixed_dtypes(target, dtypes, shape, dim, weighting):
    assert_scales(shape, dim, dtypes, target.device, weighting)


def test_triton_takes_a_layer_scale(triton_target):
    assert_scales((3, 5, 24), 2, (torch.float32, torch.float16, torch.float32), triton_target.device)


def test_threads_share_the_work(each_build, threads):
    assert_scales((9, 131, 70), 2, [torch.float32] * 3)


@pytest.mark.parametrize("samples", [1, 2, 17, 300])
def test_order_is_the_same_everywhere(target, samples):
    for key in (0, 2**63 - 2, -5):
        key, seen = torch.tensor([key], device=target.device), []
        numbers = torch.arange(samples, device=target.device)
        x = torch.ones(samples, device=target.device)
        out = residual_drop_path(lambda x, numbers, seen=seen: seen.append(numbers) or x, x, numbers, p=P, key=key)
        assert torch.equal(out != 1, kept(P, key, samples))
        table = reference.sample_table(P, key.cpu(), samples, len(seen[0]))
        assert torch.equal(seen[0].cpu(), table[1, : len(seen[0])])
        assert sorted(table[0].tolist()) == list(range(samples))


@pytest.mark.parametrize(("samples", "p"), [(1, 0.3), (2, 0.02), (3, 0.5), (8, 0.45), (13, 0.8)])
def test_each_sample_and_each_pair_has_its_rate(device, samples, p):
    x, draws = torch.ones(samples, device=device), 6000
    keeps = (torch.stack([residual_drop_path(torch.abs, x, p=p) for _ in range(draws)]) != 1).double().cpu()
    mean, low = samples * (1 - p), math.floor(samples * (1 - p))
    assert set(keeps.sum(1).tolist()) == {low, low + 1}
    assert (keeps.mean(0) - (1 - p)).abs().max() < 5 * math.sqrt(p * (1 - p) / draws)
    if samples > 1:
        both = (low * (low - 1) + (mean - low) * 2 * low) / (samples * (samples - 1))
        pairs = (keeps.T @ keeps / draws)[~torch.eye(samples, dtype=torch.bool)]
        assert (pairs - both).abs().max() < 5 * math.sqrt(both * (1 - both) / draws)


def test_every_subset_is_as_likely():
    x, draws = torch.ones(6), 8000
    found = [tuple((residual_drop_path(torch.abs, x, p=0.5) != 1).nonzero().flatten().tolist()) for _ in range(draws)]
    for subset in itertools.combinations(range(6), 3):
        assert abs(found.count(subset) - draws / 20) < 5 * math.sqrt(draws / 20)


@pytest.mark.parametrize("p", [0.02, P])
def test_it_draws_one_key_as_new_key_does(device, p, each_backward):
    x = torch.randn(9, 4, device=device, requires_grad=True)
    torch.manual_seed(1)
    drawn = residual_drop_path(torch.sin, x, p=p), torch.rand(3, device=device)
    torch.manual_seed(1)
    given = residual_drop_path(torch.sin, x, p=p, key=fastdrop.new_key(device)), torch.rand(3, device=device)
    torch.testing.assert_close(drawn, given, rtol=0, atol=0)


def test_per_sample_arguments(device):
    x, shift = torch.randn(2, 7, 3, 5, device=device, dtype=torch.float64)
    visible, shared = torch.rand(7, 3, 1, device=device) < 0.7, torch.randn(1, 5, device=device).expand(7, 5)
    key = fastdrop.new_key(device)

    def branch(x, shift, visible, shared, nothing):
        assert nothing is None
        return (x * shift + shared[:, None]).sin() * visible

    assert_as_exact_as_stock(
        lambda x, shift: residual_drop_path(branch, x, shift, visible, shared, None, p=P, key=key),
        lambda x, shift: x + masked(branch(x, shift, visible, shared, None), P, key),
        x,
        shift,
    )


def test_a_dropped_sample_is_its_input_whatever_the_branch_gives(device):
    x = torch.randn(7, 40, device=device)
    for p in (0.5, 1.0):
        key = fastdrop.new_key(device)
        out, keep = residual_drop_path(lambda x: x * torch.nan, x, p=p, key=key), kept(p, key, 7)
        assert torch.equal(out[~keep], x[~keep]) and out[keep].isnan().all()


def test_eval_and_no_rate_are_plain_and_draw_nothing(device):
    x, state = torch.randn(5, 4, device=device), torch.get_rng_state()
    assert torch.equal(residual_drop_path(torch.sin, x, p=0.0), x + x.sin())
    assert torch.equal(fastdrop.ResidualDropPath(torch.sin, 0.9).eval()(x), x + x.sin())
    assert torch.equal(state, torch.get_rng_state())
    for shape in ((0, 4), (5, 0)):
        assert residual_drop_path(torch.sin, torch.empty(shape, device=device), p=P).shape == shape


def test_nothing_of_the_callers_is_changed_or_needed_later(device, each_backward):
    leaf, key = torch.randn(7, 4, device=device, requires_grad=True), fastdrop.new_key(device)
    expected = results(lambda x: x + masked(x * 2, P, key), leaf)
    x, grad = leaf.clone(), results(torch.clone, leaf)[1]
    out, before = residual_drop_path(lambda rows: rows * 2, x, p=P, key=key), grad.clone()
    assert torch.equal(x, leaf)
    x.zero_(), key.zero_(), out.add_(0)
    for _ in range(2):
        torch.testing.assert_close((out, *torch.autograd.grad(out, leaf, grad, retain_graph=True)), expected)
    assert torch.equal(grad, before)


def test_a_branch_that_ignores_its_input(device, each_backward):
    assert_matches(torch.randn(7, 4, device=device), branch=torch.ones_like)


def test_second_derivatives_and_transforms(device, each_backward):
    x, gamma = (torch.randn(size, device=device, dtype=torch.float64, requires_grad=True) for size in ((5, 3), 3))
    key = fastdrop.new_key(device)

    def block(x, gamma):
        rows, residual, _ = drop_path.split(key, P, x)
        return drop_path.merge(key, P, rows.sin(), residual, gamma, 1)

    def stock(x, gamma):
        return x + masked(x.sin() * gamma, P, key)

    assert torch.autograd.gradcheck(block, (x, gamma), check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(block, (x, gamma), fast_mode=True)
    torch.testing.assert_close(torch.func.jacrev(block)(x, gamma), torch.func.jacrev(stock)(x, gamma))


def test_vmap_draws_as_it_is_told():
    x = torch.ones(4, 30, 1)
    same, different = (
        torch.vmap(lambda x: residual_drop_path(torch.abs, x, p=0.5), randomness=mode)(x)
        for mode in ("same", "different")
    )
    assert (same == same[0]).all() and len(different.unique(dim=0)) == 4
    assert ((different == 3).sum(1) == 15).all()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(device, reentrant, each_backward):
    block, x = fastdrop.ResidualDropPath(nn.Linear(4, 4), P).to(device), torch.randn(9, 4, device=device)

    def gradients(function):
        torch.manual_seed(1)
        block.zero_grad()
        function(leaf := x.clone().requires_grad_()).square().sum().backward()
        return leaf.grad, block.branch.weight.grad

    torch.testing.assert_close(gradients(lambda x: checkpoint(block, x, use_reentrant=reentrant)), gradients(block))


def test_flops_are_the_share_that_is_left():
    block, x = fastdrop.ResidualDropPath(nn.Linear(8, 8), 0.1), torch.randn(10, 8, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        block(x).sum().backward()
    assert counter.get_total_flops() == 9 * 3 * 2 * 8 * 8


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_compiled_with_a_dynamic_batch(device, backend, fresh_compiler):
    def block(x, shift, key):
        return residual_drop_path(lambda x, shift: (x + shift).sin(), x, shift, p=P, key=key)

    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for samples in (9, 14, 2, 33):
        x, shift = torch.randn(2, samples, 4, 5, device=device).transpose(2, 3)
        key = fastdrop.new_key(device)
        with torch.compiler.set_stance("default" if samples == 9 else "fail_on_recompile"):
            found, expected = (results(partial(f, key=key), x, shift) for f in (compiled, block))
        torch.testing.assert_close(found, expected)
        assert found[0].stride() == expected[0].stride()


@pytest.mark.parametrize("p", [0.02, P])
@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_compiled_backward_has_forwards_decisions(p, budget, fresh_compiler):
    x, weight = torch.ones(200, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        block = torch.compile(
            lambda x: residual_drop_path(lambda x: x * weight, x, p=p), backend="aot_eager", fullgraph=True
        )
        first, second = block(x), block(x)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert (first == 1).sum() == 3 * round(200 * p) and not torch.equal(first, second)


def test_export_holds_stock_ops():
    block, x = fastdrop.ResidualDropPath(nn.Linear(4, 4), 0.5), torch.randn(40, 4)
    for training in (True, False):
        program = torch.export.export(block.train(training), (x,))
        assert "fastdrop" not in str([node.target for node in program.graph.nodes])
        assert (program.module()(x) == x).all(1).any() == training


def test_module():
    block = fastdrop.ResidualDropPath(nn.Bilinear(4, 2, 4), 0.5)
    assert list(block.state_dict()) == ["branch.weight", "branch.bias"] and "p=0.5" in repr(block)
    x, other = torch.randn(10, 4), torch.randn(10, 2)
    for twin in (block, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        for twin.p in (0.5, 0.2):
            assert (twin(x, other) == x).all(1).sum() == 10 * twin.p


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((3, torch.ones(4, 2)), {}, TypeError, "branch must be callable"),
        ((torch.sin, [1.0]), {}, TypeError, "x must be a tensor"),
        ((torch.sin, torch.ones(())), {}, ValueError, "x must have a first dimension"),
        ((torch.abs, torch.ones(4, dtype=torch.int64)), {}, TypeError, "floating-point"),
        ((torch.sin, torch.ones(4, 2)), {"p": 1.5}, ValueError, "p must be between"),
        ((torch.sin, torch.ones(4, 2)), {"p": math.nan, "training": False}, ValueError, "p must be between"),
        ((torch.sin, torch.ones(4, 2)), {"key": torch.ones(1)}, ValueError, "key must be one int64"),
        ((torch.add, torch.ones(4, 2), torch.ones(2)), {}, ValueError, r"per_sample\[0\] has shape \(2,\)"),
        ((torch.add, torch.ones(4, 2), 1.0), {}, TypeError, r"per_sample\[0\] must be a tensor"),
        ((lambda x: x[:, :1], torch.ones(4, 2)), {}, ValueError, "branch must keep the shape"),
        ((lambda x: torch.ones(4, 2), torch.ones(4, 2)), {}, ValueError, r"keep the shape \(2, 2\)"),
        ((lambda x: (x,), torch.ones(4, 2)), {}, TypeError, "the result of branch must be a tensor"),
        ((lambda x: x.to("meta"), torch.ones(4, 2)), {}, ValueError, "the result of branch is on meta"),
    ],
)
def test_errors(arguments, options, error, message):
    with pytest.raises(error, match=message):
        residual_drop_path(*arguments, **{"p": 0.5, **options})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graph_replays_draw_anew(each_backward):
    x, stream = torch.ones(64, 8, device="cuda", requires_grad=True), torch.cuda.Stream()

    def step():
        out = residual_drop_path(torch.abs, x, p=0.5)
        return out.detach(), torch.autograd.grad(out.sum(), x)[0]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        out, grad = step()
    seen = set()
    for _ in range(3):
        graph.replay()
        assert torch.equal(out, grad) and (out[:, 0] == 3).sum() == 32
        seen.add(tuple(out[:, 0].tolist()))
    assert len(seen) == 3


def test_a_reentrant_checkpoint_at_a_rate_too_low_to_skip(device):
    x, branch = torch.randn(64, 3, 4, device=device), lambda x: torch.nn.functional.dropout(x.sin())
    block = partial(residual_drop_path, branch, p=0.04)
    gradients = []
    for run in (block, partial(checkpoint, block, use_reentrant=True)):
        torch.manual_seed(1)
        run(leaf := x.clone().requires_grad_()).sum().backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("p", [0.01, 0.5])
def test_a_branch_that_writes_to_its_input_raises(p):
    with pytest.raises(RuntimeError, match="changed its input in place"):
        residual_drop_path(torch.relu_, torch.randn(8, 3), p=p)


def test_an_expanded_argument_stays_expanded():
    mask, seen = torch.arange(8.0).view(8, 1, 1).expand(8, 50, 50), []
    residual_drop_path(lambda x, mask: seen.append((x, mask)) or x, torch.arange(8.0), mask, p=0.5)
    ((x, taken),) = seen
    assert taken.stride()[1:] == (0, 0) and torch.equal(taken, x.view(4, 1, 1).expand(4, 50, 50))


def test_a_branch_with_a_sparse_gradient(each_backward):
    index = torch.tensor([2, 0, 1])
    assert_matches(torch.randn(6, 3), 0.5, lambda x: x.gather(1, index.expand(x.shape), sparse_grad=True))
