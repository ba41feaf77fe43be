"""Checks the public functions' arguments. Nothing below them checks again."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdrop.ops.casting import autocast_dtype
from fastdrop.runtime import private
from fastdrop.runtime.drop import ACTIVATIONS, DTYPES, Drop

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def tensor(name: str, value: Tensor, x: Tensor | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if x is not None and value.device != x.device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {x.device}")


def _is_integer(value: object) -> bool:
    return isinstance(value, int) or hasattr(value, "__index__")


def integer(value: Any) -> int:
    """NumPy's and symbolic ones become Python's."""
    return value if isinstance(value, int) else operator.index(value)


def number(name: str, value: Any) -> Any:
    """As a float. Dynamo sees a NumPy number as an array, whose value only torch's own functions can take."""
    if isinstance(value, (float, numbers.Real)):
        return float(value)
    if not hasattr(value, "item"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return value if torch.compiler.is_dynamo_compiling() else float(value)


def dim_list(shared_dims: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shared_dims, (tuple, list, range)) or not all(_is_integer(dim) for dim in shared_dims):
        raise TypeError(f"shared_dims must be a sequence of ints, not {shared_dims!r}")
    return tuple([integer(dim) for dim in shared_dims])


def options(key: Tensor | None, p: float, x: Tensor, activation: str | None = None, shared_dims: Any = ()) -> Drop:
    """Its shared_dims are counted from the front."""
    tensor("x", x)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    if key is not None:
        tensor("key", key, x)
        if key.dtype != torch.int64 or key.shape != (1,):
            raise ValueError(f"key must be one int64, as new_key gives, not {key.dtype} of shape {tuple(key.shape)}")
    dims = dim_list(shared_dims)
    if dims:
        rank = x.dim()
        if not all(-rank <= dim < rank for dim in dims):
            raise ValueError(f"shared_dims {dims} is out of range for {rank} dimensions")
        dims = tuple(dim for dim in range(rank) if any(dim == given % rank for given in dims))  # `in` misses symbols
    return Drop(p, activation, dims)


def droppable(x: Tensor) -> None:
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"x must have a floating-point dtype, not {x.dtype}")


def residual(value: Tensor, x: Tensor, outputs: int | None = None) -> None:
    """`outputs` is the width of a linear layer between x and the residual."""
    tensor("residual", value, x)
    if not (value.is_floating_point() or (value.is_complex() and x.is_complex())):
        raise TypeError(f"residual must have a floating-point dtype, not {value.dtype}")
    if not x.is_nested and value.shape != (shape := x.shape if outputs is None else (*x.shape[:-1], outputs)):
        raise ValueError(f"residual has shape {tuple(value.shape)}, but the output has {tuple(shape)}")


def branch(value: object) -> None:
    if not callable(value):
        raise TypeError(f"branch must be callable, not {type(value).__name__}")


def per_sample(name: str, value: Tensor, x: Tensor) -> None:
    tensor(name, value, x)
    if value.dim() == 0 or value.size(0) != x.size(0):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must start with the {x.size(0)} samples of x")


def version(x: Tensor) -> int | None:
    """A count of the writes to x, where it has one that can be read."""
    is_readable = private.is_plain(x) and not private.is_compiling() and not x.is_inference()
    return private.version(x) if is_readable else None


def branch_result(value: Tensor, given: Tensor, version_before: int | None) -> None:
    if version_before is not None and version(given) != version_before:
        raise RuntimeError("branch changed its input in place, which would reach the residual only in some calls")
    tensor("the result of branch", value, given)
    if not given.is_nested and value.shape != given.shape:
        raise ValueError(f"branch must keep the shape {tuple(given.shape)}, but returned {tuple(value.shape)}")


def compute_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"compute_dtype must be one of {DTYPES}, not {dtype!r}")


