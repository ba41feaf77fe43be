"""Runs a row of modules with each dropout fused with its neighbours.

Each call reads the modules afresh and reduces each to a kind, so a hook, a new `p` or a swapped child takes effect at
once. What fuses with what depends on the module types alone, and is planned once for each sequence of them.
"""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastdrop import functional
from fastdrop.dropouts import TWINS, Dropout, converted_forward, shared_dims_of, unpatched
from fastdrop.runtime.private import (
    BACKWARD_HOOKS,
    BACKWARD_PRE_HOOKS,
    COMPILED_CALL,
    CONV_FORWARD,
    CONV_PADDING,
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    MODULES,
    PARAMETERS,
    calls_are_intercepted,
    children,
    overrides_functions,
    weight_and_bias,
)

# A step that works in place has the negative of its kind. OTHER runs its own code.
OTHER, LINEAR, CONV, NORM, IDENTITY, DROPOUT, SHARED_DROPOUT, RELU, GELU, GELU_TANH, SILU = range(11)
# Kinds of classes only, which `kind_of` resolves: another library's activation, then the steps that are no modules.
ACTIVATION, FUNCTION, DROPOUT_CALL = range(11, 14)
LAYERS = (LINEAR, CONV)
ACTIVATIONS = {RELU: "relu", GELU: "gelu", GELU_TANH: "gelu_tanh", SILU: "silu"}
_DROPOUTS = (DROPOUT, SHARED_DROPOUT, DROPOUT_CALL)


class FunctionalDropout:
    """`F.dropout(x, p, training=True)` as a step of `chain`."""

    __slots__ = ("p",)
    training = True

    def __init__(self, p: float) -> None:
        self.p = p

    def __call__(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, True)


DROPOUTS = (*TWINS, *TWINS.values())
_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MODULE_KINDS: dict[type, int] = {
    **dict.fromkeys(DROPOUTS, SHARED_DROPOUT),
    **dict.fromkeys((nn.Dropout, Dropout), DROPOUT),
    **dict.fromkeys(_CONVS, CONV),
    **{nn.Linear: LINEAR, nn.LayerNorm: NORM, nn.Identity: IDENTITY, nn.ReLU: RELU, nn.GELU: GELU, nn.SiLU: SILU},
}
# The kind that a step of exactly this class has at best, and the forward that it then runs. Conversion adds other
# libraries' activations, and their linear layers with an [inputs, outputs] weight, after checking their forward.
KINDS = {**_MODULE_KINDS, FunctionType: FUNCTION, BuiltinFunctionType: FUNCTION, FunctionalDropout: DROPOUT_CALL}
ACTIVATION_KINDS: dict[type, Callable[[Any], int]] = {}  # gives the kind of an instance
# These do not fuse, but their result is a new tensor that they neither hold nor save for backward.
_FAMILIES = ("AdaptiveAvgPool", "AdaptiveMaxPool", "AvgPool", "BatchNorm", "ConvTranspose", "InstanceNorm", "MaxPool")
_ALLOCATING = {getattr(nn, f"{family}{dims}d") for family in _FAMILIES for dims in (1, 2, 3)}
_ALLOCATING |= {nn.Embedding, nn.GroupNorm, nn.RMSNorm, nn.SyncBatchNorm}
_ALIASING = (nn.Identity, nn.Flatten, nn.Unflatten)  # their result may share the memory of their input
FORWARDS = {cls: unpatched(cls) for cls in (*_MODULE_KINDS, *_ALLOCATING, *_ALIASING, nn.Sequential)}
_CONV_FORWARDS = tuple(unpatched(cls, CONV_FORWARD) for cls in _CONVS)
_PLAIN = (nn.Parameter, type(None), Tensor)


