"""What `explain` prints."""

import gc
import sys

import pytest
import torch
from model_zoo import P, build, details
from torch import nn
from torch.nn.utils import parametrizations

import fastdrop
from fastdrop.conversion import _table, add_rule, chain


def encoder(layers):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, P, batch_first=True), layers)


def test_summary_comes_first_and_repeated_layers_fold():
    model = fastdrop.convert(encoder(12))
    model.layers[11].dropout2.p = 0
    explanation = fastdrop.explain(model)
    assert len(explanation.sites) == 48
    assert explanation.splitlines()[:8] == [
        "48 dropouts: 35 fused, 12 stock, 1 off.",
        "",
        "dropout                  uses  p     status  detail",
        "layers.{0-11}.self_attn  12    0.25  stock   attention dropout inside MultiheadAttention; needs enable()",
        "layers.{0-11}.dropout    12    0.25  fused   with relu, Linear",
        "layers.{0-11}.dropout1   12    0.25  fused   with add, LayerNorm",
        "layers.{0-10}.dropout2   11    0.25  fused   with add, LayerNorm",
        "layers.11.dropout2       1     0     off     p is 0",
    ]


def stack(blocks):
    return nn.Sequential(*[step for _ in range(blocks) for step in (nn.Dropout(P), nn.Linear(1, 1))])


@pytest.mark.parametrize(("blocks", "name"), [(1, "0"), (3, "{0,2,4}"), (9, "{0,2,...,16}")])
def test_numbers_with_gaps_fold(blocks, name):
    assert fastdrop.explain(fastdrop.convert(stack(blocks))).splitlines()[3].split()[:2] == [name, str(blocks)]


def test_model_that_is_not_converted_says_so_at_the_top():
    def warns(model):
        return "not converted" in fastdrop.explain(model).splitlines()[1]

    for model in (encoder(1), nn.Dropout(), nn.Sequential(fastdrop.Dropout(), nn.Linear(1, 1))):
        assert warns(model) and not warns(fastdrop.convert(model)) and warns(fastdrop.revert(model))
    model = fastdrop.convert(stack(1))
    assert warns(model.append(nn.Dropout()))
    assert not warns(fastdrop.Sequential(fastdrop.Dropout(), nn.Linear(1, 1)))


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
    assert details(model) == {"1": "with Linear; ReLU has inplace=True"}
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


def test_what_enable_covers():
    off = fastdrop.explain(Direct())
    fastdrop.enable()
    try:
        on = fastdrop.explain(Direct())
    finally:
        fastdrop.disable()
    assert on.sites == [
        ("(model)", P, "enabled", "Direct calls F.dropout"),
        ("(model)", 0, "off", "p is 0"),
        ("lstm", P, "enabled", "recurrent dropout inside LSTM"),
        ("attention", P, "enabled", "attention dropout inside MultiheadAttention"),
        ("subclass", P, "enabled", "Mine is an unknown class"),
        ("alpha", P, "stock", "AlphaDropout is an unknown class"),
    ]
    assert [site.detail.endswith("needs enable()") for site in off.sites] == [s.status == "enabled" for s in on.sites]
    assert off.startswith("6 dropouts: 5 stock, 1 off.") and "enable() is off" in off and "enable() is on" in on
