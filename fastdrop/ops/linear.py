"""The plans of a dropout before or after a Linear."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.ops import checks, dropout_layer, layer_dropout
from fastdrop.ops.casting import casts_for, with_cast_parameters
from fastdrop.ops.dropout import without_dropout
from fastdrop.runtime import door
from fastdrop.runtime.drop import Dims
from fastdrop.runtime.library import Linear
from fastdrop.runtime.op import Operand
from fastdrop.runtime.plans import Plan


def plan_before(
    key: Operand,
    p: float,
    x: Tensor,
    weight: Tensor,
    bias: Operand,
    compute_dtype: torch.dtype | None,
    activation: str | None,
    shared_dims: Dims,
) -> Plan:
    drop = checks.options(key, p, x, activation, shared_dims)
    if compute_dtype is not None:
        checks.compute_dtype(compute_dtype)
    checks.linear(x, weight, bias, compute_dtype)
    if p > 0:
        return dropout_layer.plan(key, x, weight, bias, Linear(), drop, casts_for(x, weight, bias, compute_dtype))

    def plain(key: Operand, p: float, x: Tensor, weight: Tensor, bias: Operand) -> Tensor:
        if compute_dtype is None:
            return F.linear(without_dropout(x, activation), weight, bias)
        x = without_dropout(x.to(torch.promote_types(x.dtype, compute_dtype)), activation)
        return F.linear(x.to(compute_dtype), weight, bias)

    return with_cast_parameters(plain, compute_dtype)


def plan_after(
    key: Operand,
    p: float,
    x: Tensor,
    weight: Tensor,
    bias: Operand,
    residual: Operand,
    activation: str | None,
    shared_dims: Dims,
) -> Plan:
    drop = checks.options(key, p, x, activation, shared_dims)
    checks.linear(x, weight, bias)
    if residual is not None:
        checks.residual(residual, x, weight.shape[0])
    if p > 0:
        return layer_dropout.plan(key, x, weight, bias, residual, Linear(), drop, casts_for(x, weight, bias))
    return lambda key, p, x, weight, bias, residual: without_dropout(F.linear(x, weight, bias), activation, residual)


_LAYER, _DROP = "Tensor x, Tensor weight, Tensor? bias", "str? activation, int[] shared_dims"
call_before = door.define("dropout_linear", plan_before, f"{_LAYER}, ScalarType? compute_dtype, {_DROP}")
call_after = door.define("linear_dropout", plan_after, f"{_LAYER}, Tensor? residual, {_DROP}")