def layer_obstacle(layer: Any, kind: int) -> str | None:
    """Why a fused call cannot stand in for the stock forward of this Linear, convolution or norm."""
    for tensor in getattr(layer, PARAMETERS).values():  # through __dict__, Dynamo would give them other names
        # Per-sample gradients and quantised weights work only where torch's own function is called on them.
        if type(tensor) not in _PLAIN and overrides_functions(type(tensor)):
            return "has a parameter that overrides torch's functions"
    if kind == CONV:
        state = layer.__dict__
        if CONV_FORWARD in state or getattr(type(layer), CONV_FORWARD) not in _CONV_FORWARDS:
            return f"has a {CONV_FORWARD} of its own"
        if state["padding_mode"] != "zeros" and state[CONV_PADDING][::2] != state[CONV_PADDING][1::2]:
            return "pads its two sides unequally, and not with zeros"
    return None


def kind_of(step: Any, kind: int) -> int:
    """The kind that a step has now, given its class's."""
    if kind >= ACTIVATION:
        if kind == FUNCTION:
            if step is F.relu or step is torch.relu:
                return RELU
            return GELU if step is F.gelu else SILU if step is F.silu else -RELU if step is F.relu_ else OTHER
        if kind == ACTIVATION:
            return kind_of(step, IDENTITY) and ACTIVATION_KINDS[type(step)](step)
        return DROPOUT
    cls, state = type(step), step.__dict__
    if state[FORWARD_HOOKS] or state[FORWARD_PRE_HOOKS] or state[BACKWARD_HOOKS] or state[BACKWARD_PRE_HOOKS]:
        return OTHER
    if cls.forward is not FORWARDS[cls] or state.get(COMPILED_CALL):
        return OTHER
    if "forward" in state:
        own = state["forward"]
        if type(own) is not MethodType or own.__self__ is not step:
            return OTHER
        if own.__func__ is not converted_forward and own.__func__ is not cls.forward:
            return OTHER
    if kind <= NORM:
        return OTHER if layer_obstacle(step, kind) else kind
    if kind == GELU:
        return GELU if step.approximate == "none" else GELU_TANH if step.approximate == "tanh" else OTHER
    if cls is Dropout and step.shared_dims:
        kind = SHARED_DROPOUT
    return -kind if kind != IDENTITY and step.inplace else kind


def is_stock(module: object, types: tuple[type, ...]) -> bool:
    """Whether calling the module would run the forward of one of exactly these types, and nothing else."""
    cls = type(module)
    return cls in types and not calls_are_intercepted() and kind_of(module, KINDS[cls]) != OTHER


def _is_unseen(steps: Sequence[Any]) -> bool:
    """Whether only the next step sees the result of these, so that nobody can tell if it writes there."""
    for step in reversed(steps):
        cls = type(step)
        kind = NORM if cls in _ALLOCATING else KINDS.get(cls)
        if kind in (LINEAR, CONV, NORM):
            return kind_of(step, kind) != OTHER
        if cls is nn.Sequential:
            return kind_of(step, IDENTITY) != OTHER and _is_unseen([*children(step).values()])
        if cls not in _ALIASING or kind_of(step, IDENTITY) == OTHER:
            return False
    return False  # it is the caller's tensor


class Run(NamedTuple):
    """steps[first : last + 1] make one call, around the dropout steps[at]."""

    first: int
    at: int
    last: int
    layer: int | None  # where its Linear or convolution stands
    is_conv: bool
    activation: str | None
    shared: bool  # its dropout has shared_dims
    inplace: bool
    adds: bool  # it takes the residual too
    normalises: bool  # and the norm


def _neighbours(kinds: tuple[Any, ...], norm: int) -> tuple[tuple[Any, ...], ...]:
    """For each dropout, where an activation, a layer after it and a layer before them stand, judged by class.

    No other step needs to be read, unless the activation works in place.
    """
    found: list[tuple[Any, ...]] = []
    for at, kind in enumerate(kinds):
        if kind in (DROPOUT, DROPOUT_CALL) and at == len(kinds) - 1 and norm == NORM:
            found.append((at, None, None, None))
        elif kind in _DROPOUTS:
            activation = at - 1 if at > 0 and kinds[at - 1] in (*ACTIVATIONS, ACTIVATION, FUNCTION) else None
            after, before = at + 1, at - 1 if activation is None else at - 2
            layers = [
                index if 0 <= index < len(kinds) and kinds[index] in LAYERS else None for index in (after, before)
            ]
            found.append((at, activation, *layers))
    return tuple(found)


