"""A converted model is the stock model, given the same masks."""

import functools
import inspect

import pytest
import torch
from model_zoo import (
    CASES,
    COUNTED,
    Case,
    P,
    assert_converts,
    build,
    details,
    record_calls,
    step,
    with_fastdrop_masks,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fastdrop
from benchmarks.measure import kept_bytes
from benchmarks.models import MODELS
from fastdrop.conversion import chain
from fastdrop.conversion.classes import is_converted_dropout

calls = pytest.fixture(record_calls, name="calls")


def classes(model):
    return [type(module) for module in model.modules()]


TORCHS = ("sequential", "encoder", "encoder_pre_norm", "decoder", "decoder_pre_norm")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.torch_version] * (name in TORCHS)) for name in CASES]
)
def test_training_equals_stock_with_the_same_masks(name, device, calls):
    assert_converts(build(name, device, torch.float64))
    assert tuple(map(calls.count, COUNTED)) == CASES[name][1]


@pytest.mark.parametrize("grad", [True, False])  # without it, TransformerEncoderLayer takes its fast path
@pytest.mark.parametrize("name", CASES)
def test_eval_is_bit_equal(name, grad, device):
    case = build(name, device)
    case.model.eval()
    with torch.set_grad_enabled(grad):
        expected = case()
        fastdrop.convert(case.model)
        assert torch.equal(case(), expected)


@pytest.mark.torch_version
def test_encoder_keeps_its_fast_path(monkeypatch):
    case, seen, original = build("encoder"), [], torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *a: seen.append(1) or original(*a))
    fastdrop.convert(case.model).eval()
    with torch.no_grad():
        case()
    assert seen == [1]


@pytest.mark.parametrize("name", CASES)
def test_only_classes_change_and_revert_restores_them(name):
    def state():
        modules = [(key, id(m), type(m).__name__, m.training) for key, m in model.named_modules()]
        parameters = [(key, id(p)) for key, p in model.named_parameters(remove_duplicate=False)]
        return modules, parameters, list(model.state_dict()), repr(model), torch.get_rng_state().tolist()

    model = build(name).model
    list(model.modules())[-1].eval()
    before, stock = state(), classes(model)
    assert fastdrop.convert(model) is model
    once = classes(model)
    assert once != stock and all(map(issubclass, once, stock))
    fastdrop.explain(model)
    assert state() == before
    assert classes(fastdrop.convert(model)) == once
    assert fastdrop.revert(model) is model
    assert classes(model) == stock and state() == before


def test_signature_survives():
    layer = build("encoder").model
    before = inspect.signature(layer.forward)
    assert inspect.signature(fastdrop.convert(layer).forward) == before


def test_revert_leaves_modules_that_were_written_with_fastdrop():
    model = fastdrop.Sequential(fastdrop.Dropout(shared_dims=[0]), fastdrop.DropoutLinear(2, 2), nn.Dropout())
    before = classes(model)
    assert classes(fastdrop.revert(fastdrop.convert(model))) == before


@pytest.mark.parametrize("name", ["sequential", "encoder", "bert", "t5", "llama_lora"])
def test_p_and_training_are_read_at_each_call(name):
    def only_dropouts_train(model):
        model.eval()
        for module in model.modules():
            if "Dropout" in type(module).__name__:
                module.train()

    assert_converts(build(name, dtype=torch.float64), only_dropouts_train)
    stock = build(name)
    case = stock.copy()
    fastdrop.convert(case.model)
    for module in (*stock.model.modules(), *case.model.modules()):
        if "Dropout" in type(module).__name__:
            module.p = 0
    torch.testing.assert_close(step(case), step(stock), rtol=0, atol=0)


class Doubled(nn.Linear):
    def forward(self, input):
        return super().forward(input) * 2


def double_output(module):
    module.register_forward_hook(lambda module, inputs, output: output * 2)


