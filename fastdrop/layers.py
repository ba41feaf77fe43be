"""Linear and convolution layers with a dropout before or after them.

Each is its torch twin plus a child named `dropout`, which holds `p` and `training` and has no state.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastdrop._fusion import active_dims, fused, has_own_convolution
from fastdrop.dropouts import Dropout


class _WithDropout(nn.Module):
    dropout: Any
    _dropout_first: bool

    def _can_fuse(self) -> bool:
        return not (self._dropout_first and self.dropout.inplace) and not has_own_convolution(self)

    def forward(self, input: Tensor) -> Tensor:
        dropout = self.dropout
        dims = active_dims(dropout, input)
        if dims is not None and self._can_fuse():
            return fused(self, input, self._dropout_first, p=dropout.p, shared_dims=dims)
        twin = super().forward
        return twin(dropout(input)) if self._dropout_first else dropout(twin(input))


class _Linear(_WithDropout, nn.Linear):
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


class _Conv(_WithDropout):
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


class LinearDropout(_Linear):
    """nn.Linear, then dropout."""

    _dropout_first = False


class DropoutConv1d(_Conv, nn.Conv1d):
    """Dropout, or Dropout1d if `channelwise`, then nn.Conv1d."""

    _dropout_first = True


class DropoutConv2d(_Conv, nn.Conv2d):
    """Dropout, or Dropout2d if `channelwise`, then nn.Conv2d."""

    _dropout_first = True


class DropoutConv3d(_Conv, nn.Conv3d):
    """Dropout, or Dropout3d if `channelwise`, then nn.Conv3d."""

    _dropout_first = True


class ConvDropout1d(_Conv, nn.Conv1d):
    """nn.Conv1d, then dropout, or Dropout1d if `channelwise`."""

    _dropout_first = False


class ConvDropout2d(_Conv, nn.Conv2d):
    """nn.Conv2d, then dropout, or Dropout2d if `channelwise`."""

    _dropout_first = False


class ConvDropout3d(_Conv, nn.Conv3d):
    """nn.Conv3d, then dropout, or Dropout3d if `channelwise`."""

    _dropout_first = False
