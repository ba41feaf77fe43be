"""What make_fx and FlopCounterMode see of fastdrop."""

import pytest
import torch
import torch.nn.functional as F
from oracle import EVERY_OP, Masked, call, operands, results, stock
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from fastdrop import functional

pytestmark = [pytest.mark.torch_version, pytest.mark.usefixtures("disabled_afterwards")]


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("dropout", [F.dropout, F.dropout1d, functional.dropout], ids=["aten", "channels", "ours"])
@pytest.mark.parametrize("traced_with_grad", [False, True])
def test_a_traced_graph_has_the_gradients_of_the_program(device, tracing_mode, dropout, traced_with_grad):
    fastdrop.enable()
    x = torch.ones(40, 8, device=device, requires_grad=traced_with_grad)
    graph = make_fx(lambda x: dropout(x * 3) + x, tracing_mode=tracing_mode)(x)
    out = graph(x.requires_grad_())
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out) and set(out.unique().tolist()) == {1, 7}


@pytest.mark.parametrize("op", EVERY_OP)
def test_a_traced_op_has_the_mask_of_its_key(device, op):
    tensors, key = operands(op, device), fastdrop.new_key(device)
    graph = make_fx(lambda t: call(op, t, key=key))(tensors)
    expected, grad = results(lambda **t: call(op, t, key=key), tensors)
    torch.testing.assert_close(results(lambda **t: graph(t), tensors, grad)[0], expected, rtol=1e-4, atol=1e-4)


def flops(step):
    with FlopCounterMode(display=False) as counter:
        step().sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("op", ["dropout_linear", "linear_dropout", "dropout_conv", "conv_dropout"])
def test_a_layer_counts_as_torchs(device, op):
    tensors, drop = operands(op, device), Masked(0.5, fastdrop.new_key(device))
    expected = flops(lambda: stock(op, drop, **tensors, activation="gelu"))
    assert flops(lambda: call(op, tensors, activation="gelu")) == expected > 0


def test_an_adapter_counts_as_torchs(device):
    x, down, up = (torch.randn(shape, device=device, requires_grad=True) for shape in ((9, 64), (4, 64), (8, 4)))
    assert flops(lambda: functional.dropout_lora(x, down, up)) == flops(lambda: F.dropout(x) @ down.t() @ up.t()) > 0


def test_a_transformer_layer_counts_as_torchs(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", device=device)
    x = torch.randn(9, 2, 16, device=device)
    expected = flops(lambda: layer(x))
    fastdrop.enable()
    assert flops(lambda: fastdrop.convert(layer)(x)) == expected


def test_a_converted_layer_in_inference_mode_with_grad_enabled(device):
    layer = fastdrop.convert(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", device=device))
    x, found = torch.randn(9, 2, 16, device=device), []
    fastdrop.enable()
    for enabled in (True, False):
        torch.manual_seed(1)
        with torch.inference_mode(), torch.set_grad_enabled(enabled):
            found.append(layer(x))
    torch.testing.assert_close(*found)
