"""`add_branch`, around which the rules for blocks with a drop path are written."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdrop.conversion._apart import first_mixing
from fastdrop.conversion._inlining import own_steps
from fastdrop.ops import drop_path
from fastdrop.runtime.private import calls_are_intercepted, calls_are_only_named
from fastdrop.runtime.repeating import Exceptions
from fastdrop.sequential import DROPOUTS, IDENTITY, is_stock, kind_of

# Other libraries' LayerScale classes, once they are proven, with the name of the parameter that they multiply by.
SCALES: dict[type, str] = {}

# The arguments that broadcast against attention's [batch, heads, queries, width or keys]. So only one with four
# dimensions can be per sample. With fewer, Hugging Face's mask means one thing to flash attention and another to sdpa.
_BROADCAST = ("attn_mask", "rope", "shared_rel_pos_bias", "position_embeddings")
_BATCHED = (*_BROADCAST, "attention_mask")
_RULES = "fastdrop.conversion._paths"
_whole = Exceptions()  # the branches that ran on every sample


class Rate(NamedTuple):
    """The step of a module that is known to be a drop path."""

    p: float
    scales: bool = True


class Call(NamedTuple):
    """A step `function(x, **options)`, which calls no modules but these. It must treat samples apart if they do."""

    function: Callable[..., Any]
    modules: tuple[Any, ...]
    options: dict[str, Any]


class Scale(NamedTuple):
    """A LayerScale that is a bare parameter of `rank` dimensions: `apply(y)` multiplies y by it along `dim`."""

    gamma: Any
    apply: Callable[[Any], Any]
    dim: int = -1
    rank: int = 1


def rate_of(path: Any, as_in_training: bool = False) -> Rate | None:
    """None unless calling the module would drop samples, and do nothing else."""
    if calls_are_intercepted() and not calls_are_only_named():
        return None
    steps = own_steps(path, as_in_training)
    return steps[0] if steps and type(steps[0]) is Rate and steps[0].p else None


def scale_of(scale: Any) -> Scale | None:
    """None unless the sum's kernel may take this one over."""
    if type(scale) is Scale:
        return scale if isinstance(scale.gamma, Tensor) else None
    name = SCALES.get(type(scale))
    if name is None or not kind_of(scale, IDENTITY) or scale.__dict__.get("inplace"):
        return None
    return Scale(getattr(scale, name), scale)


def obstacle(steps: Sequence[Any]) -> tuple[Any, str | None] | None:
    """As `first_mixing`. Of the steps that are functions, only the rules' own are known."""
    others: list[Any] = []
    for step in steps:
        if type(step) is Call:
            others += step.modules
        elif type(step) is not Scale and (type(step) is not FunctionType or step.__module__ != _RULES):
            others.append(step)
    return first_mixing(others)


def _is_understood(name: str, value: Any, samples: int) -> bool:
    """Whether it is certain that this argument is shared, or that it is per sample."""
    if isinstance(value, (tuple, list)):
        return all([_is_understood(name, item, samples) for item in value])  # noqa: C419  # for older Dynamo
    if not isinstance(value, Tensor):
        return value is None or isinstance(value, (int, float, str))
    if value.dim() == 4:
        return name in _BATCHED and (value.shape[0] == 1 or value.shape[0] == samples)
    return value.dim() == 0 or (value.dim() < 4 and name in _BROADCAST)


def _can_skip(x: Tensor, steps: Sequence[Any]) -> bool:
    for step in steps:
        for name, value in step.options.items() if type(step) is Call else ():
            if value is not None and not _is_understood(name, value, x.shape[0]):
                return False
    if x.dim() <= 2:
        return False
    found = obstacle(steps)
    return not _whole.holds_for(x, found is not None, may_be_new=found is not None and found[1] is None)


