"""CUDA graphs, side streams and a second device."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import GPU, without_runtime
from oracle import EVERY_OP, call, check, operands, results

import fastdrop
from fastdrop import functional
from fastdrop.runtime import plans

pytestmark = GPU
calls = pytest.mark.parametrize(
    ("op", "shared_dims"), [*((op, ()) for op in EVERY_OP), ("dropout_linear", (1,)), ("dropout_conv", (2, 3))], ids=str
)


@pytest.fixture(params=["native", "triton"], autouse=True)
def _backend(request):
    with fastdrop.use_backend(request.param):
        yield


@pytest.fixture(params=["runtime", "in_python"])
def runner(request, monkeypatch):
    if request.param == "in_python":
        without_runtime(monkeypatch)


def step(op, tensors, shared_dims, key):
    return results(lambda **t: call(op, t, key=key, shared_dims=shared_dims), tensors, torch.ones_like)[0]


@calls
def test_each_replay_draws_a_fresh_mask_for_both_passes(op, shared_dims):
    tensors, graph, side = operands(op, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(op, tensors, shared_dims, None)
        with torch.cuda.graph(graph, stream=side):
            key = fastdrop.new_key("cuda")
            captured = step(op, tensors, shared_dims, key)
        keys = set()
        for _ in range(3):
            graph.replay()
            torch.testing.assert_close(captured, step(op, tensors, shared_dims, key))
            keys.add(key.item())
    assert len(keys) == 3


@calls
@pytest.mark.usefixtures("runner")
def test_the_key_that_a_call_draws_is_new_keys(op, shared_dims):
    """The host works it out from the generator's state, and passes it by value."""
    tensors, start = operands(op, "cuda"), torch.cuda.get_rng_state()
    drawn, end = [step(op, tensors, shared_dims, None) for _ in range(2)], torch.cuda.get_rng_state()
    torch.cuda.set_rng_state(start)
    given = [step(op, tensors, shared_dims, fastdrop.new_key("cuda")) for _ in range(2)]
    torch.testing.assert_close(drawn, given)
    assert torch.equal(torch.cuda.get_rng_state(), end) and not torch.equal(drawn[0]["out"], drawn[1]["out"])


@calls
@pytest.mark.usefixtures("runner")
@pytest.mark.parametrize("planned", ["before", "in the capture"])
def test_a_key_drawn_in_a_capture_is_drawn_at_each_replay(op, shared_dims, planned):
    tensors, graph, side = operands(op, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(op, tensors, shared_dims, None)
        if planned != "before":
            plans.forget()
        with torch.cuda.graph(graph, stream=side):
            captured = step(op, tensors, shared_dims, None)
        outs = set()
        for _ in range(3):
            state = torch.cuda.get_rng_state()
            graph.replay()
            torch.cuda.set_rng_state(state)
            torch.testing.assert_close(captured, step(op, tensors, shared_dims, fastdrop.new_key("cuda")))
            outs.add(tuple(captured["out"].flatten().tolist()))
    assert len(outs) == 3


@pytest.mark.usefixtures("runner")
def test_a_graphed_module_uses_one_fresh_mask_in_both_passes():
    x, seen = torch.ones(4096, device="cuda", requires_grad=True), set()
    graphed = torch.cuda.make_graphed_callables(fastdrop.Dropout(), (x.detach().clone().requires_grad_(),))
    for _ in range(3):
        out = graphed(x)
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
        seen.add(tuple(out.tolist()))
    assert len(seen) == 3


@pytest.mark.usefixtures("runner")
def test_a_new_thread_can_launch_before_it_has_a_context():
    x, key = torch.ones(4096, device="cuda"), fastdrop.new_key("cuda")
    expected = functional.dropout(x, key=key)
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(functional.dropout, x, key=key).result(), expected)


@calls
def test_never_waits_for_the_gpu(op, shared_dims):
    tensors = operands(op, "cuda")
    step(op, tensors, shared_dims, None)
    torch.cuda._sleep(3 * 10**8)
    busy = torch.cuda.current_stream().record_event()
    step(op, tensors, shared_dims, None)
    assert not busy.query()
    torch.cuda.synchronize()


@calls
def test_runs_on_the_current_stream(op, shared_dims):
    tensors, key = operands(op, "cuda"), fastdrop.new_key("cuda")
    expected, late = step(op, tensors, shared_dims, key), torch.zeros_like(tensors["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would see zeros
        late.copy_(tensors["x"].detach())
        fresh = {name: tensor.detach().requires_grad_() for name, tensor in (tensors | {"x": late}).items()}
        actual = step(op, fresh, shared_dims, key)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected)


@calls
@pytest.mark.usefixtures("runner")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(op, shared_dims):
    check(op, operands(op, "cuda:1"), shared_dims=shared_dims)
    assert torch.cuda.current_device() == 0


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_cuda_graphs_draw_fresh_masks():
    function = torch.compile(lambda x: functional.dropout(x.abs()), mode="reduce-overhead", fullgraph=True)
    x, seen = torch.ones(4096, device="cuda", requires_grad=True), set()
    for _ in range(5):
        out = function(x).clone()
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
        seen.add(tuple(out.tolist()))
    assert len(seen) == 5
