"""Decides, for each of a layer's three products, between the mask inside it and a streaming pass beside torch's."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdrop._dispatch import HAS_TRITON
from fastdrop._products import Linear, Product
from fastdrop._spec import Drop


class Plan(NamedTuple):
    """Which products make the mask themselves."""

    forward: bool
    grad_input: bool
    grad_weight: bool


STREAMING, INSIDE = Plan(False, False, False), Plan(True, True, True)


def _possible(backend: str, product: Product, x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    if backend == "native" or not (backend == "triton" or (x.is_cuda and HAS_TRITON)):
        return False
    if dtype is torch.float64 or (dtype is torch.bfloat16 and x.is_cpu):  # the interpreter has no bf16 product
        return False
    return isinstance(product, Linear) and x.numel() > 0 and weight.numel() > 0


def before(drop: Drop, product: Product, x: Tensor, weight: Tensor) -> Plan:
    """For a dropout on the product's input."""
    if not _possible(drop.backend, product, x, weight, weight.dtype) or not x.is_contiguous():
        return STREAMING
    if drop.backend == "triton":
        return INSIDE
    return INSIDE if weight.shape[0] <= 64 and weight.dtype.itemsize == 2 and x.numel() >= 2**24 else STREAMING


def after(backend: str, dims: tuple[int, ...], product: Product, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Plan:
    """For a dropout on the product's output."""
    if not _possible(backend, product, x, weight, dtype):
        return STREAMING
    return INSIDE if backend == "triton" else STREAMING