def _parameters(x: Tensor, weight: Tensor, bias: Tensor | None, chosen: torch.dtype | None) -> None:
    tensor("weight", weight, x)
    if bias is not None:
        tensor("bias", bias, x)
    is_cast = chosen is not None or autocast_dtype(x, weight) is not None
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None and value.dtype != x.dtype and not is_cast:
            raise TypeError(f"{name} has dtype {value.dtype}, but x has {x.dtype}")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, chosen: torch.dtype | None = None) -> None:
    _parameters(x, weight, bias, chosen)
    if weight.dim() != 2 or x.dim() == 0 or x.size(-1) != weight.shape[1]:
        raise ValueError(f"weight must be [outputs, x.shape[-1]], not {tuple(weight.shape)} for x {tuple(x.shape)}")
    if bias is not None and bias.dim() > 0 and bias.shape[-1] != weight.shape[0] and bias.shape[-1] != 1:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight has {weight.shape[0]} outputs")


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    _parameters(x, weight, bias, None)
    rank = weight.dim()
    if not 3 <= rank <= 5 or x.dim() not in (rank, rank - 1):
        raise ValueError(f"weight {tuple(weight.shape)} and x {tuple(x.shape)} make no 1-D, 2-D or 3-D convolution")
    if not _is_integer(groups) or groups < 1 or weight.shape[0] % groups:
        raise ValueError(f"groups must be a positive divisor of the {weight.shape[0]} output channels, not {groups}")
    if x.shape[1 - rank] != weight.shape[1] * groups:
        raise ValueError(f"weight takes {weight.shape[1] * groups} channels, but x has {x.shape[1 - rank]}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight has {weight.shape[0]} outputs")


def window(x: Tensor, weight: Tensor, padding: Sequence[int], dilation: Sequence[int]) -> None:
    """`padding` is the total on each axis."""
    for axis, (pad, step) in enumerate(zip(padding, dilation, strict=True), -len(padding)):
        if x.shape[axis] + pad <= step * (weight.shape[axis] - 1):
            raise ValueError(f"weight {tuple(weight.shape)} spans more than x {tuple(x.shape)} and its padding")


def norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, sizes: Any, eps: Any
) -> tuple[tuple[int, ...], float]:
    """Returns normalized_shape as a tuple, and eps as a float."""
    eps = number("eps", eps)
    shape = tuple(sizes) if isinstance(sizes, (tuple, list)) else (sizes,)
    if not 0 < len(shape) <= x.dim() or any(x.size(dim) != shape[dim] for dim in range(-len(shape), 0)):
        raise ValueError(f"normalized_shape {sizes!r} must be the last sizes of x, which has shape {tuple(x.shape)}")
    dtype, autocast = torch.promote_types(x.dtype, residual.dtype), x.is_cuda and torch.is_autocast_enabled("cuda")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            tensor(name, value, x)
            if value.shape != shape:
                raise ValueError(f"{name} has shape {tuple(value.shape)}, but normalized_shape is {shape}")
            castable = autocast and value.is_floating_point()
            if value.dtype != dtype and not castable and (value.dtype, dtype.itemsize) != (torch.float32, 2):
                raise TypeError(f"{name} has dtype {value.dtype}, but x + residual has {dtype}")
    if weight is not None and bias is not None and weight.dtype != bias.dtype and not autocast:
        raise TypeError(f"bias has dtype {bias.dtype}, but weight has {weight.dtype}")
    return shape, eps


def per_axis(name: str, value: Any, axes: int, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, axes) or not all(_is_integer(v) and v >= least for v in values):
        raise ValueError(f"{name} must be one or {axes} ints of at least {least}, not {value!r}")
    return tuple([integer(v) for v in values]) * (axes // len(values))


def lora(x: Tensor, down: Tensor, up: Tensor, base: Tensor | None, scale: Any) -> None:
    droppable(x)
    for name, value in (("down", down), ("up", up)):
        tensor(name, value, x)
        if not (value.is_floating_point() or value.is_complex()):
            raise TypeError(f"{name} must have a floating-point dtype, not {value.dtype}")
    if down.dim() != 2 or x.dim() == 0 or x.size(-1) != down.shape[1]:
        raise ValueError(f"down must be [rank, x.shape[-1]], not {tuple(down.shape)} for x {tuple(x.shape)}")
    if up.dim() != 2 or up.shape[1] != down.shape[0]:
        raise ValueError(f"up must be [outputs, rank], not {tuple(up.shape)} for down {tuple(down.shape)}")
    if up.dtype != down.dtype and autocast_dtype(x, down) is None:
        raise TypeError(f"up has dtype {up.dtype}, but down has {down.dtype}")
    if not isinstance(scale, Tensor):
        number("scale", scale)
    if base is not None:
        residual(base, x, up.shape[0])
