"""Bad arguments raise an error that names them."""

import pytest
import torch
from oracle import OPS, operands

import fastdrop
from fastdrop import functional

ANY_OP = [
    ("p", -0.1),
    ("p", 1.5),
    ("p", float("nan")),
    ("p", "0.5"),
    ("p", torch.ones(2)),
    ("x", [1.0]),
    ("activation", "tanh"),
    ("shared_dims", (9,)),
    ("shared_dims", 1),
    ("shared_dims", (0.5,)),
    ("key", 7),
    ("key", torch.zeros(1)),
    ("key", torch.zeros(2, dtype=torch.int64)),
    ("key", torch.zeros(0, dtype=torch.int64)),
    ("key", torch.zeros(1, dtype=torch.int64, device="meta")),
]
CHANGES = {
    "short": lambda t: t[..., 1:] if t.dim() < 4 else t[:, 1:],
    "integer": lambda t: t.long(),
    "elsewhere": lambda t: t.to("meta"),
    "no tensor": lambda t: t.tolist(),
}
GEOMETRY = [
    ("stride", 0),
    ("stride", (1, 1, 1)),
    ("dilation", -1),
    ("padding", -1),
    ("padding", "full"),
    ("groups", 0),
    ("groups", 5),
    ("padding_mode", "mirror"),
]


def assert_names(name, op, arguments):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        getattr(functional, op)(**arguments)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("name", "value"), ANY_OP, ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_bad_option(op, name, value, training):
    assert_names(name, op, operands(op) | {name: value, "training": training})


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in OPS for name in list(operands(op))[1:]])
@pytest.mark.parametrize("change", CHANGES)
def test_mismatched_operand(op, name, change):
    tensors = operands(op)
    assert_names(name, op, tensors | {name: CHANGES[change](tensors[name])})


@pytest.mark.parametrize("op", ["dropout_conv", "conv_dropout"])
@pytest.mark.parametrize(("name", "value"), GEOMETRY, ids=str)
def test_bad_geometry(op, name, value):
    assert_names(name, op, operands(op) | {name: value})


@pytest.mark.parametrize("op", ["dropout_conv", "conv_dropout"])
def test_filter_larger_than_the_image(op):
    assert_names("weight", op, operands(op, rows=(2, 2)))


@pytest.mark.parametrize("key", [None, torch.tensor([1])])
def test_integer_input(key):
    assert_names("x", "dropout", {"x": torch.arange(4), "key": key})


def test_bad_compute_dtype():
    assert_names("compute_dtype", "dropout_linear", operands("dropout_linear") | {"compute_dtype": torch.int8})


@pytest.mark.parametrize("make", [fastdrop.Dropout, fastdrop.Dropout2d, lambda p: fastdrop.DropoutLinear(2, 2, p=p)])
@pytest.mark.parametrize("p", [-1, 2, float("nan")])
def test_modules_check_p(make, p):
    with pytest.raises(ValueError, match="p must"):
        make(p)


def test_unknown_backend():
    with pytest.raises(ValueError, match="name must"), fastdrop.use_backend("cuda"):
        pass


@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize("x", [torch.ones(3, device="meta"), torch.ones(3, dtype=torch.complex64)], ids=str)
def test_forced_backend_that_cannot_serve(backend, x):
    with fastdrop.use_backend(backend), pytest.raises(RuntimeError, match=f"{backend} backend cannot serve"):
        functional.dropout(x)
