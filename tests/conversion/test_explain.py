"""What `explain` prints."""

import gc
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from model_zoo import P, build, details, lora, statuses
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrizations

import fastdrop
from fastdrop.conversion import _convert, _table, add_rule, chain


def encoder(layers):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, P, batch_first=True), layers)


def test_summary_comes_first_and_repeated_layers_fold():
    model = fastdrop.convert(encoder(12))
    model.layers[11].dropout2.p = 0
    explanation = fastdrop.explain(model)
    assert len(explanation.sites) == 48
    assert explanation.summary == explanation.splitlines()[0]
    assert explanation.splitlines()[:8] == [
        "48 dropouts: 35 fused, 12 stock, 1 off.",
        "",
        "dropout                     uses  p     status  detail",
        "layers.{0-11}.self_attn     12    0.25  stock   attention dropout inside MultiheadAttention; needs enable()",
        "layers.{0-11}.dropout       12    0.25  fused   with relu, Linear",
        "layers.{0-11}.dropout{1-2}  23    0.25  fused   with add, LayerNorm",
        "layers.11.dropout2          1     0     off     p is 0",
        "",
    ]


def stack(blocks):
    return nn.Sequential(*[step for _ in range(blocks) for step in (nn.Dropout(P), nn.Linear(1, 1))])


@pytest.mark.parametrize(("blocks", "name"), [(1, "0"), (3, "{0,2,4}"), (9, "{0,2,...,16}")])
def test_numbers_with_gaps_fold(blocks, name):
    assert fastdrop.explain(fastdrop.convert(stack(blocks))).splitlines()[3].split()[:2] == [name, str(blocks)]


@pytest.mark.parametrize(
    ("rates", "rows"),
    [
        ((0.1, 0.2, 0.4), [["{0,2,4}", "3", "0.1-0.4"]]),
        ((0.1, 0.1, 0.4), [["{0,2}", "2", "0.1"], ["4", "1", "0.4"]]),
    ],
)
def test_a_schedule_of_rates_folds(rates, rows):
    model = fastdrop.convert(stack(3))
    for dropout, p in zip(model[::2], rates, strict=True):
        dropout.p = p
    assert [line.split()[:3] for line in fastdrop.explain(model).split("\n\n")[1].splitlines()[1:]] == rows


def test_many_rows_that_are_off_become_one():
    model = nn.ModuleDict({name: nn.Dropout(P * (name == "b")) for name in "abcd"})
    explanation = fastdrop.explain(fastdrop.convert(model))
    assert len(explanation.sites) == 4
    assert [line.split("  ")[0] for line in explanation.splitlines()[3:6]] == ["b", "(the others)", ""]


def test_model_that_is_not_converted_says_so_at_the_top():
    def warns(model):
        return "not converted" in fastdrop.explain(model).splitlines()[1]

    for model in (encoder(1), nn.Dropout(), nn.Sequential(fastdrop.Dropout(), nn.Linear(1, 1))):
        assert warns(model) and not warns(fastdrop.convert(model)) and warns(fastdrop.revert(model))
    model = fastdrop.convert(stack(1))
    assert warns(model.append(nn.Dropout()))
    assert not warns(fastdrop.Sequential(fastdrop.Dropout(), nn.Linear(1, 1)))


def test_summary_counts_only_what_is_converted():
    case = build("bert")
    assert fastdrop.explain(case.model).summary.startswith("Not converted yet. After fastdrop.convert, 4 dropouts")
    fastdrop.convert(case.model)
    model = lora(case, target_modules=["query", "value"]).model
    assert fastdrop.explain(model).summary == "6 dropouts: 2 fused, 1 alone, 2 pending, 1 stock. Only partly converted."
    assert fastdrop.explain(fastdrop.convert(model)).summary == "6 dropouts: 4 fused, 1 alone, 1 stock."


def test_adapter_that_is_not_active_is_unused():
    model = fastdrop.convert(lora(target_modules=["q_proj"]).model)
    model.add_adapter("second", model.peft_config["default"])
    assert list(statuses(model).values())[1:] == ["fused", "unused"]
    model.merge_adapter()
    assert list(statuses(model).values())[1:] == ["unused", "unused"]


