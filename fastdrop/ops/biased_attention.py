"""Attention whose scores get a bias as well as attn_mask, for models that write it out.

The kernels take the two apart, so that no layer keeps their sum. Unlike torch's attention, this keeps float32 terms as
they are under autocast, where the lowest float would become -inf.
"""

from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import reference, rule
from fastdrop.ops import attention, checks, cpu_attention, gpu_attention
from fastdrop.ops.casting import autocast_dtype, cast
from fastdrop.runtime import door
from fastdrop.runtime.drop import Backend, row_order
from fastdrop.runtime.op import Operand
from fastdrop.runtime.plans import Plan, run


def _dtype(tensor: Operand, query: Tensor, is_term: bool) -> Any:
    if tensor is None or (is_term and tensor.dtype in (torch.bool, torch.float32)):
        return None if tensor is None else tensor.dtype
    source = query if is_term and tensor.is_floating_point() else tensor
    return autocast_dtype(source, source) or source.dtype


def _plan_apart(key: Operand, p: float, *arguments: Any) -> Plan | None:
    query, keys, value, attn_mask, bias, is_causal, scale = arguments
    tensors = [t for t in (query, keys, value, attn_mask, bias) if t is not None]
    if bias is None or any(t.dim() != 4 for t in tensors) or not query.shape[:2] == keys.shape[:2] == value.shape[:2]:
        return None
    if bias.shape[3] != keys.shape[2] or (attn_mask is not None and attn_mask.requires_grad):
        return None
    decisions = [attention.decide(key, p, (query, keys, value, t), is_causal, scale, False) for t in (attn_mask, bias)]
    (backend, softmax, _), (for_bias, *_) = decisions
    order = row_order(query, 4)
    if backend is for_bias is Backend.TRITON and rule.is_proven("attention", query, query.dtype):
        return gpu_attention.plan(key, p, query, keys, value, attn_mask, bias, softmax, order, copies=False)
    if backend is for_bias is Backend.NATIVE and (attn_mask is None or attn_mask.dtype is bias.dtype):
        return cpu_attention.plan(key, p, query, keys, value, attn_mask, bias, softmax, order)
    return None


def plan(key: Operand, p: float, *arguments: Any) -> Plan:
    *inputs, is_causal, scale = arguments
    query, keys, value, attn_mask, bias = inputs
    for name, tensor in {"query": query, "keys": keys, "value": value, "attn_mask": attn_mask, "bias": bias}.items():
        if tensor is not None:
            checks.tensor(name, tensor, query)
    if bias is not None and not bias.is_floating_point():
        raise TypeError(f"bias must have a floating-point dtype, not {bias.dtype}")
    dtypes = [_dtype(t, query, False) for t in (query, keys, value)] + [
        _dtype(t, query, True) for t in (attn_mask, bias)
    ]
    if any(t is not None and t.dtype is not dtype for t, dtype in zip(inputs, dtypes, strict=True)):
        return lambda key, p, *inputs: run(plan, key, p, tuple(map(cast, inputs, dtypes)), (is_causal, scale))
    if apart := _plan_apart(key, p, *arguments):
        return apart

    def together(key: Operand, p: float, query: Tensor, keys: Tensor, value: Tensor, *terms: Operand) -> Tensor:
        with reference.without_autocast(query):
            return run(attention.plan, key, p, (query, keys, value, reference.added(*terms)), (is_causal, scale, False))

    return together


call = door.define(
    "biased_attention",
    plan,
    "Tensor query, Tensor keys, Tensor value, Tensor? attn_mask, Tensor? bias, bool is_causal, float? scale",
)
