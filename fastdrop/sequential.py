"""Runs a row of modules with each dropout fused with its neighbours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdrop import functional
from fastdrop._fusion import DROPOUTS, activation_name, active_dims, fused, is_product, is_stock
from fastdrop.dropouts import shared_dims_of


class Run(NamedTuple):
    """steps[first : last + 1] make one call, around the dropout steps[at]."""

    first: int
    at: int
    last: int


def find_run(steps: Sequence[Any], at: int, start: int) -> Run:
    """The steps, from `start` on, that fuse with the stock dropout steps[at].

    A run is [activation] dropout [product], or else [product] [activation] dropout.
    """

    def product(index: int) -> bool:
        return start <= index < len(steps) and is_product(steps[index])

    def keeps_input(index: int) -> bool:
        """An in-place module must really write, unless its input is a product's result that nobody else sees."""
        return not getattr(steps[index], "inplace", False) or (index > 0 and is_product(steps[index - 1]))

    first = at - 1 if at > start and activation_name(steps[at - 1]) and keeps_input(at - 1) else at
    if first == at and not keeps_input(at):
        return Run(at, at, at)
    if product(at + 1):
        return Run(first, at, at + 1)
    return Run(first - 1 if product(first - 1) else first, at, at)


def find_runs(steps: Sequence[Any], also_in_eval: bool = False) -> list[Run]:
    runs: list[Run] = []
    for at, step in enumerate(steps):
        if is_stock(step, DROPOUTS) and (step.training or also_in_eval):
            runs.append(find_run(steps, at, runs[-1].last + 1 if runs else 0))
    return runs


def takes_residual(steps: Sequence[Any], run: Run) -> bool:
    """Whether a residual that follows the steps can be added inside this run."""
    ends = run.at == len(steps) - 1 and not steps[run.at].inplace
    return ends and (isinstance(steps[run.first], nn.Linear) or not is_product(steps[run.first]))


def takes_norm(dropout: Any, norm: object) -> bool:
    """Whether the dropout, a residual and this norm make one dropout_add_layer_norm."""
    return is_stock(norm, (nn.LayerNorm,)) and isinstance(dropout, nn.Dropout) and not shared_dims_of(dropout, 0)


def _fits(residual: object, x: Tensor, layer: object = None) -> bool:
    """Whether the residual is added to x, or to a Linear layer's result for x, without broadcasting."""
    if not isinstance(residual, Tensor) or not residual.is_floating_point() or residual.is_nested or x.is_nested:
        return False
    shape = (*x.shape[:-1], layer.weight.shape[0]) if isinstance(layer, nn.Linear) else x.shape
    return residual.shape == shape and residual.device == x.device


def _call(steps: Sequence[Any], run: Run, x: Tensor, dims: tuple[int, ...], **options: Any) -> Tensor:
    first, at, last = run
    dropout, activation = steps[at], activation_name(steps[at - 1]) if first < at else None
    if last > at or first + (activation is not None) < at:
        layer = steps[last if last > at else first]
        return fused(layer, x, last > at, p=dropout.p, activation=activation, shared_dims=dims, **options)
    inplace = dropout.inplace and first == at
    return functional.dropout(x, dropout.p, True, inplace, activation=activation, shared_dims=dims, **options)


def _each(steps: Sequence[Any], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def chain(x: Any, *steps: Any, residual: Any = None, norm: Any = None, compute_dtype: torch.dtype | None = None) -> Any:
    """Calls the steps in turn on x, adds `residual`, then calls `norm`. Steps are modules or functions.

    Only exact stock types without hooks are fused. Any other step runs its own code.
    `compute_dtype` casts the input of the last step, which must then be a linear layer.
    """
    done = 0
    for run in find_runs(steps):
        x, done = _each(steps[done : run.first], x), run.first
        dropout = steps[run.at]
        dims = active_dims(dropout, x)  # the steps of a run keep the number of dimensions
        if dims is None:
            continue
        options: dict[str, Any] = {}
        if residual is not None and takes_residual(steps, run):
            if takes_norm(dropout, norm):
                x, run = _each(steps[run.first : run.at], x), Run(run.at, run.at, run.at)
                if _fits(residual, x):
                    affine = norm.normalized_shape, norm.weight, norm.bias, norm.eps
                    return functional.dropout_add_layer_norm(x, residual, *affine, p=dropout.p)
            elif _fits(residual, x, steps[run.first]):
                options["residual"], residual = residual, None
        elif compute_dtype is not None and run.at < run.last == len(steps) - 1:
            options["compute_dtype"] = compute_dtype
        x, done = _call(steps, run, x, dims, **options), run.last + 1
    if compute_dtype is not None and done < len(steps):
        x, done = _each(steps[done:-1], x).to(compute_dtype), len(steps) - 1
    x = _each(steps[done:], x)
    x = x if residual is None else residual + x
    return x if norm is None else norm(x)


class Sequential(nn.Sequential):
    """nn.Sequential, with the same children and state_dict.

    Only exact stock types without hooks are fused. Any other child runs its own code.
    """

    def forward(self, input: Any) -> Any:
        return chain(input, *self._modules.values())
