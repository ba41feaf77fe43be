"""Double backward, forward-mode AD and torch.func, against stock ops around the same mask."""

import pytest
import torch
from conftest import INDUCTOR
from oracle import EVERY_OP, OPS, Masked, call, operands, stock
from torch import func
from torch.autograd import forward_ad

import fastdrop
from fastdrop import functional

pytestmark = pytest.mark.torch_version
ops = pytest.mark.parametrize("op", EVERY_OP)


def pair(op, device, dtype=torch.float64, activation="gelu"):
    """fastdrop's function of a dict of tensors, the oracle's, and such a dict."""
    tensors, key = operands(op, device, dtype, width=8, outputs=4, rows=(2, 3)), fastdrop.new_key(device)
    drop, options = Masked(0.3, key), {"activation": activation} if op in OPS else {}
    stock(op, drop, **tensors, **options)
    return lambda t: call(op, t, p=0.3, key=key, **options), lambda t: stock(op, drop, **t, **options), tensors


def loss_of(function):
    return lambda tensors: function(tensors).sin().sum()


def penalty(function, tensors):
    inputs = list(tensors.values())
    grads = torch.autograd.grad(loss_of(function)(tensors), inputs, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)


@ops
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
def test_gradient_penalty(kernels, op, activation):
    ours, theirs, tensors = pair(op, kernels.device, torch.float32, activation)
    torch.testing.assert_close(penalty(ours, tensors), penalty(theirs, tensors), rtol=1e-3, atol=1e-3)


@ops
def test_gradcheck_in_every_mode(device, op):
    ours, _, tensors = pair(op, device)
    function, inputs = lambda *values: ours(dict(zip(tensors, values, strict=True))), tuple(tensors.values())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


def dual(function, tensors):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function({k: forward_ad.make_dual(t, t.cos()) for k, t in tensors.items()}))[1]


TRANSFORMS = {
    "dual": dual,
    "grad": lambda f, t: func.grad(loss_of(f))(t),
    "jvp": lambda f, t: func.jvp(f, (t,), ({name: tensor.cos() for name, tensor in t.items()},)),
    "jacrev": lambda f, t: func.jacrev(f)(t),
    "hessian": lambda f, t: func.hessian(lambda x: loss_of(f)(t | {"x": x}))(t["x"]),
    "per_sample": lambda f, t: func.vmap(lambda x: func.grad(loss_of(f))(t | {"x": x}))(torch.stack([t["x"], -t["x"]])),
}


@ops
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(device, op, name):
    ours, theirs, tensors = pair(op, device)
    torch.testing.assert_close(TRANSFORMS[name](ours, tensors), TRANSFORMS[name](theirs, tensors))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("op", ["dropout", "dropout_linear", "conv_dropout", "dropout_add_layer_norm"])
@pytest.mark.parametrize("name", ["dual", "grad", "jacrev", "per_sample"])
def test_transform_inside_compile(device, op, name):
    ours, theirs, tensors = pair(op, device)
    tensors = {k: tensor.detach() for k, tensor in tensors.items()}
    compiled = torch.compile(lambda t: TRANSFORMS[name](ours, t), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tensors), TRANSFORMS[name](theirs, tensors))


@pytest.mark.usefixtures("fresh_compiler")
@ops
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_double_backward_is_right_or_raises(op, backend):
    ours, theirs, tensors = pair(op, "cpu")
    try:
        actual = penalty(torch.compile(ours, fullgraph=True, backend=backend), tensors)
    except RuntimeError as error:
        assert "double backward" in str(error) or "create_graph" in str(error)
    else:
        torch.testing.assert_close(actual, penalty(theirs, tensors))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", [None, INDUCTOR])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_per_sample_gradients_follow_randomness(device, backend, randomness):
    def loss(x, w):
        out = functional.dropout_linear(x, w)
        return out.sum(), out

    batched = func.vmap(func.grad(loss, has_aux=True), (0, None), randomness=randomness)
    batched = torch.compile(batched, fullgraph=True, backend=backend) if backend else batched
    grad, out = batched(torch.ones(4, 64, device=device), torch.eye(64, device=device))
    assert torch.equal(grad, out) and set(out.flatten().tolist()) == {0, 2}
    assert len(out.unique(dim=0)) == (1 if randomness == "same" else 4)


def test_vmap_refuses_randomness_by_default(device):
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(fastdrop.Dropout())(torch.ones(2, 3, device=device))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_key_gives_each_sample_the_mask_it_would_have_alone(device, dim):
    x, key = torch.randn(3, 4, 5, device=device), fastdrop.new_key(device)
    expected = torch.stack([functional.dropout(sample, key=key) for sample in x.unbind(dim)])
    torch.testing.assert_close(func.vmap(lambda sample: functional.dropout(sample, key=key), dim)(x), expected)


@ops
def test_a_tangent_on_the_incoming_gradient_survives(device, op):
    ours, theirs, tensors = pair(op, device)
    tangents = []
    for out in (ours(tensors), theirs(tensors)):
        with forward_ad.dual_level():
            grad = forward_ad.make_dual(out.detach().sin(), out.detach().cos())
            tangents.append(forward_ad.unpack_dual(torch.autograd.grad(out, tensors["x"], grad)[0]).tangent)
    torch.testing.assert_close(*tangents)


@ops
def test_vmap_over_backward(device, op):
    ours, theirs, tensors = pair(op, device)
    grads, found = torch.randn(3, *theirs(tensors).shape, device=device, dtype=torch.float64), []
    for out in (ours(tensors), theirs(tensors)):
        found.append(func.vmap(lambda g, out=out: torch.autograd.grad(out, tensors["x"], g, retain_graph=True))(grads))
    torch.testing.assert_close(*found)
