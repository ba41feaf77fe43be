"""Attention with dropout on the CPU's flash kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdrop.backends import native, reference
from fastdrop.backends.native import AttentionOperands
from fastdrop.backends.reference import Softmax
from fastdrop.ops import saving
from fastdrop.runtime import private, traced
from fastdrop.runtime.drop import Backend, Dims, Drop, row_order
from fastdrop.runtime.library import sum_to
from fastdrop.runtime.op import Op, Operand, Tensors, needs_of
from fastdrop.runtime.plans import Plan
from fastdrop.runtime.program import Function
from fastdrop.runtime.recorder import call, conform, empty

_INPUTS, _CONTIGUOUS = ("query", "keys", "value", "attn_mask"), (0, 1, 2, 3)


_ADD = Function(torch.add, "add", "Tensor")


def _added(attn_mask: Any, bias: Any) -> Any:
    """The kernel takes one term, so each pass makes the sum for itself."""
    if attn_mask is None or bias is None:
        return bias if attn_mask is None else attn_mask
    shape = [own if other == 1 else other for own, other in zip(bias.shape, attn_mask.shape, strict=True)]
    return conform(call(_ADD, bias, attn_mask), shape, _CONTIGUOUS, bias.dtype)


@traced.register
@dataclass
class Attention(Op):
    """Its inputs have four dimensions, and only attn_mask and the bias broadcast. Keys and value may have fewer heads.

    The output is in the Drop's order, and each gradient in its input's.
    """

    softmax: Softmax
    query_order: Dims
    keys_order: Dims
    value_order: Dims

    def forward(
        self,
        key: Tensor,
        query: Tensor,
        keys: Tensor,
        value: Tensor,
        attn_mask: Operand,
        bias: Operand,
        shared: Operand = None,
    ) -> Tensors:
        results = self.empty_results(query, keys, value)
        inputs: list[Any] = [query, keys, value, attn_mask]
        for index, name in enumerate(_INPUTS):
            if name in self.copies:
                reading = saving.read(inputs[index], _CONTIGUOUS, True, shared if name == "attn_mask" else None)
                reading.write()
                results[f"{name}_copy"] = inputs[index] = reading.copy
        query, keys, value, attn_mask = inputs
        operands = AttentionOperands(query, keys, value, _added(attn_mask, bias), results["out"], results["logsumexp"])
        native.attention(self.drop, key, self.softmax, operands)
        return results

    def copy_order(self) -> Dims:
        return _CONTIGUOUS

    def saved(self) -> dict[str, str]:
        return {name: name for name in (*_INPUTS, "bias", "logsumexp")}

    def backward(
        self,
        key: Tensor,
        grad: Tensor,
        query: Tensor,
        keys: Tensor,
        value: Tensor,
        attn_mask: Operand,
        bias: Any,
        logsumexp: Tensor,
    ) -> Tensors:
        terms = _added(attn_mask, bias)
        grads = self.empty_grads(grad, query, keys, value, attn_mask, terms)
        results = *map(grads.get, _INPUTS[:3]), grads["bias" if "bias" in self.needs else "attn_mask"]
        operands = AttentionOperands(query, keys, value, terms, None, logsumexp, grad, *results)
        native.attention(self.drop, key, self.softmax, operands)
        if "bias" in self.needs:
            grads["bias"] = sum_to(grads["bias"], bias.shape)
        return grads

    def differentiable_backward(self, key: Tensor, grad: Tensor, second: Tensors, **saved: Any) -> Tensors:
        """It reads only the inputs, so logsumexp has no gradient."""
        return reference.attention_backward(self.drop, key, self.softmax, grad, saved)

    def empty_results(self, query: Tensor, keys: Tensor, value: Tensor, *unread: Operand) -> Tensors:
        return {
            "out": empty(query, (*query.shape[:3], value.shape[3]), query.dtype, self.drop.order),
            "logsumexp": empty(query, (*query.shape[:3], 1), reference.accumulator(query.dtype)),
        }

    def empty_grads(self, grad: Tensor, *saved: Any) -> Tensors:
        orders = self.query_order, self.keys_order, self.value_order, _CONTIGUOUS, _CONTIGUOUS
        return {
            name: empty(grad, tensor.shape, tensor.dtype, order) if name in self.needs else None
            for name, tensor, order in zip((*_INPUTS, "bias"), saved, orders, strict=False)
        }


def plan(
    key: Operand,
    p: float,
    query: Tensor,
    keys: Tensor,
    value: Tensor,
    attn_mask: Operand,
    bias: Operand,
    softmax: Softmax,
    order: Dims,
) -> Plan:
    needs = needs_of(query=query, keys=keys, value=value, attn_mask=attn_mask, bias=bias)
    # With dropout torch saves tensors of its own, so a program may write to its inputs before backward, as to a cache.
    # Only a value that it need not cast, reshape or repeat is saved as it is.
    copies = _INPUTS[: 3 if attn_mask is None else 4]
    is_as_is = value.is_contiguous() and value.itemsize > 2 and value.shape[1] == query.shape[1]
    if is_as_is and needs != ("value",) and not private.is_compiling():  # a compiler may merge it with another tensor
        copies = tuple(name for name in copies if name != "value")
    orders = [row_order(tensor, 4) for tensor in (query, keys, value)]
    op = Attention(Drop(p).over(order, Backend.NATIVE), needs, softmax, *orders, copies=copies if needs else ())
    return saving.bind_saving(op, query, keys, value, attn_mask, bias, shares="attn_mask")