CHANGES = {
    "hooked_linear": lambda m: double_output(m.linear2),
    "hooked_dropout": lambda m: [double_output(d) for d in (m.dropout, m.dropout2)],
    "hooked_norm": lambda m: double_output(m.norm1),
    "hooked_layer": double_output,
    "subclass": lambda m: setattr(m.linear2, "__class__", Doubled),
    "parametrized": lambda m: parametrizations.weight_norm(m.linear2),
    "pruned": lambda m: prune.l1_unstructured(m.linear2, "weight", 0.5),
    "other_norm": lambda m: setattr(m, "norm2", nn.RMSNorm(16, dtype=torch.float64)),
    "other_activation": lambda m: setattr(m, "activation", torch.sin),
    "norm_first": lambda m: setattr(m, "norm_first", True),
    "method_on_instance": lambda m: setattr(m, "_ff_block", lambda x: m.dropout2(x) * 2),
    "dropout_used_twice": lambda m: setattr(m, "dropout2", m.dropout1),
    "in_place": lambda m: setattr(m.dropout2, "inplace", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_after_conversion_takes_effect(change):
    assert_converts(build("encoder", dtype=torch.float64), CHANGES[change])


@pytest.mark.parametrize("change", ["hooked_linear", "hooked_dropout", "hooked_norm", "subclass", "parametrized"])
def test_change_before_conversion_takes_effect(change):
    case = build("encoder", dtype=torch.float64)
    CHANGES[change](case.model)
    assert_converts(case)


def test_subclass_of_a_known_class_runs_its_own_code():
    class Layer(nn.TransformerEncoderLayer):
        pass

    layer = fastdrop.convert(Layer(8, 2, 8))
    assert type(layer) is Layer and is_converted_dropout(layer.dropout)
    assert details(layer)["dropout"] == "Layer has no rule"


def test_sequential_subclasses_slices_and_reuse():
    class Backwards(nn.Sequential):
        def __iter__(self):
            return reversed(self._modules.values())

    drop = nn.Dropout(P)
    model = nn.Sequential(drop, nn.Linear(4, 4), drop, Backwards(nn.Linear(4, 4), nn.Dropout(P)), nn.Sequential())
    case = Case(model, {"input": torch.randn(3, 4)}).to("cpu", torch.float64)
    stock = with_fastdrop_masks(case)
    assert_converts(case)
    assert type(model[3]) is Backwards and type(model[4]) is nn.Sequential
    torch.testing.assert_close(step(case._replace(model=model[1:3])), step(stock._replace(model=stock.model[1:3])))
    assert type(fastdrop.revert(model[1:3])) is nn.Sequential


def test_residual_that_broadcasts():
    output = build("bert").model.encoder.layer[0].attention.output
    inputs = {"hidden_states": torch.randn(3, 5, 16), "input_tensor": torch.randn(5, 16)}
    assert_converts(Case(output, inputs).to("cpu", torch.float64))
    with pytest.raises(TypeError, match="NoneType"):
        output(inputs["hidden_states"].double(), None)


def test_t5_output_layer_in_a_wider_dtype(calls):
    case = build("t5")
    dense = case.model.encoder.block[0].layer[1].DenseReluDense
    dense.wo.double()
    case = Case(dense, {"hidden_states": torch.randn(3, 16)})
    expected = step(with_fastdrop_masks(case))
    fastdrop.convert(dense)
    actual = step(case)
    assert calls == ["dropout_linear"] and actual["out"].dtype == torch.float64
    torch.testing.assert_close(actual, expected, rtol=1.3e-6, atol=1e-5)  # float32's, in which both drop
    dense.dropout.eval()
    assert torch.equal(case(), fastdrop.revert(case.copy().model)(**case.inputs))


class Scaled(nn.Module):
    def forward(self, weight):
        return weight * 2


@pytest.mark.torch_version
@pytest.mark.parametrize("convert_first", [True, False])
def test_parametrized_module_keeps_its_parametrization(convert_first):
    case = build("encoder", dtype=torch.float64)
    layer, stock = case.model, with_fastdrop_masks(case)
    layer.gain = nn.Parameter(torch.ones(2))
    if convert_first:
        fastdrop.convert(layer)
    parametrize.register_parametrization(layer, "gain", Scaled())
    fastdrop.convert(layer)
    torch.testing.assert_close(step(case), step(stock))
    assert type(layer).forward is not nn.TransformerEncoderLayer.forward
    fastdrop.revert(layer)
    assert type(layer).__bases__ == (nn.TransformerEncoderLayer,) and layer.gain.tolist() == [2, 2]
    parametrize.remove_parametrizations(layer, "gain")
    assert type(layer) is nn.TransformerEncoderLayer


@pytest.mark.parametrize("name", MODELS)
def test_converted_model_keeps_what_stock_keeps_without_dropout(name):
    if name != "encoder_layer":
        pytest.importorskip("peft")
    model, inputs, loss = MODELS[name](0.1)
    batch = {key: value[:1] for key, value in inputs("cpu", torch.float32).items()}

    def kept():
        return kept_bytes(lambda: loss(model, batch), model.parameters())

    with_dropout = kept()
    fastdrop.convert(model)
    converted = kept()
    for module in fastdrop.revert(model).modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    if name == "llama_lora":  # frozen embeddings give the first q, k and v an input that cannot be shared lazily
        assert converted - 2 * 4 * batch["input_ids"].numel() * model.config.hidden_size <= kept() < with_dropout
    else:
        assert converted <= 1.05 * kept() < with_dropout


@pytest.mark.parametrize("function", [fastdrop.convert, fastdrop.revert, fastdrop.explain])
def test_model_must_be_a_module(function):
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, not OrderedDict"):
        function(nn.Linear(2, 2).state_dict())


def test_forward_that_was_wrapped_survives_revert(calls):
    case = build("encoder")
    stock = case.copy()
    fastdrop.convert(case.model)
    case.model.forward = torch.enable_grad()(case.model.forward)  # as accelerate wraps it in autocast
    fastdrop.revert(case.model)
    torch.testing.assert_close(step(case), step(stock), rtol=0, atol=0)
    assert not calls


@pytest.mark.parametrize(
    ("name", "cls", "method"),
    [
        ("sequential", nn.Sequential, "forward"),
        ("sequential", nn.Linear, "forward"),
        ("sequential", nn.ReLU, "forward"),
        ("encoder", nn.LayerNorm, "forward"),
        ("squeezenet", nn.Conv2d, "_conv_forward"),
    ],
)
@pytest.mark.parametrize("convert_first", [True, False])
def test_torch_class_that_is_patched_runs_the_patch(name, cls, method, convert_first, monkeypatch):
    case, original = build(name, dtype=torch.float64), getattr(cls, method)
    stock = with_fastdrop_masks(case)
    if convert_first:
        fastdrop.convert(case.model)
    monkeypatch.setattr(cls, method, functools.wraps(original)(lambda *a, **k: original(*a, **k) * 2))
    if not convert_first:
        fastdrop.convert(case.model)
    torch.testing.assert_close(step(case), step(stock))


def test_convolution_with_its_own_conv_forward():
    def double(model):
        model[1]._conv_forward = lambda *args: nn.Conv2d._conv_forward(model[1], *args) * 2

    assert_converts(build("squeezenet", dtype=torch.float64), double)

    class Standardised(fastdrop.DropoutConv1d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, weight - weight.mean(), bias)

    layer = Standardised(2, 2, 1, bias=False)
    nn.init.ones_(layer.weight)
    assert not layer(torch.randn(2, 50)).any()
    assert details(layer) == {"dropout": "Standardised has a _conv_forward of its own"}


def test_class_that_registers_its_subclasses():
    registry = {}

    class Registered(nn.Sequential):
        def __init_subclass__(cls, *, name):
            registry[name] = cls

    class Head(Registered, name="head"):
        pass

    model = fastdrop.convert(Head(nn.Dropout(P), nn.Linear(2, 2)))
    assert type(model) is not Head and registry == {"head": Head}
    assert type(fastdrop.revert(model)) is Head


@pytest.mark.torch_version
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("cls", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
def test_strides_are_stocks(cls, norm_first, batch_first, transposed, batch):
    layer = cls(8, 2, 8, P, norm_first=norm_first, batch_first=batch_first)
    x = torch.randn(5, batch, 8).transpose(0, 1) if transposed else torch.randn(batch, 5, 8)
    inputs = (x,) if cls is nn.TransformerEncoderLayer else (x, x)
    assert layer(*inputs).stride() == fastdrop.convert(layer)(*inputs).stride()


@pytest.mark.parametrize("layer", [nn.Identity(), nn.Linear(4, 4)], ids=["alone", "linear"])
@pytest.mark.parametrize("residual_order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=str)
def test_chain_has_the_strides_of_residual_plus_result(order, residual_order, layer):
    x, residual = torch.randn(4, 4, 4).permute(order), torch.randn(4, 4, 4).permute(residual_order)
    torch.manual_seed(1)
    expected = residual + fastdrop.Dropout(P)(layer(x))
    torch.manual_seed(1)
    actual = chain(x, layer, nn.Dropout(P), residual=residual)
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_forward_that_was_wrapped_before_conversion(calls):
    case = build("sequential")
    case.model.forward = torch.no_grad()(case.model.forward)
    fastdrop.convert(case.model)
    assert not case().requires_grad and calls == ["dropout_linear", "dropout"]
