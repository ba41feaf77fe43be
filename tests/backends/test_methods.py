"""Each method against stock torch, at drawn sizes, dtypes and layouts for which the rule picks it by itself."""

import random

import pytest
import torch
from conftest import GPU
from drawn import leave_keys_to_the_op
from oracle import check, images, operands
from torch import nn

import fastdrop
from fastdrop.backends import rule
from fastdrop.backends.method import Method

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
ACTIVATIONS = [None, None, "relu", "gelu", "gelu_tanh", "silu"]
slow = pytest.mark.slow


@pytest.fixture
def picked(monkeypatch):
    """What the rule answers."""
    methods = set()

    def spy(choose):
        return lambda *arguments: methods.add(method := choose(*arguments)) or method

    monkeypatch.setattr(rule, "before", spy(rule.before))
    monkeypatch.setattr(rule, "after", spy(rule.after))
    leave_keys_to_the_op(monkeypatch)
    return methods


def linear(rng, op, device, dtypes, rows, width, outputs):
    """`rows` is a shape, and the other two sizes are ranges."""
    tensors = operands(op, device, rng.choice(dtypes), rng.choice(width), rng.choice(outputs), rows)
    if rng.random() < 0.3:
        tensors["weight"] = tensors["weight"].detach().t().contiguous().t().requires_grad_()
    return op, {name: t for name, t in tensors.items() if name in ("x", "weight") or rng.random() < 0.8}


def conv(rng, op, device, dtypes, shape, outputs, taps=3):
    return op, images(device, rng.choice(dtypes), shape, outputs, (taps, taps), channels_last=rng.random() < 0.5)


def skipped_columns(rng):
    rows, shared_dims = rng.choice([((1, 260), (0, 1)), ((2, 257), (1,)), ((259, 2), (0,))])
    case = linear(rng, "dropout_linear", "cpu", [F32, F64], rows, range(1000, 1100), range(530, 560))
    return *case, {"p": rng.uniform(0.3, 0.9), "shared_dims": shared_dims}


def skipped_channels(rng):
    shape, dilation = (2, rng.randint(100, 150), 32, rng.randint(32, 35)), rng.choice([1, 2, 12])
    options = {"p": rng.uniform(0.4, 0.9), "shared_dims": (2, 3), "padding": dilation, "dilation": dilation}
    return *conv(rng, "dropout_conv", "cpu", [F32, F32, F64], shape, rng.randint(100, 150)), options


def narrow(rng):
    rows, dtype = (rng.randint(2100, 2200),), rng.choice([F32, F64, BF16])
    outputs = range(1, 65 if rule.cpu_multiplies(64, dtype) else 17)
    return *linear(rng, "dropout_linear", "cpu", [dtype], rows, range(1000, 1030), outputs), {}


def elementwise(rng, device="cpu", batch=2):
    dtypes, op = [F32, F64, BF16] if device == "cpu" else [F32, F16, BF16], rng.choice(["dropout_", "_dropout"])
    if rng.random() < 0.5:
        op = op + "linear" if op[0] == "d" else "linear" + op
        return *linear(rng, op, device, dtypes, (batch, 200), range(170, 200), range(72, 200, 8)), {}
    op = op + "conv" if op[0] == "d" else "conv" + op
    return *conv(rng, op, device, dtypes, (batch, 16, 20, 20), 32), {
        "padding": 1,
        "shared_dims": rng.choice([(), (2, 3)]),
    }


def elementwise_on_gpu(rng):
    """Large enough for the pass to take the bias."""
    return elementwise(rng, "cuda", 96)


def masked_tiles(rng):
    op, sizes = rng.choice(["dropout_linear", "linear_dropout"]), (range(4096, 4300, 16), range(8, 65, 8))
    case = linear(rng, op, "cuda", [F16, BF16], (rng.randint(4096, 5000),), *sizes[:: 1 if op[0] == "d" else -1])
    return *case, {} if op[0] == "d" else {"activation": rng.choice([None, "relu"])}


# The rule picks Method.CONV only when Triton is forced, as it is in gpu_kernels/test_conv_kernels.py.
@pytest.mark.parametrize(
    ("draw", "method", "seed"),
    [
        pytest.param(draw, method, seed, marks=marks or ([slow] if seed >= quick else []), id=f"{draw.__name__}-{seed}")
        for draw, method, quick, seeds, marks in [
            (skipped_columns, Method.SKIP, 1, 6, []),
            (skipped_channels, Method.SKIP_CONV, 1, 5, []),
            (narrow, Method.NARROW, 1, 5, []),
            (elementwise, Method.LIBRARY, 6, 16, []),
            (masked_tiles, Method.GEMM, 0, 6, GPU),
            (elementwise_on_gpu, Method.LIBRARY, 0, 16, GPU),
        ]
        for seed in range(seeds)
    ],
)
def test_method(picked, draw, method, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    op, tensors, options = draw(rng)
    check(op, tensors, **{"p": rng.uniform(0.05, 0.6), "activation": rng.choice(ACTIVATIONS)} | options)
    assert picked == {method}


@pytest.mark.parametrize(
    ("shape", "dilation"),
    [
        ((1, 128, 32, 32), 2),
        pytest.param((2, 256, 32, 32), 2, marks=slow),
        pytest.param((1, 256, 64, 64), 12, marks=slow),
    ],
    ids=str,
)
def test_a_16_bit_convolution_gets_all_its_channels(picked, shape, dilation):
    """For most other numbers of them, torch's weight gradient is wrong or crashes."""
    layer = nn.Conv2d(shape[1], shape[1], 3, padding=dilation, dilation=dilation)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    keep, leaves = fastdrop.keep_mask(x, 0.5, fastdrop.new_key("cpu"), (2, 3)), [x, *layer.parameters()]
    with torch.autocast("cpu", BF16):
        outs = fastdrop.convert(nn.Sequential(nn.Dropout2d(0.5), layer))(x), layer(x * keep * 2)
    grad = torch.randn_like(outs[0])
    actual, expected = ((out, *torch.autograd.grad(out, leaves, grad)) for out in outs)
    torch.testing.assert_close(actual, expected)
    assert picked == {Method.LIBRARY}