def test_what_peft_passes_over_is_unused():
    case = lora(build("distilbert"), target_modules=["word_embeddings"], modules_to_save=["ffn"])
    unused = [name.split(".")[-2] for name, status in statuses(case.model).items() if status == "unused"]
    assert unused == ["lora_dropout", "original_module"]


def hook(module):
    module.register_forward_hook(lambda *_: None)


SETTINGS = {
    "it has inplace=True": lambda m: setattr(m[0], "inplace", True),
    "it has a hook": lambda m: hook(m[0]),
    "Conv1d has a hook": lambda m: hook(m[1]),
    "Conv1d is compiled by itself": lambda m: setattr(m[1], "_compiled_call_impl", print),
    "Conv1d has a forward of its own": lambda m: setattr(m[1], "forward", print),
    "Conv1d has a _conv_forward of its own": lambda m: setattr(m[1], "_conv_forward", print),
    "Conv1d pads its two sides unequally, and not with zeros": lambda m: setattr(m[1], "padding_mode", "reflect"),
    "ParametrizedConv1d is parametrized or sharded": lambda m: parametrizations.weight_norm(m[1]),
}


@pytest.mark.parametrize("detail", SETTINGS)
def test_setting_that_blocks_a_fusion_is_named(detail):
    model = fastdrop.convert(nn.Sequential(nn.Dropout(P), nn.Conv1d(2, 2, 2, padding="same")))
    SETTINGS[detail](model)
    assert fastdrop.explain(model).sites == [("0", P, "alone", detail)]


def test_setting_that_blocks_part_of_a_fusion_is_named():
    layer = build("encoder").model
    hook(layer.linear2)
    hook(layer.norm1)
    layer.dropout2.inplace = True
    assert list(details(layer).values())[1:] == [
        "with Linear, relu; Linear has a hook",
        "with add; LayerNorm has a hook",
        "it has inplace=True",
    ]
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(P), nn.Linear(1, 1))
    assert details(model) == {"1": "with Linear; ReLU has inplace=True, and others may see its input"}
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert details(model) == {"1": "it is under a global module hook"}


@pytest.mark.parametrize("p", [0, P, None])
def test_refused_rule_is_always_listed(p, monkeypatch):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Identity() if p is None else nn.Dropout(p)

        def forward(self, x):
            return self.drop(x)

    monkeypatch.setattr(_table, "RULES", [])
    add_rule(Block, lambda self, x: chain(x, self.drop))
    add_rule(Block, lambda self, x: chain(x, self.drop, torch.sin))  # it is tried first, and the other one holds
    (refusal,) = _table.try_rules(Block)[1]
    explanation = fastdrop.explain(nn.Sequential(Block(), Block()))
    assert explanation.count(f"A rule for Block was refused: {refusal}.") == 1


@pytest.mark.parametrize("make", [stack, encoder])
def test_work_is_linear_in_the_layers(make):
    def calls(model):
        # Neither filling a cache nor the finalisers of earlier tests' garbage may count.
        fastdrop.explain(model)
        gc.collect()
        total, previous = [0], sys.getprofile()
        sys.setprofile(lambda *_: total.__setitem__(0, total[0] + 1))
        try:
            fastdrop.explain(model)
        finally:
            sys.setprofile(previous)
        return total[0]

    few, more, most = (calls(make(layers)) for layers in (2, 12, 22))
    assert most - more <= 1.2 * (more - few)


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.none = P, 0.0
        self.lstm, self.attention = nn.LSTM(2, 2, 2, dropout=P), nn.MultiheadAttention(2, 1, P)
        self.subclass, self.alpha = type("Mine", (nn.Dropout,), {})(P), nn.AlphaDropout(P)

    def forward(self, x):
        x = nn.functional.dropout(x, p=self.rate, training=self.training)
        return torch.dropout(x, self.none, self.training)


def explain_enabled(model):
    fastdrop.enable()
    try:
        return fastdrop.explain(model)
    finally:
        fastdrop.disable()


