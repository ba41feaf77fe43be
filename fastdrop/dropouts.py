"""Drop-in twins of torch's dropout modules."""

from collections.abc import Sequence
from typing import Any

import torch.fx
from torch import Tensor, nn

from fastdrop import _checks, functional


def _forward(module: Any, twin: type[nn.Module], x: Any) -> Any:
    if isinstance(x, torch.fx.Proxy):
        # Traced through, the module would have today's `training` written into the graph for good.
        tracer: Any = x.tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(module), (x,), {})
    dims = shared_dims_of(module, x.dim() if twin is not nn.Dropout else 0)
    if dims is None or not module.training:
        return twin.forward(module, x)
    return functional.dropout(x, module.p, True, module.inplace, shared_dims=dims)


class Dropout(nn.Dropout):
    """nn.Dropout. Along each of `shared_dims`, one decision is repeated."""

    shared_dims: tuple[int, ...] = ()

    def __init__(self, p: float = 0.5, inplace: bool = False, *, shared_dims: Sequence[int] = ()) -> None:
        super().__init__(_checks.probability(p), inplace)
        self.shared_dims = _checks.dim_list(shared_dims)

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, nn.Dropout, input)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", shared_dims={self.shared_dims}" if self.shared_dims else "")


class Dropout1d(nn.Dropout1d):
    """nn.Dropout1d: one decision for each channel of each sample."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(_checks.probability(p), inplace)

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, nn.Dropout1d, input)


class Dropout2d(nn.Dropout2d):
    """nn.Dropout2d: one decision for each channel of each sample."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(_checks.probability(p), inplace)

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, nn.Dropout2d, input)


class Dropout3d(nn.Dropout3d):
    """nn.Dropout3d: one decision for each channel of each sample."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(_checks.probability(p), inplace)

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, nn.Dropout3d, input)


TWINS: dict[type, type] = {
    nn.Dropout: Dropout,
    nn.Dropout1d: Dropout1d,
    nn.Dropout2d: Dropout2d,
    nn.Dropout3d: Dropout3d,
}


def shared_dims_of(module: nn.Module, rank: int) -> tuple[int, ...] | None:
    """A stock or fastdrop dropout's shared_dims for inputs of this rank; None for a rank that torch objects to."""
    if isinstance(module, nn.Dropout):
        return module.shared_dims if isinstance(module, Dropout) else ()
    if isinstance(module, nn.Dropout1d):
        return (-1,) if rank in (2, 3) else None
    if isinstance(module, nn.Dropout2d):
        return (-2, -1) if rank == 4 else None
    return (-3, -2, -1) if rank in (4, 5) else None
