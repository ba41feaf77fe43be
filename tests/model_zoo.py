"""Small models from the real libraries, and the comparison of a converted model with its stock twin."""

import copy
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import Masked
from torch import nn

import fastdrop
from fastdrop.dropouts import TWINS, shared_dims_of

P = 0.25
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


class Case(NamedTuple):
    model: nn.Module
    inputs: dict
    pick: Callable = lambda out: out

    def to(self, device, dtype=torch.float32):
        inputs = {
            name: value if value is None else value.to(device, dtype if value.is_floating_point() else None)
            for name, value in self.inputs.items()
        }
        return self._replace(model=self.model.to(device, dtype).train(), inputs=inputs)

    def copy(self):
        return self._replace(model=copy.deepcopy(self.model))

    def __call__(self):
        return self.pick(self.model(**self.inputs))


def _padding(batch, length):
    return torch.arange(length).expand(batch, -1) >= torch.arange(length, length - batch, -1)[:, None]


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 24, P, **{"batch_first": True, **options})
    return Case(layer, {"src": torch.randn(5, 5, 16), "src_key_padding_mask": _padding(5, 5)})


def decoder(**options):
    inputs = {"tgt": torch.randn(5, 3, 16), "memory": torch.randn(4, 3, 16), "memory_key_padding_mask": _padding(3, 4)}
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    return Case(nn.TransformerDecoderLayer(16, 2, 24, P, **options), inputs | {"tgt_mask": causal})


def _hugging_face(name, extra_inputs=(), inputs=None, **config):
    transformers = pytest.importorskip("transformers")
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = getattr(transformers, f"{name}Model")(
        getattr(transformers, f"{name}Config")(vocab_size=20, **tokens, **config)
    )
    inputs = (inputs or {"input_ids": torch.randint(3, 20, (3, 6))}) | {
        name: torch.randint(3, 20, (3, 6)) for name in extra_inputs
    }
    return Case(model, inputs, lambda out: out.last_hidden_state)


_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}


def bert(name="Bert"):
    return _hugging_face(name, hidden_dropout_prob=P, **_SIZES)


def gpt2():
    return _hugging_face("GPT2", n_embd=16, n_head=2, n_layer=1, resid_pdrop=P, use_cache=False)


def t5(**config):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    return _hugging_face("T5", ["decoder_input_ids"], dropout_rate=P, use_cache=False, **sizes, **config)


def vit():
    images = {"pixel_values": torch.randn(2, 3, 8, 8)}
    return _hugging_face("ViT", inputs=images, image_size=8, patch_size=4, hidden_dropout_prob=P, **_SIZES)


def distilbert(**config):
    return _hugging_face("DistilBert", dim=16, hidden_dim=24, n_heads=2, n_layers=1, dropout=P, **config)


def wav2vec2(**config):
    sizes = {"conv_dim": (4,), "conv_stride": (2,), "conv_kernel": (2,), "num_conv_pos_embeddings": 2, **_SIZES}
    return _hugging_face(
        "Wav2Vec2", inputs={"input_values": torch.randn(2, 12)}, layerdrop=0.0, mask_time_prob=0.0, **sizes, **config
    )


def _encoder_decoder(name, **config):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    return _hugging_face(name, ["decoder_input_ids"], d_model=16, dropout=P, use_cache=False, **sizes, **config)


def bart():
    case = _encoder_decoder("Bart", activation_dropout=0.1, max_position_embeddings=8)
    return case._replace(inputs=case.inputs | {"attention_mask": ~_padding(3, 6)})


def whisper():
    sound = {"input_features": torch.randn(3, 4, 10)}
    return _encoder_decoder("Whisper", inputs=sound, decoder_start_token_id=1, num_mel_bins=4, max_source_positions=5)


