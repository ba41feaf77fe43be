"""The ops that make the mask inside a product: three for a dropout before it, and three for one after it.

`geometry` is the product's. Operands may have any strides. The dropped tensor and its gradient get the Drop's.
"""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from fastdrop._dispatch import product_kernels
from fastdrop._products import Product, from_geometry, output_strides
from fastdrop._registry import dense, dense_vector, empty, op
from fastdrop._spec import Drop

_HEAD = "(int[] geometry, Tensor key"


def _kernels(geometry: Sequence[int], x: Tensor) -> tuple[ModuleType, Product]:
    return product_kernels("conv" if geometry else "linear", x.device), from_geometry(geometry)


def _site(drop: Drop, tensor: Tensor) -> Tensor:
    return dense(tensor, drop.strides, tensor.dtype)


def _fake_output(
    drop: Drop, geometry: list[int], key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    product = from_geometry(geometry)
    return weight.new_empty_strided(product.output_shape(x, weight), output_strides(product, x, weight))


@op(f"{_HEAD}, Tensor x, Tensor weight, Tensor? bias) -> Tensor", _fake_output)
def dropout_product(
    drop: Drop, geometry: list[int], key: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    kernels, product = _kernels(geometry, x)
    return kernels.dropout_product(drop, product, key, _site(drop, x), weight, dense_vector(bias, weight.dtype))


@op(
    f"{_HEAD}, Tensor grad, Tensor x, Tensor weight) -> Tensor",
    lambda drop, geometry, key, grad, x, weight: empty(drop, x, x.dtype),
)
def dropout_product_grad_input(
    drop: Drop, geometry: list[int], key: Tensor, grad: Tensor, x: Tensor, weight: Tensor
) -> Tensor:
    kernels, product = _kernels(geometry, x)
    grad_x, saved = empty(drop, x, x.dtype), None if drop.activation is None else _site(drop, x)
    kernels.dropout_product_grad_input(drop, product, key, grad, weight, saved, grad_x)
    return grad_x


@op(
    f"{_HEAD}, Tensor grad, Tensor x, Tensor weight) -> Tensor",
    lambda drop, geometry, key, grad, x, weight: weight.new_empty(weight.shape),
)
def dropout_product_grad_weight(
    drop: Drop, geometry: list[int], key: Tensor, grad: Tensor, x: Tensor, weight: Tensor
) -> Tensor:
    kernels, product = _kernels(geometry, x)
    return kernels.dropout_product_grad_weight(drop, product, key, grad, _site(drop, x), weight)


def _empty_outputs(
    drop: Drop,
    geometry: list[int],
    key: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> list[Tensor]:
    shape = from_geometry(geometry).output_shape(x, weight)
    dtypes = [x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype), x.dtype]
    return [x.new_empty_strided(shape, drop.strides, dtype=dtype) for dtype in dtypes[: 2 if drop.activation else 1]]


@op(f"{_HEAD}, Tensor x, Tensor weight, Tensor? bias, Tensor? residual) -> Tensor[]", _empty_outputs)
def product_dropout(
    drop: Drop,
    geometry: list[int],
    key: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
) -> list[Tensor]:
    """[the output], and the activation's input after it if there is an activation."""
    kernels, product = _kernels(geometry, x)
    results = _empty_outputs(drop, geometry, key, x, weight, bias, residual)
    residual, saved = None if residual is None else _site(drop, residual), results[1] if drop.activation else None
    kernels.product_dropout(drop, product, key, x, weight, dense_vector(bias, x.dtype), residual, results[0], saved)
    return results


@op(
    f"{_HEAD}, Tensor grad, Tensor? saved, Tensor x, Tensor weight) -> Tensor",
    lambda drop, geometry, key, grad, saved, x, weight: _fake_grad_input(geometry, x),
)
def product_dropout_grad_input(
    drop: Drop, geometry: list[int], key: Tensor, grad: Tensor, saved: Tensor | None, x: Tensor, weight: Tensor
) -> Tensor:
    kernels, product = _kernels(geometry, x)
    saved = None if saved is None else _site(drop, saved)
    return kernels.product_dropout_grad_input(drop, product, key, _site(drop, grad), saved, x, weight)


def _fake_grad_input(geometry: list[int], x: Tensor) -> Tensor:
    return torch.empty_like(x) if geometry else x.new_empty(x.shape)


def _fake_grad_weight(weight: Tensor, with_bias: bool) -> list[Tensor]:
    return [weight.new_empty(shape) for shape in ([weight.shape, weight.shape[:1]] if with_bias else [weight.shape])]


@op(
    f"{_HEAD}, Tensor grad, Tensor? saved, Tensor x, Tensor weight, bool with_bias) -> Tensor[]",
    lambda drop, geometry, key, grad, saved, x, weight, with_bias: _fake_grad_weight(weight, with_bias),
)
def product_dropout_grad_weight(
    drop: Drop,
    geometry: list[int],
    key: Tensor,
    grad: Tensor,
    saved: Tensor | None,
    x: Tensor,
    weight: Tensor,
    with_bias: bool,
) -> list[Tensor]:
    """[the weight's gradient], and the bias's after it if asked, from one pass that masks `grad`."""
    kernels, product = _kernels(geometry, x)
    saved = None if saved is None else _site(drop, saved)
    return kernels.product_dropout_grad_weight(drop, product, key, _site(drop, grad), saved, x, weight, with_bias)
