"""A write to a lazily cloned tensor moves it. A CUDA graph would not follow, and nor would work on a side stream."""

import contextlib
import inspect

import pytest
import torch
from conftest import without_runtime
from oracle import storage_address

from fastdrop import functional

pytestmark = pytest.mark.torch_version


class Graphed(torch.autograd.Function):
    """The null GPU has no graphs. make_graphed_callables returns its static output through a class of this name."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def leaf():
    return torch.empty(64, 256, device="cuda", requires_grad=True)


SOURCES = {
    "leaf": leaf,
    "buffer": lambda: leaf().detach(),
    "view of a leaf": lambda: leaf().view(4, 16, 256),
    "graphed": lambda: Graphed.apply(leaf()),
    "view of graphed": lambda: Graphed.apply(leaf()).view(4, 16, 256),
}
calls = pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.dropout(x, activation="relu"),
        lambda x: functional.dropout_linear(x, leaf()[:16]),
        lambda x: functional.dropout_linear(x, leaf()[:16].half(), activation="relu", compute_dtype=torch.half),
    ],
    ids=["relu", "narrow", "cast"],
)


@pytest.fixture(params=[False, True], ids=["runtime", "in_python"], autouse=True)
def _runner(request, monkeypatch):
    if request.param:
        without_runtime(monkeypatch)


def moves(function, x):
    before, out = storage_address(x), function(x)
    x.detach().zero_()
    if out.requires_grad:
        out.sum().backward()
    return storage_address(x) != before


@calls
@pytest.mark.parametrize("source", SOURCES)
def test_what_a_graph_may_own_stays_put(function, source):
    assert not moves(function, SOURCES[source]())


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_an_activation_is_shared_only_on_the_default_stream(on_side_stream):
    def narrow(x):
        return functional.dropout_linear(x, leaf()[:16])

    assert moves(narrow, leaf().clone())  # so that there is a plan, and to show that this test can see a move
    with torch.cuda.stream(torch.cuda.Stream()) if on_side_stream else contextlib.nullcontext():
        assert moves(narrow, leaf().clone()) != on_side_stream


def test_torch_still_names_a_graphed_output_so():
    assert "class Graphed(torch.autograd.Function)" in inspect.getsource(torch.cuda.make_graphed_callables)
