"""A LoRA layer as PEFT's own operations around a given mask, and the comparison against it in float64."""

import contextlib

import torch
import torch.nn.functional as F
from oracle import Masked, assert_as_exact, error_of, results, widen

import fastdrop
from fastdrop import functional
from fastdrop.ops import lora

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
SCALE = 1.7


def operands(device="cpu", dtype=F32, adapter=None, rank=4, extras="residual", shape=(3, 5, 24), outputs=40):
    """`extras` names some of residual, up_bias, weight and bias. The last two are a frozen base layer."""
    width = shape[-1]
    shapes = {"x": shape, "down": (rank, width), "up": (outputs, rank), "residual": (*shape[:-1], outputs)}
    shapes |= {"up_bias": (outputs,), "weight": (outputs, width), "bias": (outputs,)}
    tensors = {}
    for name in ("x", "down", "up", *extras.split()):
        values = torch.randn(shapes[name]) / (shapes[name][1] ** 0.5 if name in ("down", "up", "weight") else 1)
        values = values.to(device, adapter if adapter and name in ("down", "up", "up_bias") else dtype)
        tensors[name] = values.requires_grad_(name not in ("weight", "bias"))
    return tensors


def ours(x, down, up, residual=None, up_bias=None, weight=None, bias=None, *, p=0.3, key=None):
    if up_bias is None and weight is None:
        return functional.dropout_lora(x, down, up, p=p, scale=SCALE, residual=residual, key=key)
    return lora.call(key, p, True, (x, down, up, residual, up_bias, weight, bias), (SCALE, True))  # as PEFT's rule does


def stock(drop, x, down, up, residual=None, up_bias=None, weight=None, bias=None):
    base = residual if weight is None else F.linear(x, weight, bias)
    branch = F.linear(F.linear(drop(x.to(down.dtype)), down), up, up_bias) * SCALE
    is_cast = torch.is_autocast_enabled(x.device.type)
    return (branch if is_cast else branch.to(x.dtype)) if base is None else (base + branch).to(base.dtype)


def check(tensors, p=0.3, autocast=None, grad=None, fused=True, function=ours):
    """Holds the output and every gradient to the oracle. `fused` says whether one node must make them."""
    device = tensors["x"].device
    key = fastdrop.new_key(device)
    drop, context = Masked(p, key), torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext()
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def actual(**tensors):
        with context:
            out = function(**tensors, p=p, key=key)
        assert fused is None or is_one_node(out) == fused
        return out

    def expected(**tensors):
        with context:
            return stock(drop, **tensors)

    found, grad = results(actual, tensors, grad)
    nearby = {name: (tensor.detach() * 0.99).requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}
    runs = [(results(expected, t, grad)[0], results(expected, widen(t), grad)[0]) for t in (tensors, nearby)]
    for name, wanted in runs[0][0].items():
        assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype), name
        stock_error = max(error_of(rounded[name], exact[name]) for rounded, exact in runs)
        assert_as_exact(found[name], runs[0][1][name], stock_error, name)
    assert found["out"].stride() == runs[0][0]["out"].stride()
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
    return found


def is_one_node(out):
    """The C++ runtime's node, or the Python Function."""
    return out.grad_fn.name() in ("FastdropLoraBackward", "_FunctionBackward")
