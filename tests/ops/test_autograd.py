"""What the ops keep, what they write to, and which mask each backward uses."""

import pytest
import torch
from oracle import ACTIVATIONS, OPS, check, kept_for_backward, operands, results, stock
from torch import nn

import fastdrop
from fastdrop import functional

ops = pytest.mark.parametrize("op", OPS)
activations = pytest.mark.parametrize("activation", [None, "relu", "gelu"])


@ops
@activations
def test_operands_are_not_written(target, op, activation):
    tensors = operands(op, target.device)
    grad = torch.randn_like(getattr(functional, op)(**tensors))
    copies = [t.detach().clone() for t in (grad, *tensors.values())]
    check(op, tensors, grad=grad, activation=activation)
    torch.testing.assert_close([grad, *tensors.values()], copies, rtol=0, atol=0)


@ops
@activations
def test_change_between_passes_raises_or_is_harmless(kernels, op, activation):
    for changed in [*operands(op), "key"]:
        tensors, key = operands(op, kernels.device), fastdrop.new_key(kernels.device)
        out = getattr(functional, op)(**tensors, key=key, activation=activation)
        grad = torch.randn_like(out)
        expected = torch.autograd.grad(out, list(tensors.values()), grad, retain_graph=True)
        with torch.no_grad():
            tensors.get(changed, key).add_(1)
        try:
            actual = torch.autograd.grad(out, list(tensors.values()), grad)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            torch.testing.assert_close(actual, expected)


@ops
@activations
@pytest.mark.torch_version
def test_output_can_be_changed_in_place(kernels, op, activation):
    check(op, operands(op, kernels.device), activation=activation, wrap=lambda f: lambda **t: f(**t).mul_(2) / 2)


@ops
def test_each_backward_uses_its_own_mask(kernels, op):
    tensors = operands(op, kernels.device)
    torch.manual_seed(1)
    outs = [getattr(functional, op)(**tensors) for _ in range(2)]
    assert not torch.equal(*outs)
    torch.manual_seed(1)
    keys = [fastdrop.new_key(kernels.device) for _ in range(2)]
    for index in (0, 1, 0):
        expected, grad = results(lambda i=index, **t: getattr(functional, op)(**t, key=keys[i]), tensors)
        actual = torch.autograd.grad(outs[index], list(tensors.values()), grad, retain_graph=True)
        torch.testing.assert_close([outs[index], *actual], list(expected.values()))


@activations
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[1:], lambda t: t[..., ::2], lambda t: t.transpose(0, 2)])
@pytest.mark.torch_version
def test_in_place(target, activation, view):
    def in_place(function):
        def call(x):
            source = x * 1
            part = view(source)
            assert function(part) is part
            return source

        return call

    key, tensors = fastdrop.new_key(target.device), operands("dropout", target.device, residual=False)
    options = {"key": key, "activation": activation}
    actual, grad = results(in_place(lambda t: functional.dropout(t, inplace=True, **options)), tensors)
    expected, _ = results(in_place(lambda t: t.copy_(functional.dropout(t.clone(), **options))), tensors, grad)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.torch_version
def test_refused_in_place_call_changes_nothing(target):
    x = torch.randn(50, device=target.device, requires_grad=True)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="leaf"):
        functional.dropout(x, inplace=True)
    assert torch.equal(x, before)


@ops
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_keeps_no_mask_and_no_more_than_stock_without_dropout(kernels, op, activation):
    tensors = operands(op, kernels.device)
    small = [tensors[name] for name in ("weight", "bias") if name in tensors]
    ours = kept_for_backward(lambda: getattr(functional, op)(**tensors, activation=activation), small)
    theirs = kept_for_backward(lambda: stock(op, lambda x: x, **tensors, activation=activation), small)
    assert [t.shape for t in ours if not t.is_floating_point()] == []
    assert sum(t.nbytes for t in ours) <= sum(t.nbytes for t in theirs)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.SiLU])
def test_activation_dropout_linear_keeps_one_tensor_of_three(device, activation):
    layers = [activation(), nn.Dropout(), nn.Linear(32, 4, device=device)]
    x = torch.randn(10, 32, device=device, requires_grad=True)
    for container, count in ((nn.Sequential, 3), (fastdrop.Sequential, 1)):
        kept = kept_for_backward(lambda c=container: c(*layers)(x))
        assert sum(t.shape == x.shape for t in kept) == count


def test_compute_dtype_shares_the_input(device):
    x = torch.randn(10, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    weights = [torch.randn(4, 32, device=device, requires_grad=True) for _ in range(3)]
    kept = kept_for_backward(
        lambda: [functional.dropout_linear(x, weight, compute_dtype=torch.float32) for weight in weights], weights
    )
    assert sum(t.nbytes for t in kept) == x.nbytes


@ops
def test_deterministic_mode_gives_equal_bits(kernels, op, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    rows = (2, 5) if kernels.interpreted else (4, 150)  # the interpreter's programs run in turn, and cannot race
    tensors, key = operands(op, kernels.device, rows=rows), fastdrop.new_key(kernels.device)
    torch.use_deterministic_algorithms(True)
    try:
        first, grad = results(lambda **t: getattr(functional, op)(**t, key=key), tensors)
        second, _ = results(lambda **t: getattr(functional, op)(**t, key=key), tensors, grad)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS[1:])
@pytest.mark.parametrize("tf32", [False, True])
def test_follows_tf32_settings(kernels, op, tf32, scratch_settings):
    if kernels.device == "cpu":
        pytest.skip("TF32 exists only on a GPU")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    check(op, operands(op, "cuda", width=256, outputs=128, rows=(16, 32)))


@pytest.mark.parametrize("view", [lambda t: t.flatten(), lambda t: t[1:], lambda t: t.t()])
@pytest.mark.torch_version
def test_the_result_of_an_in_place_call_on_a_view_has_its_history(kernels, view):
    x = torch.ones(6, 40, device=kernels.device, requires_grad=True)
    out = functional.dropout(view(x * 1), inplace=True)
    assert torch.equal(view(torch.autograd.grad(out.sum(), x)[0]), out)