def opt(**config):
    sizes = {"hidden_size": 16, "ffn_dim": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    return _hugging_face("OPT", dropout=P, use_cache=False, **sizes, **config)


def resnet_block(**options):
    block = pytest.importorskip("diffusers.models.resnet").ResnetBlock2D
    model = block(**{"in_channels": 4, "temb_channels": 6, "groups": 2, "dropout": P, **options})
    embedding = None if model.time_emb_proj is None else torch.randn(2, 6)
    return Case(model, {"input_tensor": torch.randn(2, 4, 5, 5), "temb": embedding})


def lora(base=None, **config):
    peft = pytest.importorskip("peft")
    base = base or _hugging_face("Llama", use_cache=False, **_SIZES)
    config = {"r": 4, "lora_dropout": P, "init_lora_weights": False, "target_modules": "all-linear", **config}
    return base._replace(model=peft.get_peft_model(base.model, peft.LoraConfig(**config)))


def timm_vit():
    vit = pytest.importorskip("timm").models.VisionTransformer
    model = vit(8, 4, num_classes=3, embed_dim=16, depth=2, num_heads=2, proj_drop_rate=P)
    return Case(model, {"x": torch.randn(8, 3, 8, 8)})


def timm_mlp(**options):
    return Case(pytest.importorskip("timm").layers.Mlp(6, 12, drop=P, **options), {"x": torch.randn(2, 6, 6, 6)})


def torchvision_vit():
    model = pytest.importorskip("torchvision").models.VisionTransformer(8, 4, 1, 2, 16, 24, dropout=P, num_classes=3)
    nn.init.normal_(model.heads.head.weight)  # it starts at zero, which would hide every mask
    return Case(model, {"x": torch.randn(2, 3, 8, 8)})


def squeezenet():
    model = pytest.importorskip("torchvision").models.squeezenet1_1(num_classes=3)
    return Case(model.classifier, {"input": torch.randn(2, 512, 3, 3)})


def sequential():
    layers = nn.Linear(6, 12), nn.ReLU(inplace=True), nn.Dropout(P), nn.Linear(12, 6), nn.Dropout1d(P)
    return Case(nn.Sequential(*layers), {"input": torch.randn(3, 4, 6)})


# Each builder, and how often a training step calls (dropout, dropout_linear, linear_dropout, dropout_add_layer_norm).
CASES = {
    "sequential": (sequential, (1, 1, 0, 0)),
    "encoder": (encoder, (0, 1, 0, 2)),
    "encoder_pre_norm": (lambda: encoder(norm_first=True, activation="gelu", batch_first=False), (2, 1, 0, 0)),
    "decoder": (lambda: decoder(activation=torch.tanh, bias=False), (0, 1, 0, 3)),
    "decoder_pre_norm": (lambda: decoder(norm_first=True), (3, 1, 0, 0)),
    "bert": (bert, (1, 0, 0, 2)),
    "roberta": (lambda: bert("Roberta"), (1, 0, 0, 2)),
    "gpt2": (gpt2, (2, 0, 1, 0)),
    "t5": (t5, (9, 2, 0, 0)),
    "t5_gated": (lambda: t5(feed_forward_proj="gated-gelu"), (9, 2, 0, 0)),
    "vit": (vit, (3, 0, 0, 0)),
    "distilbert": (distilbert, (1, 0, 0, 1)),
    "wav2vec2": (wav2vec2, (1, 1, 0, 2)),
    "wav2vec2_pre_norm": (lambda: wav2vec2(do_stable_layer_norm=True, adapter_attn_dim=4), (3, 1, 0, 0)),
    "bart": (bart, (0, 2, 0, 5)),
    "whisper": (whisper, (3, 0, 2, 0)),
    "opt": (opt, (1, 0, 1, 0)),
    "opt_post_norm": (lambda: opt(do_layer_norm_before=False, word_embed_proj_dim=8), (0, 0, 1, 1)),
    "resnet_block": (resnet_block, (0, 0, 0, 0)),
    "llama_lora": (lora, (0, 0, 0, 0)),
    "bert_lora": (lambda: lora(bert(), target_modules=["query", "dense"]), (1, 0, 0, 2)),
    "timm_vit": (timm_vit, (4, 2, 0, 0)),
    "timm_mlp_norm": (lambda: timm_mlp(norm_layer=nn.LayerNorm), (0, 0, 2, 0)),
    "timm_mlp_conv": (lambda: timm_mlp(use_conv=True), (1, 0, 0, 0)),
    "torchvision_vit": (torchvision_vit, (3, 1, 0, 0)),
    "squeezenet": (squeezenet, (0, 0, 0, 0)),
}
COUNTED = ("dropout", "dropout_linear", "linear_dropout", "dropout_add_layer_norm")


def build(name, device="cpu", dtype=torch.float32):
    return CASES[name][0]().to(device, dtype)


def with_fastdrop_masks(case):
    """A stock copy whose dropouts draw keys as fastdrop's do, and apply their masks in plain PyTorch."""

    def masked(module, p, dims):
        def forward(input):
            drops = module.training and p
            return Masked(p, fastdrop.new_key(input.device), dims(input))(input) if drops else input

        module.forward = forward

    def call(input, p, training):
        return Masked(p, fastdrop.new_key(input.device), ())(input) if training and p else input

    case = case.copy()
    for module in case.model.modules():
        if type(module) in TWINS:
            masked(module, module.p, lambda x, module=module: shared_dims_of(module, x.dim()))
        elif (
            type(module).__name__.endswith(("EncoderLayer", "DecoderLayer"))
            and type(getattr(module, "dropout", 0)) is float
        ):
            module.forward = mock.patch.object(F, "dropout", call)(module.forward)  # it calls F.dropout itself
    return case


def step(case, seed=1, wrap=lambda forward: forward):
    """The output and every parameter's gradient, by name."""
    torch.manual_seed(seed)
    case.model.zero_grad()
    model, inputs, pick = case
    out = wrap(lambda: pick(model(**inputs)))()
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    (out * weights.to(out)).sum().backward()
    grads = {name: p.grad.clone() for name, p in case.model.named_parameters() if p.grad is not None}
    return {"out": out.detach(), **grads}


def assert_converts(case, change=lambda model: None):
    """Converts a float64 case, applies `change` to it and to its stock twin, and compares a step of each."""
    stock = with_fastdrop_masks(case)
    fastdrop.convert(case.model)
    for model in (stock.model, case.model):
        torch.manual_seed(0)
        change(model)
    torch.testing.assert_close(step(case), step(stock))


def statuses(model):
    return {site.name: site.status for site in fastdrop.explain(model).sites}


def details(model):
    return {site.name: site.detail for site in fastdrop.explain(model).sites}


def record_calls(monkeypatch):
    """A fixture: the names of the functions in fastdrop.functional that get called."""
    seen = []

    def spy_on(name, original):
        monkeypatch.setattr(fastdrop.functional, name, lambda *a, **k: seen.append(name) or original(*a, **k))

    for name in COUNTED:
        spy_on(name, getattr(fastdrop.functional, name))
    return seen
