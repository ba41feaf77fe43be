"""What a kernel must know of a tensor."""

from functools import cache, reduce
from operator import or_
from typing import Any

import torch
from torch import _C, Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime.private.compiler import is_compiled
from fastdrop.runtime.private.names import COMPILER, KERNELS, PLAIN_KEYS, find, has, needs

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
suggest_memory_format = find("torch._prims_common.suggest_memory_format")
_storage_address = find("torch._C._data_address")


@cache
def _other_keys() -> int:
    """Any of these marks a tensor whose values are not simply in its memory: sparse, batched, lazily negated..."""
    return ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in PLAIN_KEYS))


@needs(KERNELS, otherwise=False)
def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read this tensor's memory. No kernel runs unless this says so."""
    if is_dynamo_compiling():  # it traces a planner only for calls that no kernel serves
        return False
    if type(tensor) not in PLAIN_TYPES:
        return is_compiled(tensor)
    return not _C._dispatch_keys(tensor).raw_repr() & _other_keys()


def _address(tensor: Tensor) -> int:
    return _storage_address(tensor) + tensor.storage_offset() * tensor.itemsize


address = getattr(Tensor, "const_data_ptr", _address)  # data_ptr() would copy a caller's lazy clone


def form(tensor: Any) -> tuple[Any, ...] | None:
    """A tensor's layout and device. None unless its values lie in its memory, judged much faster than by `is_plain`."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
        return None
    try:
        start = address(tensor)
        return (tensor.shape, tensor.stride(), tensor.dtype, not start & 15, tensor.device) if start else None
    except RuntimeError:  # it has no memory, or no strides
        return None


def version(tensor: Tensor) -> int:
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_fake(tensor: Tensor) -> bool:
    return has(COMPILER) and torch._subclasses.fake_tensor.is_fake(tensor)
