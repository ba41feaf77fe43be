"""The modules against their torch twins."""

import pytest
import torch
from oracle import Masked
from torch import nn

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
