"""Attention with dropout on the Triton flash kernels."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import reference
from fastdrop.backends.reference import Softmax
from fastdrop.runtime import private, traced
from fastdrop.runtime.drop import Backend, Dims, Drop, row_order
from fastdrop.runtime.library import sum_to
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Op, Operand, Tensors, needs_of
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.program import Function
from fastdrop.runtime.recorder import call, conform, empty

_PROJECTIONS, _TERMS = ("query", "keys", "value"), ("attn_mask", "bias")
_PAD = Function(torch.constant_pad_nd, "constant_pad_nd")


def _padded(bias: Any, length: int) -> Any:
    """With rows that the kernels can read 16 bytes at a time. Layers share a bias, so each pass pads it for itself."""
    if bias is None or length % 8 == 0:
        return bias
    shape = *bias.shape[:3], length + -length % 8
    return conform(call(_PAD, bias, [0, -length % 8]), shape, range(4), bias.dtype)


@traced.register
@dataclass
class FlashAttention(Op):
    """Its inputs have four dimensions. Only attn_mask and the bias broadcast, and attn_mask's rows may be padded.

    The kernels skip what attn_mask hides, and add the bias besides. At most one of the two gets a gradient.
    """

    softmax: Softmax
    is_boolean: bool  # then attn_mask is kept as bits
    is_masked: bool
    skips_lowest: bool  # not if the bias might hide all that attn_mask shows of a row
    query_order: Dims
    keys_order: Dims
    value_order: Dims

    def forward(
        self, key: Tensor, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand, bias: Operand
    ) -> Tensors:
        from fastdrop.kernels import attention, survey

        results = self.empty_results(query, keys, value, attn_mask)
        if attn_mask is not None:
            survey.survey(attn_mask, keys.shape[2], results["flags"], results["bits"], self.skips_lowest)
        attn_mask = None if self.is_boolean else attn_mask
        problem = attention.Problem(query, keys, value, attn_mask, _padded(bias, keys.shape[2]), **results)
        attention.forward(self.drop, key, self.softmax, problem)
        return results

    def saved(self) -> dict[str, str]:
        of_mask = ("flags", "bits" if self.is_boolean else "attn_mask") if self.is_masked else ()
        return {name: name for name in (*_PROJECTIONS, "bias", "out", "moments", *of_mask)}

    def backward(
        self,
        key: Tensor,
        grad: Tensor,
        query: Tensor,
        keys: Tensor,
        value: Tensor,
        bias: Operand,
        out: Tensor,
        moments: Tensor,
        flags: Operand = None,
        bits: Operand = None,
        attn_mask: Operand = None,
    ) -> Tensors:
        from fastdrop.kernels import attention

        terms = {"attn_mask": attn_mask, "bias": _padded(bias, keys.shape[2])}
        problem = attention.Problem(query, keys, value, **terms, out=out, moments=moments, flags=flags, bits=bits)
        grads, name = self._empty_projections(query, keys, value), "bias" if "bias" in self.needs else "attn_mask"
        term: Any = terms[name]
        scores = empty(grad, (*query.shape[:3], term.shape[3]), term.dtype) if name in self.needs else None
        attention.backward(self.drop, key, self.softmax, problem, grad, **grads, scores=scores)
        if scores is not None:
            grads[name] = sum_to(scores, term.shape)
        if name == "bias" and term is not bias:
            grads[name] = call(_PAD, grads[name], [0, keys.shape[2] - term.shape[3]])
        return grads

    def differentiable_backward(self, key: Tensor, grad: Tensor, second: Tensors, **saved: Any) -> Tensors:
        """It reads only the inputs, so the other results have no gradient."""
        length, attn_mask = saved["keys"].shape[2], saved.get("attn_mask")
        if self.is_boolean:
            attn_mask = (saved["bits"][..., None] >> torch.arange(32, device=grad.device) & 1).flatten(3).bool()
        unpadded = saved | {"attn_mask": None if attn_mask is None else attn_mask[..., :length]}
        grads = reference.attention_backward(self.drop, key, self.softmax, grad, unpadded)
        if "attn_mask" in grads:
            grads["attn_mask"] = F.pad(grads["attn_mask"], (0, saved["attn_mask"].shape[3] - length))
        return grads

    def empty_results(self, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Operand, *unread: Any) -> Tensors:
        from fastdrop.kernels import survey

        flags, bits = (None, None) if attn_mask is None else survey.empty_results(attn_mask, keys.shape[2])
        out = empty(query, (*query.shape[:3], value.shape[3]), query.dtype, self.drop.order)
        return {"out": out, "moments": empty(query, (*query.shape[:3], 2), torch.float32), "flags": flags, "bits": bits}

    def _empty_projections(self, *projections: Tensor) -> Tensors:
        orders = self.query_order, self.keys_order, self.value_order
        return {
            name: empty(tensor, tensor.shape, tensor.dtype, order) if name in self.needs else None
            for name, tensor, order in zip(_PROJECTIONS, projections, orders, strict=True)
        }

    def empty_grads(self, grad: Tensor, query: Tensor, keys: Tensor, value: Tensor, *others: Any) -> Tensors:
        bias, *_, attn_mask = others
        terms = {name: term for name, term in zip(_TERMS, (attn_mask, bias), strict=True) if name in self.needs}
        for_terms = {name: empty(term, term.shape, term.dtype) for name, term in terms.items()}
        return self._empty_projections(query, keys, value) | for_terms


def _is_aligned(attn_mask: Operand, length: int) -> bool:
    """Whether the kernels can read an additive mask 16 bytes at a time. torch's kernel copies any other too."""
    if attn_mask is None or attn_mask.dtype is torch.bool:
        return True
    conditions = [attn_mask.shape[3] == length, attn_mask.stride(3) == 1, length % 8 == 0]
    conditions += [
        attn_mask.stride(dim) % 8 == 0 for dim in range(3) if not private.is_known(attn_mask.shape[dim] == 1)
    ]
    return all(map(private.is_known, conditions))


