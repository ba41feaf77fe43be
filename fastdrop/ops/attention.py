"""dropout(softmax(scale * query @ keys^T + attn_mask)) @ value. Here `key` is always the dropout's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import native, reference, rule
from fastdrop.backends.native import AttentionOperands
from fastdrop.backends.reference import Softmax
from fastdrop.ops import attention_checks, saving
from fastdrop.ops.casting import autocast_dtype, cast
from fastdrop.runtime import door, private, traced
from fastdrop.runtime.drop import Backend, Dims, Drop, memory_order
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.key import own_key
from fastdrop.runtime.op import Op, Operand, Operands, Tensors, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.recorder import empty

_INPUTS, _CONTIGUOUS = ("query", "keys", "value", "attn_mask"), (0, 1, 2, 3)


@traced.register
@dataclass
class Attention(Op):
    """Its inputs have four dimensions, of which only attn_mask's broadcast; keys and value may have fewer heads.

    The output is in the Drop's order, and each gradient in its input's.
    """

    softmax: Softmax
    query_order: Dims
    keys_order: Dims
    value_order: Dims

    def forward(
        self, key: Tensor, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand, shared: Operand = None
    ) -> Tensors:
        results = self.empty_results(query, keys, value)
        inputs: list[Any] = [query, keys, value, attn_mask]
        for index, name in enumerate(_INPUTS):
            if name in self.copies:
                reading = saving.read(inputs[index], _CONTIGUOUS, True, shared if name == "attn_mask" else None)
                reading.write()
                results[f"{name}_copy"] = inputs[index] = reading.copy
        query, keys, value, attn_mask = inputs
        operands = AttentionOperands(query, keys, value, attn_mask, results["out"], results["logsumexp"])
        native.attention(self.drop, key, self.softmax, operands)
        return results

    def copy_order(self) -> Dims:
        return _CONTIGUOUS

    def saved(self) -> dict[str, str]:
        return {name: name for name in (*_INPUTS, "logsumexp")}

    def backward(
        self, key: Tensor, grad: Tensor, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Any, logsumexp: Tensor
    ) -> Tensors:
        grads = self.empty_grads(grad, query, keys, value, attn_mask, logsumexp)
        operands = AttentionOperands(query, keys, value, attn_mask, None, logsumexp, grad, *map(grads.get, _INPUTS))
        native.attention(self.drop, key, self.softmax, operands)
        return grads

    def differentiable_backward(self, key: Tensor, grad: Tensor, second: Tensors, **saved: Any) -> Tensors:
        """It reads only the inputs, so logsumexp has no gradient."""
        grads = reference.attention_backward(self.drop, key, self.softmax, grad, [saved[name] for name in _INPUTS])
        return dict(zip(_INPUTS, grads, strict=True))

    def empty_results(self, query: Tensor, keys: Tensor, value: Tensor, *unread: Operand) -> Tensors:
        return {
            "out": empty(query, (*query.shape[:3], value.shape[3]), query.dtype, self.drop.order),
            "logsumexp": empty(query, (*query.shape[:3], 1), reference.accumulator(query.dtype)),
        }

    def empty_grads(self, grad: Tensor, *saved: Any) -> Tensors:
        orders = self.query_order, self.keys_order, self.value_order, _CONTIGUOUS
        return {
            name: empty(grad, tensor.shape, tensor.dtype, order) if name in self.needs else None
            for name, tensor, order in zip(_INPUTS, saved, orders, strict=False)
        }


def _row_order(tensor: Tensor, rank: int) -> Dims:
    """The tensor's memory order, with any dimensions that it lacks outermost, and with contiguous rows."""
    added = rank - tensor.dim()
    return *range(added), *[added + dim for dim in memory_order(tensor) if added + dim != rank - 1], rank - 1


def _laid_out(tensor: Tensor, order: Dims) -> Tensor:
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _plan_kernel(
    key: Operand, p: float, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Any, softmax: Softmax, order: Dims
) -> Plan:
    needs = needs_of(query=query, keys=keys, value=value, attn_mask=attn_mask)
    if needs and attn_mask is not None and "attn_mask" not in needs:
        sizes = zip(attn_mask.shape, attn_mask.stride(), strict=True)
        repeats = [private.is_known(stride == 0) and size > 1 for size, stride in sizes]
        if any(repeats):  # so that only the mask's distinct values are copied
            once = tuple(slice(1 if is_repeated else None) for is_repeated in repeats)
            return lambda key, p, query, keys, value, attn_mask: run(
                _plan_kernel, key, p, (query, keys, value, attn_mask[once]), (softmax, order)
            )
    # With dropout torch saves tensors of its own, so a program may write to its inputs before backward, as to a cache.
    # Only a value that it need not cast, reshape or repeat is saved as it is.
    copies = _INPUTS[: 3 if attn_mask is None else 4]
    is_as_is = value.is_contiguous() and value.itemsize > 2 and value.shape[1] == query.shape[1]
    if is_as_is and needs != ("value",) and not private.is_compiling():  # a compiler may merge it with another tensor
        copies = tuple(name for name in copies if name != "value")
    orders = [_row_order(tensor, 4) for tensor in (query, keys, value)]
    op = Attention(Drop(p).over(order, Backend.NATIVE), needs, softmax, *orders, copies=copies if needs else ())
    return saving.bind_saving(op, query, keys, value, attn_mask, shares="attn_mask")


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _folded(tensor: Tensor, batch: Dims, heads: int) -> Tensor:
    """As [batch, heads, rows, columns]."""
    tensor = reference.with_heads(tensor, heads)
    return tensor.expand(*batch, heads, *tensor.shape[-2:]).reshape(math.prod(batch), heads, *tensor.shape[-2:])


