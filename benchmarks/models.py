"""The whole models of the benchmark, with random weights. Some need transformers, and the Llama case peft too."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
VOCABULARY = 1000  # small, so that the embedding's gradient does not outweigh the layers


class Workload(NamedTuple):
    """A stock float32 model on the CPU, in training mode. A step is `loss(model, inputs(...)).backward()`."""

    model: nn.Module
    inputs: Callable[[str, torch.dtype], Inputs]
    loss: Callable[[nn.Module, Inputs], Tensor]


def _tokens(*shape: int, name: str = "input_ids") -> Callable[[str, torch.dtype], Inputs]:
    return lambda device, dtype: {name: torch.randint(VOCABULARY, shape, device=device)}


def spread_lengths(batch: int, tokens: int, device: str) -> Tensor:
    """Which tokens of a padded batch are real. The lengths run evenly from a quarter of `tokens` to all."""
    return (torch.arange(tokens) < torch.linspace(tokens, tokens // 4, batch)[:, None]).to(device)


def _hidden_state_loss(model: nn.Module, inputs: Inputs) -> Tensor:
    return model(**inputs).last_hidden_state.mean()


def encoder_layer(p: float, attention_p: float | None = 0.0, large: bool = False) -> Workload:
    width, heads, shape = (1024, 16, (32, 512)) if large else (256, 4, (16, 128))
    model = nn.TransformerEncoderLayer(width, heads, 4 * width, p, batch_first=True)
    model.self_attn.dropout = 0.1 if attention_p is None else attention_p

    def inputs(device: str, dtype: torch.dtype) -> Inputs:
        return {"src": torch.randn(*shape, width, device=device, dtype=dtype, requires_grad=True)}

    return Workload(model, inputs, lambda model, inputs: model(**inputs).mean())


def bert(p: float, attention_p: float | None = 0.0, large: bool = False) -> Workload:
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=VOCABULARY, num_hidden_layers=12 if large else 2, hidden_dropout_prob=p)
    if attention_p is not None:
        config.attention_probs_dropout_prob = attention_p
    model = BertModel(config, add_pooling_layer=False).train()
    return Workload(model, _tokens(32, 512) if large else _tokens(8, 128), _hidden_state_loss)


def llama_lora(p: float, attention_p: float | None = 0.0, large: bool = False) -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaModel

    width, inner, heads, layers = (2048, 5632, 16, 4) if large else (512, 1376, 8, 2)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        use_cache=False,
    )
    if attention_p is not None:
        config.attention_dropout = attention_p
    model = get_peft_model(LlamaModel(config), LoraConfig(r=16, lora_dropout=p, target_modules="all-linear")).train()
    return Workload(model, _tokens(8, 1024) if large else _tokens(8, 128), _hidden_state_loss)


# `attention_p=None` is the library's default: 0.1, 0.1 and 0. `large` sizes the model and its batch for a GPU.
MODELS = {"encoder_layer": encoder_layer, "bert": bert, "llama_lora": llama_lora}


# The rest of this file serves benchmarks/whole.py. Each builder takes the tokens in a sequence, the batch and the
# depth, and gives a model in its library's default configuration at a published width.


def _floats(name: str, *shape: int) -> Callable[[str, torch.dtype], Inputs]:
    return lambda device, dtype: {name: torch.randn(shape, device=device, dtype=dtype)}


def _hugging_face(name: str, *makers: Callable[[str, torch.dtype], Inputs], **settings: Any) -> Workload:
    import transformers

    config = getattr(transformers, f"{name}Config")(vocab_size=VOCABULARY, use_cache=False, **settings)

    def inputs(device: str, dtype: torch.dtype) -> Inputs:
        return {key: value for make in makers for key, value in make(device, dtype).items()}

    return Workload(getattr(transformers, f"{name}Model")(config).train(), inputs, _hidden_state_loss)


_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _text(name: str, tokens: int, batch: int, **settings: Any) -> Workload:
    return _hugging_face(name, _tokens(batch, tokens), **_SPECIAL_TOKENS, **settings)


def _both_sides(**sizes: int) -> dict[str, int]:
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


def _default(name: str, depth: str = "num_hidden_layers") -> Callable[[int, int, int], Workload]:
    return lambda tokens, batch, layers: _text(name, tokens, batch, **{depth: layers})


def _t5(tokens: int, batch: int, layers: int) -> Workload:
    targets = _tokens(batch, tokens, name="decoder_input_ids")
    return _hugging_face("T5", _tokens(batch, tokens), targets, num_layers=layers // 2)


def _bart(tokens: int, batch: int, layers: int) -> Workload:
    sizes = _both_sides(layers=layers // 2, attention_heads=12, ffn_dim=3072)
    return _text("Bart", tokens, batch, d_model=768, **sizes)


def _whisper(tokens: int, batch: int, layers: int) -> Workload:
    """Its default has no dropout. The decoder has 448 positions."""
    audio = _floats("input_features", batch, 80, 2 * tokens)
    inputs = audio, _tokens(batch, min(tokens, 448), name="decoder_input_ids")
    sizes = {**_both_sides(layers=layers // 2), "max_source_positions": tokens}
    rates = {"dropout": 0.1, "attention_dropout": 0.1}
    return _hugging_face("Whisper", *inputs, decoder_start_token_id=1, **_SPECIAL_TOKENS, **sizes, **rates)


def _vit(tokens: int, batch: int, layers: int) -> Workload:
    """Its default has no dropout. The class token comes on top of `tokens` patches."""
    size = (16 * tokens // 8, 16 * 8)
    rates = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    return _hugging_face(
        "ViT", _floats("pixel_values", batch, 3, *size), image_size=size, num_hidden_layers=layers, **rates
    )


def _transformer(tokens: int, batch: int, layers: int) -> Workload:
    def inputs(device: str, dtype: torch.dtype) -> Inputs:
        sequences = {name: torch.randn(tokens, batch, 512, device=device, dtype=dtype) for name in ("src", "tgt")}
        return sequences | {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(tokens, device, dtype)}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor")
        model = nn.Transformer(num_encoder_layers=layers // 2, num_decoder_layers=layers // 2)
    return Workload(model, inputs, lambda model, inputs: model(**inputs).mean())


class _GPTBlock(nn.Module):
    def __init__(self, width: int, heads: int, p: float) -> None:
        super().__init__()
        self.heads, self.attention_dropout = heads, p
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out, self.drop = nn.Linear(width, width), nn.Dropout(p)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down, nn.Dropout(p))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, 2))
        p = self.attention_dropout if self.training else 0.0
        attended = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        x = x + self.drop(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.mlp(x)


class SmallGPT(nn.Module):
    """A GPT as people write it by hand. No rule knows its blocks."""

    def __init__(self, tokens: int, layers: int, width: int = 384, heads: int = 6, p: float = 0.1) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.zeros(tokens, width))
        blocks = [_GPTBlock(width, heads, p) for _ in range(layers)]
        self.body = nn.Sequential(nn.Dropout(p), *blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.body(self.words(input_ids) + self.positions)


def _small_gpt(tokens: int, batch: int, layers: int) -> Workload:
    return Workload(SmallGPT(tokens, layers), _tokens(batch, tokens), lambda model, inputs: model(**inputs).mean())


def _marian(tokens: int, batch: int, layers: int) -> Workload:
    """At the width of the OPUS-MT models."""
    sizes = _both_sides(layers=layers // 2, attention_heads=8, ffn_dim=2048)
    inputs = _tokens(batch, tokens), _tokens(batch, tokens, name="decoder_input_ids")
    return _hugging_face("Marian", *inputs, d_model=512, decoder_start_token_id=0, **_SPECIAL_TOKENS, **sizes)


def _padded(build: Callable[[int, int, int], Workload]) -> Callable[[int, int, int], Workload]:
    """On a batch whose lengths run from a quarter of the longest to all of it."""

    def padded(tokens: int, batch: int, layers: int) -> Workload:
        stock = build(tokens, batch, layers)

        def inputs(device: str, dtype: torch.dtype) -> Inputs:
            return stock.inputs(device, dtype) | {"attention_mask": spread_lengths(batch, tokens, device).long()}

        return stock._replace(inputs=inputs)

    return padded


def _mpnet(tokens: int, batch: int, layers: int) -> Workload:
    return _text("MPNet", tokens, batch, num_hidden_layers=layers, max_position_embeddings=tokens + 2)


def _deberta(tokens: int, batch: int, layers: int) -> Workload:
    """DeBERTa-v3's base size."""
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "num_hidden_layers": layers}
    positions = {"position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
    return _text("DebertaV2", tokens, batch, **sizes, **positions, relative_attention=True, share_att_key=True)


class Family(NamedTuple):
    build: Callable[[int, int, int], Workload]
    longest: int = 1024  # tokens


# Nothing was tuned on Marian, ELECTRA and GPTBigCode.
FAMILIES = {
    "BERT": Family(_default("Bert"), 512),
    "GPT-2": Family(_default("GPT2", "n_layer")),
    "T5": Family(_t5),
    "BART": Family(_bart),
    "Whisper": Family(_whisper),
    "ViT": Family(_vit),
    "nn.Transformer": Family(_transformer),
    "small GPT": Family(_small_gpt),
    "Marian": Family(_marian),
    "ELECTRA": Family(_default("Electra"), 512),
    "GPTBigCode": Family(_default("GPTBigCode", "n_layer")),
    "padded BERT": Family(_padded(_default("Bert")), 512),
    "padded GPT-2": Family(_padded(_default("GPT2", "n_layer"))),
    "padded T5": Family(_padded(_t5)),
    "padded MPNet": Family(_padded(_mpnet), 512),
    "padded DeBERTa": Family(_padded(_deberta), 512),
}