def _aligned(attn_mask: Tensor, length: int) -> Tensor:
    return F.pad(attn_mask.expand(-1, -1, -1, length), (0, -length % 8)).contiguous()


def _own(tensor: Operand) -> Operand:
    if tensor is None or tensor.dtype is torch.bool:
        return tensor
    return traced.opaque_copy(tensor) if private.is_compiling() else tensor.clone()


def _plan_node(key: Operand, p: float, *arguments: Any) -> Plan:
    query, keys, value, attn_mask, bias, softmax, order, skips_lowest = arguments
    needs = needs_of(query=query, keys=keys, value=value, attn_mask=attn_mask, bias=bias)
    kinds = attn_mask is not None and attn_mask.dtype is torch.bool, attn_mask is not None
    orders = [row_order(tensor, 4) for tensor in (query, keys, value)]
    op = FlashAttention(Drop(p).over(order, Backend.TRITON), needs, softmax, *kinds, skips_lowest, *orders)
    return bind(op, query, keys, value, attn_mask, bias)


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
    copies: bool,
    skips_lowest: bool = True,
) -> Plan:
    """With `copies`, the caller may change the inputs and the output before backward, as torch's math kernel allows."""
    copies = copies and bool(needs_of(query=query, keys=keys, value=value, attn_mask=attn_mask, bias=bias))
    is_aligned = _is_aligned(attn_mask, keys.shape[2])
    if is_aligned and not copies:
        return _plan_node(key, p, query, keys, value, attn_mask, bias, softmax, order, skips_lowest)
    own = _own if copies else lambda tensor: tensor

    def prepared(key: Operand, p: float, query: Tensor, keys: Tensor, value: Tensor, attn_mask: Any, bias: Any) -> Any:
        attn_mask = own(attn_mask) if is_aligned else _aligned(attn_mask, keys.shape[2])
        inputs = own(query), own(keys), own(value), attn_mask, bias
        return own(run(_plan_node, key, p, inputs, (softmax, order, skips_lowest)))

    return prepared
