"""A layer's output and gradients on torch's own GEMM and convolution."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdrop.runtime.drop import Dims
from fastdrop.runtime.private import suggest_memory_format
from fastdrop.runtime.program import Function
from fastdrop.runtime.recorder import call, conform, empty

NARROW = 64  # the most features on the other side of a Linear for which one tile spans them all

_LINEAR, _MM, _SUM = Function(F.linear, "linear"), Function(torch.mm, "mm"), Function(torch.sum, "sum", "dim_IntList")
_MATMUL, _CLONE = Function(torch.matmul, "matmul"), Function(torch.clone, "clone")
COPY_, _SUM_TO_SIZE = Function(Tensor.copy_, "copy_"), Function(Tensor.sum_to_size, "sum_to_size")
_CONVOLUTIONS = Function(F.conv1d, "conv1d"), Function(F.conv2d, "conv2d"), Function(F.conv3d, "conv3d")
_CONVOLUTION_BACKWARD = Function(torch.ops.aten.convolution_backward.default, "convolution_backward")


def sum_to_dim(grad: Tensor, dim: int) -> Tensor:
    """A bias's gradient."""
    return call(_SUM, grad, [d for d in range(grad.dim()) if d != dim]) if grad.dim() > 1 else call(_CLONE, grad)


def sum_to(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of something of this shape that was broadcast."""
    return grad if tuple(grad.shape) == tuple(shape) else call(_SUM_TO_SIZE, grad, list(shape))


def rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape((math.prod(tensor.shape[:-1]), tensor.shape[-1]))


def _is_tf32(weight: Tensor, settings: Any) -> bool:
    return weight.is_cuda and weight.dtype is torch.float32 and settings.fp32_precision == "tf32"


class Linear(NamedTuple):
    def output_shape(self, x: Tensor, weight: Tensor) -> Dims:
        return (*x.shape[:-1], weight.shape[0])

    def output_order(self, x: Tensor, weight: Tensor) -> Dims:
        return tuple(range(x.dim()))

    def channel_dim(self, x: Tensor) -> int:
        return x.dim() - 1

    def operand_shapes(self, grad: Tensor, x: Any, weight: Any) -> tuple[Dims, Dims]:
        """Those of x and the weight, of which backward may have only one."""
        width = (weight if x is None else x).shape[-1]
        return (*grad.shape[:-1], width), (grad.shape[-1], width)

    def uses_tf32(self, weight: Tensor) -> bool:
        return _is_tf32(weight, torch.backends.cuda.matmul)

    def drops_whole_channels(self, x: Tensor, shared_dims: Dims) -> bool:
        """Whether `grouped` can lay x out by mask, with the masks in the order of their positions."""
        leading, count = tuple(range(x.dim() - 1)), len(shared_dims)
        return shared_dims in (leading[:count], leading[-count:]) and x.is_contiguous()

    def grouped(self, tensor: Tensor, shared_dims: Dims) -> Tensor:
        """An input or output as a batch in which each sample has one decision for each input channel."""
        shared = math.prod(tensor.shape[dim] for dim in shared_dims)
        if shared_dims[-1] == tensor.dim() - 2:
            return tensor.reshape(-1, shared, tensor.shape[-1])
        return tensor.reshape(shared, -1, tensor.shape[-1]).transpose(0, 1)

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return call(_LINEAR, x, weight, bias)

    def grad_input(self, grad: Tensor, weight: Tensor, shape: Sequence[int], order: Dims) -> Tensor:
        if order == (1, 0):  # asking the GEMM for that layout saves a copy
            return conform(call(_MM, weight.t(), grad.t()), shape[::-1], (0, 1), weight.dtype).t()
        return conform(call(_MATMUL, grad, weight), shape, order, weight.dtype)

    def grad_weight(self, grad: Tensor, x: Tensor, weight: Tensor | None) -> Tensor:
        return call(_MM, rows(grad).t(), rows(x))

    def grad_bias(self, grad: Tensor) -> Tensor:
        return sum_to_dim(rows(grad), 1)


class Conv(NamedTuple):
    """A batched convolution with zero padding that is equal on both sides."""

    stride: Dims
    padding: Dims
    dilation: Dims
    groups: int

    def output_shape(self, x: Tensor, weight: Tensor) -> Dims:
        axes = zip(x.shape[2:], weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        sizes = [(size + 2 * pad - step * (taps - 1) - 1) // stride + 1 for size, taps, stride, pad, step in axes]
        return x.shape[0], weight.shape[0], *sizes

    def output_order(self, x: Tensor, weight: Tensor) -> Dims:
        """The one that torch gives. It runs a 1-D convolution as a 2-D one, on a contiguous x."""
        operands = (weight.unsqueeze(2),) if x.dim() == 3 else (x, weight)
        if any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in operands):
            return 0, *range(2, x.dim()), 1
        return tuple(range(x.dim()))

    def channel_dim(self, x: Tensor) -> int:
        return 1

    def operand_shapes(self, grad: Tensor, x: Any, weight: Any) -> tuple[Dims, Dims]:
        return x.shape, weight.shape

    def uses_tf32(self, weight: Tensor) -> bool:
        return _is_tf32(weight, torch.backends.cudnn.conv)  # type: ignore[attr-defined]

    def drops_whole_channels(self, x: Tensor, shared_dims: Dims) -> bool:
        ordered = x.is_contiguous() or x.movedim(1, -1).is_contiguous()
        return shared_dims == tuple(range(2, x.dim())) and self.groups == 1 and ordered

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _CONVOLUTIONS[len(self.stride) - 1].call(x, weight, bias, *self)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return call(_CONVOLUTIONS[len(self.stride) - 1], x, weight, bias, *self)

    def grad_input(self, grad: Tensor, weight: Tensor, shape: Sequence[int], order: Dims) -> Tensor:
        unread = empty(weight, shape, weight.dtype, order)  # torch takes only the layout from it
        return conform(self._backward(grad, unread, weight, [True, False, False])[0], shape, order, weight.dtype)

    def grad_weight(self, grad: Tensor, x: Tensor, weight: Tensor | None) -> Tensor:
        return self._backward(grad, x, weight, [False, True, False])[1]

    def grad_bias(self, grad: Tensor) -> Tensor:
        return sum_to_dim(grad, 1)

    def _backward(self, grad: Tensor, x: Tensor, weight: Tensor | None, wanted: list[bool]) -> list[Tensor]:
        geometry = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups
        return call(_CONVOLUTION_BACKWARD, grad, x, weight, None, *geometry, wanted, results=3)


Layer = Linear | Conv
