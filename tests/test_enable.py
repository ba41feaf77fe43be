"""torch's own functions under `enable`."""

import threading
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from enabled import assert_left_to_torch, assert_same, seeded
from model_zoo import needs_torchscript
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fastdrop
from fastdrop import functional
from fastdrop.backends import rule

pytestmark = [pytest.mark.torch_version, pytest.mark.usefixtures("disabled_afterwards")]


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    out = function(x.clone())
    return out, out.stride(), torch.autograd.grad(out.square().sum(), x)


def attend(x, function=F.scaled_dot_product_attention, **options):
    return function(x, x.flip(-1), x * 2, **{"dropout_p": 0.3} | options)


def nodes_of(out):
    seen, waiting = set(), [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]


def count_ours(out):
    return sum(name.startswith(("Fastdrop", "_Function", "_MarkDirty")) for name in nodes_of(out))


FORMS = {
    "module": (nn.Dropout(0.3), ()),
    "module in place": (nn.Dropout(0.3, inplace=True), ()),
    "F.dropout": (partial(F.dropout, p=0.3), ()),
    "torch.dropout": (partial(torch.dropout, p=0.3, train=True), ()),
    "torch.dropout_": (partial(torch.dropout_, p=0.3, train=True), ()),
    "Dropout2d": (nn.Dropout2d(0.3), (2, 3)),
    "Dropout2d in place": (nn.Dropout2d(0.3, inplace=True), (2, 3)),
    "Dropout3d without a batch": (nn.Dropout3d(0.3), (1, 2, 3)),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_ours_with_and_without_autograd(device, form, layout):
    function, dims = FORMS[form]
    x = torch.randn(5, 7, 3, 9, device=device).contiguous(memory_format=layout)
    expected = seeded(with_gradient, partial(functional.dropout, p=0.3, shared_dims=dims), x)
    strides = with_gradient(function, x)[1]
    fastdrop.enable()
    assert_same(seeded(with_gradient, function, x), expected)
    assert with_gradient(function, x)[1] == strides
    with torch.inference_mode():
        own = x.clone()
        assert torch.equal(seeded(function, own)[0], expected[0][0])
        assert torch.equal(own, expected[0][0] if "in place" in form or form.endswith("_") else x)


def test_enabling_is_silent_and_counts_once_and_disabling_restores_torch(device, capfd):
    x = torch.randn(99, device=device)
    stock, ours = seeded(F.dropout, x), seeded(functional.dropout, x)
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            fastdrop.enable(), fastdrop.enable()
        assert fastdrop.is_enabled()
        assert_same(seeded(F.dropout, x), ours)
        fastdrop.disable()
        assert not fastdrop.is_enabled()
        assert_same(seeded(F.dropout, x), stock)
        fastdrop.disable()
    assert capfd.readouterr() == ("", "")


def test_other_threads_are_served(device):
    x, found = torch.randn(99, device=device), []
    fastdrop.enable()
    thread = threading.Thread(target=lambda: found.append(seeded(F.dropout, x)))
    thread.start(), thread.join()
    assert_same(found[0], seeded(functional.dropout, x))


def test_an_error_reaches_the_caller_and_later_calls_are_served(device):
    x = torch.randn(9, device=device, requires_grad=True)
    fastdrop.enable()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        F.dropout(x, inplace=True)
    assert count_ours(F.dropout(x)) == 1


class Tagged(torch.Tensor):
    pass


def _subclass(x):
    out = F.dropout(x.as_subclass(Tagged))
    return type(out) is Tagged, out.as_subclass(torch.Tensor)


NOT_OURS = {
    "eval": lambda x: (F.dropout(x, training=False) is x, F.dropout2d(x[None, None], training=False)),
    "p=0": lambda x: (F.dropout(x, 0.0) is x, F.dropout(x, 0.0, inplace=True)),
    "p=2": lambda x: torch.dropout(x, 2.0, True),
    "p=-1": lambda x: torch.dropout_(x, -1.0, True),
    "p=nan": lambda x: torch.feature_dropout(x, float("nan"), True),
    "no channels": lambda x: torch.feature_dropout(x[0], 0.5, True),
    "empty": lambda x: F.dropout(x[:0]),
    "integer": lambda x: F.dropout(x.long()),
    "complex": lambda x: F.dropout(x.cfloat()),
    "sparse": lambda x: F.dropout(x.to_sparse()),
    "meta": lambda x: F.dropout(x.to("meta")).stride(),
    "nested": lambda x: F.dropout(torch.nested.nested_tensor([x, x[:2]])).unbind(),
    "jagged": lambda x: F.dropout(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)).values(),
    "subclass": _subclass,
    "attention at p=0": lambda x: attend(x[None, None], dropout_p=0.0),
    "attention at p=2": lambda x: attend(x, dropout_p=2.0),
    "attention at p=-1": lambda x: attend(x, dropout_p=-1.0),
    "attention with a wrong mask": lambda x: attend(x, attn_mask=x),
    "attention with a subclass for a mask": lambda x: attend(x, attn_mask=x[:, :6].as_subclass(Tagged)).tolist(),
    "attention with values that share weights": lambda x: F.scaled_dot_product_attention(
        x, x, torch.stack([x, -x]), dropout_p=0.5, scale=0.1
    ),
    "jagged attention": lambda x: attend(
        torch.nested.nested_tensor([x[:, None], x[:2, None]], layout=torch.jagged).transpose(1, 2)
    ).values(),
    "alpha": lambda x: F.alpha_dropout(x, training=True),
    "torch.func": lambda x: torch.vmap(torch.func.grad(lambda x: F.dropout(x).sum()), randomness="different")(x),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("case", NOT_OURS)
def test_what_no_kernel_serves_is_torchs(device, case, inference):
    x = torch.randn(6, 11, device=device)
    assert_left_to_torch(lambda: torch.inference_mode(inference)(NOT_OURS[case])(x.clone()))


def test_a_wrapper_subclass_is_torchs(device):
    x = torch.randn(6, 11, device=device)
    assert_left_to_torch(lambda: F.dropout(TwoTensor(x, x + 1)).b)


def test_fallbacks_do_not_call_themselves(device, monkeypatch):
    monkeypatch.setattr(rule, "why_not", lambda backend, device: "no compiler")
    monkeypatch.setattr(rule, "_warn_once", lambda device: None)
    x = torch.randn(6, 11, device=device)
    assert_left_to_torch(lambda: [F.dropout(x), functional.dropout(x), functional.dropout(x, shared_dims=(1,))])


@pytest.mark.parametrize("mkldnn", [True, False])
def test_lstm_drops_between_layers(mkldnn, scratch_settings):
    torch.backends.mkldnn.enabled = mkldnn
    lstm = nn.LSTM(4, 8, num_layers=3, dropout=0.5)
    fastdrop.enable()
    assert count_ours(lstm(torch.randn(5, 2, 4))[0]) == 2


ATTENTIONS = {
    "plain": {},
    "causal and scaled": {"is_causal": True, "scale": 0.2, "enable_gqa": True},
    "masked": {"attn_mask": torch.arange(9) % 4 > 0},
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("case", ATTENTIONS)
def test_cpu_attention_is_ours(device, case, autocast):
    x = torch.randn(2, 3, 9, 8)
    with torch.autocast("cpu", enabled=autocast):
        ours = partial(attend, function=functional.scaled_dot_product_attention, **ATTENTIONS[case])
        expected, dtype = seeded(with_gradient, ours, x), attend(x).dtype
        fastdrop.enable()
        assert_same(seeded(with_gradient, partial(attend, **ATTENTIONS[case]), x), expected)
        assert expected[0][0].dtype is dtype
        with torch.inference_mode():
            assert torch.equal(seeded(partial(attend, **ATTENTIONS[case]), x.clone())[0], expected[0][0])


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=str)
def test_attentions_inputs_may_change_or_come_from_inference(device, mask_dtype):
    fastdrop.enable()
    x, found = torch.randn(3, 2, 2, 5, 4, requires_grad=True), []
    with torch.inference_mode():
        cached = (torch.arange(5) % 4 > 0).to(mask_dtype)
    for changes in (False, True):
        torch.manual_seed(1)
        inputs, own = x * 1, cached.clone()
        mask = own.expand(2, 1, 5, 5) if mask_dtype is torch.bool else cached if changes else own
        out = F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2].clone(), mask, 0.3)
        loss = out.mul(out.detach().clone()).sum()
        if changes:
            inputs.zero_(), own.zero_()
            out.detach().resize_(2 * out.numel()).zero_()
        found.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(9, 3, 8), (2, 9, 3, 8)], ids=str)
