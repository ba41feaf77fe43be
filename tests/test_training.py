"""Checkpointing, saved-tensor hooks and autocast."""

from functools import partial

import pytest
import torch
from oracle import EVERY_OP, OPS, Masked, assert_as_exact, call, error_of, operands, results, stock
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fastdrop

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
