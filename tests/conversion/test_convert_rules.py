"""A rule applies only to a class that computes what it assumes, and `explain` says what became of each site."""

from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from model_zoo import Case, P, assert_converts, build, details, record_calls, statuses, step, with_fastdrop_masks
from torch import float16, nn

import fastdrop
from fastdrop.conversion import _table, add_rule, chain

calls = pytest.fixture(record_calls, name="calls")


@pytest.fixture(autouse=True)
def _own_table(monkeypatch):
    monkeypatch.setattr(_table, "RULES", list(_table.RULES))


def rule(self, x, skip=None):
    return chain(x, self.dense, self.drop, residual=x if skip is None else skip, norm=self.norm)


def block(forward):
    def __init__(self):
        nn.Module.__init__(self)
        self.dense, self.drop, self.norm, self.gate = nn.Linear(4, 4), nn.Dropout(P), nn.LayerNorm(4), None

    cls = type("Block", (nn.Module,), {"__init__": __init__, "forward": forward, "plain": plain})
    return Case(cls(), {"x": torch.randn(3, 4)}).to("cpu", torch.float64)


def plain(self, x, skip=None):
    return self.norm(self.drop(self.dense(x)) + (x if skip is None else skip))


def reworded(self, x, skip=None, verbose=False):
    """Other names, another order of operands, and an argument that the rule does not know."""
    if skip is None:
        skip = x
    projected = self.dense(x)
    total = skip + self.drop(projected)
    if verbose:
        total = total * 2
    return self.norm(total)


def through_a_method(self, x, skip=None):
    return self.plain(x, skip)


def differs_only_in_eval(self, x, skip=None):
    return plain(self, x, skip) if self.training else x


@pytest.mark.parametrize("forward", [plain, reworded, through_a_method, differs_only_in_eval])
def test_harmless_edit_keeps_the_rule(forward, calls):
    case = block(forward)
    add_rule(type(case.model), rule)
    assert_converts(case)
    assert calls == ["dropout_add_layer_norm"]


def scaled(self, x, skip=None):
    return plain(self, x, skip) * 1.0001


def norm_first(self, x, skip=None):
    return self.drop(self.dense(self.norm(x))) + (x if skip is None else skip)


def clamps_in_fp16(self, x, skip=None):
    out = plain(self, x, skip)
    return out.clamp(-1000, 1000) if out.dtype == torch.float16 else out


def clamps_by_identity(self, x, skip=None):
    out = plain(self, x, skip)
    return out.clamp(-1000, 1000) if x.dtype is torch.float16 else out


def optional_gate(self, x, skip=None):
    out = plain(self, x, skip)
    return out if self.gate is None else out * self.gate


def fallback_for_none(self, x, skip=None):
    out = plain(self, x, skip)
    return -out if self.gate is None else out


def asks_for_a_type(self, x, skip=None):
    out = plain(self, x, skip)
    return -out if isinstance(self.dense, nn.Linear) else out


def records(self, x, skip=None):
    self.last_input = x
    return plain(self, x, skip)


def writes_in_place(self, x, skip=None):
    out = plain(self, x, skip)
    out.mul_(2)
    return out


def ignores_an_argument(self, x, skip=None):
    return plain(self, x)


def another_default(self, x, skip=0):
    return plain(self, x, skip)


def draws(self, x, skip=None):
    import torch

    return plain(self, x, skip) + torch.zeros(()).bernoulli(0.0).item()


def other_arguments(self, x, scale=1, skip=None):
    return plain(self, x, skip)


def loops(self, x, skip=None):
    while x.dim() < 2:
        pass
    return plain(self, x, skip)


UPGRADES = [scaled, norm_first, clamps_in_fp16, clamps_by_identity, optional_gate, fallback_for_none, asks_for_a_type]
UPGRADES += [records, writes_in_place, ignores_an_argument, another_default, draws, other_arguments, loops]


@pytest.mark.parametrize("forward", UPGRADES)
def test_another_function_is_skipped(forward, calls):
    case = block(forward)
    stock, before = type(case.model), torch.get_rng_state()
    add_rule(stock, rule)
    assert details(case.model)["drop"].startswith("Block is skipped: its forward ")
    assert torch.equal(torch.get_rng_state(), before) and not hasattr(case.model, "last_input")
    assert_converts(case)
    assert type(case.model) is stock and calls == ["dropout"]


def optional_dropout(self, x):
    x = self.dense(x.to(x.dtype))
    return x if self.drop is None else self.drop(x)


