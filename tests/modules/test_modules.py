"""The modules against their torch twins."""

import pickle

import pytest
import torch
from oracle import Masked
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import fastdrop

CONV = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2, "padding_mode": "circular"}
LAYERS = [(name, nn.Linear, (6, 4), {}, (3, 5, 6)) for name in ("DropoutLinear", "LinearDropout")] + [
    (f"{name}{axes}d", getattr(nn, f"Conv{axes}d"), (6, 4, 2), options, (3, 6) + (5,) * axes)
    for name in ("DropoutConv", "ConvDropout")
    for axes in (1, 2, 3)
    for options in (CONV, {"bias": False})
]


@pytest.fixture(params=LAYERS, ids=lambda layer: layer[0])
def pair(request, device):
    """A maker of the fused layer, its twin with the same weights, and an input."""
    name, twin_type, sizes, options, shape = request.param
    twin = twin_type(*sizes, **options, device=device)

    def make(**dropout):
        layer = getattr(fastdrop, name)(*sizes, **options, device=device, **dropout)
        layer.load_state_dict(twin.state_dict(), strict=True)
        return layer

    return make, twin, torch.randn(shape, device=device)


@pytest.mark.parametrize("shared", [False, True])
def test_layer_in_training(pair, shared):
    make, twin, x = pair
    linear = isinstance(twin, nn.Linear)
    dims = () if not shared else (1,) if linear else range(2, x.dim())
    layer = make(p=0.3, **({"shared_dims": dims} if linear else {"channelwise": shared}))
    torch.manual_seed(1)
    drop = Masked(0.3, fastdrop.new_key(x.device), dims)
    torch.manual_seed(1)
    torch.testing.assert_close(layer(x), twin(drop(x)) if type(layer).__name__[0] == "D" else drop(twin(x)))


def test_layer_is_its_twin_when_the_dropout_is_off(pair):
    make, twin, x = pair
    layer = make()
    assert isinstance(layer, type(twin)) and isinstance(layer.dropout, nn.Dropout)
    twin.load_state_dict(layer.state_dict(), strict=True)
    assert torch.equal(layer.eval()(x), twin(x))
    layer.dropout.train()
    assert not torch.equal(layer(x), twin(x))
    layer.dropout.p = 0
    assert torch.equal(layer(x), twin(x))


def test_a_hooked_or_replaced_child_runs_its_own_code(pair):
    make, twin, x = pair
    layer = make()
    layer.dropout.register_forward_hook(lambda module, inputs, output: inputs[0])
    assert torch.equal(layer(x), twin(x))
    layer.dropout = nn.Identity()
    assert torch.equal(layer(x), twin(x))


@pytest.mark.torch_version
@pytest.mark.filterwarnings("ignore:dropout[23]d")
@pytest.mark.parametrize(
    ("name", "rank"),
    [("Dropout", 3), ("Dropout1d", 2), ("Dropout1d", 3), *[("Dropout2d", r) for r in (2, 3, 4, 5)]]
    + [("Dropout3d", r) for r in (3, 4, 5)],
)
@pytest.mark.parametrize("inplace", [False, True])
def test_dropouts_share_decisions_as_torch_does(device, name, rank, inplace):
    def varies(layer):
        x = torch.ones((40, 6, 3, 4, 5)[:rank], device=device)
        out = layer(x)
        assert out.unique().tolist() == [0, 2] and (out.data_ptr() == x.data_ptr()) == inplace
        return [bool((out != out.narrow(dim, 0, 1)).any()) for dim in range(rank)]

    ours, twin = getattr(fastdrop, name)(0.5, inplace), getattr(nn, name)(0.5, inplace)
    assert isinstance(ours, type(twin)) and repr(ours) == repr(twin)
    assert varies(ours) == varies(twin)
    x = torch.ones((2,) * rank, device=device)
    assert torch.equal(ours.eval()(x.clone()), x)


def test_shared_dims_drop_whole_samples(device):
    out = fastdrop.Dropout(shared_dims=(1, 2))(torch.ones(50, 3, 4, device=device))
    assert out.sum((1, 2)).unique().tolist() == [0, 24]


@pytest.mark.parametrize("loaded", [False, True])
def test_peft_is_refused(pair, loaded):
    peft = pytest.importorskip("peft")
    layer = pickle.loads(pickle.dumps(pair[0]())) if loaded else pair[0]()
    model = nn.ModuleDict({"fused": layer})
    with pytest.raises(TypeError, match=r"bypass its dropout.*fastdrop\.Sequential"):
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["fused"]), model)
    assert model["fused"] is layer


def test_peft_adapts_a_sequential_and_passes_by_a_fused_layer():
    peft = pytest.importorskip("peft")
    model = fastdrop.Sequential(fastdrop.DropoutLinear(4, 4, p=0), nn.Dropout(1.0), nn.Linear(4, 4))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["2"], init_lora_weights=False))
    x = torch.randn(3, 4)
    assert torch.equal(adapted(x), model[2].bias.expand(3, 4))
    torch.testing.assert_close(adapted.eval()(x), adapted.merge_and_unload()(x))


@pytest.mark.torch_version
@pytest.mark.parametrize("name", ["DropoutLinear", "LinearDropout", "DropoutConv1d", "ConvDropout1d"])
def test_per_sample_gradients_add_up(name):
    layer, x = getattr(fastdrop, name)(4, 4, 1), torch.randn(3, 4, 4)
    torch.manual_seed(1)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    torch.manual_seed(1)
    call_for_per_sample_grads(layer)(x).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad_sample.sum(0), expected)


@pytest.mark.torch_version
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("change", [{"padding": (0, 2)}, {"padding_mode": "circular"}, {"dilation": (2, 1)}], ids=str)
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize(("taps", "padding"), [(3, (2, 1)), (3, "same"), (2, "same")], ids=str)
@pytest.mark.parametrize("first", [True, False])
def test_convolution_that_was_changed_pads_as_torch_does(first, taps, padding, mode, change):
    layer = (fastdrop.DropoutConv2d if first else fastdrop.ConvDropout2d)(2, 2, taps, 1, padding, padding_mode=mode)
    twin, x = nn.Conv2d(2, 2, taps, 1, padding, padding_mode=mode), torch.randn(2, 2, 6, 7)
    twin.load_state_dict(layer.state_dict())
    vars(layer).update(change)
    vars(twin).update(change)
    steps = (fastdrop.Dropout(), twin) if first else (twin, fastdrop.Dropout())
    results = []
    for model in (nn.Sequential(*steps), fastdrop.Sequential(*steps), layer):
        torch.manual_seed(1)
        results.append(model(x))
    torch.testing.assert_close(results[1:], results[:1] * 2)
