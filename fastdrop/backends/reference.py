"""The mask, the activations and attention in plain, differentiable PyTorch. docs/mask.md is the specification."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.runtime.drop import Drop, sample_threshold, scale, strides_in, threshold

_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Philox4x32-10 on 32-bit words held in int64. A product may wrap; its 64 bits are still right."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((second >> 32) ^ c1 ^ k0) & _WORD, ((first >> 32) ^ c3 ^ k1) & _WORD
        c1, c3 = second & _WORD, first & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def keep_blocks(blocks: Tensor, p: float, key: Tensor) -> Tensor:
    """[B, 8] decisions: row b holds those of positions 8 * blocks[b] and the seven after it."""
    low, zero = blocks & _WORD, torch.zeros_like(blocks)
    words = philox((low, blocks >> 32, zero, zero), (key & _WORD, (key >> 32) & _WORD))
    dither = (low * 0x9E3779B9 + key) & _WORD
    least = (threshold(p) + _WORD - dither) >> 32  # the lowest lane with lane * 2**32 + dither >= threshold
    return torch.stack([lane >= least for word in words for lane in (word & 0xFFFF, word >> 16)], dim=1)


def keep(drop: Drop, key: Tensor, shape: Sequence[int]) -> Tensor:
    """The mask for a tensor of this shape, with size 1 along the shared dimensions."""
    sizes = [1 if dim in drop.shared_dims else size for dim, size in enumerate(shape)]
    position, count = torch.zeros((), dtype=torch.int64, device=key.device), 1
    for size, step in zip(sizes, strides_in(drop.order, sizes), strict=True):
        position, count = position[..., None] + step * torch.arange(size, device=key.device), count * size
    decisions = keep_blocks(torch.arange((count + 7) // 8, device=key.device), drop.p, key)
    return decisions.flatten()[position.flatten()].reshape(sizes)


def sample_table(p: float, key: Tensor, samples: int, rows: int) -> Tensor:
    """[3, samples]: each sample's row, each row's sample, and whether each sample is kept."""
    blocks, numbers = torch.arange(4, device=key.device), torch.arange(samples, device=key.device)
    zero = torch.zeros_like(blocks)
    words = torch.stack(philox((blocks, zero, zero, zero), (key & _WORD, (key >> 32) & _WORD)), 1).flatten()
    below = words * samples >> 32
    place = (numbers + below[1]) % samples
    for turn in range(2, 16):
        partner = (below[turn] - place) % samples
        mixed = (torch.maximum(place, partner) ^ words[turn]) * 0x9E3779B9 & _WORD
        place = torch.where((mixed ^ mixed >> 16) * 0xD2511F53 & 2**31 != 0, partner, place)
    dropped = torch.full_like(key, samples) * sample_threshold(p) + words[0] >> 32
    row = torch.where(torch.full_like(key, rows) == samples, numbers, place)  # `if` would guard on a symbolic size
    return torch.stack([row, row.argsort(), (place < samples - dropped).long()])


def activate(z: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return z
    if activation == "relu":
        return F.relu(z)
    if activation == "silu":
        return F.silu(z)
    return F.gelu(z, approximate="tanh" if activation == "gelu_tanh" else "none")


def activate_backward(grad: Tensor, z: Tensor, activation: str) -> Tensor:
    if activation == "relu":  # detached, or double backward would send zeros through every earlier layer
        return torch.ops.aten.threshold_backward.default(grad, z.detach(), 0)
    if activation == "silu":  # aten.silu_backward has no derivative of its own
        gate = z.sigmoid()
        return grad * gate * (1 + z * (1 - gate))
    return torch.ops.aten.gelu_backward(grad, z, approximate="tanh" if activation == "gelu_tanh" else "none")


def add_bias(x: Tensor, bias: Tensor | None, dim: int) -> Tensor:
    return x if bias is None else x + bias.reshape([-1] + [1] * (x.dim() - 1 - dim))


def _kept(drop: Drop, mask: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """x + bias in fp32 or wider, with zeros where dropped. Each activation maps 0 to 0, so NaN goes no further."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    # `where` lays its result out like the condition, so give that the strides of x.
    return torch.where(torch.ones_like(x, dtype=torch.bool) & mask, add_bias(wide, bias, drop.bias_dim), 0)


