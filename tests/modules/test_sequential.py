"""fastdrop.Sequential keeps the meaning of nn.Sequential."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_zoo import needs_torchscript
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastdrop
from fastdrop import functional
from fastdrop.dropouts import TWINS


def unfused(modules):
    """The same modules run one by one, with dropouts that draw the same keys."""
    return nn.Sequential(
        *[TWINS[type(m)](m.p, m.inplace).train(m.training) if type(m) in TWINS else m for m in modules]
    )


def step(model, x):
    """The output, what became of the input, and the gradients."""
    torch.manual_seed(1)
    leaf = x.clone().requires_grad_()
    x = leaf * 1
    out = model(x)
    return out, x, torch.autograd.grad(out.square().sum(), [leaf, *model.parameters()])


def assert_same(modules, x):
    torch.testing.assert_close(step(fastdrop.Sequential(*modules), x), step(unfused(modules), x))


@pytest.fixture
def calls(monkeypatch):
    """(function, activation) of each fused call."""
    seen = []

    def spy_on(name, original):
        def spy(*arguments, **options):
            seen.append((name, options.get("activation")))
            return original(*arguments, **options)

        monkeypatch.setattr(functional, name, spy)

    for name in functional.__all__:
        spy_on(name, getattr(functional, name))
    return seen


def hooked_linear():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, inputs, output: output * 2)
    return layer


MAKERS = {
    "linear": lambda: nn.Linear(4, 4),
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "relu": nn.ReLU,
    "relu_": lambda: nn.ReLU(inplace=True),
    "gelu": nn.GELU,
    "tanh_gelu": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "silu_": lambda: nn.SiLU(inplace=True),
    "drop": lambda: nn.Dropout(0.3),
    "drop_": lambda: nn.Dropout(0.3, inplace=True),
    "drop2d": lambda: nn.Dropout2d(0.3),
    "off": lambda: nn.Dropout(0.3).eval(),
    "identity": nn.Identity,
    "hooked": hooked_linear,
    "norm": lambda: nn.BatchNorm2d(4),
    "pool": lambda: nn.MaxPool2d(3, 1, 1),
    "tanh": nn.Tanh,
    "nested": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)),
    "empty": nn.Sequential,
}


def build(names):
    return [MAKERS[name]().double() for name in names]


def sample():
    return torch.randn(3, 4, 4, 4, dtype=torch.float64)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("linear gelu drop linear", [("dropout_linear", "gelu")]),
        ("linear relu_ drop_ linear", [("dropout_linear", "relu")]),
        ("drop linear tanh_gelu drop", [("dropout_linear", None), ("dropout", "gelu_tanh")]),
        ("linear silu drop", [("linear_dropout", "silu")]),
        ("conv drop2d identity drop2d conv", [("conv_dropout", None), ("dropout_conv", None)]),
        ("relu_ drop conv", [("dropout_conv", None)]),
        ("drop_ linear", [("dropout", None)]),
        ("linear relu off linear", []),
        ("linear silu drop hooked", [("linear_dropout", "silu")]),
        ("hooked relu_ drop linear", [("dropout_linear", None)]),
        ("linear drop_ linear", [("dropout_linear", None)]),
        ("conv norm relu_ drop conv", [("dropout_conv", "relu")]),
        ("norm silu_ drop2d", [("dropout", "silu")]),
        ("pool identity relu_ drop_ linear", [("dropout_linear", "relu")]),
        ("nested relu_ drop conv", [("dropout_conv", "relu")]),
        ("conv relu_ drop", [("conv_dropout", "relu")]),
        ("identity relu_ drop conv", [("dropout_conv", None)]),
        ("empty relu_ drop conv", [("dropout_conv", None)]),
        ("off relu_ drop conv", [("dropout_conv", None)]),
        ("norm tanh relu_ drop conv", [("dropout_conv", None)]),
    ],
)
def test_what_fuses(calls, names, expected):
    fastdrop.Sequential(*build(names.split()))(sample())
    assert calls == expected


@settings(max_examples=300)
@given(st.lists(st.sampled_from(list(MAKERS)), min_size=1, max_size=7))
def test_any_stack_of_modules(names):
    torch.manual_seed(0)
    modules, x = build(names), sample()
    try:
        expected = step(unfused(modules), x)
    except RuntimeError as error:
        assert "inplace operation" in str(error)  # stock torch refuses this stack too
    else:
        torch.testing.assert_close(step(fastdrop.Sequential(*modules), x), expected)


def test_modules_keys_flags_and_generator_are_untouched():
    modules = build(["linear", "relu", "off", "linear"])
    modules[3].weight = modules[0].weight
    before = torch.get_rng_state()
    model = fastdrop.Sequential(*modules)
    assert torch.equal(torch.get_rng_state(), before)
    assert list(model) == modules and not model[2].training and model[3].weight is model[0].weight
    assert list(model.state_dict()) == list(nn.Sequential(*modules).state_dict())


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def bind_forward(module):
    module.forward = lambda x: type(module).forward(module, x) * 2


CHANGES = {
    "hook": lambda m: m.register_forward_hook(lambda module, inputs, output: output * 2),
    "pre_hook": lambda m: m.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2),
    "backward_hook": lambda m: m.register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,)),
    "backward_pre_hook": lambda m: m.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,)),
    "compiled": lambda m: m.compile(backend="eager"),
    "bound_forward": bind_forward,
    "subclass": lambda m: setattr(m, "__class__", Doubled),
    "parametrized": parametrizations.weight_norm,
    "pruned": lambda m: prune.l1_unstructured(m, "weight", 0.5),
}


@pytest.mark.torch_version
@pytest.mark.parametrize("change", CHANGES)
def test_changed_layer_runs_its_own_code(calls, change):
    model, x = fastdrop.Sequential(*build(["gelu", "drop", "linear"])), sample()
    model(x)
    CHANGES[change](model[2])
    model(x)
    assert calls == [("dropout_linear", "gelu"), ("dropout", "gelu")]
    assert_same(list(model), x)


@pytest.mark.filterwarnings("ignore")
def test_quantised_layer_runs_its_own_code(calls):
    model = fastdrop.Sequential(nn.Dropout(), nn.Linear(4, 4))
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)
    model.train()(torch.randn(3, 4))
    assert calls == [("dropout", None)]


@pytest.mark.torch_version
@pytest.mark.parametrize("index", [0, 1, 2, None])
def test_hooks_see_every_child(index):
    model, seen = fastdrop.Sequential(*build(["gelu", "drop", "linear"])), []
    register = nn.modules.module.register_module_forward_hook if index is None else model[index].register_forward_hook
    with register(lambda module, inputs, output: seen.append(module)):
        model(sample())
    assert seen == ([*model, model] if index is None else [model[index]])


def test_p_and_training_are_read_at_each_call():
    model, x = fastdrop.Sequential(*build(["linear", "relu", "drop", "linear"])), sample()
    plain = nn.Sequential(model[0], model[1], model[3])(x)
    assert torch.equal(model.eval()(x), plain)
    model[2].train()
    assert not torch.equal(model(x), plain)
    model[2].p = 0
    assert torch.equal(model(x), plain)


def test_dropout_used_twice_slices_and_copies():
    drop, first, second = build(["drop", "linear", "linear"])
    model, x = fastdrop.Sequential(drop, first, drop, second), sample()
    assert_same(list(model), x)
    assert type(model[1:3]) is fastdrop.Sequential
    torch.testing.assert_close(step(model[1:3], x), step(unfused([first, drop]), x))
    torch.testing.assert_close(step(copy.deepcopy(model), x), step(model, x))


@pytest.mark.parametrize("make", [fastdrop.Sequential, lambda *steps: fastdrop.convert(nn.Sequential(*steps))])
@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=[needs_torchscript, pytest.mark.torch_version])])
def test_eval_mode_with_a_frozen_child_and_a_dropout_that_trains(make, frozen, calls):
    model, x = make(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    if frozen:
        model[0] = torch.jit.freeze(torch.jit.script(model[0]))
    assert torch.equal(model(x), nn.Sequential.forward(model, x)) and not calls
    model[1].train()
    model(x)
    assert calls == [("dropout_linear", None)]
