"""Checks attention's arguments. It takes what torch's attention takes when it has dropout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends.reference import Softmax
from fastdrop.ops import checks
from fastdrop.runtime.drop import Dims, Drop
from fastdrop.runtime.op import Operand, Operands

_NAMES = "query", "keys", "value", "attn_mask"


def options(
    key: Operand, p: float, inputs: Operands, is_causal: bool, scale: Any, enable_gqa: bool
) -> tuple[Drop, Softmax]:
    """Also checks what holds for any kind of tensor."""
    for name, tensor in zip(_NAMES[:3], inputs[:3], strict=True):
        checks.tensor(name, tensor, inputs[0])
    if inputs[3] is not None:
        checks.tensor("attn_mask", inputs[3])  # torch's CausalBias is on the CPU for any query
    if not inputs[0].is_floating_point():
        raise TypeError(f"query must have a floating-point dtype, not {inputs[0].dtype}")
    for name, flag in (("is_causal", is_causal), ("enable_gqa", enable_gqa)):
        if not isinstance(flag, (bool, torch.SymBool)):
            raise TypeError(f"{name} must be a bool, not {type(flag).__name__}")
    softmax = Softmax(bool(is_causal), None if scale is None else checks.number("scale", scale))
    return checks.options(key, p, inputs[0]), softmax


def operands(inputs: Operands, dtypes: Sequence[Any], is_causal: bool) -> None:
    """`dtypes` are the inputs' after autocast."""
    query, keys, value, attn_mask = inputs
    for name, tensor, dtype in zip(_NAMES, inputs, dtypes, strict=True):
        if tensor is None:
            continue
        checks.tensor(name, tensor, query)
        if tensor.is_nested:
            raise TypeError(f"{name} is a nested tensor, which only torch's attention takes, with a mask of its own")
        if name != "attn_mask" and tensor.dim() < 2:
            raise ValueError(f"{name} must be [..., length, width], not {tuple(tensor.shape)}")
        if dtype is not dtypes[0] and not (name == "attn_mask" and dtype in (torch.bool, torch.float32)):
            raise TypeError(f"{name} has dtype {dtype}, but query has {dtypes[0]}")
    if keys.shape[-1] != query.shape[-1]:
        raise ValueError(f"keys has width {keys.shape[-1]}, but query has {query.shape[-1]}")
    if value.shape[-2] != keys.shape[-2]:
        raise ValueError(f"value has length {value.shape[-2]}, but keys has {keys.shape[-2]}")
    if is_causal and attn_mask is not None:
        raise ValueError("attn_mask must be None when is_causal is True")


def _broadcast(sizes: Dims, name: str, tensor: Tensor, enable_gqa: bool) -> Dims:
    """`sizes`, which end with the query's heads, against the tensor's leading dimensions."""
    own = tuple(tensor.shape[:-2])
    if enable_gqa:
        if not sizes or not own:
            raise ValueError(f"enable_gqa needs query and {name} to be [..., heads, length, width]")
        if own[-1] != sizes[-1] and (own[-1] == 0 or sizes[-1] % own[-1]):
            raise ValueError(f"{name} has {own[-1]} heads, which do not divide the query's {sizes[-1]}")
        own = *own[:-1], sizes[-1]
    pairs = list(zip((1,) * (len(own) - len(sizes)) + sizes, (1,) * (len(sizes) - len(own)) + own, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, which does not broadcast with leading sizes {sizes}")
    return tuple([b if a == 1 else a for a, b in pairs])


def leading_sizes(inputs: Operands, enable_gqa: bool) -> tuple[Dims, Dims]:
    """All sizes but the last two, of the attention weights and of the output."""
    query, keys, value, attn_mask = inputs
    leading = _broadcast(tuple(query.shape[:-2]), "keys", keys, enable_gqa)
    if attn_mask is not None:
        shape, given = (*leading, query.shape[-2], keys.shape[-2]), tuple(attn_mask.shape)
        if len(given) > len(shape) or any(given[d] != 1 and given[d] != shape[d] for d in range(-len(given), 0)):
            raise ValueError(f"attn_mask has shape {given}, which does not broadcast to {shape}")
    return leading, _broadcast(leading, "value", value, enable_gqa)
