"""The rules for other libraries' blocks: direct F.dropout calls, inlined children, and Hugging Face's checkpointing."""

import model_zoo
import pytest
import torch
import torch.nn.functional as F
from model_zoo import Case, P, assert_converts, build, details, record_calls, statuses, step, with_fastdrop_masks
from torch import nn

import fastdrop
from fastdrop.conversion import FunctionalDropout, _table, add_rule, chain
from fastdrop.conversion._proof import Mismatch, prove

calls = pytest.fixture(record_calls, name="calls")


def double(case):
    return case.to("cpu", torch.float64)


def block(forward):
    module = type("Block", (nn.Module,), {"forward": forward})()
    module.p, module.q = P, 0.5
    return double(Case(module, {"x": torch.randn(3, 4, requires_grad=True)}))


def direct(self, x):
    return chain(x, FunctionalDropout(self.p), residual=x)


@pytest.mark.parametrize(
    ("forward", "holds"),
    [
        (lambda self, x: x + F.dropout(x, self.p, self.training), True),
        (lambda self, x: x + nn.functional.dropout(x, training=self.training, p=self.p, inplace=False), True),
        (lambda self, x: x + F.dropout(x, self.p), True),
        (lambda self, x: x + F.dropout(x, self.q, self.training), False),
        (lambda self, x: x + F.dropout(x, self.p, False), False),
        (lambda self, x: x + F.dropout(x, self.p, self.training, True), False),
        (lambda self, x: x + F.dropout1d(x, self.p, self.training), False),
        (lambda self, x: x + F.dropout(x), False),
    ],
)
def test_direct_call_is_checked(forward, holds, calls, monkeypatch):
    monkeypatch.setattr(_table, "RULES", [])
    case = block(forward)
    stock = type(case.model)
    add_rule(stock, direct)
    assert (type(fastdrop.convert(case.model)) is not stock) == holds
    if holds:
        case()
        assert calls == ["dropout"] and details(case.model) == {"(model)": "with add"}


def test_required_argument_that_the_rule_takes_as_none():
    def forward(self, x, mask):
        return self.f(x) if mask is None else self.f(x, mask)

    cls = type("Block", (nn.Module,), {"forward": forward})
    proof = prove(cls, lambda self, x, mask=None: self.f(x) if mask is None else self.f(x, mask))
    assert proof.covers((1, None), {})
    with pytest.raises(Mismatch, match="when mask is None"):
        prove(cls, lambda self, x, mask=None: self.f(x, mask))


def test_keyword_that_is_tested_for_none():
    def forward(self, x, **kwargs):
        return self.f(x) if kwargs.get("scale") is None else x

    cls = type("Block", (nn.Module,), {"forward": forward})
    assert not prove(cls, lambda self, x: self.f(x)).covers((1,), {"scale": 2})


@pytest.mark.parametrize(
    "body",
    [
        lambda inner, self, x, y: inner(self, y, x),
        lambda inner, self, x, y: inner(self, x, y) * 2,
        lambda inner, self, x, y: [inner(self, x, y), inner(self, x, y)][1],
        lambda inner, self, x, y: [self.g(), inner(self, x, y)][1],
        lambda inner, self, x, y: x if y is None else inner(self, x, y),
        lambda inner, self, x, y: x if self.flag else inner(self, x, y),
    ],
)
def test_wrapper_that_does_more_than_pass_the_call_on(body):
    def inner(self, x, y=None):
        return self.f(x, y)

    def wrapper(self, x, y=None):
        return body(inner, self, x, y)

    wrapper.__wrapped__ = inner
    with pytest.raises(Mismatch):
        prove(type("Block", (nn.Module,), {"forward": wrapper}), inner)


@pytest.mark.parametrize(
    ("name", "fuses"),
    [("gelu", True), ("gelu_pytorch_tanh", True), ("silu", True), ("gelu_python", False), ("gelu_python_tanh", False)],
)
def test_hugging_faces_activations(name, fuses):
    activation = pytest.importorskip("transformers.activations").ACT2FN[name]
    case = double(Case(nn.Sequential(nn.Linear(4, 4), activation, nn.Dropout(P)), {"input": torch.randn(3, 4)}))
    assert_converts(case)
    assert statuses(case.model) == {"2": "fused" if fuses else "alone"}
    assert_converts(case, lambda model: model[1].register_forward_hook(lambda module, args, out: out + 1))