def clamps_a_dtype_that_the_rule_reads(self, x):
    out = self.drop(self.dense(x.to(x.dtype)))
    return out.clamp(-1000, 1000) if x.dtype is torch.float16 else out


def clamps_an_imported_dtype(self, x):
    out = self.drop(self.dense(x.to(x.dtype)))
    return out.clamp(-1000, 1000) if x.dtype is float16 else out


def prints(self, x):
    print("called")
    return self.drop(self.dense(x.to(x.dtype)))


@pytest.mark.parametrize(
    "forward", [optional_dropout, clamps_a_dtype_that_the_rule_reads, clamps_an_imported_dtype, prints]
)
def test_what_no_symbol_sees_is_skipped_too(forward, capsys):
    model = block(forward).model
    add_rule(type(model), lambda self, x: chain(x.to(x.dtype), self.dense, self.drop))
    assert details(model)["drop"].startswith("Block is skipped: its forward ")
    assert capsys.readouterr().out == ""


def test_argument_that_the_rule_does_not_know_runs_stock(calls):
    case = block(reworded)
    add_rule(type(case.model), rule)
    case.inputs["verbose"] = True
    assert_converts(case)
    assert calls == ["dropout"]


def test_keywords_are_passed_on_unless_the_class_picks_them_out(calls):
    def forward(self, x, **options):
        scale = options.pop("scale", None)
        out = x + self.drop(self.dense(x).sum(**options))
        return out if scale is None else out * scale

    case = block(forward)
    add_rule(type(case.model), lambda self, x, **kw: chain(self.dense(x).sum(**kw), self.drop, residual=x))
    case.inputs.update(dim=0, keepdim=True)
    stock = with_fastdrop_masks(case)
    assert_converts(case)
    assert statuses(case.model) == {"drop": "fused"}
    case.inputs["scale"] = 3
    torch.testing.assert_close(step(case), step(stock))


@pytest.mark.parametrize("convert_first", [True, False])
def test_library_method_that_is_patched(convert_first, monkeypatch, calls):
    case = build("encoder", dtype=torch.float64)
    stock = with_fastdrop_masks(case)
    if convert_first:
        fastdrop.convert(case.model)
    monkeypatch.setattr(nn.TransformerEncoderLayer, "_ff_block", lambda self, x: self.dropout2(x))
    if not convert_first:
        fastdrop.convert(case.model)
    torch.testing.assert_close(step(case), step(stock))
    assert calls == ["dropout"] * 2 and "is skipped" in details(case.model)["dropout1"]


@pytest.mark.parametrize("convert_first", [True, False])
def test_conv1d_that_changed_is_not_fused(convert_first, monkeypatch, calls):
    case = build("gpt2", dtype=torch.float64)
    stock = with_fastdrop_masks(case)
    if convert_first:
        fastdrop.convert(case.model)
    monkeypatch.setattr(type(case.model.h[0].mlp.c_proj), "forward", lambda self, x: x @ self.weight - self.bias + 1)
    if not convert_first:
        fastdrop.convert(case.model)
    torch.testing.assert_close(step(case), step(stock))
    assert calls == ["dropout"] * 3


def test_pattern_and_assumes(calls):
    def fused(self, x, skip=None):
        return self.norm(fastdrop.functional.dropout(self.dense(x), self.drop.p, residual=x if skip is None else skip))

    case = block(plain)
    add_rule(["elsewhere.*", f"{__name__}.Bl*"], fused)
    assert "is skipped" in details(case.model)["drop"]
    add_rule(f"{__name__}.Block", fused, assumes=plain)
    assert_converts(case)
    assert type(case.model).forward is not plain and calls == ["dropout"]


@pytest.mark.parametrize(
    ("arguments", "assumes", "error", "message"),
    [
        ((nn.ReLU(), rule), None, TypeError, "a target must be"),
        (([int], rule), None, TypeError, "a target must be"),
        ((nn.ReLU, nn.ReLU()), None, TypeError, "forward must be a Python function"),
        ((nn.ReLU, lambda self, *args: 0), None, ValueError, r"no \*args"),
        ((nn.ReLU, rule), lambda self, x: x, ValueError, "same arguments"),
    ],
)
def test_bad_rule(arguments, assumes, error, message):
    with pytest.raises(error, match=message):
        add_rule(*arguments, assumes=assumes)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.alpha, self.off = nn.Dropout(P), nn.AlphaDropout(P), nn.Dropout(0)
        self.head = nn.Sequential(nn.GELU(), nn.Dropout(P), nn.Linear(4, 4), nn.Dropout(P), nn.Dropout(P))
        self.tail = nn.Sequential(nn.Dropout(P), nn.Linear(4, 4))
        self.layer, self.fused = nn.TransformerEncoderLayer(4, 2, 4, P), fastdrop.DropoutLinear(4, 4, p=P)
        for module in (self.head[4], self.tail[1]):
            module.register_forward_hook(lambda *_: None)

    def forward(self, x):
        return F.dropout(x)


