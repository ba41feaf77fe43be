"""Rules for the drop paths of timm, torchvision and transformers, and for the blocks that can skip what those drop.

A block in which nothing is dropped runs its own forward, which costs the host less.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastdrop import functional
from fastdrop.conversion._inlining import steps_of
from fastdrop.conversion._skipping import Call, Rate, Scale, add_branch, rate_of
from fastdrop.ops import drop_path
from fastdrop.sequential import chain, is_stock


# A drop path by itself has three parts: its rule, what that assumes of the class, and its step for a block's rule.
def _by_sample(x: Tensor, p: float) -> Tensor:
    return functional.dropout(x, p, shared_dims=tuple(range(1, x.dim())))


def timm_path(self: Any, x: Tensor) -> Tensor:
    if self.scale_by_keep:
        return _by_sample(x, self.drop_prob)
    return drop_path.merge(None, self.drop_prob, x, None, weighting="KEPT")


def timm_path_assumed(self: Any, x: Tensor) -> Tensor:
    if self.drop_prob == 0.0:
        return x
    keep = 1 - self.drop_prob
    mask = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(keep)
    if keep > 0.0 and self.scale_by_keep:
        mask.div_(keep)
    return x * mask


def timm_path_steps(self: Any) -> tuple:
    return (Rate(self.drop_prob, self.scale_by_keep),)


def hugging_face_path(self: Any, hidden_states: Tensor) -> Tensor:
    return _by_sample(hidden_states, self.drop_prob)


def hugging_face_path_assumed(self: Any, hidden_states: Tensor) -> Tensor:
    x = hidden_states
    if self.drop_prob == 0.0:
        return x
    keep, sizes = 1 - self.drop_prob, (x.shape[0],) + (1,) * (x.ndim - 1)
    mask = torch.floor(torch.rand(sizes, dtype=x.dtype, device=x.device) + keep)
    return x.div(keep) * mask


def hugging_face_path_steps(self: Any) -> tuple:
    return (Rate(self.drop_prob),)


def _is_malformed(self: Any) -> Any:
    return self.p < 0.0 or self.p > 1.0 or self.mode not in ("batch", "row")


def torchvision_path(self: Any, input: Tensor) -> Any:
    if _is_malformed(self):
        return NotImplemented
    if self.mode == "row":
        return _by_sample(input, self.p)
    return functional.dropout(input, self.p, shared_dims=tuple(range(input.dim())))


def torchvision_path_assumed(self: Any, input: Tensor) -> Any:
    if _is_malformed(self):
        return NotImplemented
    if self.p == 0.0:
        return input
    keep, sizes = 1.0 - self.p, [input.shape[0]] + [1] * (input.ndim - 1) if self.mode == "row" else [1] * input.ndim
    mask = torch.empty(sizes, dtype=input.dtype, device=input.device).bernoulli_(keep)
    if keep > 0.0:
        mask.div_(keep)
    return input * mask


def torchvision_path_steps(self: Any) -> tuple:
    return (Rate(self.p),) if self.mode == "row" else ()


def _with(module: Any, **options: Any) -> Call:
    return Call(module, (module,), options)


def _without_map(attention: Any, **options: Any) -> Call:
    """Hugging Face's attention also returns its map."""

    def attend(x: Tensor, **options: Any) -> Tensor:
        out, _ = attention(x, **options)
        return out

    return Call(attend, (attention,), options)


def _times(gamma: Any, dim: int = -1, rank: int = 1) -> Scale:
    return Scale(gamma, lambda y: gamma * y, dim, rank)


def _times_any(gamma: Any) -> Scale | None:
    return None if gamma is None else _times(gamma)


