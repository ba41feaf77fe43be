"""Models that write attention out: `attend`, and the rules for MPNet and DeBERTa."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_oracle import keep_of
from conftest import GPU
from oracle import assert_as_exact, error_of
from torch import nn

import fastdrop
from benchmarks.measure import kept_bytes
from fastdrop.conversion import FunctionalDropout, _table, add_rule, attend

pytestmark = pytest.mark.usefixtures("without_cudnn_attention")
P, HEADS = 0.25, 2
SETTINGS = pytest.mark.parametrize(
    ("device", "dtype", "autocast"),
    [
        ("cpu", torch.float32, False),
        ("cpu", torch.float32, True),
        pytest.param("cuda", torch.bfloat16, False, marks=GPU),
        pytest.param("cuda", torch.float16, False, marks=GPU),
        pytest.param("cuda", torch.float32, True, marks=GPU),
    ],
    ids=str,
)


class AttentionMask(nn.Module):
    """Drops the weights that fastdrop's attention would."""

    def forward(self, weights):
        key = fastdrop.new_key(weights.device).cpu()
        return weights * keep_of(weights.shape, P, key).to(weights.device) / (1 - P)


def hugging_face(name, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": HEADS, "num_hidden_layers": 2}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": P}
    config = getattr(transformers, f"{name}Config")(vocab_size=20, initializer_range=0.2, **sizes, **rates, **settings)
    return getattr(transformers, f"{name}Model")(config).train()


RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["c2p", "p2c"]}
MODELS = {
    "mpnet": partial(hugging_face, "MPNet"),
    "deberta_v3": partial(hugging_face, "DebertaV2", **RELATIVE, share_att_key=True, position_biased_input=False),
    "deberta_v2": partial(hugging_face, "DebertaV2", **RELATIVE),
    "deberta_absolute": partial(hugging_face, "DebertaV2"),
}


