"""The ops that make the mask inside a product: forward and gradients, for a dropout before it and after it.

`method` names the module that has the kernels, and `geometry` is the product's. Operands may have any strides. The
dropped tensor and its gradient get the Drop's.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastdrop import _blocked, _skip
from fastdrop._dispatch import triton_kernels
from fastdrop._products import from_geometry, output_strides
from fastdrop._registry import dense, dense_vector, empty, op
from fastdrop._spec import Drop

_HEAD = "(str method, int[] geometry, Tensor key"
_ON_CPU = {"blocked": _blocked, "compact": _skip}


def _kernel(name: str, drop: Drop, method: str, geometry: Sequence[int], key: Tensor) -> partial[None]:
    module = _ON_CPU.get(method) or triton_kernels(method, key.device)
    return partial(getattr(module, name), drop, from_geometry(geometry), key)


def _site(drop: Drop, tensor: Tensor) -> Tensor:
    return dense(tensor, drop.strides, tensor.dtype)


def _empty_gradient(geometry: Sequence[int], operand: Tensor) -> Tensor:
    """A convolution's keeps its operand's layout, as torch's does."""
    return torch.empty_like(operand) if geometry else operand.new_empty(operand.shape)


def _empty_output(geometry: Sequence[int], x: Tensor, weight: Tensor) -> Tensor:
    product = from_geometry(geometry)
    return weight.new_empty_strided(product.output_shape(x, weight), output_strides(product, x, weight))


@op(
    f"{_HEAD}, Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda drop, method, geometry, key, x, weight, bias: _empty_output(geometry, x, weight),
)
def dropout_product(
    drop: Drop, method: str, geometry: list[int], key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    out, kernel = _empty_output(geometry, x, weight), _kernel("dropout_product", drop, method, geometry, key)
    kernel(_site(drop, x), weight, dense_vector(bias, weight.dtype), out)
    return out


@op(
    f"{_HEAD}, Tensor grad, Tensor x, Tensor weight) -> Tensor",
    lambda drop, method, geometry, key, grad, x, weight: empty(drop, x, x.dtype),
)
def dropout_product_grad_input(
    drop: Drop, method: str, geometry: list[int], key: Tensor, grad: Tensor, x: Tensor, weight: Tensor
) -> Tensor:
    grad_x, saved = empty(drop, x, x.dtype), None if drop.activation is None else _site(drop, x)
    _kernel("dropout_product_grad_input", drop, method, geometry, key)(grad, weight, saved, grad_x)
    return grad_x


@op(
    f"{_HEAD}, Tensor grad, Tensor x, Tensor weight) -> Tensor",
    lambda drop, method, geometry, key, grad, x, weight: _empty_gradient(geometry, weight),
)
def dropout_product_grad_weight(
    drop: Drop, method: str, geometry: list[int], key: Tensor, grad: Tensor, x: Tensor, weight: Tensor
) -> Tensor:
    grad_weight = _empty_gradient(geometry, weight)
    _kernel("dropout_product_grad_weight", drop, method, geometry, key)(grad, _site(drop, x), grad_weight)
    return grad_weight


@op(
    f"{_HEAD}, Tensor grad, Tensor x, Tensor weight) -> Tensor[]",
    lambda drop, method, geometry, key, grad, x, weight: [empty(drop, x, x.dtype), _empty_gradient(geometry, weight)],
)
def dropout_product_grads(
    drop: Drop, method: str, geometry: list[int], key: Tensor, grad: Tensor, x: Tensor, weight: Tensor
) -> list[Tensor]:
    """[x's gradient, the weight's] from one pass, for a narrow Linear."""
    results = [empty(drop, x, x.dtype), _empty_gradient(geometry, weight)]
    _kernel("dropout_product_grads", drop, method, geometry, key)(grad, _site(drop, x), weight, *results)
    return results


def _empty_outputs(drop: Drop, geometry: list[int], x: Tensor, weight: Tensor, residual: Tensor | None) -> list[Tensor]:
    shape = from_geometry(geometry).output_shape(x, weight)
    dtypes = [x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype), x.dtype]
    return [x.new_empty_strided(shape, drop.strides, dtype=dtype) for dtype in dtypes[: 2 if drop.activation else 1]]


@op(
    f"{_HEAD}, Tensor x, Tensor weight, Tensor? bias, Tensor? residual) -> Tensor[]",
    lambda drop, method, geometry, key, x, weight, bias, residual: _empty_outputs(drop, geometry, x, weight, residual),
)
def product_dropout(
    drop: Drop,
    method: str,
    geometry: list[int],
    key: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> list[Tensor]:
    """[the output], and the activation's input after it if there is an activation."""
    results = _empty_outputs(drop, geometry, x, weight, residual)
    residual = None if residual is None else _site(drop, residual)
    _kernel("product_dropout", drop, method, geometry, key)(x, weight, dense_vector(bias, x.dtype), residual, *results)
    return results


@op(
    f"{_HEAD}, Tensor grad, Tensor? saved, Tensor x, Tensor weight) -> Tensor",
    lambda drop, method, geometry, key, grad, saved, x, weight: _empty_gradient(geometry, x),
)
def product_dropout_grad_input(
    drop: Drop,
    method: str,
    geometry: list[int],
    key: Tensor,
    grad: Tensor,
    saved: Tensor | None,
    x: Tensor,
    weight: Tensor,
) -> Tensor:
    grad_x, saved = _empty_gradient(geometry, x), None if saved is None else _site(drop, saved)
    _kernel("product_dropout_grad_input", drop, method, geometry, key)(_site(drop, grad), saved, weight, grad_x)
    return grad_x


def _empty_parameters(geometry: list[int], weight: Tensor, with_bias: bool) -> list[Tensor]:
    return [_empty_gradient(geometry, weight), *([weight.new_empty(weight.shape[:1])] if with_bias else [])]


@op(
    f"{_HEAD}, Tensor grad, Tensor? saved, Tensor x, Tensor weight, bool with_bias) -> Tensor[]",
    lambda drop, method, geometry, key, grad, saved, x, weight, with_bias: _empty_parameters(
        geometry, weight, with_bias
    ),
)
def product_dropout_grad_weight(
    drop: Drop,
    method: str,
    geometry: list[int],
    key: Tensor,
    grad: Tensor,
    saved: Tensor | None,
    x: Tensor,
    weight: Tensor,
    with_bias: bool,
) -> list[Tensor]:
    """[the weight's gradient], and the bias's after it if asked, from one pass that masks `grad`."""
    results, saved = _empty_parameters(geometry, weight, with_bias), None if saved is None else _site(drop, saved)
    _kernel("product_dropout_grad_weight", drop, method, geometry, key)(_site(drop, grad), saved, x, *results)
    return results
