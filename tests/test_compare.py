"""`compare` reports what ran, judges noise soundly, and leaves everything as it found it."""

import random
import weakref
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import fastdrop
from fastdrop import comparison
from fastdrop.comparison._listing import Call
from fastdrop.comparison._measuring import Meter, kept_bytes
from fastdrop.comparison._report import Ratio, Result, report

pytestmark = pytest.mark.usefixtures("disabled_afterwards", "short_turns")


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(comparison, "TURN_SECONDS", 0)


class Net(nn.Module):
    """Its `F.dropout` has a rate that no attribute holds, and it replaces one buffer at each step."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.25), weight_norm(nn.Linear(128, 32)))
        self.norm, self.unused = nn.BatchNorm1d(32), nn.Dropout(0.5)
        self.tail = nn.Linear(32, 32)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps = self.steps + 1
        return self.tail(F.dropout(self.norm(self.mlp(x)), 0.3, self.training))


def step(model):
    model(torch.randn(16, 32, device=next(model.parameters()).device)).square().mean().backward()


def compare(model, step=step):
    return fastdrop.compare(model, step, rounds=2)


def calls(found, name):
    return [(call.module, call.p, call.kernel.partition(": ")[2]) for call in found.results[name].calls]


@pytest.mark.torch_version
def test_it_lists_the_dropouts_that_ran(device):
    found = compare(Net().to(device))
    assert calls(found, "fastdrop") == [("mlp", 0.25, "GELU + dropout"), ("", 0.3, "dropout")]
    assert [call[:2] for call in calls(found, "stock")] == [("mlp.2", 0.25), ("", 0.3)]
    assert calls(found, "no dropout") == []
    assert "unused" not in found and f"torch {torch.__version__}" in found and repr(found) == str(found)


def test_each_variant_really_runs_as_named():
    seen = set()

    def watched(model):
        x = torch.ones(4096)
        out = F.dropout(x.requires_grad_(), 0.5)
        seen.add((type(model.mlp) is nn.Sequential, fastdrop.is_enabled(), model.mlp[2].p, bool(out.all())))
        step(model)

    fastdrop.enable()
    compare(fastdrop.convert(Net()), watched)
    assert seen == {(True, False, 0.25, False), (False, True, 0.25, False), (True, False, 0.0, True)}


def test_the_order_of_turns_is_balanced():
    turns = comparison._turns(6)
    assert {tuple(turns[i : i + 3]) for i in range(0, 18, 3)} == set(permutations(comparison.VARIANTS))


def state_of(model, optimizer, device):
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    tensors |= {f"{name} grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {
        "objects": {name: (id(tensor), tensor.data_ptr()) for name, tensor in tensors.items()},
        "values": {name: tensor.tolist() for name, tensor in tensors.items()},
        "modules": [(type(m), m.training, sorted(vars(m)), getattr(m, "p", None)) for m in model.modules()],
        "optimizer": repr(optimizer.state_dict()),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2:]),
        "the device's generator": device == "cuda" and torch.cuda.get_rng_state().tolist(),
        "enabled": fastdrop.is_enabled(),
    }


@pytest.mark.parametrize("fails_at", [None, 0, 9, 14, 20])
@pytest.mark.parametrize("converted", ["nothing", "part", "all"])
@pytest.mark.parametrize("has_trained", [False, True])
def test_it_leaves_everything_as_it_found_it(device, converted, has_trained, fails_at):
    model, count = Net().to(device), iter(range(1000))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=100)

    def train(model):
        step(model.train())
        optimizer.step()
        scheduler.step()
        random.random(), np.random.random()

    def failing(model):
        train(model)
        if next(count) == fails_at:
            raise KeyboardInterrupt

    if has_trained:
        train(model)
    if converted != "nothing":
        fastdrop.enable()
        fastdrop.convert(model if converted == "all" else model.mlp)
    model.norm.eval()
    before, schedule = state_of(model, optimizer, device), scheduler.state_dict()
    if fails_at is None:
        compare(model, failing)
    else:
        with pytest.raises(KeyboardInterrupt):
            compare(model, failing)
    assert state_of(model, optimizer, device) == before and scheduler.state_dict() == schedule
    assert not F.dropout(torch.ones(4096), 0.5).all()


class Cached(nn.Module):
    """As rotary embeddings do, it grows a table and notes its length."""

    def __init__(self):
        super().__init__()
        self.weight, self.length = nn.Parameter(torch.ones(32)), 1
        self.register_buffer("table", torch.zeros(1, 1), persistent=False)
        self.register_buffer("odd", torch.ones(4, dtype=torch.complex64)[::4].conj())

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table, self.made = len(x), torch.arange(len(x))[:, None], nn.Dropout()
        return x * self.weight + self.table


def test_what_a_first_call_sets_up_is_undone_as_a_whole():
    model, x = Cached(), torch.randn(16, 32)
    compare(model)
    assert model.length == len(model.table) == 1 and not [*model.children()]
    assert torch.equal(model(x), x + torch.arange(16)[:, None])


def test_an_optimizer_with_lists_is_put_back_and_a_new_one_is_let_go():
    model, x, made = nn.Linear(32, 1), torch.randn(64, 32), []
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    def train(model):
        optimizer.step(lambda: (model.zero_grad(), loss := model(x).square().mean(), loss.backward())[1])
        assert not any(earlier() for earlier in made)
        made.append(weakref.ref(new := torch.optim.SGD(model.parameters(), 0)))
        new.step()

    train(model)
    before = repr(optimizer.state_dict())
    compare(model, train)
    assert repr(optimizer.state_dict()) == before


def test_a_backward_that_is_pending_still_runs():
    model = nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.Linear(32, 1))
    loss = model(torch.randn(4, 32)).sum()
    expected = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    compare(model)
    assert torch.equal(torch.autograd.grad(loss, model[0].weight)[0], expected[0])


def test_an_error_names_the_variant():
    with pytest.raises(ZeroDivisionError, match="running the step as 'no dropout'"):
        compare(Net(), lambda model: 1 / model.mlp[2].p)


@pytest.mark.parametrize(
    ("arguments", "rounds", "error", "words"),
    [
        ((step, nn.Linear(1, 1)), None, TypeError, "model must be"),
        ((nn.Linear(1, 1), torch.ones(1)), None, TypeError, "step must be"),
        ((nn.Linear(1, 1), step), 1, ValueError, "rounds must be"),
        ((nn.LazyLinear(1), step), None, ValueError, "lazy parameters"),
    ],
)
def test_bad_arguments_are_named(arguments, rounds, error, words):
    with pytest.raises(error, match=words):
        fastdrop.compare(*arguments, rounds=rounds)


def test_it_says_what_would_mislead():
    assert "No dropout ran in this step.\nEval mode switches off dropout in 2 of" in compare(Net().eval())
    partly = Net()
    partly.mlp.eval()
    assert "in 1 of the modules, such as mlp.2: call train()" in compare(partly)
    own = compare(nn.Sequential(nn.Linear(32, 32), fastdrop.Dropout(0.1)))
    assert "so stock ran its kernels too, for 1 of" in own and calls(own, "no dropout") == []
    by_hand = compare(Net(), lambda model: model(torch.empty(16, 32).bernoulli_(0.9)).sum().backward())
    assert '"no dropout" still ran 1 of the dropouts, such as torch: bernoulli in (outside the model)' in by_hand


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_does_not_list_a_dropout_twice(use_reentrant):
    def checkpointed(model):
        checkpoint(model, torch.randn(16, 32, requires_grad=True), use_reentrant=use_reentrant).sum().backward()

    assert [call[1] for call in calls(compare(Net(), checkpointed), "fastdrop")] == [0.25, 0.3]


def test_attention_and_drop_paths():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 32, "embed_dim": 32, "num_heads": 2, "depth": 3}
    model = timm.create_model("vit_tiny_patch16_224", **sizes, drop_path_rate=0.5, attn_drop_rate=0.1)
    found = compare(model, lambda model: model(torch.randn(8, 3, 32, 32)).sum().backward())
    rows = [line.split(None, 2) for line in found.splitlines() if line.startswith("blocks")]
    assert rows == [
        ["blocks.*.attn", "3", "0.1          fastdrop C++: attention"],
        ["blocks.*", "4", "0.25 to 0.5  fastdrop C++: drop path, branch ran on 20 of 32 samples"],
    ]
    assert calls(found, "no dropout") == []


def test_other_libraries_dropouts_are_listed_at_their_own_rate_and_noise_is_not():
    layers = pytest.importorskip("timm.layers")

    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x) * torch.rand([])

    noisy = Noisy()
    noisy.dropout = noisy.layerdrop = 0.1
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1), layers.DropBlock2d(0.1, 3), nn.Flatten(2), noisy, layers.PatchDropout(0.5)
    )
    found = compare(model, lambda model: model(torch.randn(2, 1, 8, 8)).sum().backward())
    assert [call[:2] for call in calls(found, "fastdrop")] == [("1", 0.1), ("4", 0.5)] and not calls(
        found, "no dropout"
    )


def test_under_torch_func():
    def per_sample(model):
        torch.func.vmap(torch.func.grad(lambda x: model(x).sum()), randomness="different")(torch.randn(4, 32))

    found = compare(nn.Sequential(nn.Linear(32, 8), nn.Dropout(0.2)), per_sample)
    assert [call.p for call in found.results["fastdrop"].calls] == [0.2] and "unknown" in found


@pytest.mark.torch_version
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_keeps_its_dropout_afterwards(backend):
    model, dropped = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.25)), {}
    compiled = torch.compile(lambda x: F.dropout(model(x), 0.5), backend=backend, fullgraph=True)

    def compiled_step(model):
        out = compiled(torch.randn(64, 32))
        dropped.setdefault(model[1].p, set()).add(round((out == 0).float().mean().item() * 8))
        out.sum().backward()

    found = compare(model, compiled_step)
    assert "rounds, compiled" in found and [call[1] for call in calls(found, "fastdrop")] == [0.25, 0.5]
    compiled_step(model)
    assert dropped == {0.25: {5}, 0.0: {0}}


def test_kept_bytes_are_the_most_held_at_once():
    weight, x = nn.Parameter(torch.randn(8, 8)), torch.randn(100, 8, requires_grad=True)
    assert kept_bytes(lambda: [(x @ weight).sum().backward() for _ in range(3)], [weight]) == x.nbytes
    assert kept_bytes(lambda: [(x[1:] @ weight).exp() for _ in range(3)], [weight]) == x.nbytes + 3 * x[1:].nbytes


def printed(ours, memory=100, off=(0.5, 0.5, 0.5)):
    listed = [Call("drop", 0.1, "fastdrop C++: dropout")]
    results = {"stock": Result((1.0,) * 3, 100, []), "fastdrop": Result(ours, memory, listed)}
    return report(results | {"no dropout": Result(off, 80, [])}, Meter(nn.Linear(1, 1), []), False, [])


def test_verdicts():
    assert "is faster than stock: 0.80x" in printed((0.79, 0.8, 0.81))
    assert "SLOWER than stock: 1.20x" in printed((1.19, 1.2, 1.21))
    assert "and stock is within the noise" in printed((0.7, 0.9, 1.1))
    assert "and stock is within the noise" in printed((0.995, 0.995, 0.995))
    assert "MORE memory" in printed((1, 1, 1), memory=110) and "MORE" not in printed((1, 1, 1))
    assert "as fast with dropout as without" in printed((1, 1, 1), off=(0.99, 1, 1.01))
    assert "as fast" not in printed((1, 1, 1), off=(0.2, 0.5, 1.2)) and "noise is large" in printed((0.7, 0.9, 1.1))


@pytest.mark.parametrize("rounds", [2, 3, 6, 30])
def test_noise_alone_is_seldom_called_a_difference(rounds):
    draws = random.Random(rounds)

    def noisy():
        return Result(tuple(draws.lognormvariate(0, 0.2) for _ in range(rounds)), None, None)

    assert 0.92 < sum(Ratio.of(noisy(), noisy()).is_noise() for _ in range(1000)) / 1000 < 0.99
