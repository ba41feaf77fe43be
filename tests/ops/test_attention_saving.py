"""What attention saves of its inputs and its mask."""

import pytest
import torch
import torch.nn.functional as F
from oracle import kept_bytes, kept_for_backward, storage_address

import fastdrop


@pytest.mark.torch_version
@pytest.mark.usefixtures("disabled_afterwards", "fresh_compiler")
@pytest.mark.parametrize("changed", ["query", "keys", "value", "bool", "additive", "learned", "expanded"])
@pytest.mark.parametrize("compiled", [False, True])
def test_attention_lets_its_inputs_change(changed, compiled):
    fastdrop.enable()
    leaves = [torch.randn(2, 6, 3, 8, requires_grad=True) for _ in range(3)]
    leaves += [torch.randn(2, 1, 1, 6, requires_grad=True)] * (changed == "learned")
    pad, function = torch.randn(2, 1, 1, 6), lambda *inputs: F.scaled_dot_product_attention(*inputs, dropout_p=0.3)
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function

    def gradients(alias):
        inputs = dict(zip(("query", "keys", "value"), [(leaf * 1).transpose(1, 2) for leaf in leaves], strict=False))
        mask = pad > -1 if changed == "bool" else leaves[3] * 1 if changed == "learned" else pad.clone()
        torch.manual_seed(1)
        out = function(*inputs.values(), mask.expand(2, 3, 6, 6) if changed == "expanded" else mask)
        alias(inputs.get(changed, mask))[..., :2] = 0
        return torch.autograd.grad(out.square().sum(), leaves)

    expected = gradients(torch.zeros_like)
    for alias in (torch.detach, lambda tensor: tensor.data):
        torch.testing.assert_close(gradients(alias), expected, rtol=0, atol=0)


@pytest.mark.torch_version
@pytest.mark.usefixtures("disabled_afterwards")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 4, 6, 8), (2, 2, 6, 8), (2, 1, 6, 8), (1, 4, 6, 8), (4, 6, 8)], ids=str)
@pytest.mark.parametrize("trained", ["query", "value"])
def test_attention_saves_the_callers_value_only_where_torch_does(dtype, shape, trained):
    query, value = torch.randn(2, 4, 5, 8, dtype=dtype), torch.randn(shape, dtype=dtype)
    {"query": query, "value": value}[trained].requires_grad_()

    def is_saved():
        kept = kept_for_backward(
            lambda: F.scaled_dot_product_attention(query, torch.ones_like(value), value, None, 0.3, enable_gqa=True)
        )
        return storage_address(value) in map(storage_address, kept)

    by_torch = is_saved()
    fastdrop.enable()
    assert by_torch or not is_saved()


@pytest.mark.usefixtures("disabled_afterwards", "fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_layers_of_attention_share_one_copy_of_their_mask(compiled):
    fastdrop.enable()
    x, mask = torch.randn(2, 1, 64, 2, requires_grad=True), torch.randn(2, 1, 64, 64)

    def layers(x, mask):
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, mask, 0.3)
        return x

    layers = torch.compile(layers, backend="aot_eager", fullgraph=True) if compiled else layers
    assert mask.nbytes <= kept_bytes(lambda: layers(x, mask), [mask]) < 1.5 * mask.nbytes