@pytest.mark.parametrize("name", ["GELU", "GELUTanh"])
def test_timms_activations(name):
    case = double(model_zoo.timm_mlp(act_layer=getattr(pytest.importorskip("timm.layers.activations"), name)))
    assert_converts(case)
    assert details(case.model)["drop1"].endswith(f"{name}, Linear")


CHANGES = {
    "hook": lambda ffn: ffn.register_forward_hook(lambda module, args, out: out * 2),
    "chunks": lambda ffn: setattr(ffn, "chunk_size_feed_forward", 3),
    "method": lambda ffn: setattr(ffn, "ff_chunk", lambda x: ffn.dropout(x)),
    "forward": lambda ffn: setattr(ffn, "forward", lambda x: ffn.dropout(x)),
    "eval": lambda ffn: ffn.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_child_that_changed_is_not_inlined(change, calls):
    assert_converts(double(model_zoo.distilbert()), lambda model: CHANGES[change](model.transformer.layer[0].ffn))
    assert "dropout_add_layer_norm" not in calls


@pytest.mark.parametrize(
    "options",
    [
        {"out_channels": 6, "time_embedding_norm": "scale_shift", "output_scale_factor": 2.0},
        {"temb_channels": None, "non_linearity": "mish"},
        {"skip_time_act": True, "non_linearity": "gelu"},
        {"up": True},
    ],
)
def test_resnet_block_options(options):
    assert_converts(double(model_zoo.resnet_block(**options)))


def test_blocks_with_dropout_off_run_their_own_code(calls):
    case = build("whisper")
    for module in case.model.modules():
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    expected = step(case)
    fastdrop.convert(case.model)
    torch.testing.assert_close(step(case), expected, rtol=0, atol=0)
    assert not calls and set(statuses(case.model).values()) == {"off"}


def runs_of_first_linear(case):
    """How often a step runs a Linear inside the first block: twice if that is checkpointed."""
    layer = next(m for m in case.model.modules() if hasattr(m, "attention") or hasattr(m, "self_attn"))
    seen = []
    with next(m for m in layer.modules() if type(m) is nn.Linear).register_forward_pre_hook(lambda *_: seen.append(1)):
        return step(case), len(seen)


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [("vit", False), ("distilbert", True), ("wav2vec2", False), ("bart", True), ("whisper", False), ("opt", True)],
)
def test_blocks_are_still_checkpointed(name, reentrant, calls):
    case = build(name, dtype=torch.float64)
    fastdrop.convert(case.model)
    expected, plain = step(case), len(calls)
    case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found, runs = runs_of_first_linear(case)
    torch.testing.assert_close(found, expected)
    assert runs == 2 and len(calls) > 2 * plain
    fastdrop.revert(case.model)
    assert runs_of_first_linear(case)[1] == 2


def test_block_with_a_forward_of_its_own_is_still_checkpointed():
    case = build("vit", dtype=torch.float64)
    layer = case.model.layers[0]
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    fastdrop.convert(case.model).gradient_checkpointing_enable()
    assert runs_of_first_linear(case)[1] == 2


def test_block_under_a_class_that_fsdp_made(calls):
    case = build("distilbert", dtype=torch.float64)
    expected, layer = step(with_fastdrop_masks(case)), case.model.transformer.layer[0]
    layer.__class__ = type("FSDPTransformerBlock", (type(layer),), {"__deepcopy__": None})
    fastdrop.convert(case.model).gradient_checkpointing_enable()
    found, runs = runs_of_first_linear(case)
    torch.testing.assert_close(found, expected)
    assert runs == 2 and "dropout_add_layer_norm" in calls
    fastdrop.revert(case.model)
    assert runs_of_first_linear(case)[1] == 2
