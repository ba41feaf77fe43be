"""The dtype in which a layer runs, and the casts of its parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdrop.runtime.op import Operand
from fastdrop.runtime.plans import Plan


class Casts(NamedTuple):
    dtype: torch.dtype
    for_kernels: torch.dtype | None  # the dtype, if a parameter has another
    for_torch: torch.dtype | None  # the same, unless autocast will see to it
    is_cached: bool  # whether autocast would keep one copy of the weight for all calls
    shares_input: bool  # whether the caller has said that other layers save x too


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return (
        tensor if tensor is None or tensor.dtype is dtype else tensor.to(dtype)
    )  # a needless `to` costs a microsecond


def autocast_dtype(x: Tensor, weight: Tensor, chosen: torch.dtype | None = None) -> torch.dtype | None:
    """The dtype in which autocast would run a layer on these, once they are cast to `chosen`, if it would."""
    device = "cpu" if x.is_cpu else x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return None
    castable = x.is_floating_point() and torch.float64 not in (chosen or x.dtype, chosen or weight.dtype)
    return torch.get_autocast_dtype(device) if castable else None


def casts_for(x: Tensor, weight: Tensor, bias: Operand, chosen: torch.dtype | None = None) -> Casts:
    automatic = autocast_dtype(x, weight, chosen)
    dtype, present = automatic or chosen or x.dtype, [weight.dtype] + ([] if bias is None else [bias.dtype])
    needed = None if all(other is dtype for other in present) else dtype
    by_autocast = automatic is not None and torch.float64 not in present
    is_cached = by_autocast and weight.dtype is torch.float32 and weight.requires_grad
    return Casts(dtype, needed, None if by_autocast else needed, is_cached, chosen is not None)


def with_cast_parameters(plan: Plan, dtype: torch.dtype | None) -> Plan:
    if dtype is None:
        return plan
    return lambda key, p, x, weight, bias: plan(key, p, x, cast(weight, dtype), cast(bias, dtype))
