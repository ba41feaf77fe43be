"""The plan of a dropout before or after a convolution."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fastdrop.backends import rule
from fastdrop.ops import checks, dropout, dropout_layer, layer_dropout
from fastdrop.ops.casting import casts_for
from fastdrop.runtime import door
from fastdrop.runtime.drop import Dims, Drop
from fastdrop.runtime.library import Conv, Layer, Linear
from fastdrop.runtime.op import Operand
from fastdrop.runtime.plans import Plan, run


def _geometry(
    x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int, padding_mode: str
) -> tuple[Conv, list[int]]:
    """The convolution, and F.pad's argument for the padding that it cannot do itself. The split is nn.ConvNd's."""
    axes = weight.dim() - 2
    stride, dilation = checks.per_axis("stride", stride, axes, 1), checks.per_axis("dilation", dilation, axes, 1)
    if padding_mode not in checks.PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {checks.PADDING_MODES}, not {padding_mode!r}")
    if padding == "same":
        if stride != (1,) * axes:
            raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
        spans = [step * (checks.integer(taps) - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        before, after = tuple(span // 2 for span in spans), tuple(span - span // 2 for span in spans)
    else:
        before = after = checks.per_axis("padding", 0 if padding == "valid" else padding, axes, 0)
    checks.window(x, weight, [a + b for a, b in zip(before, after, strict=True)], dilation)
    own = before if padding_mode == "zeros" else (0,) * axes
    outside = [side[axis] - own[axis] for axis in reversed(range(axes)) for side in (before, after)]
    # In any other mode nn.ConvNd pads even by nothing, and so saves a copy of its input.
    pads = any(outside) or padding_mode != "zeros"
    return Conv(stride, own, dilation, checks.integer(groups)), outside if pads else []


def _plan_batched(
    key: Operand, p: float, x: Tensor, weight: Tensor, bias: Operand, layer: Layer, drop: Drop, dropout_first: bool
) -> Plan:
    casts = casts_for(x, weight, bias)
    fuses = rule.backend_for(drop, key, x, weight, bias) not in rule.UNFUSED and not rule.needs_torch_products(x)
    if fuses and isinstance(layer, Conv) and rule.runs_as_linear(layer, x, weight, casts.dtype, dropout_first):
        # Memory order, and so the mask, stays.
        moved = tuple(sorted((0, 3, 1, 2)[dim] for dim in drop.shared_dims))
        options = Linear(), drop._replace(shared_dims=moved), dropout_first
        return lambda key, p, x, weight, bias: run(
            _plan_batched, key, p, (x.movedim(1, -1), weight.flatten(1), bias), options
        ).movedim(-1, 1)
    if dropout_first:
        return dropout_layer.plan(key, x, weight, bias, layer, drop, casts)
    return layer_dropout.plan(key, x, weight, bias, None, layer, drop, casts)


def plan(
    key: Operand,
    p: float,
    x: Tensor,
    weight: Tensor,
    bias: Operand,
    dropout_first: bool,
    stride: Any,
    padding: Any,
    padding_rule: str | None,
    dilation: Any,
    groups: int,
    padding_mode: str,
    activation: str | None,
    shared_dims: Dims,
) -> Plan:
    """A `padding_rule`, such as "same", stands in place of `padding`."""
    drop = checks.options(key, p, x, activation, shared_dims)
    checks.conv(x, weight, bias, groups)
    conv, pad = _geometry(
        x, weight, stride, padding if padding_rule is None else padding_rule, dilation, groups, padding_mode
    )
    unbatched, is_off = (
        x.dim() < weight.dim(),
        p == 0 or weight.shape[1] == 0,
    )  # with no input channels there is nothing to drop
    if not (unbatched or is_off or pad):
        return _plan_batched(key, p, x, weight, bias, conv, drop, dropout_first)
    drop = drop._replace(shared_dims=tuple(dim + unbatched for dim in drop.shared_dims))

    def padded(x: Tensor) -> Tensor:
        return F.pad(x, pad, "constant" if padding_mode == "zeros" else padding_mode) if pad else x

    def in_steps(key: Operand, p: float, x: Tensor, weight: Tensor, bias: Operand) -> Tensor:
        x = x.unsqueeze(0) if unbatched else x
        if is_off:
            out = conv.apply(padded(dropout.without_dropout(x, activation if dropout_first else None)), weight, bias)
            out = dropout.without_dropout(out, None if dropout_first else activation)
        elif dropout_first and pad:
            out = conv.apply(padded(run(dropout.plan_checked, key, p, (x, None, None), (drop, False))), weight, bias)
        else:
            out = run(_plan_batched, key, p, (padded(x), weight, bias), (conv, drop, dropout_first))
        return out.squeeze(0) if unbatched else out

    return in_steps


call = door.define(
    "conv",
    plan,
    "Tensor x, Tensor weight, Tensor? bias, bool dropout_first, int[1] stride, int[1] padding, str? padding_rule, "
    "int[1] dilation, int groups, str padding_mode, str? activation, int[] shared_dims",
)
