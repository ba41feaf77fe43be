"""What an op saves of its input for backward.

Stock layers save the input of a GELU or SiLU. Everywhere else they save a tensor of their own, so the caller is free to
change the input before backward, by any means, and must stay so. An op then saves the dropped tensor, or a copy.
"""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fastdrop.runtime import private
from fastdrop.runtime.drop import Dims, Drop, strides_in
from fastdrop.runtime.library import COPY_
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Op, Operand
from fastdrop.runtime.plans import Plan
from fastdrop.runtime.program import Function
from fastdrop.runtime.recorder import call, conform, dense, empty
from fastdrop.runtime.traced import opaque_copy

_DETACH = Function(torch.detach, "detach")
_copies: WeakValueDictionary[tuple, torch.UntypedStorage] = WeakValueDictionary()  # those that some node still saves


def stock_saves_input(drop: Drop, x: Tensor) -> bool:
    return drop.activation not in (None, "relu") and x.requires_grad


class Reading(NamedTuple):
    """An input as a kernel reads it, and the copy of it that backward gets."""

    source: Tensor
    copy: Operand = None
    unwritten: Operand = None  # the copy, if the kernel that reads the source has yet to write it

    def write(self) -> None:
        """Copies in a pass of its own, for a kernel that has no such output."""
        if self.unwritten is not None:
            call(COPY_, self.unwritten, self.source)


def read(x: Tensor, order: Dims, copies: bool, shared: Operand = None) -> Reading:
    """x, dense in this order. `shared` is a copy that an earlier op made."""
    source = dense(x, order)
    if not copies:
        return Reading(source)
    if shared is not None:
        return Reading(source, conform(call(_DETACH, shared), x.shape, order, x.dtype))
    if source is not x:
        return Reading(source, source)
    copy = empty(x, x.shape, x.dtype, order)
    return Reading(source, copy, copy)


def _identity(x: Tensor, order: Dims) -> tuple | None:
    """What is equal for two calls that may share a copy of x.

    A CPU then compares the values. A GPU cannot without waiting, so there x must be the same result of the same op.
    """
    place = private.address(x), x.shape, x.stride(), x.dtype, order
    if x.is_cpu:
        return place
    if x.grad_fn is None:
        return None
    notes: Any = x.grad_fn.metadata
    maker = notes.setdefault("fastdrop", object()), x.output_nr, private.version(x)
    return *place, *maker, private.current_stream(x.get_device()), torch.cuda.is_current_stream_capturing()


def _has_same_bits(x: Tensor, copy: Tensor) -> bool:
    """torch.equal is not vectorised, so it is given the widest elements that fit."""
    if x.is_contiguous() and copy.is_contiguous() and x.nbytes % 8 == x.storage_offset() * x.itemsize % 8 == 0:
        x, copy = (tensor.detach().view(-1).view(torch.int64) for tensor in (x, copy))
    return torch.equal(x, copy)


def bind_saving(op: Op, *inputs: Any, shares: str | None = None) -> Plan:
    """`bind` for an op that may have `copies`.

    `shares` names an input that several calls are likely to read, as the adapters on q, k and v do. They then save
    one copy. The op's last input, `shared`, takes that copy, and is left out here.
    """
    if shares not in op.copies or (private.is_traced() and not private.is_compiling()):
        return bind(op, *inputs)
    index, order = op.inputs.index(shares), op.copy_order()
    if private.is_compiling():  # the compiler merges equal copies
        node = bind(replace(op, copies=tuple(name for name in op.copies if name != shares)), *inputs)
        return lambda key, p, *inputs: node(key, p, *inputs[:index], opaque_copy(inputs[index]), *inputs[index + 1 :])
    copying, reusing = bind(op, *inputs, returned=f"{shares}_copy"), None
    strides = strides_in(order, inputs[index].shape)

    def plan(key: Operand, p: float, *inputs: Any) -> Tensor:
        nonlocal reusing
        x = inputs[index]
        identity = _identity(x, order)
        if identity is not None and (storage := _copies.get(identity)) is not None and storage.nbytes() == x.nbytes:
            shared = x.new_empty(0).set_(storage, 0, x.shape, strides)
            if x.is_cuda or _has_same_bits(x, shared):
                reusing = reusing or bind(op, *inputs, shared)
                return reusing(key, p, *inputs, shared)
        out, copy = copying(key, p, *inputs)
        if identity is not None:
            _copies[identity] = copy.untyped_storage()
        return out

    return plan
