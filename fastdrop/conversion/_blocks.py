"""Rules for the blocks of Hugging Face's transformers and diffusers.

A block whose dropouts are all off runs its own forward, which costs the host less than a rule that fuses nothing.
"""

from typing import Any

import torch
from torch import Tensor

from fastdrop.conversion._inlining import steps_of
from fastdrop.sequential import FunctionalDropout, chain


def vit_layer(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    if not getattr(self.dropout, "p", 0):
        return NotImplemented
    h, _ = self.attention(self.layernorm_before(hidden_states), attention_mask, **kwargs)
    x = chain(h, self.dropout, residual=hidden_states)
    return chain(x, self.layernorm_after, self.mlp, self.dropout, residual=x)


def distilbert_ffn_steps(self: Any) -> tuple:
    return () if self.chunk_size_feed_forward > 0 else (self.lin1, self.activation, self.lin2, self.dropout)


def distilbert_ffn(self: Any, input: Tensor) -> Any:
    steps = distilbert_ffn_steps(self)
    return chain(input, *steps) if steps else NotImplemented


def distilbert_block(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Tensor:
    h, _ = self.attention(hidden_states, attention_mask=attention_mask, **kwargs)
    x = self.sa_layer_norm(h + hidden_states)
    return chain(x, *steps_of(self.ffn), residual=x, norm=self.output_layer_norm)


def wav2vec2_ffn_steps(self: Any) -> tuple:
    up, activation, dropout = self.intermediate_dense, self.intermediate_act_fn, self.intermediate_dropout
    return up, activation, dropout, self.output_dense, self.output_dropout


def wav2vec2_ffn(self: Any, hidden_states: Tensor) -> Tensor:
    return chain(hidden_states, *wav2vec2_ffn_steps(self))


def wav2vec2_layer(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Tensor:
    h, _ = self.attention(hidden_states, attention_mask=attention_mask, **kwargs)
    x = chain(h, self.dropout, residual=hidden_states, norm=self.layer_norm)
    return chain(x, *steps_of(self.feed_forward), residual=x, norm=self.final_layer_norm)


def wav2vec2_pre_norm_layer(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Tensor:
    h, _ = self.attention(self.layer_norm(hidden_states), attention_mask=attention_mask, **kwargs)
    x = chain(h, self.dropout, residual=hidden_states)
    x = chain(self.final_layer_norm(x), *steps_of(self.feed_forward), residual=x)
    return x if self.adapter_layer is None else x + self.adapter_layer(x)


def _feed_forward(self: Any, x: Tensor, residual: Tensor, norm: Any = None) -> Tensor:
    """BART's and Whisper's."""
    inner, outer = FunctionalDropout(self.activation_dropout), FunctionalDropout(self.dropout)
    return chain(x, self.fc1, self.activation_fn, inner, self.fc2, outer, residual=residual, norm=norm)


def _clamp(x: Tensor) -> Tensor:
    limit = torch.finfo(x.dtype).max - 1000
    return torch.clamp(x, min=-limit, max=limit)


def bart_encoder_layer(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    if not (self.dropout or self.activation_dropout):
        return NotImplemented
    h, _ = self.self_attn(hidden_states, attention_mask=attention_mask, **kwargs)
    x = chain(h, FunctionalDropout(self.dropout), residual=hidden_states, norm=self.self_attn_layer_norm)
    x = _feed_forward(self, x, x, self.final_layer_norm)
    return _clamp(x) if x.dtype == torch.float16 and not torch.isfinite(x).all() else x


def bart_decoder_layer(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    cache: Any = None,
    use_cache: Any = True,
    **kwargs: Any,
) -> Any:
    if not (self.dropout or self.activation_dropout):
        return NotImplemented
    dropout = FunctionalDropout(self.dropout)
    h, _ = self.self_attn(hidden_states, cache=cache, attention_mask=attention_mask, **kwargs)
    x = chain(h, dropout, residual=hidden_states, norm=self.self_attn_layer_norm)
    if encoder_hidden_states is not None:
        h, _ = self.encoder_attn(
            x, key_value_states=encoder_hidden_states, attention_mask=encoder_attention_mask, cache=cache, **kwargs
        )
        x = chain(h, dropout, residual=x, norm=self.encoder_attn_layer_norm)
    return _feed_forward(self, x, x, self.final_layer_norm)


def whisper_encoder_layer(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    if not (self.dropout or self.activation_dropout):
        return NotImplemented
    h = self.self_attn_layer_norm(hidden_states)
    h, _ = self.self_attn(hidden_states=h, attention_mask=attention_mask, **kwargs)
    x = chain(h, FunctionalDropout(self.dropout), residual=hidden_states)
    x = _feed_forward(self, self.final_layer_norm(x), x)
    return _clamp(x) if x.dtype == torch.float16 else x


def whisper_decoder_layer(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    cache: Any = None,
    use_cache: Any = True,
    **kwargs: Any,
) -> Any:
    if not (self.dropout or self.activation_dropout):
        return NotImplemented
    dropout = FunctionalDropout(self.dropout)
    h, _ = self.self_attn(
        self.self_attn_layer_norm(hidden_states), cache=cache, attention_mask=attention_mask, **kwargs
    )
    x = chain(h, dropout, residual=hidden_states)
    if encoder_hidden_states is not None:
        h = self.encoder_attn_layer_norm(x)
        h, _ = self.encoder_attn(
            h, key_value_states=encoder_hidden_states, attention_mask=encoder_attention_mask, cache=cache, **kwargs
        )
        x = chain(h, dropout, residual=x)
    return _feed_forward(self, self.final_layer_norm(x), x)


def opt_layer(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    cache: Any = None,
    use_cache: Any = False,
    position_ids: Any = None,
    **kwargs: Any,
) -> Any:
    if not self.dropout:
        return NotImplemented
    first, dropout = self.do_layer_norm_before, FunctionalDropout(self.dropout)
    h = self.self_attn_layer_norm(hidden_states) if first else hidden_states
    h, _ = self.self_attn(
        hidden_states=h, cache=cache, position_ids=position_ids, attention_mask=attention_mask, **kwargs
    )
    x = chain(h, dropout, residual=hidden_states, norm=None if first else self.self_attn_layer_norm)
    shape = x.shape
    x = x.reshape(-1, x.size(-1))
    h = self.final_layer_norm(x) if first else x
    x = chain(h, self.fc1, self.activation_fn, self.fc2, dropout, residual=x).view(shape)
    return x if first else self.final_layer_norm(x)


def resnet_block(self: Any, input_tensor: Tensor, temb: Any = None) -> Any:
    if not getattr(self.dropout, "p", 0) or self.upsample is not None or self.downsample is not None:
        return NotImplemented
    mode = self.time_embedding_norm
    scales = mode != "default" and mode == "scale_shift"
    if scales and temb is None:
        return NotImplemented
    h = self.conv1(self.nonlinearity(self.norm1(input_tensor)))
    if self.time_emb_proj is not None:
        temb = self.time_emb_proj(temb if self.skip_time_act else self.nonlinearity(temb))[:, :, None, None]
    if scales:
        scale, shift = torch.chunk(temb, 2, dim=1)
        h = self.norm2(h) * (1 + scale) + shift
    else:
        h = self.norm2(h + temb if mode == "default" and temb is not None else h)
    h = chain(h, self.nonlinearity, self.dropout, self.conv2)
    skip = input_tensor if self.conv_shortcut is None else self.conv_shortcut(input_tensor.contiguous())
    return (skip + h) / self.output_scale_factor
