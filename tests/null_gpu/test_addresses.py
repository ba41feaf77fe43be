"""Other streams and CUDA graphs know a tensor by its address, so an op neither moves nor reuses the caller's memory."""

import lora_oracle
import pytest
import torch
from conftest import without_runtime
from lora_oracle import BF16, F32
from oracle import storage_address

from fastdrop import functional

pytestmark = pytest.mark.torch_version


def leaf(rows=64, device="cuda"):
    return torch.empty(rows, 256, device=device, requires_grad=True)


def lora(x):
    return lora_oracle.ours(**lora_oracle.operands("cuda", BF16, F32, 16, "weight", x.shape, 64) | {"x": x})


SOURCES = {
    "leaf": lambda x: x.detach().requires_grad_(),
    "buffer": torch.detach,
    "activation": torch.clone,
    "view": lambda x: x.clone().view(4, 16, 256),
}
CALLS = {
    "relu": (F32, lambda x: functional.dropout(x, activation="relu")),
    "narrow": (F32, lambda x: functional.dropout_linear(x, leaf(16))),
    "cast": (F32, lambda x: functional.dropout_linear(x, leaf(16).half(), activation="relu", compute_dtype=torch.half)),
    "lora": (BF16, lora),
}


@pytest.fixture(params=[False, True], ids=["runtime", "in_python"], autouse=True)
def _runner(request, monkeypatch):
    if request.param:
        without_runtime(monkeypatch)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("source", SOURCES)
def test_an_input_keeps_its_storage_to_itself(name, source):
    dtype, function = CALLS[name]
    x = SOURCES[source](leaf().to(dtype))
    before, out = storage_address(x), function(x)
    assert not torch._C._is_cow_tensor(x)
    x.detach().zero_()  # backward would raise if x were saved
    if out.requires_grad:
        out.sum().backward()
    assert storage_address(x) == before


def writes_over_the_shared_gradient(device, activation):
    """A hook keeps alive the tensor that it is given, so b's gets a view of the shared one."""
    h, addresses, module = leaf(device=device).view(4, 16, 256) * 2, {}, torch.get_device_module(device)
    a = functional.dropout(h, activation=activation)
    with module.stream(module.Stream()):
        b = torch.empty(64, 8, device=device) @ leaf(8, device)
    h.register_hook(lambda grad: addresses.update(written=storage_address(grad)))
    b.register_hook(lambda grad: addresses.update(shared=storage_address(grad)))
    ((a + b.view_as(a)) * 3).sum().backward()
    return addresses["written"] == addresses["shared"]


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_backward_leaves_a_gradient_that_a_side_stream_shares(activation):
    assert not writes_over_the_shared_gradient("cuda", activation)


@pytest.mark.parametrize("_runner", [False], indirect=True)
def test_that_a_reuse_would_be_seen():
    assert writes_over_the_shared_gradient("cpu", None)