def _transpose(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _drops(self: Any) -> Any:
    return rate_of(self.drop_path1) or rate_of(self.drop_path2)


def timm_vit(self: Any, x: Tensor, attn_mask: Any = None, is_causal: bool = False) -> Any:
    if not _drops(self) and not getattr(getattr(self.mlp, "drop2", None), "p", 0):
        return NotImplemented
    attend = _with(self.attn, attn_mask=attn_mask, is_causal=is_causal)
    x = add_branch(x, self.norm1, attend, scale=self.ls1, path=self.drop_path1)
    if is_stock(self.ls2, (nn.Identity,)) and is_stock(self.drop_path2, (nn.Identity,)):
        return chain(x, self.norm2, *steps_of(self.mlp), residual=x)
    return add_branch(x, self.norm2, self.mlp, scale=self.ls2, path=self.drop_path2)


def _post_norm(self: Any, x: Tensor, **options: Any) -> Any:
    if not _drops(self):
        return NotImplemented
    x = add_branch(x, _with(self.attn, **options), self.norm1, path=self.drop_path1)
    return add_branch(x, self.mlp, self.norm2, path=self.drop_path2)


def timm_post_norm_vit(self: Any, x: Tensor, attn_mask: Any = None, is_causal: bool = False) -> Any:
    return _post_norm(self, x, attn_mask=attn_mask, is_causal=is_causal)


def timm_post_norm_eva(self: Any, x: Tensor, rope: Any = None, attn_mask: Any = None, is_causal: bool = False) -> Any:
    return _post_norm(self, x, rope=rope, attn_mask=attn_mask, is_causal=is_causal)


def timm_eva(self: Any, x: Tensor, rope: Any = None, attn_mask: Any = None, is_causal: bool = False) -> Any:
    if not _drops(self):
        return NotImplemented
    attend = _with(self.attn, rope=rope, attn_mask=attn_mask, is_causal=is_causal)
    x = add_branch(x, self.norm1, attend, scale=_times_any(self.gamma_1), path=self.drop_path1)
    return add_branch(x, self.norm2, self.mlp, scale=_times_any(self.gamma_2), path=self.drop_path2)


def timm_beit(self: Any, x: Tensor, shared_rel_pos_bias: Any = None) -> Any:
    if not _drops(self):
        return NotImplemented
    first, second = (None, None) if self.gamma_1 is None else (_times(self.gamma_1), _times(self.gamma_2))
    attend = _with(self.attn, shared_rel_pos_bias=shared_rel_pos_bias)
    x = add_branch(x, self.norm1, attend, scale=first, path=self.drop_path1)
    return add_branch(x, self.norm2, self.mlp, scale=second, path=self.drop_path2)


def timm_convnext(self: Any, x: Tensor) -> Any:
    if not rate_of(self.drop_path):
        return NotImplemented
    steps = (self.norm, self.mlp) if self.use_conv_mlp else (_channels_last, self.norm, self.mlp, _channels_first)
    gamma = self.gamma
    scale = None if gamma is None else Scale(gamma, lambda y: y.mul(gamma.reshape(1, -1, 1, 1)), 1)
    return add_branch(x, self.conv_dw, *steps, scale=scale, path=self.drop_path, shortcut=self.shortcut, form="y + x")


def _timm_swin(self: Any, x: Tensor, order: int) -> Any:
    """`order` is 1 where each branch starts with its norm, and -1 where it ends with it."""
    if not _drops(self):
        return NotImplemented
    batch, height, width, channels = x.shape
    x = add_branch(x, *(self.norm1, Call(self._attn, (self.attn,), {}))[::order], path=self.drop_path1)
    x = add_branch(x.reshape(batch, -1, channels), *(self.norm2, self.mlp)[::order], path=self.drop_path2)
    return x.reshape(batch, height, width, channels)


def timm_swin(self: Any, x: Tensor) -> Any:
    return _timm_swin(self, x, 1)


def timm_swin_v2(self: Any, x: Tensor) -> Any:
    return _timm_swin(self, x, -1)


def timm_mixer(self: Any, x: Tensor) -> Any:
    if not rate_of(self.drop_path):
        return NotImplemented
    x = add_branch(x, self.norm1, _transpose, self.mlp_tokens, _transpose, path=self.drop_path)
    return add_branch(x, self.norm2, self.mlp_channels, path=self.drop_path)


def timm_res_mlp(self: Any, x: Tensor) -> Any:
    if not rate_of(self.drop_path):
        return NotImplemented
    mix = _transpose, self.linear_tokens, _transpose
    x = add_branch(x, self.norm1, *mix, scale=_times(self.ls1), path=self.drop_path)
    return add_branch(x, self.norm2, self.mlp_channels, scale=_times(self.ls2), path=self.drop_path)


def timm_gated_mlp(self: Any, x: Tensor) -> Any:
    if not rate_of(self.drop_path):
        return NotImplemented
    return add_branch(x, self.norm, self.mlp_channels, path=self.drop_path)


def _in_strides(self: Any, x: Tensor) -> Tensor:
    return x.view(x.shape[0], self.attn.q_stride, -1, x.shape[-1])


def timm_hiera(self: Any, x: Tensor) -> Any:
    if not _drops(self):
        return NotImplemented
    if self.do_expand:
        normed = self.norm1(x)
        if self.proj is None:
            pooled = torch.cat([_in_strides(self, x).amax(dim=1), _in_strides(self, x).mean(dim=1)], dim=-1)
        else:
            pooled = _in_strides(self, self.proj(normed)).amax(dim=1)
        x = add_branch(normed, self.attn, scale=self.ls1, path=self.drop_path1, shortcut=lambda _: pooled)
    else:
        x = add_branch(x, self.norm1, self.attn, scale=self.ls1, path=self.drop_path1)
    return add_branch(x, self.norm2, self.mlp, scale=self.ls2, path=self.drop_path2)


def torchvision_convnext(self: Any, input: Tensor) -> Any:
    if not rate_of(self.stochastic_depth):
        return NotImplemented
    return add_branch(
        input, self.block, scale=_times(self.layer_scale, 1, 3), path=self.stochastic_depth, form="y += x"
    )


def _torchvision_swin(self: Any, x: Tensor, order: int) -> Any:
    if not rate_of(self.stochastic_depth):
        return NotImplemented
    x = add_branch(x, *(self.norm1, self.attn)[::order], path=self.stochastic_depth)
    return add_branch(x, *(self.norm2, self.mlp)[::order], path=self.stochastic_depth)


def torchvision_swin(self: Any, x: Tensor) -> Any:
    return _torchvision_swin(self, x, 1)


def torchvision_swin_v2(self: Any, x: Tensor) -> Any:
    return _torchvision_swin(self, x, -1)


def _dino(self: Any, x: Tensor, attend: Any) -> Any:
    if not rate_of(self.drop_path):
        return NotImplemented
    x = add_branch(x, self.norm1, attend, scale=self.layer_scale1, path=self.drop_path, form="y + x")
    return add_branch(x, self.norm2, self.mlp, scale=self.layer_scale2, path=self.drop_path, form="y + x")


def dinov2(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    return _dino(self, hidden_states, _without_map(self.attention, attention_mask=attention_mask, **kwargs))


def maskless_dinov2(self: Any, hidden_states: Tensor) -> Any:
    """As in transformers 5.17."""
    return _dino(self, hidden_states, self.attention)


def dinov3(
    self: Any, hidden_states: Tensor, attention_mask: Any = None, position_embeddings: Any = None, **kwargs: Any
) -> Any:
    attend = _without_map(
        self.attention, attention_mask=attention_mask, position_embeddings=position_embeddings, **kwargs
    )
    return _dino(self, hidden_states, attend)


def beit(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any = None,
    interpolate_pos_encoding: bool = False,
    resolution: Any = None,
    **kwargs: Any,
) -> Any:
    if not rate_of(self.drop_path):
        return NotImplemented
    x, mask, path = hidden_states, attention_mask, self.drop_path
    if self.relative_position_bias is not None:
        height, width = resolution
        patches = height // self.patch_size, width // self.patch_size
        bias = self.relative_position_bias(patches, interpolate_pos_encoding, dim_size=x.shape[1])
        mask = bias if mask is None else bias + mask
    attend = _without_map(self.attention, attention_mask=mask, **kwargs)
    x = add_branch(x, self.layernorm_before, attend, self.dropout, scale=_times(self.lambda_1), path=path, form="y + x")
    steps = self.layernorm_after, self.mlp, self.dropout
    return add_branch(x, *steps, scale=_times(self.lambda_2), path=path, form="y + x")


def _convnext(self: Any, x: Tensor, conv: Any, *steps: Any, scale: Any = None) -> Any:
    if not rate_of(self.drop_path):
        return NotImplemented
    return add_branch(x, conv, _channels_last, *steps, scale=scale, channels_first=True, path=self.drop_path)


def convnext(self: Any, features: Tensor) -> Any:
    steps = self.dwconv, self.layernorm, self.pwconv1, self.act, self.pwconv2
    return _convnext(self, features, *steps, scale=_times_any(self.layer_scale_parameter))


def convnext_v2(self: Any, features: Tensor) -> Any:
    return _convnext(self, features, self.dwconv, self.layernorm, self.pwconv1, self.act, self.grn, self.pwconv2)


def dinov3_convnext(self: Any, features: Tensor) -> Any:
    steps = self.depthwise_conv, self.layer_norm, self.pointwise_conv1, self.activation_fn, self.pointwise_conv2
    return _convnext(self, features, *steps, scale=Scale(self.gamma, lambda y: y * self.gamma))


def _windows(image: Tensor, side: Any) -> Tensor:
    batch, height, width, channels = image.shape
    grid = image.view(batch, height // side, side, width // side, side, channels).transpose(2, 3)
    return grid.contiguous().view(-1, side, side, channels)


def _image(windows: Tensor, side: Any, height: Any, width: Any) -> Tensor:
    channels = windows.shape[-1]
    grid = windows.view(-1, height // side, width // side, side, side, channels).transpose(2, 3)
    return grid.contiguous().view(-1, height, width, channels)


def swin(self: Any, hidden_states: Tensor, input_dimensions: Any, always_partition: bool = False, **kwargs: Any) -> Any:
    """Only its attention has a drop path."""
    if not rate_of(self.drop_path):
        return NotImplemented
    if not always_partition:
        self.set_shift_and_window_size(input_dimensions)
    (height, width), maps = input_dimensions, [None]

    def attend(x: Tensor, **options: Any) -> Tensor:
        batch, _, channels = x.size()
        image, pads = self.maybe_pad(self.layernorm_before(x).view(batch, height, width, channels), height, width)
        _, tall, wide, _ = image.shape
        h = _windows(self.cyclic_shift(image), self.window_size).view(-1, self.window_size * self.window_size, channels)
        mask = self.get_attn_mask(tall, wide, dtype=image.dtype, device=h.device)
        h, maps[0] = self.attention(h, mask, **options)
        h = self.dropout(h).view(-1, self.window_size, self.window_size, channels)
        h = self.cyclic_shift(_image(h, self.window_size, tall, wide), reverse=True)
        if pads[3] > 0 or pads[5] > 0:
            h = h[:, :height, :width, :].contiguous()
        return h.view(batch, height * width, channels)

    modules = self.layernorm_before, self.attention, self.dropout
    x = add_branch(hidden_states, Call(attend, modules, kwargs), path=self.drop_path)
    return self.dropout(self.mlp(self.layernorm_after(x))) + x, maps[0]


# The first fields of each Rule.
PATHS = [
    ("timm.layers.*.DropPath", timm_path, timm_path_assumed, timm_path_steps),
    ("transformers.models.*DropPath", hugging_face_path, hugging_face_path_assumed, hugging_face_path_steps),
    ("torchvision.ops.*.StochasticDepth", torchvision_path, torchvision_path_assumed, torchvision_path_steps),
]
BLOCKS: list[tuple[str, Callable]] = [
    ("timm.models.vision_transformer.Block", timm_vit),
    ("timm.models.vision_transformer.ResPostBlock", timm_post_norm_vit),
    ("timm.models.eva.EvaBlock", timm_eva),
    ("timm.models.eva.EvaBlockPostNorm", timm_post_norm_eva),
    ("timm.models.beit.Block", timm_beit),
    ("timm.models.convnext.ConvNeXtBlock", timm_convnext),
    ("timm.models.swin_transformer.SwinTransformerBlock", timm_swin),
    ("timm.models.swin_transformer_v2.SwinTransformerV2Block", timm_swin_v2),
    ("timm.models.mlp_mixer.MixerBlock", timm_mixer),
    ("timm.models.mlp_mixer.ResBlock", timm_res_mlp),
    ("timm.models.mlp_mixer.SpatialGatingBlock", timm_gated_mlp),
    ("timm.models.hiera.HieraBlock", timm_hiera),
    ("torchvision.models.convnext.CNBlock", torchvision_convnext),
    ("torchvision.models.swin_transformer.SwinTransformerBlock", torchvision_swin),
    ("torchvision.models.swin_transformer.SwinTransformerBlockV2", torchvision_swin_v2),
    ("transformers.models.dinov2*.Dinov2*Layer", dinov2),
    ("transformers.models.dinov2*.Dinov2*Layer", maskless_dinov2),
    ("transformers.models.*.DINOv3ViTLayer", dinov3),
    ("transformers.models.*.DINOv3ConvNextLayer", dinov3_convnext),
    ("transformers.models.*.BeitLayer", beit),
    ("transformers.models.*.SwinLayer", swin),
    ("transformers.models.*.ConvNextLayer", convnext),
    ("transformers.models.*.ConvNextV2Layer", convnext_v2),
]
