"""A converted dropout keeps torch's class, so tools that look for it and copies of it work as before."""

import copy
import pickle
from functools import partial

import pytest
import torch
from model_zoo import (
    Case,
    P,
    assert_converts,
    build,
    details,
    needs_torchscript,
    record_calls,
    statuses,
    step,
    with_fastdrop_masks,
)
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import fastdrop
from fastdrop.dropouts import TWINS

calls = pytest.fixture(record_calls, name="calls")
pytestmark = pytest.mark.torch_version


class Net(nn.Module):
    """One dropout that fuses, and one that no rule knows of."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Dropout(P), nn.Linear(12, 8))
        self.drop, self.head = nn.Dropout(P), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.drop(self.body(x)))


def twins():
    stock = Net()
    return stock, fastdrop.convert(copy.deepcopy(stock)), torch.randn(16, 6)


def dropouts(model):
    return [module for module in model.modules() if type(module) is nn.Dropout]


@pytest.mark.parametrize("cls", TWINS)
def test_each_dropout_keeps_its_class_and_takes_fastdrops_mask(cls):
    module = cls(P)
    before, rank = dict(vars(module)), {nn.Dropout1d: 3, nn.Dropout3d: 5}.get(cls, 4)
    assert_converts(Case(module, {"input": torch.randn((4,) * rank, dtype=torch.float64, requires_grad=True)}))
    assert type(module) is cls
    assert vars(fastdrop.revert(module)) == before


def test_monte_carlo_snippet(calls):
    _, model, x = twins()
    model.eval()
    for module in dropouts(model):
        module.train()
    assert not torch.equal(model(x), model(x))
    assert calls == ["dropout_linear", "dropout"] * 2


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("convert_first", [True, False])
def test_patched_forward_takes_effect(convert_first, training, monkeypatch):
    stock, model, x = twins()
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, input: input * 3)
    model = model if convert_first else fastdrop.convert(copy.deepcopy(stock))
    assert torch.equal(model.train(training)(x), stock(x))
    assert set(statuses(model).values()) == {"stock"} and details(model)["drop"] == "it has a patched forward"


def test_class_or_forward_of_its_own_takes_effect():
    class Tripled(nn.Dropout):
        def forward(self, input):
            return input * 3

    stock, model, x = twins()
    for net in (stock, model):
        net.drop.__class__, net.body[2].forward = Tripled, lambda input: input * 5
    assert torch.equal(model(x), stock(x))
    assert torch.equal(fastdrop.convert(model)(x), stock(x))
    assert torch.equal(fastdrop.revert(model)(x), stock(x))


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "replica": lambda module: module._replicate_for_data_parallel(),
}


@pytest.mark.parametrize("how", COPIES)
def test_copy_obeys_its_own_settings(how, calls):
    original, x = fastdrop.convert(nn.Dropout(1.0)), torch.randn(50)
    first = COPIES[how](original)
    second = COPIES[how](first)
    assert type(second) is nn.Dropout and not second(x).any() and calls == ["dropout"]
    first.eval()
    second.p = 0
    assert torch.equal(first(x), x) and torch.equal(second(x), x) and not original(x).any()
    assert "forward" not in vars(fastdrop.revert(second)) and "forward" in vars(original)


@pytest.mark.parametrize("convert_first", [True, False])
def test_accelerate_hook_on_a_dropout(convert_first, calls):
    hooks = pytest.importorskip("accelerate.hooks")
    module, x = nn.Dropout(1.0), torch.randn(50)
    hooks.add_hook_to_module(fastdrop.convert(module) if convert_first else module, hooks.ModelHook())
    clone = copy.deepcopy(fastdrop.convert(module)).eval()
    assert torch.equal(clone(x), x) and not module(x).any() and calls == ["dropout"]
    assert not fastdrop.revert(module)(x).any() and calls == ["dropout"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("make", [Net, partial(nn.Dropout, P)], ids=["net", "dropout"])
def test_compiled_copies_obey_their_own_settings(make, fresh_compiler):
    model, x = fastdrop.convert(make()), torch.randn(16, 6)
    other, resting = copy.deepcopy(model), copy.deepcopy(model).eval()
    for module in dropouts(other):
        module.p = 0.75
    for net in (model, other, resting):
        torch.manual_seed(1)
        actual = torch.compile(net, backend="eager", fullgraph=True)(x)
        torch.manual_seed(1)
        torch.testing.assert_close(actual, net(x))


def quantised_eagerly(model, x):
    model = quantization.QuantWrapper(model)
    model.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    return quantization.prepare_qat(model), quantization.convert


def quantised_by_fx(model, x):
    mapping = quantization.get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
    return quantize_fx.prepare_qat_fx(model, mapping, (x,)), quantize_fx.convert_fx


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prepare", [quantised_eagerly, quantised_by_fx])
def test_quantisation_aware_training(prepare):
    def outcome(model):
        prepared, finish = prepare(model, x)
        prepared.eval()(x)  # the observers see the same values on both sides
        quantised = finish(copy.deepcopy(prepared))
        prepared.train()(x).sum().backward()
        assert not torch.equal(prepared(x), prepared(x))
        return quantised(x), [type(module).__name__ for module in quantised.modules()]

    stock, model, x = twins()
    (expected, stock_names), (actual, names) = outcome(stock), outcome(model)
    assert torch.equal(actual, expected) and names == stock_names


def test_captum_lrp():
    lrp = pytest.importorskip("captum.attr").LRP
    stock, model, x = twins()
    expected, actual = (lrp(net.eval()).attribute(x.requires_grad_(), target=0) for net in (stock, model))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("how", ["converted", "deepcopy", "pickle"])
def test_fx_gives_the_stock_graph(how, calls):
    stock = nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8, P), Net())
    model = COPIES.get(how, lambda model: model)(fastdrop.convert(copy.deepcopy(stock)))
    traced, x = torch.fx.symbolic_trace(model), torch.randn(4, 2, 6)
    assert traced.code == torch.fx.symbolic_trace(stock).code
    torch.testing.assert_close(step(Case(traced, {"input": x})), step(with_fastdrop_masks(Case(stock, {"input": x}))))
    assert calls.count("dropout_add_layer_norm") == 2
    assert torch.equal(traced.eval()(x), stock.eval()(x))


def test_fx_does_not_run_a_chain_on_a_constant():
    class Constant(Net):
        def forward(self, x):
            return x + self.body(torch.ones(16, 6))

    traced, x = torch.fx.symbolic_trace(fastdrop.convert(Constant())), torch.zeros(8)
    assert not torch.equal(traced(x), traced(x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", [Net, nn.Dropout, lambda: build("encoder").model], ids=["net", "dropout", "layer"])
def test_jit_script_names_revert(make):
    model = fastdrop.convert(make())
    with pytest.raises(RuntimeError, match=r"fastdrop\.revert"):
        torch.jit.script(model)
    torch.jit.script(fastdrop.revert(model))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_jit_trace_in_eval():
    stock, model, x = twins()
    assert torch.equal(torch.jit.trace(model.eval(), x)(x), stock.eval()(x))


def test_export_in_eval():
    stock, model, x = twins()
    assert torch.equal(torch.export.export(model.eval(), (x,)).module()(x), stock.eval()(x))
