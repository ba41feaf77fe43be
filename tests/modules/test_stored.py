"""Models and keys that earlier versions saved whole. The scripts in `stored/` say what they hold."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from model_zoo import Case, P, record_calls, step, with_fastdrop_masks
from torch import nn

import fastdrop

calls = pytest.fixture(record_calls, name="calls")
pytestmark = pytest.mark.torch_version
FOLDER = Path(__file__).with_name("stored")


def load(name):
    path = FOLDER / name
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else torch.load(path, weights_only=False)


@pytest.fixture(params=["models.pt", "models.pickle", "format_2.pt", "format_2.pickle"])
def stored(request):
    return load(request.param)


@pytest.fixture(params=["format_2.pt", "format_2.pickle"])
def format_2(request):
    return load(request.param)


def steps():
    return nn.Linear(4, 6), nn.GELU(), nn.Dropout(P), nn.Linear(6, 4), nn.Dropout1d(P)


def modules():
    return nn.Sequential(
        fastdrop.Dropout(P, shared_dims=(1,)),
        fastdrop.DropoutLinear(4, 4, p=P),
        fastdrop.ConvDropout1d(4, 4, 3, padding=1, padding_mode="reflect", p=P, channelwise=True),
        fastdrop.Dropout1d(P),
        fastdrop.DropoutConv1d(4, 4, 1, p=P),
        fastdrop.LinearDropout(4, 4, p=P),
    )


# Each model as it is built today, before conversion, and the fused calls that the stored one must make.
MODELS = {
    "modules": (modules, ["dropout", "dropout_linear", "dropout", "linear_dropout"]),
    "sequential": (lambda: fastdrop.Sequential(*steps()), ["dropout_linear", "dropout"]),
    "converted_sequential": (lambda: nn.Sequential(*steps()), ["dropout_linear", "dropout"]),
    "converted_layer": (
        lambda: nn.TransformerEncoderLayer(4, 2, 6, P, batch_first=True),
        ["dropout_add_layer_norm", "dropout_linear", "dropout_add_layer_norm"],
    ),
}


def classes(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize("name", MODELS)
def test_stored_model_trains_converts_and_reverts(stored, name, calls):
    make, fused = MODELS[name]
    model, fresh = stored["models"][name], make()
    torch.testing.assert_close(copy.deepcopy(model).eval()(stored["x"]), stored["in_eval"][name])
    fresh.load_state_dict(model.state_dict())
    if name == "converted_layer":
        fresh.self_attn.dropout = model.self_attn.dropout
    case = Case(model, {"src" if name == "converted_layer" else "input": stored["x"]}).to("cpu", torch.float64)
    expected = step(with_fastdrop_masks(case._replace(model=fresh.double())))
    calls.clear()
    torch.testing.assert_close(step(case), expected)
    assert calls == fused
    assert classes(fastdrop.revert(copy.deepcopy(model))) == classes(fresh)
    assert classes(fastdrop.convert(model)) == classes(fastdrop.convert(copy.deepcopy(fresh)))
    torch.testing.assert_close(step(case), expected)
    assert classes(fastdrop.revert(model)) == classes(fresh)
    torch.testing.assert_close(step(case), step(case._replace(model=fresh)), rtol=0, atol=0)


def test_stored_key_gives_its_mask(stored, device):
    x, key = torch.rand(5, 7, 9, device=device) + 1, stored["key"].to(device)
    for dims, mask in stored["masks"].items():
        assert torch.equal(fastdrop.keep_mask(x, P, key, dims).cpu(), mask)
        assert torch.equal(fastdrop.functional.dropout(x, P, shared_dims=dims, key=key).cpu() != 0, mask)


def test_stored_model_gives_the_same_values_for_a_seed(format_2):
    for name, model in format_2["models"].items():
        torch.manual_seed(format_2["seed"])
        torch.testing.assert_close(model(format_2["x"]), format_2["in_training"][name])


@pytest.mark.parametrize(
    ("name", "cls"), [("converted_dropout", nn.Dropout), ("converted_channel_dropout", nn.Dropout1d)]
)
def test_stored_dropout_of_torchs_type_is_converted(format_2, name, cls, calls):
    model, x = format_2["models"][name], format_2["x"]
    assert type(model) is cls
    assert torch.equal(copy.deepcopy(model).eval()(x), x) and not torch.equal(model(x), x)
    fastdrop.revert(model)(x)
    assert calls == ["dropout"] and vars(model).keys() == vars(cls()).keys()


def test_stored_key_gives_attention_its_mask(format_2, device):
    query, keys, values, key = (tensor.to(device) for tensor in (*format_2["qkv"], format_2["key"]))
    out = fastdrop.functional.scaled_dot_product_attention(query, keys, values, dropout_p=P, key=key)
    torch.testing.assert_close(out.cpu(), format_2["attended"])
