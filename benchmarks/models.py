"""The whole models of the benchmark, with random weights. Only the BERT and Llama cases need transformers and peft."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
VOCABULARY = 1000  # small, so that the embedding's gradient does not outweigh the layers


class Workload(NamedTuple):
    """A stock float32 model on the CPU, in training mode. A step is `loss(model, inputs(...)).backward()`."""

    model: nn.Module
    inputs: Callable[[str, torch.dtype], Inputs]
    loss: Callable[[nn.Module, Inputs], Tensor]


def _tokens(*shape: int) -> Callable[[str, torch.dtype], Inputs]:
    return lambda device, dtype: {"input_ids": torch.randint(VOCABULARY, shape, device=device)}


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