def elementwise(
    drop: Drop, key: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """dropout(activation(x + bias)) + residual."""
    out = activate(_kept(drop, keep(drop, key, x.shape), x, bias), drop.activation) * scale(drop.p)
    return (out if residual is None else out + residual).to(dtype)


class Softmax(NamedTuple):
    """What turns query @ keys^T into attention's weights, besides attn_mask."""

    is_causal: bool
    scale: float | None

    def factor(self, width: int) -> float:
        return max(width, 1) ** -0.5 if self.scale is None else self.scale


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Gives each query head of a group its own copy. A single head is left to broadcast."""
    if tensor.dim() < 3 or not 1 < tensor.shape[-3] < heads:
        return tensor
    return tensor.repeat_interleave(heads // tensor.shape[-3], -3)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device = "cpu" if tensor.is_cpu else tensor.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def _widened(query: Tensor, keys: Tensor, value: Tensor) -> list[Tensor]:
    heads = query.shape[-3] if query.dim() > 2 else 1
    return [with_heads(tensor.to(accumulator(query.dtype)), heads) for tensor in (query, keys, value)]


def attention_scores(softmax: Softmax, query: Tensor, keys: Tensor, attn_mask: Tensor | None) -> Tensor:
    scores = (query * softmax.factor(query.shape[-1])) @ keys.mT  # in this order, so that float16 does not overflow
    if softmax.is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return scores if attn_mask is None else added(attn_mask, scores)


def _weights(softmax: Softmax, query: Tensor, keys: Tensor, attn_mask: Tensor | None) -> Tensor:
    scores = attention_scores(softmax, query, keys, attn_mask)
    fully_masked = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0)


def _keep_weights(p: float, key: Tensor, shape: Sequence[int]) -> Tensor:
    """Each row starts a block."""
    blocks = (shape[-1] + 7) // 8
    decisions = keep_blocks(torch.arange(math.prod(shape[:-1]) * blocks, device=key.device), p, key)
    return decisions.reshape(*shape[:-1], blocks * 8)[..., : shape[-1]]


def attention(drop: Drop, key: Tensor, softmax: Softmax, inputs: Sequence[Any]) -> Tensor:
    """The inputs are the query, the keys, the value and attn_mask."""
    with without_autocast(inputs[0]):
        query, keys, value = _widened(*inputs[:3])
        weights = _weights(softmax, query, keys, inputs[3])
        dropped = torch.where(_keep_weights(drop.p, key, weights.shape), weights, 0)
        return (dropped @ value * scale(drop.p)).to(inputs[0].dtype)


def added(attn_mask: Tensor | None, bias: Tensor | None) -> Any:
    """One attn_mask that does the work of both."""
    if attn_mask is None or bias is None:
        return bias if attn_mask is None else attn_mask
    return torch.where(attn_mask, bias, -torch.inf) if attn_mask.dtype is torch.bool else bias + attn_mask


def attention_backward(
    drop: Drop, key: Tensor, softmax: Softmax, grad: Tensor, named: dict[str, Any]
) -> dict[str, Tensor]:
    """The gradients of query, keys, value, attn_mask and bias, which have four dimensions and one batch size."""
    inputs = named["query"], named["keys"], named["value"], added(named["attn_mask"], named["bias"])
    with without_autocast(grad):
        query, keys, value = _widened(*inputs[:3])
        weights, grad = _weights(softmax, query, keys, inputs[3]), grad.to(query.dtype) * scale(drop.p)
        mask = _keep_weights(drop.p, key, weights.shape)
        weighted = torch.where(mask, grad @ value.mT, 0) * weights
        grad_scores = weighted - weights * weighted.sum(-1, keepdim=True)
        scaled, heads = grad_scores * softmax.factor(query.shape[3]), inputs[1].shape[1]
        by_group = query.shape[0], heads, query.shape[1] // max(heads, 1)
        for_each_head = scaled.mT @ query, torch.where(mask, weights, 0).mT @ grad
        grads = [scaled @ keys, *[each.reshape(*by_group, *each.shape[2:]).sum(2) for each in for_each_head]]
    found = dict(zip(("query", "keys", "value"), grads, strict=True))
    for name in ("attn_mask", "bias"):
        if named[name] is not None and named[name].is_floating_point():
            found[name] = grad_scores.sum_to_size(named[name].shape)
    return {name: tensor.to(named[name].dtype) for name, tensor in found.items()}