def test_what_enable_covers():
    off, on = fastdrop.explain(Direct()), explain_enabled(Direct())
    assert on.sites == [
        ("(model)", P, "enabled", "Direct calls F.dropout"),
        ("(model)", 0, "off", "p is 0"),
        ("lstm", P, "enabled", "recurrent dropout inside LSTM"),
        ("attention", P, "enabled", "attention dropout inside MultiheadAttention"),
        ("subclass", P, "enabled", "Mine has no rule"),
        ("alpha", P, "stock", "AlphaDropout has no rule"),
    ]
    assert [site.detail.endswith("needs enable()") for site in off.sites] == [s.status == "enabled" for s in on.sites]
    assert off.startswith("6 dropouts: 5 stock, 1 off.") and "enable() is off" in off and "enable() is on" in on


def test_gpu_attention_and_recurrence_are_not_called_enabled():
    model = Direct()
    with FakeTensorMode():
        model.attention.in_proj_weight = nn.Parameter(torch.empty(6, 2, device="cuda"))
        model.lstm.register_parameter("weight_ih_l0", nn.Parameter(torch.empty(8, 2, device="cuda")))
    found = {site.name: site.status for site in explain_enabled(model).sites}
    assert (found["attention"], found["lstm"], found["subclass"]) == ("depends", "stock", "enabled")


@pytest.mark.parametrize(
    ("kernel", "status"), [("eager", "enabled"), ("sdpa", "enabled"), ("flash_attention_2", "stock")]
)
def test_attention_of_another_package_is_stock(kernel, status):
    model = build("bert").model
    model.config._attn_implementation = kernel
    assert [site.status for site in explain_enabled(model).sites if "attention dropout" in site.detail] == [status]


def block(forward, **members):
    """Has two dropouts, of which `forward` always calls `a`."""
    module = type("Block", (nn.Module,), {"forward": forward, **members})()
    module.a, module.b, module.flag, module.stride, module.gate = nn.Dropout(P), nn.Dropout(P), False, 2, None
    module.rate, module.hidden_dropout = 0.3, 0.4
    return module


def switches_on(self, x):
    self.flag = x.dim() > 2
    return self.b(x) if self.flag else self.a(x)


def recovers(self, x):
    try:
        return self.a(x)
    except RuntimeError:
        return self.b(x)


NEVER_CALL_B = [
    lambda self, x: self.a(x),
    lambda self, x: self.b(x) if self.flag else self.a(x),
    lambda self, x: self.a(x) if self.training else self.b(x),
    lambda self, x: self.b(x) if x.dim() and self.stride == 1 else self.a(x),
    lambda self, x: self.a(x) if self.gate is None else self.b(x),
    lambda self, x: self.b(x) if self.gate is not None else self.a(x),
    lambda self, x: self.a(x) * self.b.p,
]
MAY_CALL_B = [
    lambda self, x: self.a(x) if self.flag else self.b(self.a(x)),
    lambda self, x: self.b(x) if self.flag or x.dim() else self.a(x),
    lambda self, x: self.b(x) if (x.dim() if x.ndim else self.flag) else self.a(x),
    lambda self, x: self.b(x) if 1 < self.stride < 3 else self.a(x),
    lambda self, x: self.a(sum(child(x) for child in self.children())),
    lambda self, x: self.a(getattr(self, x.name)(x)),
    lambda self, x: self.a(x.map(lambda y: self.b(y))),
    switches_on,
    recovers,
]


@pytest.mark.parametrize("forward", NEVER_CALL_B + MAY_CALL_B)
def test_dropout_that_is_never_called_is_unused(forward):
    assert statuses(block(forward)) == {"a": "alone", "b": "unused" if forward in NEVER_CALL_B else "alone"}


def test_dropout_that_other_code_calls_is_not_unused():
    first = NEVER_CALL_B[0]
    outer, aliased = block(lambda self, x: self.a.b(self.b(x))), block(lambda self, x: self.a(self.c(x)))
    outer.a, aliased.c = block(first), aliased.b
    listed = block(lambda self, x: self.a(self.steps[0](x)))
    listed.steps = [listed.b]
    for model in (outer, aliased, listed, block(first, encode=lambda self, x: self.b(x))):
        assert set(statuses(model).values()) == {"alone"}


