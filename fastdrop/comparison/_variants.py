"""The three ways in which `compare` runs a model. Each takes it as stock, with `enable` off, and leaves it so."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fastdrop.conversion import convert, revert
from fastdrop.conversion._scanning import RATE_NAME
from fastdrop.enabling import disable, enable
from fastdrop.ops import aten
from fastdrop.runtime import overrides, private


def is_dropout(module: nn.Module) -> bool:
    return any("Drop" in cls.__name__ or "StochasticDepth" in cls.__name__ for cls in type(module).__mro__)


def rates_of(module: nn.Module) -> dict[str, float]:
    """The attributes that hold a dropout's rate, judged by their names. LayerDrop skips layers, and is left alone."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, float) and 0 < value <= 1
        if (name in ("p", "prob") and is_dropout(module)) or RATE_NAME.search(name)
    }


def remove_dropout[Model: nn.Module](model: Model) -> Model:
    """Sets every rate that the modules hold to 0."""
    for module in model.modules():
        vars(module).update(dict.fromkeys(rates_of(module), 0.0))
    return model


def _pass_through(x: Tensor, _p: float, _train: bool) -> Tensor:
    return x


def _attend_without_dropout(*arguments: Any) -> Tensor:
    op, (query, keys, value, mask, _p, *options) = torch.ops.aten.scaled_dot_product_attention.default, arguments
    return private.call_by_position(op, op, (query, keys, value, mask, 0.0, *options))


@contextmanager
def _with_fastdrop(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(disable)
        undo.callback(revert, model)
        enable()
        convert(model)
        yield


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """A rate that is written into the code, or read from a config, is met at torch's ops. Other ops pay nothing."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(vars(module).update, rates_of(module))
        remove_dropout(model)
        if private.can_enable():
            serve = private.never_compiled(_pass_through), private.never_compiled(_attend_without_dropout)
            switched_off = [
                overrides.Override(each.op, each.drops, serve["attention" in each.op.name()])
                for each in aten.overrides()
            ]
            undo.callback(private.retag_compiled_graphs, None)
            undo.callback(overrides.register(switched_off))
            private.retag_compiled_graphs("fastdrop-without-dropout")  # or stock would later find these graphs on disk
        yield


STOCK, FASTDROP, NO_DROPOUT = "stock", "fastdrop", "no dropout"
VARIANTS: dict[str, Callable[[nn.Module], AbstractContextManager[Any]]] = {
    STOCK: nullcontext,
    FASTDROP: _with_fastdrop,
    NO_DROPOUT: _without_dropout,
}
