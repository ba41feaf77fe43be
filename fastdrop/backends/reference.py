"""The mask and the activations in plain, differentiable PyTorch. docs/mask.md is the specification."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.runtime.drop import Drop, scale, strides_in, threshold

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
    lanes = torch.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], dim=1)
    dither = (low * 0x9E3779B9 + key) & _WORD
    return lanes * 2**32 + dither[:, None] >= threshold(p)


def keep(drop: Drop, key: Tensor, shape: Sequence[int]) -> Tensor:
    """The mask for a tensor of this shape, with size 1 along the shared dimensions."""
    sizes = [1 if dim in drop.shared_dims else size for dim, size in enumerate(shape)]
    position, count = torch.zeros((), dtype=torch.int64, device=key.device), 1
    for size, step in zip(sizes, strides_in(drop.order, sizes), strict=True):
        position, count = position[..., None] + step * torch.arange(size, device=key.device), count * size
    decisions = keep_blocks(torch.arange((count + 7) // 8, device=key.device), drop.p, key)
    return decisions.flatten()[position.flatten()].reshape(sizes)


def activate(z: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return z
    if activation == "relu":
        return F.relu(z)
    if activation == "silu":
        return F.silu(z)
    return F.gelu(z, approximate="tanh" if activation == "gelu_tanh" else "none")


def activate_backward(grad: Tensor, z: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return torch.where(z <= 0, 0, grad)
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


def elementwise_backward(
    drop: Drop, key: Tensor, grad: Tensor, x: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The gradient of `elementwise` with respect to x, which only an activation needs to see."""
    mask = keep(drop, key, grad.shape)
    grad = _kept(drop, mask, grad) * scale(drop.p)
    if drop.activation is not None:
        assert x is not None
        grad = activate_backward(grad, _kept(drop, mask, x, bias).to(grad.dtype), drop.activation)
    return grad.to(dtype)
