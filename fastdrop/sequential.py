"""An nn.Sequential that runs each dropout fused with its neighbours."""

from typing import Any

from torch import nn

from fastdrop import functional
from fastdrop._fusion import ACTIVATIONS, DROPOUTS, PRODUCTS, activation_name, active_dims, fused, is_stock


def find_run(modules: list[Any], at: int, start: int) -> tuple[int, int]:
    """The first and last module, from `start` on, that fuse with the stock dropout modules[at].

    A run is [activation] dropout [product], or else [product] [activation] dropout.
    """

    def stock(index: int, types: tuple[type, ...]) -> bool:
        return start <= index < len(modules) and is_stock(modules[index], types)

    def keeps_input(index: int) -> bool:
        """An in-place module must really write, unless its input is a product's result that nobody else sees."""
        return not getattr(modules[index], "inplace", False) or (index > 0 and is_stock(modules[index - 1], PRODUCTS))

    first = at - 1 if stock(at - 1, ACTIVATIONS) and keeps_input(at - 1) else at
    if first == at and not keeps_input(at):
        return at, at
    if stock(at + 1, PRODUCTS):
        return first, at + 1
    return first - 1 if stock(first - 1, PRODUCTS) else first, at


def _run(modules: list[Any], first: int, at: int, last: int, x: Any) -> Any:
    dropout = modules[at]
    dims = active_dims(dropout, x)  # the modules of a run keep the number of dimensions
    if dims is None:
        return _each(modules[first : last + 1], x)
    has_activation = first < at and type(modules[at - 1]) in ACTIVATIONS
    activation = activation_name(modules[at - 1]) if has_activation else None
    if last > at or first + has_activation < at:
        layer = modules[last if last > at else first]
        return fused(layer, x, last > at, p=dropout.p, activation=activation, shared_dims=dims)
    inplace = dropout.inplace and first == at
    return functional.dropout(x, dropout.p, True, inplace, activation=activation, shared_dims=dims)


def _each(modules: list[Any], x: Any) -> Any:
    for module in modules:
        x = module(x)
    return x


class Sequential(nn.Sequential):
    """nn.Sequential, with the same children and state_dict.

    Only exact stock types without hooks are fused. Any other child runs its own code.
    """

    def forward(self, input: Any) -> Any:
        modules, done = list(self._modules.values()), 0
        for at, module in enumerate(modules):
            if type(module) in DROPOUTS and module.training:
                first, last = find_run(modules, at, done) if is_stock(module, DROPOUTS) else (at, at)
                input = _run(modules, first, at, last, _each(modules[done:first], input))
                done = last + 1
        return _each(modules[done:], input)