def test_attentions_output_stays_contiguous(device, shape):
    x = torch.randn(shape).transpose(-3, -2)
    assert attend(x).is_contiguous()
    fastdrop.enable()
    assert attend(x).is_contiguous()


@pytest.mark.parametrize("dtype", [pytest.param(dtype, marks=GPU) for dtype in (torch.float16, torch.float64)])
def test_flash_attention_and_float64_stay_torchs(dtype):
    x = torch.randn(2, 3, 9, 8, device="cuda", dtype=dtype)
    assert_left_to_torch(lambda: attend(x))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_is_reached(device, need_weights):
    layer, x = nn.MultiheadAttention(8, 2, dropout=0.5), torch.randn(5, 3, 8)
    fastdrop.enable()
    assert count_ours(layer(x, x, x, need_weights=need_weights)[0]) == 1


_SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
# Each model's options, and how many dropouts it runs.
MODELS = {
    "Bert": ({"intermediate_size": 32}, 4),
    "GPT2": ({"bos_token_id": 0, "eos_token_id": 0}, 4),
    "Bart": (_BART | {"attention_dropout": 0.1, "activation_dropout": 0.1}, 12),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("name", MODELS)
def test_hugging_face_models_need_no_change(device, name):
    transformers, (options, dropouts) = pytest.importorskip("transformers"), MODELS[name]
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**_SIZES, **options))
    tokens = torch.randint(3, 50, (2, 12), device=device)
    inputs = {"input_ids": tokens, "attention_mask": tokens > 8, "use_cache": False}
    inputs["attention_mask"][:, 0] = True

    def gradients():
        model.zero_grad()
        model(**inputs).last_hidden_state.sin().sum().backward()
        return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]

    model.to(device).eval()
    assert_left_to_torch(gradients)
    out = model.train()(**inputs).last_hidden_state
    attentions = (3 if name == "Bart" else 1) * (device == "cuda")
    assert count_ours(out) == dropouts - attentions
    plain = seeded(gradients)
    for use_reentrant in (True, False):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        torch.testing.assert_close(seeded(gradients), plain)


