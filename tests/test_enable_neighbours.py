"""`enable` beside another library's kernels for the same ops, and beside `sdpa_kernel`."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from enabled import assert_left_to_torch, assert_same, seeded
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastdrop
from fastdrop import functional
from fastdrop.ops import aten

pytestmark = [
    pytest.mark.torch_version,
    pytest.mark.usefixtures("disabled_afterwards"),
    pytest.mark.filterwarnings("ignore:(?s).*(Overriding a previously registered|autograd kernel was not registered)"),
]

OPS = [override.op.name().removeprefix("aten::") for override in aten.overrides()]
KEYS = ["{}", "Autograd{}", "{} Autograd", "{} Autograd{}"]


@contextmanager
def other_library(name, keys, device):
    """Each of its kernels multiplies by a number of its own. Gives the list of their calls."""
    library, calls = torch.library.Library("aten", "IMPL"), []
    for factor, key in enumerate(keys.replace("{}", device.upper()).split(), start=3):

        def kernel(x, *_arguments, key=key, factor=factor, **_named):
            calls.append(key)
            return x.mul_(factor) if name.endswith("_") else x * factor

        library.impl(name, kernel, key)
    try:
        yield calls
    finally:
        library._destroy()


def call(name, x, p=0.3):
    if name == "scaled_dot_product_attention":
        return F.scaled_dot_product_attention(x, x, x, dropout_p=p)
    return getattr(torch, name)(x.clone(), p, True)


def observed(name, keys, x, calls):
    """Results, a gradient and the kernels that ran: in training, with nothing to drop, and in inference mode."""
    calls.clear()
    out = call(name, x)
    results = [out, out.grad_fn.name(), torch.autograd.grad(out.sum(), x)[0], call(name, x, 0.0)]
    if keys != "Autograd{}":  # inference mode skips that key, and is then fastdrop's
        with torch.inference_mode():
            results.append(call(name, x))
    return [each.tolist() if torch.is_tensor(each) else each for each in results], [*calls]


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("keys", KEYS)
def test_another_librarys_kernel_runs_as_without_fastdrop(device, keys, is_first):
    x = torch.randn(2, 3, 4, 8, device=device, requires_grad=True)
    for name in OPS:
        with other_library(name, keys, device) as calls:
            expected = observed(name, keys, x, calls)
        if not is_first:
            fastdrop.enable()
        with other_library(name, keys, device) as calls:
            fastdrop.enable()
            assert observed(name, keys, x, calls) == expected
            fastdrop.disable()
            assert observed(name, keys, x, calls) == expected


def test_only_that_op_and_device_give_way_and_only_meanwhile(device):
    x = torch.randn(8, 8, device=device)
    expected = seeded(functional.dropout, x, 0.3)
    fastdrop.enable()
    with other_library("dropout", "{}", device):
        assert torch.equal(F.dropout(x, 0.3), x * 3)
        assert_same(seeded(F.dropout, x.clone(), 0.3, True, True), expected)
    assert_same(seeded(F.dropout, x, 0.3), expected)
    with other_library("dropout", "CompositeExplicitAutograd", device):
        assert torch.equal(F.dropout(x, 0.3), x * 3)
    with other_library("dropout", "{}", "cuda" if device == "cpu" else "cpu"):
        assert_same(seeded(F.dropout, x, 0.3), expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_graph_is_as_without_fastdrop(device):
    x = torch.randn(8, 8, device=device, requires_grad=True)

    def step():
        out = torch.compile(lambda x: F.dropout(x, 0.3), backend="aot_eager", fullgraph=True)(x)
        return out, torch.autograd.grad(out.sum(), x)

    with other_library("dropout", "{}", device):
        assert_left_to_torch(step)


def attend(x, function=F.scaled_dot_product_attention):
    out = function(x, x.flip(-1), x * 2, dropout_p=0.3)
    return out, torch.autograd.grad(out.square().sum(), x)


def test_sdpa_kernel_is_obeyed(runner):
    x = torch.randn(2, 3, 5, 8, requires_grad=True)
    ours = seeded(attend, x, functional.scaled_dot_product_attention)
    with sdpa_kernel(SDPBackend.MATH):
        stock = seeded(attend, x)
    fastdrop.enable()
    for _ in range(2):  # a cached plan must not decide
        assert_same(seeded(attend, x), ours)
        with sdpa_kernel(SDPBackend.MATH):
            assert_same(seeded(attend, x), stock)
            with torch.inference_mode():
                out = seeded(lambda: F.scaled_dot_product_attention(x, x.flip(-1), x * 2, dropout_p=0.3))[0]
            torch.testing.assert_close(out, stock[0][0])
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert_same(seeded(attend, x), ours)
