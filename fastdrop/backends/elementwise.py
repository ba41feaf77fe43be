"""dropout(activation(x + bias)) + residual and its gradient, on the Drop's backend.

Operands may have any strides. Results are dense in the Drop's order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdrop.backends import native
from fastdrop.runtime.drop import Backend, Drop, strides_in
from fastdrop.runtime.library import sum_to_dim
from fastdrop.runtime.operands import Elementwise
from fastdrop.runtime.recorder import contiguous, dense, empty


def launch(drop: Drop, key: Tensor, operands: Elementwise) -> None:
    if operands.x.numel() and drop.backend is Backend.NATIVE:
        native.elementwise(drop, key, operands)
    elif operands.x.numel():
        from fastdrop.kernels import elementwise  # Triton takes long to import

        elementwise.elementwise(drop, key, operands)


def forward(
    drop: Drop,
    key: Tensor,
    x: Tensor,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    reuses: bool = False,
) -> Tensor:
    """`reuses` says that nothing reads x afterwards."""
    source = dense(x, drop.order)
    out = (
        source if source is not x and x.dtype is dtype else empty(x, x.shape, dtype, drop.order, x if reuses else None)
    )
    launch(drop, key, Elementwise(source, contiguous(bias, x.dtype), dense(residual, drop.order, dtype), out=out))
    return out


def relu_twice(drop: Drop, key: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """dropout(relu(x)) twice, from one pass. relu'(x) * x is relu(x), so the second comes out as a gradient."""
    x = dense(x, drop.order)
    first, second = empty(x, x.shape, x.dtype, drop.order), empty(x, x.shape, x.dtype, drop.order)
    launch(drop, key, Elementwise(x, grad=x, out=first, grad_x=second))
    return first, second


def shared_mask(p: float, key: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """0 or the scale for each decision, on a CPU. `shape` is that of a tensor without its shared dimensions."""
    ones = torch.ones(shape, dtype=dtype, device="cpu")
    return forward(Drop(p).over(tuple(range(len(shape))), Backend.NATIVE), key, ones, dtype, reuses=True)


def backward(
    drop: Drop,
    key: Tensor,
    grad: Tensor,
    dtype: torch.dtype,
    *,
    x: Tensor | None = None,
    bias: Tensor | None = None,
    reuses: bool = True,
) -> Tensor:
    """The gradient of x, which only an activation needs to see. `reuses` says that nothing reads `grad` afterwards."""
    if x is None or drop.activation is None:
        return forward(drop, key, grad, dtype, reuses=reuses)
    x, grad = dense(x, drop.order), dense(grad, drop.order)
    grad_x = empty(grad, grad.shape, dtype, drop.order, grad if reuses else None)
    launch(drop, key, Elementwise(x, contiguous(bias, dtype), grad=grad, grad_x=grad_x))
    return grad_x


def can_sum(drop: Drop, shape: Sequence[int]) -> bool:
    """The kernel that sums a bias's gradient takes whole groups of 8: of channels if they are innermost, or in one."""
    inner = strides_in(drop.order, shape)[drop.bias_dim]
    return (shape[drop.bias_dim] if inner == 1 else inner) % 8 == 0


def backward_with_sum(
    drop: Drop, key: Tensor, grad: Tensor, dtype: torch.dtype, *, x: Tensor | None, bias: Tensor | None, reuses: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of x and the bias from one pass, in Triton whatever the backend."""
    from fastdrop.kernels import bias as kernels

    if not can_sum(drop, grad.shape):  # a compiled graph also serves other sizes than it was planned for
        grad_x = backward(drop, key, grad, dtype, x=x, bias=bias, reuses=reuses)
        return grad_x, sum_to_dim(grad_x, drop.bias_dim)
    grad = dense(grad, drop.order)
    grad_x = empty(grad, grad.shape, dtype, drop.order, grad if reuses else None)
    grad_bias = empty(grad, (grad.shape[drop.bias_dim],), dtype)
    kernels.backward(drop, key, (grad, dense(x, drop.order), contiguous(bias, dtype)), grad_x, grad_bias)
    return grad_x, grad_bias


def add_bias_(drop: Drop, key: Tensor, x: Tensor, bias: Tensor) -> None:
    """A pass that drops nothing, for a dense temporary. Torch's own broadcast is not vectorised on a GPU."""
    launch(drop._replace(p=0.0, activation=None, shared_dims=()), key, Elementwise(x, contiguous(bias), out=x))


def both(drop: Drop, key: Tensor, grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """x's gradient and forward's output, from one pass. The output overwrites `grad`, a dense temporary."""
    grad_x = empty(x, x.shape, x.dtype, drop.order)
    launch(drop, key, Elementwise(dense(x, drop.order), grad=grad, out=grad, grad_x=grad_x))
    return grad_x, grad
