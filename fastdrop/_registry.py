"""Registers kernels as torch ops, and brings their operands into the form that kernels take."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop._spec import Drop

_LIBRARY = torch.library.Library("fastdrop", "DEF")
_DROP_SCHEMA = "float p, str? activation, int[] shared_dims, SymInt[] strides, int bias_dim, str backend"

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def is_watched() -> bool:
    """Whether a compiler or a dispatch mode, such as selective checkpointing, must see each op that runs."""
    return is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0


def op(schema: str, fake: Callable[..., Any]) -> Callable[[Kernel], Kernel]:
    """Registers `kernel(drop, *arguments)`. Unwatched calls skip the dispatcher, which costs microseconds."""

    def flat(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(
            p: float, act: str | None, shared: list[int], strides: list[int], dim: int, by: str, *rest: Any
        ) -> Any:
            return function(Drop(p, act, tuple(shared), tuple(strides), dim, by), *rest)

        return call

    def register(kernel: Kernel) -> Kernel:
        name = kernel.__name__
        _LIBRARY.define(f"{name}({_DROP_SCHEMA}, {schema.removeprefix('(')}", tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, flat(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastdrop::{name}", flat(fake), lib=_LIBRARY)
        registered = getattr(torch.ops.fastdrop, name).default

        def call(drop: Drop, *arguments: Any) -> Any:
            return registered(*drop, *arguments) if is_watched() else kernel(drop, *arguments)

        return cast(Kernel, call)

    return register


def _refuse_create_graph(_grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("a compiled fastdrop op has no double backward; call it outside torch.compile")


def _first_order_only(out: Tensor) -> None:
    """Dynamo traces backward without history, and its eager backend would lose second-order terms in silence."""
    if out.requires_grad:
        out.register_hook(_refuse_create_graph)


_LIBRARY.define("first_order_only(Tensor out) -> ()")
_LIBRARY.impl("first_order_only", _first_order_only, "CompositeImplicitAutograd")  # so other backends trace it away
first_order_only = torch.ops.fastdrop.first_order_only.default


def dense(tensor: Tensor, strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The tensor with these strides and this dtype, copied only if it has others."""
    if tensor.dtype is dtype and tensor.stride() == strides:
        return tensor
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if tensor.dtype is dtype and all(size == 1 or has == wants for size, has, wants in dims):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)


def dense_vector(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if bias is None else dense(bias, (1,), dtype)


def empty(drop: Drop, like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(like.shape, drop.strides, dtype=dtype)
