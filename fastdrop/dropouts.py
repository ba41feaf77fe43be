"""Drop-in twins of torch's dropout modules, and the forward that `convert` gives to torch's own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from fastdrop import functional
from fastdrop.ops import checks
from fastdrop.runtime.drop import probability

# For each rank of input that a channel dropout takes without complaint, the dimensions that share a decision.
_CHANNEL_DIMS: dict[type, dict[int, tuple[int, ...]]] = {
    nn.Dropout1d: {2: (-1,), 3: (-1,)},
    nn.Dropout2d: {4: (-2, -1)},
    nn.Dropout3d: {4: (-3, -2, -1), 5: (-3, -2, -1)},
}


def unpatched(cls: type, name: str = "forward") -> object:
    """The method, unless it was put there from another file, as some libraries do for the whole process."""
    method = getattr(cls, name, None)
    return method if getattr(method, "__globals__", {}).get("__name__") == cls.__module__ else None


def _forward_in_torch(module: Any, twin: type[nn.Module], x: Any) -> Any:
    if isinstance(x, Proxy):
        # Traced through, the module would have today's `training` written into the graph for good.
        tracer: Any = x.tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(module), (x,), {})
    return twin.forward(module, x)


def _drop_channels(module: Any, twin: type[nn.Module], x: Any) -> Any:
    if module.training and not isinstance(x, Proxy) and (dims := _CHANNEL_DIMS[twin].get(x.dim())):
        return functional.dropout(x, module.p, True, module.inplace, shared_dims=dims)
    return _forward_in_torch(module, twin, x)


class Dropout(nn.Dropout):
    """nn.Dropout. Along each of `shared_dims`, one decision is repeated."""

    shared_dims: tuple[int, ...] = ()

    def __init__(self, p: float = 0.5, inplace: bool = False, *, shared_dims: Sequence[int] = ()) -> None:
        super().__init__(probability(p), inplace)
        self.shared_dims = checks.dim_list(shared_dims)

    def forward(self, input: Tensor) -> Tensor:
        if self.training and not isinstance(input, Proxy):
            return functional.dropout(input, self.p, True, self.inplace, shared_dims=self.shared_dims)
        return _forward_in_torch(self, nn.Dropout, input)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", shared_dims={self.shared_dims}" if self.shared_dims else "")


class Dropout1d(nn.Dropout1d):
    """nn.Dropout1d: one decision for each channel of each sample."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(probability(p), inplace)

    def forward(self, input: Tensor) -> Tensor:
        return _drop_channels(self, nn.Dropout1d, input)


class Dropout2d(nn.Dropout2d):
    """nn.Dropout2d: one decision for each channel of each sample."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(probability(p), inplace)

    def forward(self, input: Tensor) -> Tensor:
        return _drop_channels(self, nn.Dropout2d, input)


class Dropout3d(nn.Dropout3d):
    """nn.Dropout3d: one decision for each channel of each sample."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(probability(p), inplace)

    def forward(self, input: Tensor) -> Tensor:
        return _drop_channels(self, nn.Dropout3d, input)


TWINS: dict[type, type] = {
    nn.Dropout: Dropout,
    nn.Dropout1d: Dropout1d,
    nn.Dropout2d: Dropout2d,
    nn.Dropout3d: Dropout3d,
}
_ELEMENTWISE = unpatched(nn.Dropout)
_CHANNELWISE = {unpatched(cls): dims for cls, dims in _CHANNEL_DIMS.items()}


def forward(self: Any, input: Any) -> Any:
    """The forward of a converted dropout. It is bound to the instance, so that the class stays torch's."""
    stock = type(self).forward
    if self.training and isinstance(input, Tensor):
        if stock is _ELEMENTWISE:
            return input if self.p == 0 else functional.dropout(input, self.p, True, self.inplace)
        if stock in _CHANNELWISE and (dims := _CHANNELWISE[stock].get(input.dim())):
            return functional.dropout(input, self.p, True, self.inplace, shared_dims=dims)
    return stock(self, input)


converted_forward = forward  # pickle finds a bound method again by its function's name


def shared_dims_of(module: nn.Module, rank: int) -> tuple[int, ...] | None:
    """A stock or fastdrop dropout's shared_dims for inputs of this rank; None for a rank that torch objects to."""
    cls = type(module)
    if cls is Dropout:
        return module.shared_dims  # type: ignore[return-value]
    return () if cls is nn.Dropout else _CHANNEL_DIMS[cls if cls in TWINS else cls.__bases__[0]].get(rank)