def _save_products(context, op, *arguments, **named):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "nested": lambda block, x: checkpoint(partial(checkpoint, block, use_reentrant=False), x, use_reentrant=True),
    "selective": partial(
        checkpoint, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, _save_products)
    ),
}


def _block(device):
    layers = nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh(), nn.Dropout1d(0.2)
    return nn.Sequential(*layers, nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True)).to(device)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints_give_the_plain_gradients(device, kind):
    block, x = _block(device), torch.randn(3, 9, 8, device=device, requires_grad=True)

    def gradients(function):
        block.zero_grad()
        function(x).sin().sum().backward()
        return [parameter.grad for parameter in block.parameters()]

    fastdrop.enable()
    torch.testing.assert_close(seeded(gradients, partial(CHECKPOINTS[kind], block)), seeded(gradients, block))


def test_second_and_forward_derivatives_use_the_same_mask(device):
    x = torch.randn(40, device=device, requires_grad=True)
    fastdrop.enable()
    out = seeded(F.dropout, x)[0]
    (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(grad.sum(), x)[0], 8.0 * (out != 0))
    with forward_ad.dual_level():
        dual = seeded(F.dropout, forward_ad.make_dual(x, torch.ones_like(x)))[0]
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, 2.0 * (out != 0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
@pytest.mark.torch_version
def test_a_jit_trace_holds_torchs_ops(device):
    fastdrop.enable()
    traced = torch.jit.trace(lambda x: F.dropout(x), torch.randn(9, device=device), check_trace=False)
    assert {node.kind() for node in traced.graph.nodes()} == {"prim::Constant", "aten::dropout"}


@pytest.mark.slow
def test_exported_graphs_are_torchs():
    class Model(nn.Module):
        def forward(self, x):
            return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), training=False) + F.dropout(x)

    def code():
        program = torch.export.export(Model(), (torch.ones(1, 2, 64, 64),), strict=True)
        return program.graph_module.code, program.run_decompositions().graph_module.code

    stock = code()
    fastdrop.enable()
    assert code() == stock


@pytest.mark.parametrize("reentrant", [False, True])
def test_attention_that_is_recomputed_after_sdpa_kernel_has_ended(device, reentrant, without_cudnn_attention):
    x = torch.randn(2, 3, 9, 8, device=device, dtype=torch.float16)
    mask = torch.ones(9, 9, dtype=torch.bool, device=device).tril()
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

    def gradient():
        leaf, attention = x.clone().requires_grad_(), lambda x: F.scaled_dot_product_attention(x, x, x, mask, 0.5)
        with sdpa_kernel(backends):
            out = checkpoint(attention, leaf, use_reentrant=reentrant)
        out.sum().backward()
        return leaf.grad

    assert_left_to_torch(gradient)
