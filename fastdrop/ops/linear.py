"""The plans of a dropout before or after a Linear."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends.library import Linear
from fastdrop.ops import checks, dropout_layer, layer_dropout
from fastdrop.ops.casting import casts_for, with_cast_parameters
from fastdrop.ops.dropout import without_dropout
from fastdrop.runtime.op import Operand
from fastdrop.runtime.plans import Plan


def plan_before(key: Operand, x: Tensor, weight: Tensor, bias: Operand, chosen: Any, *options: Any) -> Plan:
    """`chosen` is the caller's compute_dtype."""
    drop = checks.options(key, x, *options)
    if chosen is not None:
        checks.compute_dtype(chosen)
    checks.linear(x, weight, bias, chosen)
    if drop.p > 0:
        return dropout_layer.plan(key, x, weight, bias, Linear(), drop, casts_for(x, weight, bias, chosen))

    def plain(key: Operand, x: Tensor, weight: Tensor, bias: Operand) -> Tensor:
        if chosen is None:
            return F.linear(without_dropout(x, drop.activation), weight, bias)
        x = without_dropout(x.to(torch.promote_types(x.dtype, chosen)), drop.activation)
        return F.linear(x.to(chosen), weight, bias)

    return with_cast_parameters(plain, chosen)


def plan_after(key: Operand, x: Tensor, weight: Tensor, bias: Operand, residual: Operand, *options: Any) -> Plan:
    drop = checks.options(key, x, *options)
    checks.linear(x, weight, bias)
    if residual is not None:
        checks.residual(residual, x, weight.shape[0])
    if drop.p > 0:
        return layer_dropout.plan(key, x, weight, bias, residual, Linear(), drop, casts_for(x, weight, bias))
    return lambda key, x, weight, bias, residual: without_dropout(F.linear(x, weight, bias), drop.activation, residual)