def _runs(has_residual: bool, norm: int, *kinds: int) -> tuple[Run, ...]:
    """A run is [activation] dropout [layer], or else [layer] [activation] dropout."""
    runs: list[Run] = []
    end = len(kinds)

    for at in range(end):
        if abs(kinds[at]) not in _DROPOUTS:
            continue
        start, first, last, layer = runs[-1].last + 1 if runs else 0, at, at, None
        adds = has_residual and at == end - 1 and kinds[at] > 0
        normalises = adds and kinds[at] == DROPOUT and norm == NORM
        if not normalises and at > start and kinds[at - 1] in ACTIVATIONS:
            first = at - 1
        activation = ACTIVATIONS[kinds[first]] if first < at else None
        # An in-place dropout must really write, unless its input is the result of a step that nobody else sees.
        if not normalises and (first < at or kinds[at] > 0 or (at > 0 and kinds[at - 1] in LAYERS)):
            if at + 1 < end and kinds[at + 1] in LAYERS:
                layer = last = at + 1
            elif first > start and kinds[first - 1] in LAYERS:
                layer = first = first - 1
        is_conv = layer is not None and kinds[layer] == CONV
        shared, inplace = abs(kinds[at]) == SHARED_DROPOUT, kinds[at] < 0 and first == last
        runs.append(Run(first, at, last, layer, is_conv, activation, shared, inplace, adds and not is_conv, normalises))
    return tuple(runs)


_CACHED = lru_cache(512)(_neighbours), lru_cache(512)(_runs)


def plan(steps: Sequence[Any], has_residual: bool, norm: Any, as_in_training: bool = False) -> tuple[Run, ...]:
    """The fused calls that `chain` makes of these steps as they are now."""
    if calls_are_intercepted():
        return ()
    neighbours, runs = (_neighbours, _runs) if is_dynamo_compiling() else _CACHED  # Dynamo warns of a cache
    by_class: tuple[Any, ...] = (*map(KINDS.get, map(type, steps)),)
    norm = kind_of(norm, NORM) if type(norm) is nn.LayerNorm and has_residual else OTHER
    kinds = None
    for at, activation, after, before in neighbours(by_class, norm):
        dropout = steps[at]
        if (dropout.training or as_in_training) and dropout.p != 0:
            kinds = kinds or [OTHER] * len(steps)
            kinds[at] = kind_of(dropout, by_class[at])
            if activation is not None:
                kinds[activation] = kind_of(steps[activation], by_class[activation])
            if after is not None:
                kinds[after] = kind_of(steps[after], by_class[after])
            # The layer before matters only if none follows, or if its result is written in place.
            if before is not None and not (kinds[before] or (after and kinds[after] and kinds[before + 1] > 0)):
                kinds[before] = kind_of(steps[before], by_class[before])
            is_in_place = activation is not None and kinds[activation] < 0
            follows_layer = before is not None and kinds[before] in LAYERS  # the usual case, known without a call
            if is_in_place and (follows_layer or _is_unseen(steps[:activation])):
                kinds[activation] = abs(kinds[activation])  # it need not write
    return () if kinds is None else runs(has_residual, norm, *kinds)


def fused_conv(layer: Any, x: Tensor, dropout_first: bool, p: float, activation: Any, dims: Sequence[int]) -> Tensor:
    """A convolution with a dropout before or after it."""
    conv = functional.dropout_conv if dropout_first else functional.conv_dropout
    weight, bias = weight_and_bias(layer)
    mode = layer.padding_mode
    padding = layer.padding if mode == "zeros" else layer.__dict__[CONV_PADDING][::-2]
    geometry = layer.stride, padding, layer.dilation, layer.groups
    return conv(x, weight, bias, *geometry, p=p, padding_mode=mode, activation=activation, shared_dims=dims)


