"""The built-in rules: forwards for training mode, written around `chain`.

A rule returns NotImplemented, before it has run anything, to leave a call to the class's own forward. Where a rule
branches on `is_stock`, the unfused branch is what gets compared with that forward.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastdrop.runtime.private import canonical_mask, none_or_dtype
from fastdrop.sequential import DROPOUTS, chain, is_stock


def _attend(layer: Any, x: Tensor, source: Tensor, mask: Any, padding: Any, is_causal: Any) -> Tensor:
    return layer(x, source, source, attn_mask=mask, key_padding_mask=padding, is_causal=is_causal, need_weights=False)[
        0
    ]


def encoder_layer(
    self: Any, src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
) -> Tensor:
    padding = canonical_mask(
        mask=src_key_padding_mask,
        mask_name="src_key_padding_mask",
        other_type=none_or_dtype(src_mask),
        other_name="src_mask",
        target_type=src.dtype,
    )
    mask = canonical_mask(
        mask=src_mask, mask_name="src_mask", other_type=None, other_name="", target_type=src.dtype, check_other=False
    )
    first, norm1, norm2 = self.norm_first, self.norm1, self.norm2
    h = norm1(src) if first else src
    h = _attend(self.self_attn, h, h, mask, padding, is_causal)
    x = chain(h, self.dropout1, residual=src, norm=None if first else norm1)
    steps = self.linear1, self.activation, self.dropout, self.linear2, self.dropout2
    return chain(norm2(x) if first else x, *steps, residual=x, norm=None if first else norm2)


def decoder_layer(
    self: Any,
    tgt: Tensor,
    memory: Tensor,
    tgt_mask: Any = None,
    memory_mask: Any = None,
    tgt_key_padding_mask: Any = None,
    memory_key_padding_mask: Any = None,
    tgt_is_causal: bool = False,
    memory_is_causal: bool = False,
) -> Tensor:
    first, norm1, norm2, norm3 = self.norm_first, self.norm1, self.norm2, self.norm3
    h = norm1(tgt) if first else tgt
    h = _attend(self.self_attn, h, h, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
    x = chain(h, self.dropout1, residual=tgt, norm=None if first else norm1)
    h = norm2(x) if first else x
    h = _attend(self.multihead_attn, h, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
    x = chain(h, self.dropout2, residual=x, norm=None if first else norm2)
    steps = self.linear1, self.activation, self.dropout, self.linear2, self.dropout3
    return chain(norm3(x) if first else x, *steps, residual=x, norm=None if first else norm3)


def _casts_inside(dropout: Any, layer: Any) -> bool:
    """Whether a cast beside this dropout can move into the fused call, with nobody there to see the difference."""
    return is_stock(dropout, DROPOUTS) and not dropout.inplace and is_stock(layer, (nn.Linear,))


def bert_output(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
    return chain(hidden_states, self.dense, self.dropout, residual=input_tensor, norm=self.LayerNorm)


def gpt2_mlp(self: Any, hidden_states: Tensor) -> Tensor:
    return chain(hidden_states, self.c_fc, self.act, self.c_proj, self.dropout)


def _t5_output(self: Any, x: Tensor, *activation: Any) -> Tensor:
    """T5 may hold `wo` in a wider dtype than the rest."""
    dropout, layer = self.dropout, self.wo
    weight = layer.weight
    if _casts_inside(dropout, layer):
        cast = None if x.dtype == weight.dtype else weight.dtype
        return chain(x, *activation, dropout, layer, compute_dtype=cast)
    x = chain(x, *activation, dropout)
    casts = isinstance(weight, Tensor) and x.dtype != weight.dtype and weight.dtype != torch.int8
    return layer(x.to(weight.dtype) if casts else x)


def t5_dense(self: Any, hidden_states: Tensor) -> Tensor:
    return _t5_output(self, self.wi(hidden_states), self.act)


def t5_gated_dense(self: Any, hidden_states: Tensor) -> Tensor:
    return _t5_output(self, self.act(self.wi_0(hidden_states)) * self.wi_1(hidden_states))


def t5_feed_forward(self: Any, hidden_states: Tensor) -> Tensor:
    return chain(hidden_states, self.layer_norm, self.DenseReluDense, self.dropout, residual=hidden_states)


def t5_self_attention(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    position_bias: Any = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple:
    options = {"mask": attention_mask, "position_bias": position_bias, "cache": cache}
    out, bias, weights = self.SelfAttention(self.layer_norm(hidden_states), **options, **kwargs)
    return chain(out, self.dropout, residual=hidden_states), bias, weights


def t5_cross_attention(
    self: Any,
    hidden_states: Tensor,
    key_value_states: Tensor,
    attention_mask: Any = None,
    position_bias: Any = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple:
    options = {"key_value_states": key_value_states, "mask": attention_mask, "position_bias": position_bias}
    out, bias, weights = self.EncDecAttention(self.layer_norm(hidden_states), cache=cache, **options, **kwargs)
    return chain(out, self.dropout, residual=hidden_states), bias, weights


def timm_mlp_steps(self: Any) -> tuple:
    norm = self.norm
    if is_stock(norm, (nn.Identity,)):
        return self.fc1, self.act, self.drop1, self.fc2, self.drop2
    return self.fc1, self.act, self.drop1, norm, self.fc2, self.drop2


def timm_mlp(self: Any, x: Tensor) -> Tensor:
    return chain(x, *timm_mlp_steps(self))
