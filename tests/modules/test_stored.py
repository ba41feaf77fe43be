"""Models and keys that an earlier version saved whole. `stored/make.py` says what they hold."""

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


@pytest.fixture(params=["torch.save", "pickle"])
def stored(request):
    if request.param == "pickle":
        return pickle.loads((FOLDER / "models.pickle").read_bytes())
    return torch.load(FOLDER / "models.pt", weights_only=False)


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