def padded_batch(device, tokens=77):
    lengths = torch.tensor([[tokens], [tokens // 2], [3]])
    inputs = {"input_ids": torch.randint(3, 20, (3, tokens)), "attention_mask": (torch.arange(tokens) < lengths).long()}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def attention_layers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("SelfAttention")]


def with_our_masks(model):
    for layer in attention_layers(twin := copy.deepcopy(model)):
        layer.dropout = AttentionMask()
    return twin


def converted(model):
    twin = fastdrop.convert(copy.deepcopy(model))
    if "DisentangledSelfAttention was refused" in fastdrop.explain(twin) and torch.__version__ < "2.16":
        pytest.skip("with TorchScript, DeBERTa's scale is a function that the check cannot read")
    return twin


def output_and_gradients(model, run, autocast):
    device = next(model.parameters()).device.type
    torch.manual_seed(1)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        out = run(model)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    grads = torch.autograd.grad(out, list(model.parameters()), weights, allow_unused=True, materialize_grads=True)
    return out.detach(), torch.cat([grad.flatten() for grad in grads])


def assert_trains_alike(ours, stock, run, autocast):
    exact = output_and_gradients(copy.deepcopy(stock).double(), run, False)
    found, rounded = (output_and_gradients(model, run, autocast) for model in (ours, stock))
    for what, actual, theirs, truth in zip(("output", "gradients"), found, rounded, exact, strict=True):
        assert actual.dtype == theirs.dtype
        assert_as_exact(actual, truth, error_of(theirs, truth), what)


@SETTINGS
@pytest.mark.parametrize("name", MODELS)
def test_padded_positions_and_all_gradients_are_stocks(name, device, dtype, autocast):
    model, inputs = MODELS[name]().to(device, dtype), padded_batch(device)
    ours = converted(model)
    assert [site.detail for site in fastdrop.explain(ours).sites if site.status == "fused"] == ["with attention"] * 2
    assert_trains_alike(ours, with_our_masks(model), lambda model: model(**inputs).last_hidden_state, autocast)


@pytest.mark.parametrize("name", ["mpnet", "deberta_v3"])
def test_weights_that_are_asked_for_or_hooked_are_computed(name):
    model, inputs, seen = converted(MODELS[name]()), padded_batch("cpu", 9), []
    assert [weights.shape for weights in model(**inputs, output_attentions=True).attentions] == [(3, HEADS, 9, 9)] * 2
    attention_layers(model)[1].dropout.register_forward_hook(lambda _, given, out: seen.append(out.shape))
    model(**inputs)
    assert seen == [(3, HEADS, 9, 9)]
    assert "it has a hook" in fastdrop.explain(model)


def test_mpnet_keeps_one_bias_for_all_layers():
    model, inputs = converted(MODELS["mpnet"]()), padded_batch("cpu", 256)
    kept = partial(kept_bytes, lambda: model(**inputs), list(model.parameters()))
    both = kept()
    del model.encoder.layer[1]
    assert both - kept() < 3 * HEADS * 256**2 * 4, "the second layer kept as much as its scores take"


@pytest.mark.parametrize("name", ["mpnet", "deberta_v3"])
def test_it_compiles_whole(name, fresh_compiler):
    model, inputs = MODELS[name](), padded_batch("cpu", 13)
    ours = converted(model)
    ours.encoder.layer[0].compile(backend="aot_eager", fullgraph=True)
    assert_trains_alike(ours, with_our_masks(model), lambda model: model(**inputs).last_hidden_state, False)


class CausalSelfAttention(nn.Module):
    """As nanoGPT writes it where it has no fused kernel."""

    def __init__(self):
        super().__init__()
        self.c_attn, self.dropout = nn.Linear(32, 96), nn.Dropout(P)

    def heads(self, x):
        return [part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, 2)]

    def forward(self, x):
        q, k, v = self.heads(x)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        scores = (q @ k.mT / math.sqrt(k.shape[-1])).masked_fill(future, -math.inf)
        return self.dropout(F.softmax(scores, -1)) @ v


def fused_attention(self, x):
    return attend(*self.heads(x), self.dropout, is_causal=True)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_users_rule(monkeypatch, is_hooked):
    monkeypatch.setattr(_table, "RULES", [])
    add_rule(CausalSelfAttention, fused_attention, assumes=CausalSelfAttention.forward)
    model, x = CausalSelfAttention(), torch.randn(2, 21, 32)
    stock, ours = with_our_masks(model), converted(model)
    assert [site.detail for site in fastdrop.explain(ours).sites] == ["with attention"]
    if is_hooked:
        ours.dropout = AttentionMask()
    assert_trains_alike(ours, stock, lambda model: model(x.to(model.c_attn.weight)), False)


@SETTINGS
@pytest.mark.parametrize("mask", ["none", "boolean", "additive", "learned"])
@pytest.mark.parametrize("bias_shape", [(2, HEADS, 9, 70), (1, HEADS, 9, 70), (9, 70)], ids=str)
def test_a_bias_beside_each_kind_of_mask(device, dtype, autocast, mask, bias_shape):
    shapes = {"q": (2, HEADS, 9, 16), "k": (2, HEADS, 70, 16), "v": (2, HEADS, 70, 16), "bias": bias_shape}
    shapes |= {"mask": (2, 1, 1, 70)} if mask == "learned" else {}
    model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()}).to(device, dtype)
    shown = (torch.arange(70) < torch.tensor([70, 5]).view(2, 1, 1, 1)).to(device)

    def run(model):
        masks = {"none": None, "boolean": shown, "additive": shown.to(model.q).log(), "learned": model.get("mask")}
        dropout = FunctionalDropout(P) if model.is_fused else AttentionMask()
        return attend(model.q, model.k, model.v, dropout, masks[mask], bias=model.bias)

    ours, stock = copy.deepcopy(model), model
    vars(ours)["is_fused"], vars(stock)["is_fused"] = True, False
    assert_trains_alike(ours, stock, run, autocast)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bias": torch.ones(5, 5, dtype=torch.bool)}, "bias must have a floating-point dtype"),
        ({"bias": torch.ones(5, 5), "is_causal": True}, "must be None when is_causal"),
        ({"bias": torch.ones(1, 1, 4, 5)}, "does not broadcast"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attend(*torch.randn(3, 1, 1, 5, 4), nn.Dropout(P), **arguments)


@SETTINGS
def test_a_bias_that_hides_all_that_the_mask_shows(device, dtype, autocast):
    """A causal bias with left padding. The padded queries see only keys that have the lowest float."""
    model = nn.ParameterDict({name: torch.randn(1, 1, 130, 16) for name in "qkv"}).to(device, dtype)
    bias = torch.ones(1, 1, 130, 130, device=device).tril().log()
    mask = torch.where(torch.arange(130, device=device) < 70, -3e38, 0.0).view(1, 1, 1, 130)

    def run(model):
        dropout = FunctionalDropout(P) if model is ours else AttentionMask()
        return attend(model.q, model.k, model.v, dropout, mask, bias=bias)

    ours = copy.deepcopy(model)
    assert_trains_alike(ours, model, run, autocast)


def test_written_out_float16_does_not_overflow():
    x = torch.full((1, 1, 3, 64), 40.0, dtype=torch.float16)
    torch.testing.assert_close(attend(x, x, x, nn.Dropout(P).eval()), x)
