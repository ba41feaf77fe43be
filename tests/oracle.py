"""Each op as stock torch calls around a given mask, and the comparison against it in float64."""

import functools

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fastdrop
from fastdrop import functional

OPS = ["dropout", "dropout_linear", "linear_dropout", "dropout_conv", "conv_dropout"]
NORM = "dropout_add_layer_norm"
EVERY_OP = [*OPS, NORM]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def operands(op, device="cpu", dtype=torch.float32, width=24, outputs=16, rows=(3, 5), residual=True):
    """Distinct random values for each tensor that the op takes."""
    if op == NORM:
        shapes = {"x": (*rows, width), "residual": (*rows, width), "weight": (width,), "bias": (width,)}
        return {name: torch.randn(shape).to(device, dtype).requires_grad_() for name, shape in shapes.items()}
    conv = "conv" in op
    shapes = {"x": (rows[0], width, rows[1], 4) if conv else (*rows, width)}
    if op != "dropout":
        shapes |= {"weight": (outputs, width, 3, 2) if conv else (outputs, width), "bias": (outputs,)}
    if residual and op in ("dropout", "linear_dropout"):
        shapes["residual"] = (*rows, width if op == "dropout" else outputs)
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    if "weight" in tensors:
        tensors["weight"] /= max(1, width * (6 if conv else 1)) ** 0.5
    return {name: tensor.to(device, dtype).requires_grad_() for name, tensor in tensors.items()}


def images(device, dtype, shape, outputs, taps, channels_last=False):
    """A convolution's operands."""
    x, weight = torch.randn(shape), torch.randn(outputs, shape[1], *taps)
    layout = {"memory_format": torch.channels_last} if channels_last else {}
    tensors = {
        "x": x.to(**layout),
        "weight": (weight / weight[0].numel() ** 0.5).to(**layout),
        "bias": torch.randn(outputs),
    }
    return {name: tensor.to(device, dtype).requires_grad_() for name, tensor in tensors.items()}


def call(op, tensors, **options):
    """fastdrop's op. A norm is over the last dimension unless the options say otherwise."""
    if op == NORM:
        assert not options.pop("shared_dims", None) and not options.pop("activation", None)
        options.setdefault("normalized_shape", tensors["x"].shape[-1])
    return getattr(functional, op)(**tensors, **options)


@functools.cache  # building one is a random op, which vmap refuses
def _conv_layer(shape, groups=1, **geometry):
    conv = getattr(torch.nn, f"Conv{len(shape) - 2}d")
    return conv(shape[1] * groups, shape[0], shape[2:], groups=groups, device="meta", **geometry)


def stock(op, drop, x, weight=None, bias=None, residual=None, activation=None, compute_dtype=None, **geometry):
    if op == NORM:
        return F.layer_norm(
            drop(x) + residual, **{"normalized_shape": x.shape[-1:], **geometry}, weight=weight, bias=bias
        )

    def product(x):
        if "linear" in op:
            return F.linear(x.to(weight.dtype) if compute_dtype else x, weight, bias)
        return _conv_layer(weight.shape, **geometry)._conv_forward(x, weight, bias)

    x = product(x) if op.endswith("_dropout") else x
    x = drop(ACTIVATIONS[activation](x))
    x = product(x) if op.startswith("dropout_") else x
    return x if residual is None else x + residual


class Masked:
    """Dropout with the mask of a key. The first tensor that it sees fixes the layout."""

    def __init__(self, p, key, shared_dims=()):
        self.p, self.key, self.shared_dims, self.mask = p, key, shared_dims, None

    def __call__(self, x):
        if self.mask is None:
            self.mask = fastdrop.keep_mask(x, self.p, self.key, self.shared_dims)
        return torch.where(self.mask, x * (1 / (1 - self.p) if self.p < 1 else 0), 0)


def error_of(result, exact):
    return (result.double() - exact).abs().max().item() if exact.numel() else 0


def assert_as_exact(actual, exact, stock_error, what):
    """At most twice stock torch's error. Stock can be exact by luck, so its error counts as at least one rounding."""
    largest = error_of(torch.zeros_like(exact), exact)
    if actual.itemsize == 2:  # kernels work in float32, where GELU cancels terms of size 1 however small its result
        floor = max(torch.finfo(actual.dtype).eps * largest, torch.finfo(torch.float32).eps)
    else:
        floor = (1e-14 if actual.dtype == torch.float64 else torch.finfo(actual.dtype).eps) * max(1, largest)
    error = error_of(actual, exact)
    assert error <= 2 * max(stock_error, floor), f"{what}: error {error:.3g}, stock torch's {stock_error:.3g}"


def results(function, tensors, grad=None):
    """The output and each wanted gradient by name, and the incoming gradient."""
    out = function(**tensors)
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    grad = torch.randn(out.shape).to(out) if grad is None else grad(out) if callable(grad) else grad.to(out)
    grads = torch.autograd.grad(out, list(wanted.values()), grad) if wanted else ()
    return {"out": out.detach(), **dict(zip(wanted, grads, strict=True))}, grad


def widen(tensors):
    return {name: tensor.detach().double().requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}


def check(op, tensors, p=0.3, shared_dims=(), grad=None, wrap=lambda f: f, **options):
    """Runs `wrap(op)` forward and backward, and holds every result to the oracle."""
    key = fastdrop.new_key(tensors["x"].device)
    drop = Masked(p, key, shared_dims)

    def ours(**tensors):
        return call(op, tensors, p=p, key=key, shared_dims=shared_dims, **options)

    def theirs(**tensors):
        return stock(op, drop, **tensors, **options)

    actual, grad = results(wrap(ours), tensors, grad)
    # The largest of a few rounding errors is itself noisy, so stock's is taken from two inputs of the same size.
    nearby = {name: (tensor.detach() * 0.99).requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}
    runs = [(results(theirs, t, grad)[0], results(theirs, widen(t), grad)[0]) for t in (tensors, nearby)]
    for name, expected in runs[0][0].items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype), name
        stock_error = max(error_of(rounded[name], exact[name]) for rounded, exact in runs)
        assert_as_exact(actual[name], runs[0][1][name], stock_error, f"{op} {name}")
    return actual


storage_address = torch._C._data_address  # untyped_storage() would add a reference, and so prevent any reuse


class Watching(TorchDispatchMode):
    """Any dispatch mode sends fastdrop through its ops of torch's."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def kept_for_backward(function, ignoring=()):
    """The tensors that a call saves, one for each storage."""
    saved = {}

    def pack(tensor):
        saved[storage_address(tensor)] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    ignored = set(map(storage_address, ignoring))
    return [tensor for address, tensor in saved.items() if address not in ignored]


def kept_bytes(function, ignoring=()):
    return sum(tensor.untyped_storage().nbytes() for tensor in kept_for_backward(function, ignoring))