def test_explain():
    model, hook = Custom().eval(), "has a hook"
    before = fastdrop.explain(model)
    after = fastdrop.explain(fastdrop.convert(model))
    assert (
        before.sites
        == after.sites
        == [
            ("(model)", None, "stock", "Custom calls F.dropout; needs enable()"),
            ("drop", P, "alone", "Custom has no rule"),
            ("alpha", P, "stock", "AlphaDropout has no rule"),
            ("off", 0, "off", "p is 0"),
            ("head.1", P, "fused", "with GELU, Linear"),
            ("head.3", P, "alone", f"Linear is fused with another dropout; Dropout {hook}"),
            ("head.4", P, "alone", f"it {hook}"),
            ("tail.0", P, "alone", f"Linear {hook}"),
            ("layer.self_attn", P, "stock", "attention dropout inside MultiheadAttention; needs enable()"),
            ("layer.dropout", P, "fused", "with relu, Linear"),
            ("layer.dropout1", P, "fused", "with add, LayerNorm"),
            ("layer.dropout2", P, "fused", "with add, LayerNorm"),
            ("fused.dropout", P, "fused", "with DropoutLinear"),
        ]
    )
    assert "not converted" in before and "not converted" not in after
    assert "fastdrop.enable() is off" in after
    assert repr(after).splitlines()[7].split() == ["head.1", "1", "0.25", "fused", "with", "GELU,", "Linear"]
    assert fastdrop.explain(nn.Linear(2, 2)).startswith("No dropout modules.")


@pytest.mark.parametrize(("name", "site"), [("sequential", "2"), ("encoder", "dropout1")])
def test_explain_sees_a_forward_bound_on_the_instance(name, site):
    hooks = pytest.importorskip("accelerate.hooks")
    model = build(name).model
    hooks.add_hook_to_module(model, hooks.ModelHook())
    assert statuses(model)[site] == statuses(fastdrop.convert(model))[site] == "fused"
    hooks.remove_hook_from_module(model)
    assert statuses(model)[site] == "fused"
    model.forward = MethodType(torch.enable_grad()(type(model).forward), model)
    assert statuses(model)[site] == "fused"
    model.forward = lambda x: x
    assert details(model)[site] == f"{type(model).__name__} has a forward of its own"


@pytest.mark.parametrize(
    ("name", "site", "detail"),
    [
        ("bert", "encoder.layer.0.output.dropout", "with add, LayerNorm"),
        (
            "bert",
            "encoder.layer.0.attention.self.dropout",
            "attention dropout: BertSelfAttention passes its p on; needs enable()",
        ),
        ("gpt2", "h.0.mlp.dropout", "with Conv1D"),
        ("t5", "encoder.block.0.layer.0.dropout", "with add"),
        ("t5", "decoder.block.0.layer.1.dropout", "with add"),
        ("t5", "decoder.block.0.layer.2.dropout", "with add"),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.dropout", "with ReLU, Linear"),
        ("llama_lora", "base_model.model.layers.0.mlp.up_proj.lora_dropout.default", "with Linear"),
        ("timm_vit", "blocks.0.mlp.drop1", "with GELU, Linear"),
        ("timm_vit", "blocks.0.mlp.drop2", "with add"),
        ("vit", "layers.0.dropout", "with add"),
        ("distilbert", "transformer.layer.0.ffn.dropout", "with add, LayerNorm"),
        ("wav2vec2", "encoder.layers.0.feed_forward.intermediate_dropout", "with GELUActivation, Linear"),
        ("bart", "decoder.layers.0", "with add, LayerNorm"),
        ("bart", "decoder", "BartDecoder calls F.dropout; needs enable()"),
        ("opt", "decoder.layers.0", "with Linear, add"),
        ("resnet_block", "dropout", "with SiLU, Conv2d"),
        ("squeezenet", "0", "with Conv2d"),
    ],
)
def test_explain_on_the_libraries(name, site, detail):
    assert details(fastdrop.convert(build(name).model))[site] == detail