def _fits(residual: Any, x: Tensor, shape: Sequence[int] | None = None) -> bool:
    """Whether the residual is added without broadcasting to x, or to a result of this shape."""
    if not isinstance(residual, Tensor) or residual.is_nested or x.is_nested or not residual.is_floating_point():
        return False
    return residual.shape == (shape or x.shape) and residual.device == x.device


def chain(x: Any, *steps: Any, residual: Any = None, norm: Any = None, compute_dtype: torch.dtype | None = None) -> Any:
    """Calls the steps in turn on x, adds the result to `residual`, then calls `norm`. Steps are modules or functions.

    Only exact stock types without hooks are fused. Any other step runs its own code.
    `compute_dtype` casts the input of the last step, which must then be a linear layer.
    """
    done = 0
    for run in plan(steps, residual is not None, norm):
        first, at, last, layer, is_conv, activation, shared, inplace, adds, normalises = run
        while done < first:
            x = steps[done](x)
            done += 1
        dropout = steps[at]
        # The steps of a run keep the number of dimensions.
        if not isinstance(x, Tensor):
            continue
        dims = shared_dims_of(dropout, x.dim()) if shared else ()
        if dims is None:
            continue
        p, done, added = dropout.p, last + 1, None
        if layer is None:
            if adds and _fits(residual, x):
                if normalises:
                    weight, bias = weight_and_bias(norm)
                    shape = norm.normalized_shape
                    return functional.dropout_add_layer_norm(x, residual, shape, weight, bias, norm.eps, p=p)
                if residual.stride() == x.stride():  # `residual + x` has the residual's strides, a fused sum has x's
                    added, residual = residual, None
            x = functional.dropout(x, p, True, inplace, residual=added, activation=activation, shared_dims=dims)
        elif is_conv:
            x = fused_conv(steps[layer], x, layer > at, p, activation, dims)
        else:
            weight, bias = weight_and_bias(steps[layer])
            if type(steps[layer]) is not nn.Linear:
                weight = weight.t()
            if layer > at:
                cast = compute_dtype if done == len(steps) else None
                x = functional.dropout_linear(
                    x, weight, bias, p=p, compute_dtype=cast, activation=activation, shared_dims=dims
                )
            else:
                if adds and not x.is_nested and _fits(residual, x, (*x.shape[:-1], weight.shape[0])):
                    added, residual = (residual, None) if residual.is_contiguous() else (None, residual)
                x = functional.linear_dropout(
                    x, weight, bias, p=p, residual=added, activation=activation, shared_dims=dims
                )
    if compute_dtype is not None and done < len(steps):
        for step in steps[done:-1]:
            x = step(x)
        x, done = x.to(compute_dtype), -1
    for step in steps[done:]:
        x = step(x)
    if residual is not None:
        x = residual + x
    return x if norm is None else norm(x)


def chain_in_eval(x: Any, steps: Collection[nn.Module]) -> Any:
    """`chain` for modules that are unlikely to be training. Finding that out from a plan costs a tiny model 5%."""
    for step in steps:
        if getattr(step, "training", False):  # a frozen script module has no such flag
            return chain(x, *steps)
    for step in steps:
        x = step(x)
    return x


def with_own_code(forward: Any) -> FunctionType:
    """A copy for one class. Dynamo counts recompilations by code object, so classes that share one share its limit."""
    copy = FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
    copy.__annotations__ = forward.__annotations__
    return copy


class Sequential(nn.Sequential):
    """nn.Sequential, with the same children and state_dict.

    Only exact stock types without hooks are fused. Any other child runs its own code.
    """

    def forward(self, input: Any) -> Any:
        steps = (getattr(self, MODULES, None) or children(self)).values()
        return chain(input, *steps) if self.training else chain_in_eval(input, steps)
