"""dropout(softmax(scale * query @ keys^T + attn_mask)) @ value. Here `key` is always the dropout's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from fastdrop.backends import reference, rule
from fastdrop.backends.reference import Softmax
from fastdrop.ops import attention_checks, cpu_attention, gpu_attention
from fastdrop.ops.casting import autocast_dtype, cast
from fastdrop.runtime import door, private
from fastdrop.runtime.drop import Backend, Dims, Drop, dense_in, distinct_part, row_order
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.key import own_key
from fastdrop.runtime.op import Operand, Operands
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.repeating import Exceptions

_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value
_CONTIGUOUS, _HEADS_INSIDE = (0, 1, 2, 3), (0, 2, 1, 3)
_chosen = Exceptions()


def user_has_chosen(query: Tensor) -> bool:
    """Whether one of torch's kernels is switched off, as by `sdpa_kernel`. Such a call stays torch's."""
    settings = torch.backends.cuda
    is_free = settings.flash_sdp_enabled()  # the CPU's flash kernel obeys this too
    if query.is_cuda:
        is_free = is_free and settings.mem_efficient_sdp_enabled() and settings.math_sdp_enabled()
    return _chosen.holds_for(query, not is_free)


def _plan_kernel(key: Operand, p: float, *arguments: Any) -> Plan:
    """For inputs of four dimensions. `kernel` is the planner of the CPU's or the GPU's, and takes the options."""
    query, keys, value, attn_mask, kernel, *options = arguments
    if attn_mask is not None and not attn_mask.requires_grad and (once := distinct_part(attn_mask)):
        return lambda key, p, query, keys, value, attn_mask: run(
            _plan_kernel, key, p, (query, keys, value, attn_mask[once]), (kernel, *options)
        )
    with_bias = kernel(key, p, query, keys, value, attn_mask, None, *options)
    return lambda key, p, *inputs: with_bias(key, p, *inputs, None)


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _folded(tensor: Tensor, batch: Dims, heads: int) -> Tensor:
    """As [batch, heads, rows, columns]."""
    tensor = reference.with_heads(tensor, heads)
    return tensor.expand(*batch, heads, *tensor.shape[-2:]).reshape(math.prod(batch), heads, *tensor.shape[-2:])


def plan_any_rank(
    key: Operand, p: float, inputs: Operands, leading: Dims, kernel: Any, softmax: Softmax, order: Dims, *others: Any
) -> Plan:
    """For a kernel, from inputs that broadcast to these leading dimensions."""
    query, keys, value, _ = inputs
    is_4d = all(t is None or t.dim() == 4 for t in inputs)
    if is_4d and query.shape[:2] == leading and keys.shape[:2] == value.shape[:2] == (leading[0], keys.shape[1]):
        return _plan_kernel(key, p, *inputs, kernel, softmax, order, *others)
    *batch, heads = leading or (1,)
    options = kernel, softmax, order if len(order) == 4 else _CONTIGUOUS, *others

    def plan(key: Operand, p: float, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand) -> Tensor:
        few, many = min(_heads(keys), _heads(value)), max(_heads(keys), _heads(value))
        kv_heads = many if few and many % few == 0 else heads
        inputs = [_folded(t, tuple(batch), n) for t, n in ((query, heads), (keys, kv_heads), (value, kv_heads))]
        if attn_mask is not None:
            attn_mask = torch.atleast_2d(attn_mask)
            outer = attn_mask.shape[:-3]
            attn_mask = _folded(attn_mask, outer if math.prod(outer) == 1 else tuple(batch), _heads(attn_mask))
        out = run(_plan_kernel, key, p, (*inputs, attn_mask), options)
        return dense_in(out.reshape(*leading, *out.shape[2:]), order)

    return plan


def _plan_torch(softmax: Softmax, enable_gqa: bool, like_torch: bool) -> Plan:
    if like_torch:  # the call came from torch's function, which a program may have wrapped, and goes on there
        return lambda *_: None
    return lambda key, p, *inputs: F.scaled_dot_product_attention(  # type: ignore[misc]
        *inputs, dropout_p=p, is_causal=softmax.is_causal, scale=softmax.scale, enable_gqa=enable_gqa
    )


def _plan_reference(softmax: Softmax, order: Dims) -> Plan:
    return lambda key, p, *inputs: dense_in(
        reference.attention(Drop(p), own_key(key, inputs[0].device), softmax, inputs), order
    )


def _plan_proven(key: Operand, p: float, *arguments: Any) -> Plan:
    *inputs, enable_gqa, like_torch, leading, softmax, order, copies = arguments
    if rule.is_flash_proven(*inputs):
        return plan_any_rank(key, p, inputs, leading, gpu_attention.plan, softmax, order, copies)
    return _plan_torch(softmax, enable_gqa, like_torch) if key is None else _plan_reference(softmax, order)


def _plan_gpu(enable_gqa: bool, like_torch: bool, leading: Dims, softmax: Softmax, order: Dims) -> Plan:
    """torch's choice of kernel depends on the exact rate and on settings, so it is asked at each call."""
    stock = _plan_torch(softmax, enable_gqa, like_torch)

    def plan(key: Operand, p: float, *inputs: Any) -> Tensor:
        backend = private.attention_backend(inputs, p, softmax.is_causal, enable_gqa)
        if key is None and forced() is None and (backend not in (_MATH, _EFFICIENT) or user_has_chosen(inputs[0])):
            return stock(key, p, *inputs)
        layout, copies = _HEADS_INSIDE if like_torch and backend == _EFFICIENT else order, backend in (_MATH, None)
        return run(_plan_proven, key, p, inputs, (enable_gqa, like_torch, leading, softmax, layout, copies))

    return plan


