"""dropout(softmax(scale * query @ keys^T + attn_mask)) @ value. Here `key` is always the dropout's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import native, reference, rule
from fastdrop.backends.native import AttentionOperands
from fastdrop.backends.reference import Softmax
from fastdrop.ops import attention_checks
from fastdrop.ops.casting import autocast_dtype, cast
from fastdrop.runtime import private
from fastdrop.runtime.drop import Backend, Dims, Drop, memory_order
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.key import own_key
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Grads, Op, Operand, Operands, named, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.recorder import contiguous, empty

named(Softmax)


@named
@dataclass
class Attention(Op):
    """Its inputs have four dimensions, of which only attn_mask's broadcast; keys and value may have fewer heads.

    Its results are the output, in the Drop's order, and each row's logsumexp.
    """

    softmax: Softmax
    orders: tuple[Dims, ...]  # of each input's gradient

    def forward(self, key: Tensor, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand) -> list[Tensor]:
        out = empty(query, (*query.shape[:3], value.shape[3]), query.dtype, self.drop.order)
        logsumexp = empty(query, (*query.shape[:3], 1), reference.accumulator(query.dtype))
        if self.drop.backend is not Backend.SHAPES:
            operands = AttentionOperands(query, keys, value, attn_mask, out, logsumexp)
            native.attention(self.drop, key, self.softmax, operands)
        return [out, logsumexp]

    def kept(self) -> Dims:
        return 0, 1, 2, 3, -1, 5

    def backward(self, key: Tensor, grads: Sequence[Any], *kept: Any) -> Grads:
        grad = grads[0]
        if self.drop.backend is Backend.REFERENCE:  # it reads only the inputs, so no other result has a gradient
            found = reference.attention_backward(self.drop, key, self.softmax, grad, kept[:4])
            return [result if needed else None for result, needed in zip(found, self.needs, strict=True)]
        # A saved-tensor hook may have changed a dtype, which the kernel would not know.
        mask_dtype = kept[3].dtype if kept[3] is not None and kept[3].dtype in (torch.bool, grad.dtype) else None
        dtypes = *[grad.dtype] * 3, mask_dtype or torch.float32, grad.dtype, reference.accumulator(grad.dtype)
        tensors = [t if t is None or t.dtype is d else contiguous(t, d) for t, d in zip(kept, dtypes, strict=True)]
        results = [
            empty(grad, tensor.shape, tensor.dtype, order) if needed else None
            for tensor, order, needed in zip(tensors[:4], self.orders, self.needs, strict=True)
        ]
        if self.drop.backend is not Backend.SHAPES:
            native.attention(self.drop, key, self.softmax, AttentionOperands._make([*tensors, grad, *results]))
        return results


def _row_order(tensor: Tensor, rank: int) -> Dims:
    """The tensor's memory order, with any dimensions that it lacks outermost, and with contiguous rows."""
    added = rank - tensor.dim()
    return *range(added), *[added + dim for dim in memory_order(tensor) if added + dim != rank - 1], rank - 1


def _laid_out(tensor: Tensor, order: Dims) -> Tensor:
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _plan_kernel(key: Operand, *arguments: Any) -> Plan:
    """The arguments are Attention's inputs, its Drop and its Softmax."""
    *inputs, drop, softmax = arguments
    needs, orders = needs_of(*inputs), (*[_row_order(tensor, 4) for tensor in inputs[:3]], (0, 1, 2, 3))
    return bind(Attention(drop.over(orders[0], Backend.NATIVE), needs, softmax, orders), *inputs)


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _folded(tensor: Tensor, batch: Dims, heads: int) -> Tensor:
    """As [batch, heads, rows, columns]."""
    tensor = reference.with_heads(tensor, heads)
    return tensor.expand(*batch, heads, *tensor.shape[-2:]).reshape(math.prod(batch), heads, *tensor.shape[-2:])