def _taken(value: Any, key: Any, p: float, rows: Tensor) -> Any:
    if isinstance(value, (tuple, list)):
        items = [_taken(item, key, p, rows) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    is_per_sample = isinstance(value, Tensor) and value.dim() == 4 and value.shape[0] != 1
    return drop_path.take(key, p, value, rows) if is_per_sample else value


def _run(x: Any, steps: Sequence[Any]) -> Any:
    for step in steps:
        x = step.function(x, **step.options) if type(step) is Call else step(x)
    return x


def _run_on_rows(rows: Tensor, steps: Sequence[Any], key: Any, p: float) -> Tensor:
    """No module here has a hook, so each is spared `__call__`. That pays for the host's time in finding it out."""
    x = rows
    for step in steps:
        if type(step) is Call:
            options = step.options
            for name, value in step.options.items():
                if key is not None and isinstance(value, (Tensor, tuple, list)):
                    options = {**options, name: _taken(value, key, p, rows)}
            x = step.function(x, **options)
        elif not isinstance(step, nn.Module):
            x = step(x)
        elif type(step) is not nn.Identity:
            inner = own_steps(step)
            x = _run_on_rows(x, inner, None, p) if inner and not _has_dropout(inner) else step.forward(x)
    return x


def _has_dropout(steps: Sequence[Any]) -> bool:
    return any([type(step) in DROPOUTS and step.p != 0 for step in steps])  # noqa: C419


def _scaled(y: Any, scale: Any) -> Any:
    return y if scale is None else scale.apply(y) if type(scale) is Scale else scale(y)


def add_whole_branch(
    x: Any,
    *steps: Any,
    path: Any,
    scale: Any = None,
    channels_first: bool = False,
    shortcut: Any = None,
    form: str = "x + y",
) -> Any:
    """What `add_branch` computes, with every module called. This is what a rule is checked as."""
    y = _scaled(_run(x, steps), scale)
    y = path(y.permute(0, 3, 1, 2) if channels_first else y)
    x = x if shortcut is None else shortcut(x)
    if form == "y += x":
        y += x
        return y
    return x + y if form == "x + y" else y + x


def _fits(scale: Scale, y: Tensor) -> bool:
    gamma = scale.gamma
    is_alike = gamma.is_floating_point() and gamma.dim() == scale.rank and gamma.device == y.device
    return is_alike and gamma.shape[0] == gamma.numel() == y.shape[scale.dim]


def add_branch(
    x: Any,
    *steps: Any,
    path: Any,
    scale: Any = None,
    channels_first: bool = False,
    shortcut: Any = None,
    form: str = "x + y",
) -> Any:
    """shortcut(x) + path(scale(steps(x))). The steps see only the samples that may be kept, if nobody could tell.

    `channels_first` permutes an image after the scale. `form` is the sum as the block writes it, with y for the
    branch: "x + y", "y + x" or "y += x". Strides and dtype follow from that.
    """
    rate = rate_of(path)
    if rate is None or not isinstance(x, Tensor) or x.is_nested:
        options = {"channels_first": channels_first, "shortcut": shortcut, "form": form}
        return add_whole_branch(x, *steps, path=path, scale=scale, **options)
    if type(scale) is nn.Identity and kind_of(scale, IDENTITY):
        scale = None
    p, taken_over = rate.p, None if scale is None else scale_of(scale)
    if _can_skip(x, steps if taken_over or scale is None else (*steps, scale)):
        rows, residual, key = drop_path.split(None, p, x)
        # Tokens may lie transposed, and then a norm would copy them in each pass.
        y = _run_on_rows(rows.contiguous() if rows.dim() == 3 else rows, steps, key, p)
    else:
        rows, residual, key, y = x, x, None, _run(x, steps)
    gamma, dim = None, 0
    if taken_over and _fits(taken_over, y):
        gamma, dim = taken_over.gamma, 1 if channels_first else taken_over.dim % y.dim()
    elif scale is not None:
        y = _scaled(y, scale)
    if channels_first:
        y = y.permute(0, 3, 1, 2)
    if shortcut is not None and not is_stock(shortcut, (nn.Identity,)):
        y, residual = _broadcast(y, shortcut(x), rows.shape[0], x.shape[0])
    elif y.shape != rows.shape:
        y, residual = _broadcast(y, residual, rows.shape[0], x.shape[0])
    out = drop_path.merge(key, p, y, residual, gamma, dim, "SCALED" if rate.scales else "KEPT", form != "x + y")
    return out if form != "y += x" else out.to(y.dtype if gamma is None else torch.promote_types(y.dtype, gamma.dtype))


def _broadcast(y: Tensor, residual: Tensor, rows: int, samples: int) -> tuple[Tensor, Tensor]:
    """The kernels trust that both terms have whole samples of one shape."""
    if y.shape[0] == rows and residual.shape == (samples, *y.shape[1:]):
        return y, residual
    sample = torch.broadcast_shapes(y.shape[1:], residual.shape[1:])
    return y.expand(rows, *sample), residual.expand(samples, *sample)
