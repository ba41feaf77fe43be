"""PEFT's LoRA layers after conversion."""

import copy

import pytest
import torch
from lora_oracle import BF16, F32, F64, is_one_node
from model_zoo import Case, P, assert_converts, build, details, lora, record_calls, step, with_fastdrop_masks
from oracle import assert_as_exact, error_of, kept_for_backward
from torch import nn

import fastdrop

peft = pytest.importorskip("peft")
calls = pytest.fixture(record_calls, name="calls")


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
    monkeypatch.setattr("fastdrop.backends.rule.UNMASKED_FROM", 0)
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
    case = adapted(base, torch.randn(3, 25, 64).to(device, dtype))
    case.model.lora_A.to(device, F32), case.model.lora_B.to(device, F32)
    assert type(case.model).__name__ == "Linear4bit" and base.weight.dtype is torch.uint8

    def gradients(case, dtype=dtype, enabled=autocast):
        x = case.inputs["x"].detach().to(dtype).requires_grad_()
        found = step(case._replace(inputs={"x": x}), wrap=torch.autocast(device, BF16, enabled))
        return found | {"x": x.grad}

    stock = with_fastdrop_masks(case)
    expected, precise = gradients(stock), with_fastdrop_masks(case)
    precise.model.base_layer.compute_dtype = F32
    precise.model.lora_A.double(), precise.model.lora_B.double()
    exact = gradients(precise, F32, False)
    fastdrop.convert(case.model)
    for name, found in gradients(case).items():
        assert found.dtype is expected[name].dtype
        assert_as_exact(found, exact[name].double(), error_of(expected[name], exact[name].double()), name)
    assert list(details(case.model).values()) == ["with Linear"]

    x, twin = case.inputs["x"].requires_grad_() * 1, copy.deepcopy(case.model)
    assert is_one_node(twin(x)) or (device, dtype) == ("cuda", F32)
    with torch.autocast(device, BF16, dtype is F32):
        kept = kept_for_backward(lambda: (case.model(x), twin(x)))
    assert sum(tensor.nbytes for tensor in kept if tensor.shape == x.shape) == x.nbytes


@pytest.mark.parametrize(
    ("config", "change", "drops", "setting"),
    [
        ({"use_dora": True}, lambda model: None, 7, "its lora_variant"),
        ({}, lambda model: model.merge_adapter(), 0, "merged=True"),
        ({}, lambda model: model.disable_adapter_layers(), 0, "disable_adapters=True"),
    ],
    ids=["dora", "merged", "disabled"],
)
def test_lora_settings_that_run_pefts_code(config, change, drops, setting, calls):
    case = lora(**config).to("cpu", torch.float64)
    case.model.get_input_embeddings().requires_grad_()
    assert_converts(case, change)
    assert calls == ["dropout"] * drops
    found = {detail for name, detail in details(case.model).items() if "lora_dropout" in name}
    assert found == {f"peft's Linear runs its own code because of {setting}"}


def test_lora_with_two_active_adapters(calls):
    case = build("llama_lora")
    case.model.add_adapter("second", copy.deepcopy(case.model.peft_config["default"]))
    case.model.base_model.set_adapter(["default", "second"])
    assert_converts(case.to("cpu", torch.float64))
    assert calls == ["dropout"] * 14


def test_lora_with_adapter_names(calls):
    layer = build("llama_lora").model.base_model.model.layers[0].self_attn.q_proj
    case = Case(layer, {"x": torch.randn(2, 3, 16)}).to("cpu", torch.float64)
    case.inputs["adapter_names"] = ["__base__", "default"]
    assert_converts(case)
    assert calls == ["dropout"]


def test_lora_added_after_conversion_and_merged_again(calls):
    base = build("bert")
    fastdrop.convert(base.model)
    case = lora(base, target_modules=["dense"], lora_dropout=0.0).to("cpu", torch.float64)
    stock = with_fastdrop_masks(case._replace(model=fastdrop.revert(copy.deepcopy(case.model))))
    torch.testing.assert_close(step(case), step(stock))
    assert calls.count("dropout_add_layer_norm") == 2
    expected = stock.pick(stock.model.eval()(**stock.inputs))
    merged = fastdrop.convert(case.model).merge_and_unload().eval()
    torch.testing.assert_close(case._replace(model=merged)(), expected)


@pytest.mark.parametrize("base_dtype", [torch.float32, torch.bfloat16])
def test_three_adapters_keep_one_copy_of_their_input(base_dtype, device):
    attention = build("llama_lora", device).model.base_model.model.layers[0].self_attn
    layers = nn.ModuleList([attention.q_proj, attention.k_proj, attention.v_proj])
    for layer in layers:
        layer.base_layer.to(base_dtype)
    x = torch.randn(3, 5, 16, device=device, dtype=base_dtype, requires_grad=True)
    case = Case(layers[0], {"x": x})
    expected = step(with_fastdrop_masks(case))
    fastdrop.convert(layers)
    torch.testing.assert_close(step(case), expected)
    h = x * 1
    kept = kept_for_backward(lambda: [layer(h) for layer in layers], ignoring=layers.parameters())
    assert [torch.equal(t, h) for t in kept if t.numel() >= h.numel()] == [True]
