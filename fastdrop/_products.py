"""A layer's three products (output, input gradient, weight gradient), on torch's own GEMM and convolution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format


def sum_to_dim(grad: Tensor, dim: int) -> Tensor:
    """A bias's gradient."""
    return grad.sum([d for d in range(grad.dim()) if d != dim]) if grad.dim() > 1 else grad


def rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.unsqueeze(0).flatten(0, -2)


class Linear(NamedTuple):
    def geometry(self) -> list[int]:
        return []

    def output_shape(self, x: Tensor, weight: Tensor) -> list[int]:
        return [*x.shape[:-1], weight.shape[0]]

    def channels_last(self, x: Tensor, weight: Tensor) -> bool:
        return False

    def channel_dim(self, x: Tensor) -> int:
        return x.dim() - 1

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def grad_input(self, grad: Tensor, weight: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        return grad.matmul(weight)

    def grad_weight(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return rows(grad).t().mm(rows(x))


class Conv(NamedTuple):
    """A batched convolution with zero padding that is equal on both sides."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def geometry(self) -> list[int]:
        return [*self.stride, *self.padding, *self.dilation, self.groups]

    def output_shape(self, x: Tensor, weight: Tensor) -> list[int]:
        axes = zip(x.shape[2:], weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        sizes = [(size + 2 * pad - step * (taps - 1) - 1) // stride + 1 for size, taps, stride, pad, step in axes]
        return [x.shape[0], weight.shape[0], *sizes]

    def channels_last(self, x: Tensor, weight: Tensor) -> bool:
        """Whether torch would give the output that layout."""
        return any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in (x, weight))

    def channel_dim(self, x: Tensor) -> int:
        return 1

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(self.stride) - 1]
        return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def grad_input(self, grad: Tensor, weight: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        unread = weight.new_empty_strided(shape, strides)  # torch takes only the layout from it
        return self._backward(grad, unread, weight, [True, False, False])[0]

    def grad_weight(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._backward(grad, x, weight, [False, True, False])[1]

    def _backward(self, grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
        geometry = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups
        return torch.ops.aten.convolution_backward.default(grad, x, weight, None, *geometry, wanted)


Product = Linear | Conv


def from_geometry(geometry: Sequence[int]) -> Product:
    if not geometry:
        return Linear()
    n = len(geometry) // 3
    return Conv(tuple(geometry[:n]), tuple(geometry[n : 2 * n]), tuple(geometry[2 * n : 3 * n]), geometry[-1])


def output_strides(product: Product, x: Tensor, weight: Tensor) -> tuple[int, ...]:
    shape = product.output_shape(x, weight)
    order = list(range(len(shape) - 1, -1, -1))  # innermost first
    if product.channels_last(x, weight):
        order = [1, *order[:-2], 0]
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)
