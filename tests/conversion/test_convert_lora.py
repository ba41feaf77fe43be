"""PEFT's LoRA layers after conversion."""

import copy

import pytest
import torch
from lora_oracle import BF16, F32, F64, is_one_node
from model_zoo import Case, P, assert_converts, details, step, with_fastdrop_masks
from oracle import assert_as_exact, error_of, kept_for_backward
from torch import nn

import fastdrop
from fastdrop.ops import lora

peft = pytest.importorskip("peft")


def adapted(base, x, **config):
    config = {"r": 4, "lora_dropout": P, "init_lora_weights": False, "target_modules": ["0"], **config}
    model = nn.Sequential(base)
    model.is_loaded_in_4bit = hasattr(base, "compute_dtype")
    layer = peft.inject_adapter_in_model(peft.LoraConfig(**config), model)[0]
    return Case(layer.train(), {"x": x})


def linear(device="cpu", **config):
    return adapted(nn.Linear(16, 24), torch.randn(3, 5, 16), **config).to(device, F64)


@pytest.mark.parametrize(
    "config", [{}, {"use_rslora": True}, {"lora_bias": True}, {"bias": "all"}, {"lora_dropout": 0.0}], ids=str
)
def test_one_node_gives_pefts_values(config, monkeypatch):
    monkeypatch.setattr(lora, "UNMASKED_FROM", 0)
    case = linear(**config)
    assert_converts(case)
    assert is_one_node(case())


def test_gpt2s_conv1d(device):
    base = pytest.importorskip("transformers.pytorch_utils").Conv1D(24, 16)
    nn.init.normal_(base.bias)
    case = adapted(base, torch.randn(3, 5, 16), fan_in_fan_out=True).to(device, F64)
    assert_converts(case)
    case.inputs["x"].requires_grad_()
    sources = [node for node, _ in case.to(device, BF16)().grad_fn.next_functions if node]
    assert len(sources) == 3  # x, down and up: the base layer has no node of its own


def test_a_hook_keeps_the_base_layers_output_and_input_gradient(device):
    case, seen = linear(device), []
    base, x = case.model.base_layer, case.inputs["x"].requires_grad_()
    assert_converts(case)
    base.register_forward_hook(lambda module, inputs, out: seen.append(out))
    base.register_full_backward_hook(lambda module, grad_inputs, grads: seen.append(grad_inputs[0]))
    case().sum().backward()
    torch.testing.assert_close(seen, [base.forward(x), base.weight.sum(0).expand_as(x)])


@pytest.mark.parametrize("name", ["lora_dropout", "lora_A", "lora_B"])
def test_a_hook_on_the_adapter_runs(name):
    def hook(layer):
        getattr(layer, name)["default"].register_forward_hook(lambda module, inputs, out: out * 2)

    assert_converts(linear(), hook)


def test_scaling_is_read_at_each_call():
    case = linear()
    assert_converts(case, lambda layer: (layer(**case.inputs), layer.scale_layer(3)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_qlora(device, dtype, autocast):
    bnb = pytest.importorskip("bitsandbytes")
    base = bnb.nn.Linear4bit(64, 128, compute_dtype=BF16, quant_type="nf4").to(device)
    case = adapted(base, torch.randn(3, 5, 64).to(device, dtype))
    case.model.lora_A.to(device, F32), case.model.lora_B.to(device, F32)
    assert type(case.model).__name__ == "Linear4bit" and base.weight.dtype is torch.uint8

    def gradients(case, dtype=dtype, enabled=autocast):
        x = case.inputs["x"].detach().to(dtype).requires_grad_()
        found = step(case._replace(inputs={"x": x}), wrap=torch.autocast(device, BF16, enabled))
        return found | {"x": x.grad}

    stock = with_fastdrop_masks(case)
    expected, precise = gradients(stock), with_fastdrop_masks(case)
    precise.model.base_layer.compute_dtype = F32
    exact = gradients(precise, F32, False)
    fastdrop.convert(case.model)
    for name, found in gradients(case).items():
        assert found.dtype is expected[name].dtype
        assert_as_exact(found, exact[name].double(), max(error_of(expected[name], exact[name].double()), 1e-5), name)
    assert list(details(case.model).values()) == ["with Linear"]

    x, twin = case.inputs["x"].requires_grad_() * 1, copy.deepcopy(case.model)
    assert is_one_node(twin(x)) or (device, dtype) == ("cuda", F32)
    with torch.autocast(device, BF16, dtype is F32):
        kept = kept_for_backward(lambda: (case.model(x), twin(x)))
    assert sum(tensor.nbytes for tensor in kept if tensor.shape == x.shape) == x.nbytes