def _plan_folding(softmax: Softmax, leading: Dims, order: Dims) -> Plan:
    """For the kernel, from inputs of any rank that broadcast to these leading dimensions."""
    *batch, heads = leading or (1,)

    def plan(key: Operand, p: float, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand) -> Tensor:
        few, many = min(_heads(keys), _heads(value)), max(_heads(keys), _heads(value))
        kv_heads = many if few and many % few == 0 else heads
        inputs = [_folded(t, tuple(batch), n) for t, n in ((query, heads), (keys, kv_heads), (value, kv_heads))]
        if attn_mask is not None:
            attn_mask = torch.atleast_2d(attn_mask)
            outer = attn_mask.shape[:-3]
            attn_mask = _folded(attn_mask, outer if math.prod(outer) == 1 else tuple(batch), _heads(attn_mask))
        out = run(_plan_kernel, key, p, (*inputs, attn_mask), (softmax, order if len(order) == 4 else _CONTIGUOUS))
        return _laid_out(out.reshape(*leading, *out.shape[2:]), order)

    return plan


def _plan_torch(softmax: Softmax, enable_gqa: bool) -> Plan:
    return lambda key, p, *inputs: F.scaled_dot_product_attention(  # type: ignore[misc]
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
    backend = rule.backend_for(drop, key, *inputs)
    if backend is Backend.NATIVE and any(private.has_unknown_size(t) for t in inputs if t is not None):
        return _without_kernel(key, "a size depends on data")
    return Backend.REFERENCE if backend is Backend.NATIVE and rule.needs_torch_products(inputs[0]) else backend


def _dtypes(inputs: Operands) -> list[Any]:
    """Those that autocast would hand to torch's attention."""
    return [None if t is None else autocast_dtype(t, t) or t.dtype for t in inputs]


def _decide(
    key: Operand, p: float, inputs: Operands, is_causal: bool, scale: Any, enable_gqa: bool
) -> tuple[Backend, Softmax, Dims]:
    """The last is the output's leading dimensions. Whatever goes to torch is left for torch to check."""
    drop, softmax = attention_checks.options(key, p, inputs, is_causal, scale, enable_gqa)
    backend = _backend(drop, key, inputs)
    if backend is Backend.STOCK:
        return backend, softmax, ()
    attention_checks.operands(inputs, _dtypes(inputs), softmax.is_causal)
    of_weights, of_output = attention_checks.leading_sizes(inputs, enable_gqa)
    if backend is Backend.NATIVE and math.prod(of_weights) != math.prod(of_output):
        backend = _without_kernel(key, "several values share each dropped weight")
    return backend, softmax, of_output


def serves(p: float, inputs: Operands, is_causal: bool, scale: Any, enable_gqa: bool) -> bool:
    """Whether `plan`, given no key, takes this call and runs it without torch's attention."""
    try:
        return _decide(None, p, inputs, is_causal, scale, enable_gqa)[0] is not Backend.STOCK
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
    is_contiguous: bool = False,
) -> Plan:
    """The output has the query's memory order, unless `is_contiguous`."""
    inputs, options = (query, keys, value, attn_mask), (is_causal, scale, enable_gqa, is_contiguous)
    backend, softmax, leading = _decide(key, p, inputs, is_causal, scale, enable_gqa)
    if backend is Backend.STOCK:
        return _plan_torch(softmax, enable_gqa)
    dtypes = _dtypes(inputs)
    if any(t is not None and t.dtype is not dtype for t, dtype in zip(inputs, dtypes, strict=True)):
        return lambda key, p, *inputs: run(plan, key, p, tuple(map(cast, inputs, dtypes)), options)
    order = tuple(range(len(leading) + 2)) if is_contiguous else _row_order(query, len(leading) + 2)
    if backend is Backend.REFERENCE:
        return lambda key, p, *inputs: _laid_out(
            reference.attention(Drop(p), own_key(key, inputs[0].device), softmax, inputs), order
        )
    is_4d = all(t is None or t.dim() == 4 for t in inputs)
    if is_4d and query.shape[:2] == leading and keys.shape[:2] == value.shape[:2] == (leading[0], keys.shape[1]):
        return _plan_kernel(key, p, *inputs, softmax, order)
    return _plan_folding(softmax, leading, order)


call = door.define(
    "scaled_dot_product_attention",
    plan,
    "Tensor query, Tensor keys, Tensor value, Tensor? attn_mask, bool is_causal, float? scale, bool enable_gqa",
)
