"""The plan of a dropout before or after a convolution."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import rule
from fastdrop.backends.library import Conv, Linear
from fastdrop.ops import checks, dropout, dropout_layer, layer_dropout
from fastdrop.ops.casting import casts_for
from fastdrop.runtime.drop import Drop
from fastdrop.runtime.op import Operand
from fastdrop.runtime.plans import Plan, run


def _geometry(x: Tensor, weight: Tensor, *geometry: Any) -> tuple[Conv, list[int]]:
    """The convolution, and F.pad's argument for the padding that it cannot do itself. The split is nn.ConvNd's."""
    (stride, padding, dilation, groups, padding_mode), axes = geometry, weight.dim() - 2
    stride, dilation = checks.per_axis("stride", stride, axes, 1), checks.per_axis("dilation", dilation, axes, 1)
    if padding_mode not in checks.PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {checks.PADDING_MODES}, not {padding_mode!r}")
    if padding == "same":
        if stride != (1,) * axes:
            raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
        spans = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        before, after = tuple(span // 2 for span in spans), tuple(span - span // 2 for span in spans)
    else:
        before = after = checks.per_axis("padding", 0 if padding == "valid" else padding, axes, 0)
    checks.window(x, weight, [a + b for a, b in zip(before, after, strict=True)], dilation)
    own = before if padding_mode == "zeros" else (0,) * axes
    outside = [side[axis] - own[axis] for axis in reversed(range(axes)) for side in (before, after)]
    # In any other mode nn.ConvNd pads even by nothing, and so keeps a copy of its input.
    return Conv(stride, own, dilation, checks.integer(groups)), outside if any(
        outside
    ) or padding_mode != "zeros" else []


def _plan_batched(key: Operand, x: Tensor, weight: Tensor, bias: Operand, conv: Any, drop: Drop, first: bool) -> Plan:
    casts = casts_for(x, weight, bias)
    fuses = rule.backend_for(drop, key, x, weight, bias) not in rule.UNFUSED
    if fuses and isinstance(conv, Conv) and rule.runs_as_linear(conv, x, weight, casts.dtype, first):
        # Memory order, and so the mask, stays.
        options = Linear(), drop._replace(shared_dims=tuple(sorted((0, 3, 1, 2)[d] for d in drop.shared_dims))), first
        return lambda key, x, weight, bias: run(
            _plan_batched, (key, x.movedim(1, -1), weight.flatten(1), bias), options
        ).movedim(-1, 1)
    if first:
        return dropout_layer.plan(key, x, weight, bias, conv, drop, casts)
    return layer_dropout.plan(key, x, weight, bias, None, conv, drop, casts)


def plan(key: Operand, x: Tensor, weight: Tensor, bias: Operand, first: bool, *rest: Any) -> Plan:
    """`first` says that the dropout comes first. `rest` is the five values of the geometry, then the options."""
    drop = checks.options(key, x, *rest[5:])
    checks.conv(x, weight, bias, rest[3])
    (conv, pad), mode = _geometry(x, weight, *rest[:5]), "constant" if rest[4] == "zeros" else rest[4]
    unbatched, is_off = x.dim() < weight.dim(), drop.p == 0 or weight.shape[1] == 0  # torch then gives no channels
    if not (unbatched or is_off or pad):
        return _plan_batched(key, x, weight, bias, conv, drop, first)
    drop = drop._replace(shared_dims=tuple(dim + unbatched for dim in drop.shared_dims))

    def padded(x: Tensor) -> Tensor:
        return F.pad(x, pad, mode) if pad else x

    def in_steps(key: Operand, x: Tensor, weight: Tensor, bias: Operand) -> Tensor:
        x = x.unsqueeze(0) if unbatched else x
        if is_off:
            out = conv.apply(padded(dropout.without_dropout(x, drop.activation if first else None)), weight, bias)
            out = dropout.without_dropout(out, None if first else drop.activation)
        elif first and pad:
            out = conv.apply(padded(run(dropout.plan_checked, (key, x), (drop, False))), weight, bias)
        else:
            out = run(_plan_batched, (key, padded(x), weight, bias), (conv, drop, first))
        return out.squeeze(0) if unbatched else out

    return in_steps