def _plan_folding(drop: Drop, softmax: Softmax, leading: Dims, order: Dims) -> Plan:
    """For the kernel, from inputs of any rank that broadcast to these leading dimensions."""
    *batch, heads = leading or (1,)

    def plan(key: Operand, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand) -> Tensor:
        few, many = min(_heads(keys), _heads(value)), max(_heads(keys), _heads(value))
        kv_heads = many if few and many % few == 0 else heads
        inputs = [_folded(t, tuple(batch), n) for t, n in ((query, heads), (keys, kv_heads), (value, kv_heads))]
        if attn_mask is not None:
            attn_mask = torch.atleast_2d(attn_mask)
            outer = attn_mask.shape[:-3]
            attn_mask = _folded(attn_mask, outer if math.prod(outer) == 1 else tuple(batch), _heads(attn_mask))
        out = run(_plan_kernel, (key, *inputs, attn_mask), (drop, softmax))
        return _laid_out(out.reshape(*leading, *out.shape[2:]), order)

    return plan


def _plan_torch(p: float, softmax: Softmax, enable_gqa: bool) -> Plan:
    return lambda key, *inputs: F.scaled_dot_product_attention(  # type: ignore[misc]
        *inputs, dropout_p=p, is_causal=softmax.is_causal, scale=softmax.scale, enable_gqa=enable_gqa
    )


def _without_kernel(key: Operand, obstacle: str) -> Backend:
    choice = forced()
    if choice is not None and choice is not Backend.REFERENCE:
        raise RuntimeError(f"the {choice.name.lower()} backend cannot serve this call: {obstacle}")
    return Backend.STOCK if key is None and choice is None else Backend.REFERENCE


def _backend(drop: Drop, key: Operand, inputs: Operands) -> Backend:
    if drop.p == 0:
        return Backend.STOCK
    if not inputs[0].is_cpu or forced() is Backend.TRITON:
        return _without_kernel(key, "attention has only the native CPU kernel")
    if private.is_transformed() and any(type(t) not in (Tensor, torch.nn.Parameter) for t in inputs if t is not None):
        return _without_kernel(key, "an operand is a subclass of Tensor")
    return rule.backend_for(drop, key, *inputs)


def _dtypes(inputs: Operands) -> list[Any]:
    """Those that autocast would hand to torch's attention."""
    return [None if t is None else autocast_dtype(t, t) or t.dtype for t in inputs]


def _decide(key: Operand, inputs: Operands, options: Sequence[Any]) -> tuple[Drop, Softmax, Dims]:
    """The last is the output's leading dimensions. Whatever goes to torch is left for torch to check."""
    drop, softmax = attention_checks.options(key, inputs, *options)
    backend, leading = _backend(drop, key, inputs), ()
    if backend is Backend.STOCK:
        return drop.over((), backend), softmax, leading
    attention_checks.operands(inputs, _dtypes(inputs), softmax.is_causal)
    of_weights, of_output = attention_checks.leading_sizes(inputs, options[3])
    if backend is Backend.NATIVE and math.prod(of_weights) != math.prod(of_output):
        backend = _without_kernel(key, "several values share each dropped weight")
    return drop.over((), backend), softmax, of_output


def serves(query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand, *options: Any) -> bool:
    """Whether `plan`, given no key, takes this call and runs it without torch's attention."""
    try:
        return _decide(None, (query, keys, value, attn_mask), options)[0].backend is not Backend.STOCK
    except (TypeError, ValueError, RuntimeError):
        return False


def plan(key: Operand, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand, *options: Any) -> Plan:
    """The options are dropout_p, is_causal, scale and enable_gqa."""
    inputs = query, keys, value, attn_mask
    drop, softmax, leading = _decide(key, inputs, options)
    if drop.backend is Backend.STOCK:
        return _plan_torch(drop.p, softmax, options[3])
    dtypes = _dtypes(inputs)
    if any(t is not None and t.dtype is not dtype for t, dtype in zip(inputs, dtypes, strict=True)):
        return lambda key, *inputs: run(
            plan, (key, *[t if t is None else cast(t, d) for t, d in zip(inputs, dtypes, strict=True)]), options
        )
    order = _row_order(query, len(leading) + 2)
    if drop.backend is Backend.REFERENCE:
        return lambda key, *inputs: _laid_out(
            reference.attention(drop, own_key(key, inputs[0].device), softmax, inputs), order
        )
    is_4d = all(t is None or t.dim() == 4 for t in inputs)
    if is_4d and query.shape[:2] == leading and keys.shape[:2] == value.shape[:2] == (leading[0], keys.shape[1]):
        return _plan_kernel(key, *inputs, drop, softmax)
    return _plan_folding(drop, softmax, leading, order)
