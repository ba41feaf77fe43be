"""The streaming ops. Operands may have any strides; results have the dense ones of the Drop."""

import torch
from torch import Tensor

from fastdrop._dispatch import streamer
from fastdrop._registry import dense, dense_vector, empty, op
from fastdrop._spec import Drop


@op(
    "(Tensor key, Tensor x, Tensor? bias, Tensor? residual, ScalarType dtype) -> Tensor",
    lambda drop, key, x, bias, residual, dtype: empty(drop, x, dtype),
)
def stream(
    drop: Drop, key: Tensor, x: Tensor, bias: Tensor | None, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """dropout(activation(x + bias)) + residual."""
    source = dense(x, drop.strides, x.dtype)
    out = source if source is not x and x.dtype is dtype else empty(drop, x, dtype)
    if residual is not None:
        residual = dense(residual, drop.strides, dtype)
    if x.numel():
        kernels = streamer(drop.backend, x.device)
        kernels.stream(drop, key, source, dense_vector(bias, x.dtype), residual, None, out, None, dtype)
    return out


def stream_in_place(drop: Drop, key: Tensor, x: Tensor) -> None:
    """Dropout over a dense x. It is no registered op, so it must not run while watched."""
    if x.numel():
        streamer(drop.backend, x.device).stream(drop, key, x, None, None, None, x, None, x.dtype)


def _empty_grads(drop: Drop, grad: Tensor, x: Tensor, with_output: bool) -> list[Tensor]:
    return [empty(drop, x, dtype) for dtype in ([x.dtype, grad.dtype] if with_output else [x.dtype])]


@op(
    "(Tensor key, Tensor grad, Tensor x, Tensor? bias, bool with_output, bool reuse) -> Tensor[]",
    lambda drop, key, grad, x, bias, with_output, reuse: _empty_grads(drop, grad, x, with_output),
)
def stream_backward(
    drop: Drop, key: Tensor, grad: Tensor, x: Tensor, bias: Tensor | None, with_output: bool, reuse: bool
) -> list[Tensor]:
    """[x's gradient], and forward's output after it if asked: one pass reads x and draws the mask for both.

    With `reuse`, which a watched call must not ask for, the output overwrites `grad`.
    """
    x, grad = dense(x, drop.strides, x.dtype), dense(grad, drop.strides, grad.dtype)
    results = [empty(drop, x, x.dtype), grad] if reuse else _empty_grads(drop, grad, x, with_output)
    if x.numel():
        out = results[1] if with_output else None
        kernels = streamer(drop.backend, x.device)
        kernels.stream(drop, key, x, dense_vector(bias, x.dtype), None, grad, out, results[0], grad.dtype)
    return results
