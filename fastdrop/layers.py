"""Linear and convolution layers with a dropout before or after them, and a residual branch with a drop path.

Each layer is its torch twin plus a child named `dropout`, which holds `p` and `training` and has no state.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from fastdrop import functional
from fastdrop.dropouts import Dropout, shared_dims_of
from fastdrop.ops import checks
from fastdrop.runtime import private
from fastdrop.runtime.drop import probability
from fastdrop.sequential import CONV, DROPOUTS, KINDS, LINEAR, OTHER, fused_conv, kind_of, layer_obstacle, with_own_code


def _refuse_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    wraps_ours = name == "base_layer" and isinstance(child, WithDropout)
    if wraps_ours and any(cls.__name__ == "BaseTunerLayer" for cls in type(parent).__mro__):
        raise TypeError(
            f"PEFT cannot adapt a {type(child).__name__}, as the adapter would bypass its dropout. Put the dropout and"
            " a stock layer in a fastdrop.Sequential and adapt that layer, or leave this one out of target_modules"
        )


@cache
def _guard_against_adapters() -> None:
    """PEFT takes any subclass of nn.Linear or nn.ConvNd for the plain layer, and asks it nothing before wrapping it."""
    register_module_module_registration_hook(_refuse_adapter)


class WithDropout(nn.Module):
    """The first base of every fused layer. Its torch twin comes after it."""

    dropout: Any
    _dropout_first: bool
    _kind: int

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        _guard_against_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _guard_against_adapters()

    def _obstacle(self, dropout: Any) -> str | None:
        """Why this layer and a stock dropout do not make one call."""
        if self._dropout_first and dropout.inplace:
            return "has a dropout with inplace=True"
        return layer_obstacle(self, self._kind)

    def forward(self, input: Tensor) -> Tensor:
        dropout, first = private.children(self)["dropout"], self._dropout_first
        cls = type(dropout)
        if (
            cls in DROPOUTS
            and dropout.training
            and (p := dropout.p) != 0
            and isinstance(input, Tensor)
            and not private.calls_are_intercepted()
            and kind_of(dropout, KINDS[cls]) != OTHER
            and not self._obstacle(dropout)
            and (dims := shared_dims_of(dropout, input.dim())) is not None
        ):
            if self._kind == CONV:
                return fused_conv(self, input, first, p, None, dims)
            linear = functional.dropout_linear if first else functional.linear_dropout
            weight, bias = private.weight_and_bias(self)
            return linear(input, weight, bias, p=p, shared_dims=dims)
        return super().forward(dropout(input)) if first else dropout(super().forward(input))


class _Linear(WithDropout, nn.Linear):
    _kind = LINEAR

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        p: float = 0.5,
        shared_dims: Sequence[int] = (),
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.dropout = Dropout(p, shared_dims=shared_dims)


class _Conv(WithDropout):
    _kind = CONV

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        p: float = 0.5,
        channelwise: bool = False,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        axes = len(self.kernel_size)  # type: ignore[arg-type]
        self.dropout = Dropout(p, shared_dims=range(-axes, 0) if channelwise else ())


class DropoutLinear(_Linear):
    """Dropout, then nn.Linear."""

    _dropout_first = True
    forward = with_own_code(WithDropout.forward)


class LinearDropout(_Linear):
    """nn.Linear, then dropout."""

    _dropout_first = False
    forward = with_own_code(WithDropout.forward)


class DropoutConv1d(_Conv, nn.Conv1d):
    """Dropout, or Dropout1d if `channelwise`, then nn.Conv1d."""

    _dropout_first = True
    forward = with_own_code(WithDropout.forward)


class DropoutConv2d(_Conv, nn.Conv2d):
    """Dropout, or Dropout2d if `channelwise`, then nn.Conv2d."""

    _dropout_first = True
    forward = with_own_code(WithDropout.forward)


class DropoutConv3d(_Conv, nn.Conv3d):
    """Dropout, or Dropout3d if `channelwise`, then nn.Conv3d."""

    _dropout_first = True
    forward = with_own_code(WithDropout.forward)


class ConvDropout1d(_Conv, nn.Conv1d):
    """nn.Conv1d, then dropout, or Dropout1d if `channelwise`."""

    _dropout_first = False
    forward = with_own_code(WithDropout.forward)


class ConvDropout2d(_Conv, nn.Conv2d):
    """nn.Conv2d, then dropout, or Dropout2d if `channelwise`."""

    _dropout_first = False
    forward = with_own_code(WithDropout.forward)


class ConvDropout3d(_Conv, nn.Conv3d):
    """nn.Conv3d, then dropout, or Dropout3d if `channelwise`."""

    _dropout_first = False
    forward = with_own_code(WithDropout.forward)


class ResidualDropPath(nn.Module):
    """x + drop_path(branch(x, *per_sample)), where `branch` runs only on the samples that may be kept.

    The branch must treat samples apart, as a BatchNorm does not.
    """

    def __init__(self, branch: Callable[..., Tensor], p: float = 0.1) -> None:
        super().__init__()
        checks.branch(branch)
        self.branch, self.p = branch, probability(p)

    def forward(self, x: Tensor, *per_sample: Tensor | None) -> Tensor:
        return functional.residual_drop_path(self.branch, x, *per_sample, p=self.p, training=self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"
