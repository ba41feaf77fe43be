"""Checkpointing, saved-tensor hooks and autocast."""

from functools import partial

import pytest
import torch
from oracle import EVERY_OP, OPS, Masked, assert_as_exact, call, check, error_of, operands, results, stock
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fastdrop

pytestmark = pytest.mark.torch_version
ops = pytest.mark.parametrize("op", EVERY_OP)


def selective(saves):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return lambda f, *args: checkpoint(f, *args, use_reentrant=False, context_fn=contexts)


def hooked(f, *args):
    """What is unpacked has other strides than what was saved, as after offloading."""

    def pack(tensor):  # torch's own LayerNorm misreads its [..., 1] statistics if they are strided
        return torch.stack([tensor.detach()] * (1 if tensor.shape[-1] == 1 else 2), -1)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[..., -1]):
        return f(*args)


WRAPPERS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "nested": lambda f, *args: checkpoint(partial(checkpoint, f, use_reentrant=False), *args, use_reentrant=False),
    "saving products": selective(lambda op: "mm" in op.__name__ or op.__name__.startswith("convolution")),
    "saving fastdrop's ops": selective(lambda op: op.namespace == "fastdrop"),
    "saving keys": selective(lambda op: "randint" in op.__name__),
    "hooks": hooked,
}


@ops
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_gives_the_gradients_of_the_plain_run(kernels, op, wrapper):
    tensors, runs = operands(op, kernels.device), []
    options = {"activation": "silu"} if op in OPS else {}

    def twice(*values):
        named = dict(zip(tensors, values, strict=True))
        return call(op, named, **options).sin() * call(op, named)

    for run in (twice, partial(WRAPPERS[wrapper], twice)):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors.values()]
        torch.manual_seed(1)
        run(*leaves).sum().backward()
        runs.append([leaf.grad for leaf in leaves])
    torch.testing.assert_close(*runs)


@ops
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("narrow_input", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(kernels, op, dtype, narrow_input, backward_inside):
    tensors, key = operands(op, kernels.device), fastdrop.new_key(kernels.device)
    if narrow_input:
        tensors["x"] = tensors["x"].detach().to(dtype).requires_grad_()
    drop, autocast = Masked(0.3, key), partial(torch.autocast, kernels.device, dtype)
    exact, grad = results(partial(stock, op, drop), {k: t.double() for k, t in tensors.items()})
    with autocast(enabled=backward_inside):
        actual, _ = results(autocast()(lambda **t: call(op, t, p=0.3, key=key)), tensors, grad)
    expected, _ = results(autocast()(partial(stock, op, drop)), tensors, grad)
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        assert_as_exact(actual[name].to(dtype), exact[name], error_of(value, exact[name]), name)


@pytest.mark.parametrize("op", OPS)
def test_a_lossy_hook_leaves_the_mask_alone(kernels, op):
    tensors = {name: t.detach().bfloat16().float().requires_grad_() for name, t in operands(op, kernels.device).items()}
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: (t.detach().bfloat16(), t.dtype), lambda p: p[0].to(p[1])
    )

    def wrap(function):
        def hooked(**tensors):
            with hooks:
                return function(**tensors)

        return hooked

    check(op, tensors, p=0.5, wrap=wrap)  # bfloat16 holds the dropped tensor too


def test_backward_under_another_autocast(kernels):
    tensors = operands("dropout_linear", kernels.device, torch.float16)
    out = call("dropout_linear", tensors)
    expected = torch.autograd.grad(out.sum(), tensors["x"], retain_graph=True)
    with torch.autocast(kernels.device, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(out.sum(), tensors["x"]), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("weights", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("compute_dtype", [torch.float32, torch.float64], ids=str)
def test_autocast_comes_after_compute_dtype(device, weights, compute_dtype):
    tensors = operands("dropout_linear", device, weights) | {"x": torch.randn(3, 24, device=device, requires_grad=True)}
    with torch.autocast(device, torch.bfloat16):
        outs = [call("dropout_linear", tensors, compute_dtype=compute_dtype, training=on) for on in (True, False)]
    outs[0].sum().backward()
    assert outs[0].dtype == outs[1].dtype and tensors["weight"].grad.dtype == weights