def add_dropped(x, p):
    return x + F.dropout(x, p)


@pytest.mark.parametrize(
    ("head", "p", "status", "detail"),
    [
        (lambda self, x: F.dropout(x.mean(1) * 0.5, self.rate), 0.3, "enabled", "calls F.dropout"),
        (lambda self, x: F.dropout(x, training=self.training, p=float(self.rate)), 0.3, "enabled", "calls F.dropout"),
        (lambda self, x: F.dropout2d(x, 0.2), 0.2, "enabled", "calls F.dropout"),
        (lambda self, x: F.dropout(x, self.hidden_dropout / 2), None, "enabled", "calls F.dropout"),
        (lambda self, x: add_dropped(x, self.hidden_dropout), 0.4, "enabled", "calls F.dropout through add_dropped"),
        (lambda self, x: x.drop(self.hidden_dropout), 0.4, "depends", "reads hidden_dropout"),
        (lambda self, x: fastdrop.functional.dropout(x, self.rate), 0.3, "alone", "calls functional.dropout"),
    ],
)
def test_dropout_in_a_method_is_found(head, p, status, detail):
    site, *others = explain_enabled(block(lambda self, x: self.head(x), head=head)).sites
    assert site[:3] == ("(model)", p, status) and site.detail.startswith(f"Block {detail}") and len(others) == 2


def test_own_drop_path_and_a_recurrent_layer_that_cannot_drop():
    assert statuses(fastdrop.ResidualDropPath(nn.Linear(1, 1), P)) == {"(model)": "skips"}
    with pytest.warns(UserWarning, match="num_layers"):
        assert statuses(nn.LSTM(1, 1, dropout=P)) == {"(model)": "unused"}


def test_efficientnet_has_what_a_step_calls():
    model = pytest.importorskip("timm").create_model("test_efficientnet", drop_rate=0.2, drop_path_rate=0.2)
    explanation, called = explain_enabled(model), {"(model)"}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: called.add(name))
    model(torch.randn(2, 3, 32, 32))
    assert explanation.sites[0] == ("(model)", 0.2, "enabled", "EfficientNet calls F.dropout")
    assert {(site.status == "unused", site.name in called) for site in explanation.sites} == {
        (True, False),
        (False, True),
    }


def test_every_report_points_to_compare():
    assert all("fastdrop.compare" in fastdrop.explain(model) for model in (nn.ReLU(), stack(1)))


def warnings_of_convert(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fastdrop.convert(model)
    return caught


def test_convert_warns_once_of_all_that_an_upgrade_changed(monkeypatch):
    model = build("bert").model
    monkeypatch.setattr(_convert, "_warned", set())
    assert not warnings_of_convert(model)
    for module in (model.encoder.layer[0].output, model.encoder.layer[0].attention.output):
        monkeypatch.setattr(
            type(module).__bases__[1], "forward", lambda self, hidden_states, input_tensor: input_tensor
        )
    (warning,) = warnings_of_convert(model)
    assert warning.filename == __file__
    assert all(f"{name} of transformers " in str(warning.message) for name in ("BertOutput", "BertSelfOutput"))
    assert not warnings_of_convert(build("bert").model)


def test_convert_is_silent_on_a_class_that_only_shares_a_name():
    name = "transformers.models.other"
    model = type("OtherOutput", (nn.Module,), {"__module__": name, "forward": lambda self, x: self.dropout(x)})()
    model.dropout = nn.Dropout(P)
    assert not warnings_of_convert(model) and details(model) == {"dropout": "no rule fits OtherOutput"}


def test_a_training_step_is_read_too():
    class Trained(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(1, 1)

        def forward(self, x):
            return self.body(x)

        def training_step(self, x):
            return F.dropout(self(x), 0.3)

    assert [(site.p, site.status) for site in fastdrop.explain(Trained()).sites] == [(0.3, "stock")]
