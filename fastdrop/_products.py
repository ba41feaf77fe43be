"""A layer's three products (output, input gradient, weight gradient), on torch's own GEMM and convolution."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format


def sum_to_dim(grad: Tensor, dim: int) -> Tensor:
    """A bias's gradient."""
    return grad.sum([d for d in range(grad.dim()) if d != dim]) if grad.dim() > 1 else grad


def rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _is_tf32(weight: Tensor, settings: Any) -> bool:
    return weight.is_cuda and weight.dtype is torch.float32 and settings.fp32_precision == "tf32"


class Linear(NamedTuple):
    def geometry(self) -> list[int]:
        return []

    def output_shape(self, x: Tensor, weight: Tensor) -> list[int]:
        return [*x.shape[:-1], weight.shape[0]]

    def channels_last(self, x: Tensor, weight: Tensor) -> bool:
        return False

    def channel_dim(self, x: Tensor) -> int:
        return x.dim() - 1

    def uses_tf32(self, weight: Tensor) -> bool:
        return _is_tf32(weight, torch.backends.cuda.matmul)

    def drops_whole_channels(self, x: Tensor, shared_dims: tuple[int, ...]) -> bool:
        """Whether `grouped` can lay x out by mask, with the masks in the order of their positions."""
        leading, count = tuple(range(x.dim() - 1)), len(shared_dims)
        return shared_dims in (leading[:count], leading[-count:]) and x.is_contiguous()

    def grouped(self, tensor: Tensor, shared_dims: tuple[int, ...]) -> Tensor:
        """An input or output as a batch in which each sample has one decision for each input channel."""
        shared = math.prod(tensor.shape[dim] for dim in shared_dims)
        if shared_dims[-1] == tensor.dim() - 2:
            return tensor.reshape(-1, shared, tensor.shape[-1])
        return tensor.reshape(shared, -1, tensor.shape[-1]).transpose(0, 1)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def grad_input(self, grad: Tensor, weight: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        transposed = len(shape) == 2 and strides[0] < strides[1]  # asking the GEMM for that layout saves a copy
        grad_x = weight.t().mm(grad.t()).t() if transposed else grad.matmul(weight)
        return grad_x.to(weight.dtype)  # backward may run under another autocast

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
        # It runs a 1-D convolution as a 2-D one, on a contiguous x.
        operands = (weight.unsqueeze(2),) if x.dim() == 3 else (x, weight)
        return any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in operands)

    def channel_dim(self, x: Tensor) -> int:
        return 1

    def uses_tf32(self, weight: Tensor) -> bool:
        return _is_tf32(weight, torch.backends.cudnn.conv)  # type: ignore[attr-defined]

    def drops_whole_channels(self, x: Tensor, shared_dims: tuple[int, ...]) -> bool:
        ordered = x.is_contiguous() or x.movedim(1, -1).is_contiguous()
        return shared_dims == tuple(range(2, x.dim())) and self.groups == 1 and ordered

    def grouped(self, tensor: Tensor, shared_dims: tuple[int, ...]) -> Tensor:
        return tensor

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
