"""On a GPU, whatever else uses an op's input, its gradient or the generator gets what it would from stock torch."""

from functools import partial

import lora_oracle
import oracle
import pytest
import torch
from conftest import GPU, without_runtime
from lora_oracle import BF16, F16, F32
from torch import nn

import fastdrop
from fastdrop import functional
from fastdrop.runtime import plans

pytestmark = GPU
P = 0.3  # the oracles' default
LONG = 10**8  # cycles, which outlast the host's work for a step


@pytest.fixture(params=["runtime", "in_python"], autouse=True)
def _runner(request, monkeypatch):
    if request.param == "in_python":
        without_runtime(monkeypatch)


def read_on_a_side_stream(h):
    """As an asynchronous collective does, while the current stream is busy."""
    expected, side = h.detach().clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    torch.cuda._sleep(LONG)
    h.data_ptr()
    with torch.cuda.stream(side):
        seen = h.detach().clone()
    torch.cuda.synchronize()
    assert torch.equal(seen, expected)


def free(h):
    h.untyped_storage().resize_(0)
    torch.full(h.shape, torch.nan, dtype=h.dtype, device=h.device)  # it gets the freed memory


def free_and_refill(h):
    """As offloading does, but with other values."""
    free(h)
    h.untyped_storage().resize_(h.nbytes)
    h.data.fill_(torch.nan)


uses = pytest.mark.parametrize("use", [read_on_a_side_stream, free, free_and_refill])


def followed_by(use, layer):
    def function(x, **others):
        h = x.clone()
        out = layer(h, **others)
        use(h)
        return out

    return function


@uses
@pytest.mark.parametrize(("dtype", "outputs", "rows"), [(F32, 10, 512), (BF16, 10, 512), (BF16, 16, 8192)], ids=str)
def test_the_input_of_a_converted_linear_stays_the_callers(use, dtype, outputs, rows):
    linear = nn.Linear(2048, outputs, device="cuda", dtype=dtype)
    model = fastdrop.convert(nn.Sequential(nn.Dropout(P), linear))
    x = torch.randn(rows, 2048, device="cuda", dtype=dtype, requires_grad=True)
    state = torch.cuda.get_rng_state()

    def layer(h, **_):
        torch.cuda.set_rng_state(state)  # from which the oracle has drawn its key
        return model(h)

    oracle.check("dropout_linear", {"x": x, **dict(linear.named_parameters())}, wrap=lambda _: followed_by(use, layer))


@uses
@pytest.mark.parametrize("adapter", [F32, BF16], ids=str)
def test_the_input_of_lora_stays_the_callers(use, adapter):
    tensors = lora_oracle.operands("cuda", BF16, adapter, 16, "weight", (512, 2048), 256)
    lora_oracle.check(tensors, function=followed_by(use, lora_oracle.ours))


@pytest.mark.parametrize(("changed_after", "copies"), [(None, 1), ("q", 2), ("k", 2), ("v", 1)])
@pytest.mark.parametrize("adapter", [F32, BF16], ids=str)
def test_q_k_and_v_share_a_copy_while_their_input_is_unchanged(changed_after, copies, adapter):
    keys, tensors = {name: fastdrop.new_key("cuda") for name in "qkv"}, {}
    for name in keys:
        layer = lora_oracle.operands("cuda", BF16, adapter, 16, "weight", (512, 2048), 256)
        tensors |= {"x": layer.pop("x")} | {f"{name}_{part}": tensor for part, tensor in layer.items()}

    def project(layer, x, **parameters):
        h, outs = x.clone(), []
        for name, key in keys.items():
            outs.append(layer(h, key=key, **{part: parameters[f"{name}_{part}"] for part in ("down", "up", "weight")}))
            if name == changed_after:
                h.neg_()
        return torch.cat(outs, 1)

    ours = partial(project, lora_oracle.ours)
    stock = partial(project, lambda h, key, **parts: lora_oracle.stock(oracle.Masked(P, key), h, **parts))
    kept = oracle.kept_for_backward(partial(ours, **tensors))
    assert [tensor.shape for tensor in kept].count(tensors["x"].shape) == copies
    found, grad = oracle.results(ours, tensors)
    rounded, exact = (oracle.results(stock, each, grad)[0] for each in (tensors, oracle.widen(tensors)))
    for name, wanted in exact.items():
        oracle.assert_as_exact(found[name], wanted, oracle.error_of(rounded[name], wanted), name)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_backward_leaves_a_gradient_that_a_side_stream_still_reads(activation):
    x = torch.full((512, 1024), 8.0, device="cuda", requires_grad=True)  # where each activation is the identity
    z, w = torch.ones(512, 64, device="cuda"), torch.ones(64, 1024, device="cuda", requires_grad=True)
    main, side, steps = torch.cuda.current_stream(), torch.cuda.Stream(), []
    for _ in range(5):
        x.grad = w.grad = None
        a = functional.dropout(x * 2, 0.5, activation=activation)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            b = z @ w
            main.wait_stream(side)
            torch.cuda._sleep(LONG)  # so that it reads the gradient late
        ((a + b) * 3).sum().backward()
        torch.cuda.synchronize()
        steps.append((a.detach(), x.grad, w.grad))
    for a, grad_x, grad_w in steps:
        assert torch.equal(grad_w, torch.full_like(w, 3 * len(z)))
        torch.testing.assert_close(grad_x, 3 * a / x.detach())


def test_an_lstm_beside_it_draws_the_masks_that_it_does_beside_stock():
    """cuDNN has a generator of its own, which torch seeds again whenever its own is set."""
    lstm, x = nn.LSTM(16, 16, 2, dropout=0.3, device="cuda"), torch.randn(8, 4, 16, device="cuda")

    def outputs(dropout):
        torch.manual_seed(1)
        return [(lstm(x)[0].detach(), dropout(x))[0] for _ in range(4)]

    expected = outputs(nn.Dropout())
    torch.testing.assert_close(outputs(fastdrop.Dropout()), expected, rtol=0, atol=0)
    assert not torch.equal(expected[-1], expected[-2])


@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (2**64 - 1, 2**34 - 4)])
def test_a_call_draws_new_keys_key_among_torchs_own_draws(seed, offset):
    x, generator = torch.ones(4096, device="cuda"), torch.cuda.default_generators[torch.cuda.current_device()]

    def draws(key):
        generator.manual_seed(seed).set_offset(offset)
        return [(functional.dropout(x, key=key()), torch.rand_like(x)) for _ in range(3)], generator.get_offset()

    torch.testing.assert_close(draws(lambda: None), draws(partial(fastdrop.new_key, "cuda")), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize("op", [*oracle.EVERY_OP, "dropout_lora"])
def test_one_plan_serves_many_rates(op, backend):
    if op == "dropout_lora":
        check = partial(lora_oracle.check, lora_oracle.operands("cuda", F16, F32), fused=backend == "triton" or None)
    else:
        check = partial(oracle.check, op, oracle.operands(op, "cuda", F16))
    with fastdrop.use_backend(backend):
        for first, *others in [(0.01, 1e-9, 0.099), (0.3, 0.33, 0.399), (0.9, 0.93, 1.0)]:
            check(p=first)
            planned = len(plans._plans)
            for p in others:
                check(p=p)
            assert len(plans._plans) == planned