def _without_kernel(key: Operand, obstacle: str) -> Backend:
    choice = forced()
    if choice is not None and choice is not Backend.REFERENCE:
        raise RuntimeError(f"the {choice.name.lower()} backend cannot serve this call: {obstacle}")
    return Backend.STOCK if key is None and choice is None else Backend.REFERENCE


def _gpu_backend(drop: Drop, key: Operand, inputs: Operands) -> Backend:
    query, _, value, _ = inputs
    if forced() is Backend.NATIVE:
        return _without_kernel(key, "attention on a GPU has only Triton kernels")
    if forced() is Backend.REFERENCE or private.is_transformed() or rule.needs_torch_products(query):
        return _without_kernel(key, "torch.func and forward-mode AD need the reference backend")
    if obstacle := rule.obstacle(drop, query, (key, *inputs[1:])):
        return _without_kernel(key, obstacle)
    if not all(t.dim() > 1 and t.numel() for t in inputs[:3]) or not rule.has_flash_kernel(
        query, value, _dtypes(inputs)[0]
    ):
        return _without_kernel(
            key, f"attention needs 16-bit operands that are not empty, at most {rule.WIDEST_HEAD} wide"
        )
    return Backend.TRITON


def _backend(drop: Drop, key: Operand, inputs: Operands) -> Backend:
    if drop.p == 0:
        return Backend.STOCK
    if private.is_transformed() and any(type(t) not in (Tensor, torch.nn.Parameter) for t in inputs if t is not None):
        return _without_kernel(key, "an operand is a subclass of Tensor")
    has_unknown_size = any(private.has_unknown_size(t) for t in inputs if t is not None)
    if not inputs[0].is_cpu or forced() is Backend.TRITON:
        return _without_kernel(key, "a size depends on data") if has_unknown_size else _gpu_backend(drop, key, inputs)
    backend = rule.backend_for(drop, key, *inputs)
    if backend is Backend.NATIVE and has_unknown_size:
        return _without_kernel(key, "a size depends on data")
    return Backend.REFERENCE if backend is Backend.NATIVE and rule.needs_torch_products(inputs[0]) else backend


def _dtypes(inputs: Operands) -> list[Any]:
    """Those that autocast would hand to torch's attention."""
    return [None if t is None else autocast_dtype(t, t) or t.dtype for t in inputs]


def decide(
    key: Operand, p: float, inputs: Operands, is_causal: bool, scale: Any, enable_gqa: bool
) -> tuple[Backend, Softmax, Dims]:
    """The last is the output's leading dimensions. Whatever goes to torch is left for torch to check."""
    drop, softmax = attention_checks.options(key, p, inputs, is_causal, scale, enable_gqa)
    backend = _backend(drop, key, inputs)
    if backend is Backend.STOCK:
        return backend, softmax, ()
    attention_checks.operands(inputs, _dtypes(inputs), softmax.is_causal)
    of_weights, of_output = attention_checks.leading_sizes(inputs, enable_gqa)
    if backend is not Backend.REFERENCE and math.prod(of_weights) != math.prod(of_output):
        backend = _without_kernel(key, "several values share each dropped weight")
    return backend, softmax, of_output


def serves(p: float, inputs: Operands, is_causal: bool, scale: Any, enable_gqa: bool) -> bool:
    """Whether `plan`, given no key, takes this call, and has a way of its own to run it."""
    try:
        return decide(None, p, inputs, is_causal, scale, enable_gqa)[0] is not Backend.STOCK
    except (TypeError, ValueError, RuntimeError):
        return False


def plan(
    key: Operand,
    p: float,
    query: Tensor,
    keys: Tensor,
    value: Tensor,
    attn_mask: Operand,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
    like_torch: bool = False,
) -> Plan:
    """The output has the query's memory order.

    `like_torch` is for `enable`. The output then has torch's order, on which a `view` may rely, or is None if the call
    is left to torch.
    """
    inputs = query, keys, value, attn_mask
    backend, softmax, leading = decide(key, p, inputs, is_causal, scale, enable_gqa)
    if backend is Backend.STOCK:
        return _plan_torch(softmax, enable_gqa, like_torch)
    dtypes, options = _dtypes(inputs), (is_causal, scale, enable_gqa, like_torch)
    if any(t is not None and t.dtype is not dtype for t, dtype in zip(inputs, dtypes, strict=True)):
        return lambda key, p, *inputs: run(plan, key, p, tuple(map(cast, inputs, dtypes)), options)
    order = tuple(range(len(leading) + 2)) if like_torch else row_order(query, len(leading) + 2)
    if backend is Backend.REFERENCE:
        return _plan_reference(softmax, order)
    if backend is Backend.TRITON:
        return _plan_gpu(enable_gqa, like_torch, leading, softmax, order)
    return plan_any_rank(key, p, inputs, leading, cpu_attention.plan, softmax, order)


call = door.define(
    "scaled_dot_product_attention",
    plan,
    "Tensor query, Tensor keys, Tensor value, Tensor? attn_mask, bool is_causal, float? scale, bool enable_gqa",
)
