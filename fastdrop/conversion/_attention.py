"""`attend`, and the rules for models that write attention out.

Each rule's `assumes` is the same code with the softmax written out, which is what gets compared with the class.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdrop.backends.reference import Softmax
from fastdrop.dropouts import Dropout
from fastdrop.ops import biased_attention
from fastdrop.sequential import FunctionalDropout, is_stock


def fuses(dropout: Any, as_in_training: bool = False) -> bool:
    """Whether it drops something, and nobody would see that the weights never reach it."""
    is_plain = type(dropout) is FunctionalDropout or is_stock(dropout, (nn.Dropout, Dropout))
    return (
        is_plain and (dropout.training or as_in_training) and dropout.p > 0 and not getattr(dropout, "shared_dims", ())
    )


def attend(
    query: Tensor,
    keys: Tensor,
    value: Tensor,
    dropout: Any,
    attn_mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    bias_is_finite: bool = False,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """dropout(softmax(scale * query @ keys^T + bias + attn_mask)) @ value, as a step of a rule.

    `dropout` is a module or a FunctionalDropout. If it is hooked, or of another class, it is called on the weights.
    `bias_is_finite` promises that the bias hides nothing, so that attn_mask's lowest floats may be skipped.
    """
    if is_causal and (attn_mask is not None or bias is not None):
        raise ValueError("attn_mask and bias must be None when is_causal is True")
    inputs = query, keys, value, attn_mask, bias
    if fuses(dropout):
        return biased_attention.call(None, dropout.p, True, inputs, (is_causal, scale, bias_is_finite))
    return biased_attention.written_out(inputs, Softmax(is_causal, scale), dropout)


def _has_one_batch_dim(x: Tensor) -> bool:
    """Asked as the class unpacks the shape, so that the check need not try every other length."""
    return len(x.shape[:-1]) == 2


def _mpnet(self: Any, hidden_states: Tensor, mix: Callable[..., tuple], *terms: Any) -> tuple:
    """The output and the weights, which a fused `mix` does not have."""
    shape = (*hidden_states.shape[:-1], -1, self.attention_head_size)
    q, k, v = (layer(hidden_states).view(shape).transpose(1, 2) for layer in (self.q, self.k, self.v))
    h, weights = mix(self, q, k, v, *terms)
    h = h.permute(0, 2, 1, 3).contiguous()
    return self.o(h.view(*(h.size()[:-2] + (self.all_head_size,)))), weights  # noqa: RUF005


def _mpnet_fused(self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any) -> tuple:
    is_additive = mask is None or mask.is_floating_point()
    return attend(
        q, k, v, self.dropout, mask if is_additive else mask.to(q.dtype), bias=bias, bias_is_finite=True
    ), None


def _mpnet_written_out(self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any) -> tuple:
    scores = torch.matmul(q, k.transpose(-1, -2)) / math.sqrt(self.attention_head_size)
    if bias is not None:
        scores += bias
    weights = self.dropout(F.softmax(scores if mask is None else scores + mask, dim=-1))
    return torch.matmul(weights, v), weights


def mpnet(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    position_bias: Any = None,
    output_attentions: Any = False,
) -> Any:
    if output_attentions or not fuses(self.dropout) or not _has_one_batch_dim(hidden_states):
        return NotImplemented
    return _mpnet(self, hidden_states, _mpnet_fused, attention_mask, position_bias)[:1]


def unfused_mpnet(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    position_bias: Any = None,
    output_attentions: Any = False,
) -> Any:
    if not _has_one_batch_dim(hidden_states):
        return NotImplemented
    out, weights = _mpnet(self, hidden_states, _mpnet_written_out, attention_mask, position_bias)
    return (out, weights) if output_attentions else (out,)


def _deberta(self: Any, mix: Callable[..., tuple], hidden_states: Tensor, query_states: Any, *others: Any) -> tuple:
    """Its projections have the heads inside the batch."""
    sources = hidden_states if query_states is None else query_states, hidden_states, hidden_states
    layers = zip((self.query_proj, self.key_proj, self.value_proj), sources, strict=True)
    q, k, v = (self.transpose_for_scores(layer(x), self.num_attention_heads) for layer, x in layers)
    terms = 1 + ("c2p" in self.pos_att_type) + ("p2c" in self.pos_att_type)
    h, weights = mix(self, q, k, v, terms, *others)
    h = h.permute(0, 2, 1, 3).contiguous()
    return h.view(h.size()[:-2] + (-1,)), weights  # noqa: RUF005


def _relative_scores(self: Any, q: Tensor, k: Tensor, terms: int, positions: Any, embeddings: Any) -> Any:
    if not self.relative_attention:
        return None
    return self.disentangled_attention_bias(q, k, positions, self.pos_dropout(embeddings), terms)


def _by_head(self: Any, x: Tensor) -> Tensor:
    return x.view(-1, self.num_attention_heads, x.size(-2), x.size(-1))


def _deberta_fused(self: Any, q: Tensor, k: Tensor, v: Tensor, terms: int, mask: Tensor, *rest: Any) -> tuple:
    relative, shown = _relative_scores(self, q, k, terms, *rest), mask.bool()
    scores = _by_head(self, relative) if isinstance(relative, Tensor) else q.new_zeros(())
    # In a row that hides every key the class weighs all alike, and no gradient reaches the scores.
    shows_any = shown.any(-1, keepdim=True)
    scores = torch.where(shown, scores, torch.where(shows_any, -torch.inf, q.new_zeros(())))
    q, k, v = _by_head(self, q) * shows_any, _by_head(self, k), _by_head(self, v)
    return attend(q, k, v, self.dropout, scores, scale=(q.shape[-1] * terms) ** -0.5), None


def _deberta_written_out(self: Any, q: Tensor, k: Tensor, v: Tensor, terms: int, mask: Tensor, *rest: Any) -> tuple:
    divisor = torch.sqrt(torch.tensor(q.size(-1), dtype=torch.float) * terms)
    scores = torch.bmm(q, k.transpose(-1, -2) / divisor.to(q.dtype))
    relative = _relative_scores(self, q, k, terms, *rest)
    scores = _by_head(self, scores if relative is None else scores + relative)
    weights = self.dropout(F.softmax(scores.masked_fill(~mask.bool(), torch.finfo(q.dtype).min), dim=-1))
    return _by_head(self, torch.bmm(weights.view(-1, weights.size(-2), weights.size(-1)), v)), weights


def deberta(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor,
    output_attentions: Any = False,
    query_states: Any = None,
    relative_pos: Any = None,
    rel_embeddings: Any = None,
) -> Any:
    if output_attentions or not fuses(self.dropout):
        return NotImplemented
    return _deberta(self, _deberta_fused, hidden_states, query_states, attention_mask, relative_pos, rel_embeddings)


def unfused_deberta(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor,
    output_attentions: Any = False,
    query_states: Any = None,
    relative_pos: Any = None,
    rel_embeddings: Any = None,
) -> Any:
    others = attention_mask, relative_pos, rel_embeddings
    out, weights = _deberta(self, _deberta_written_out, hidden_states, query_states, *others)
    return out, weights if output_attentions else None
