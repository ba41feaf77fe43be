"""Attention whose scores get a bias as well as attn_mask, for models that write it out.

The kernels take the two apart, so that no layer keeps their sum. Unlike torch's attention, this keeps float32 terms as
they are under autocast, where the lowest float would become -inf.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import reference, rule
from fastdrop.backends.reference import Softmax
from fastdrop.ops import attention, checks, cpu_attention, dropout, gpu_attention
from fastdrop.ops.casting import autocast_dtype, cast
from fastdrop.runtime import door
from fastdrop.runtime.drop import Backend, row_order
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.plans import Plan, run


def _dtype(tensor: Operand, query: Tensor, is_term: bool) -> Any:
    if tensor is None or (is_term and tensor.dtype in (torch.bool, torch.float32)):
        return None if tensor is None else tensor.dtype
    source = query if is_term and tensor.is_floating_point() else tensor
    return autocast_dtype(source, source) or source.dtype


def written_out(inputs: Operands, softmax: Softmax, drop: Callable[[Tensor], Tensor]) -> Tensor:
    """As a model writes it. torch's fused kernels refuse a float32 term, and zero a row of lowest floats."""
    query, keys, value, attn_mask, bias = inputs
    scores = reference.attention_scores(softmax, query, keys, reference.added(attn_mask, bias))
    return cast(drop(scores.softmax(-1)), value.dtype) @ value


def _are_apart(query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand, bias: Operand) -> bool:
    """Whether a kernel can take the two terms as they are."""
    if bias is None or any(t is not None and t.dim() != 4 for t in (query, keys, value, attn_mask, bias)):
        return False
    is_regular = query.shape[:2] == keys.shape[:2] == value.shape[:2] and bias.shape[3] == keys.shape[2]
    return is_regular and (attn_mask is None or not attn_mask.requires_grad)


def _plan_after_casts(
    key: Operand, p: float, inputs: Operands, is_causal: bool, scale: Any, bias_is_finite: bool
) -> Plan:
    query, keys, value, attn_mask, bias = inputs
    decisions = [attention.decide(key, p, (query, keys, value, t), is_causal, scale, False) for t in (attn_mask, bias)]
    (backend, softmax, leading), (for_bias, *_) = decisions
    has_gpu_kernel = backend is for_bias is Backend.TRITON
    if _are_apart(*inputs):
        options = softmax, row_order(query, 4)
        if has_gpu_kernel and rule.is_flash_proven(*inputs):
            return gpu_attention.plan(key, p, *inputs, *options, False, bias_is_finite)  # type: ignore[call-arg]
        if backend is for_bias is Backend.NATIVE and (attn_mask is None or attn_mask.dtype is bias.dtype):
            return cpu_attention.plan(key, p, *inputs, *options)  # type: ignore[call-arg]
    elif has_gpu_kernel and bias is None and attn_mask is not None and rule.is_flash_proven(*inputs):
        options = softmax, row_order(query, len(leading) + 2)
        kernel = attention.plan_any_rank(key, p, inputs[:4], leading, gpu_attention.plan, *options, False)
        return lambda key, p, *inputs: kernel(key, p, *inputs[:4])
    if bias is not None and not _are_apart(*inputs):
        return lambda key, p, query, keys, value, *terms: run(
            plan, key, p, (query, keys, value, reference.added(*terms), None), (is_causal, scale, bias_is_finite)
        )
    if key is None and forced() is None and not query.is_cpu and (attn_mask is not None or bias is not None):
        return lambda key, p, *inputs: written_out(inputs, softmax, lambda weights: _dropped(weights, p))

    def as_torchs_function(key: Operand, p: float, query: Tensor, keys: Tensor, value: Tensor, *terms: Any) -> Tensor:
        with reference.without_autocast(query):
            return run(attention.plan, key, p, (query, keys, value, reference.added(*terms)), (is_causal, scale, False))

    return as_torchs_function


def _dropped(weights: Tensor, p: float) -> Tensor:
    return run(dropout.plan, None, p, (weights, None), (None, ()))


def plan(key: Operand, p: float, *arguments: Any) -> Plan:
    *inputs, is_causal, scale, bias_is_finite = arguments
    query, keys, value, attn_mask, bias = inputs
    for name, tensor in {"query": query, "keys": keys, "value": value, "attn_mask": attn_mask, "bias": bias}.items():
        if tensor is not None:
            checks.tensor(name, tensor, query)
    if bias is not None and not bias.is_floating_point():
        raise TypeError(f"bias must have a floating-point dtype, not {bias.dtype}")
    dtypes = [_dtype(tensor, query, is_term=index > 2) for index, tensor in enumerate(inputs)]
    if any(t is not None and t.dtype is not dtype for t, dtype in zip(inputs, dtypes, strict=True)):
        options = is_causal, scale, bias_is_finite
        return lambda key, p, *inputs: run(plan, key, p, tuple(map(cast, inputs, dtypes)), options)
    return _plan_after_casts(key, p, inputs, is_causal, scale, bias_is_finite)


call = door.define(
    "biased_attention",
    plan,
    "Tensor query, Tensor keys, Tensor value, Tensor? attn_mask, Tensor? bias, "
    "bool is_causal, float? scale, bool bias_is_finite",
)
