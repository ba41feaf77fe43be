"""A drop path as stock libraries run it, on every sample, with the decisions of a key."""

import torch
from oracle import assert_as_exact, error_of

import fastdrop
from fastdrop.backends import reference
from fastdrop.ops import drop_path

P = 0.4


def kept(p, key, samples):
    return reference.sample_table(p, key.cpu(), samples, samples)[2].bool().to(key.device)


def masked(y, p, key, scales=True):
    keep = kept(p, key, len(y)).reshape(-1, *[1] * (y.dim() - 1))
    return y * keep * (1 / (1 - p) if scales and p < 1 else 1)


def results(function, *tensors):
    """The output and each gradient. Every dtype holds the incoming one exactly."""
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*tensors)
    grad = torch.randint(-64, 64, out.shape, generator=torch.Generator().manual_seed(0)) / 32
    return out, *torch.autograd.grad(out, tensors, grad.to(out))


def _layout(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1],
    )


def assert_as_exact_as_stock(ours, stock, *tensors):
    found, plain = results(ours, *tensors), results(stock, *tensors)
    exact = results(stock, *[tensor.double() for tensor in tensors])
    assert _layout(found[0]) == _layout(plain[0])
    for index, (actual, usual, wanted) in enumerate(zip(found, plain, exact, strict=True)):
        assert_as_exact(actual, wanted, error_of(usual, wanted), f"result {index}")


def assert_scales(shape, dim, dtypes, device="cpu", weighting="SCALED"):
    """For x + drop_path(gamma * x * y), with gamma along `dim`. The dtypes are those of x, y and gamma."""
    sizes, key = (shape, shape, shape[dim]), fastdrop.new_key(device)
    tensors = [torch.randn(size).to(device, dtype) for size, dtype in zip(sizes, dtypes, strict=True)]

    def ours(x, y, gamma):
        rows, residual, _ = drop_path.split(key, P, x)
        y = drop_path.take(key, P, y, rows) * rows.to(y.dtype)
        return drop_path.merge(key, P, y, residual, gamma, dim, weighting)

    def stock(x, y, gamma):
        y = y * x.to(y.dtype) * gamma.reshape(-1, *[1] * (x.dim() - 1 - dim))
        return x + masked(y, P, key, weighting == "SCALED")

    assert_as_exact_as_stock(ours, stock, *tensors)
