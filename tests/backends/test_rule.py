"""Which kernels a call gets by default. Fake tensors stand in for a GPU's."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fastdrop import _rule
from fastdrop._products import Conv, Linear
from fastdrop._spec import Drop

BF16, FP32 = torch.bfloat16, torch.float32


def method(device, dtype, x, weight, shared_dims=(), p=0.5, before=True, activation=None):
    with FakeTensorMode():
        x, weight = torch.empty(x, device=device, dtype=dtype), torch.empty(weight, device=device, dtype=dtype)
        product = Linear() if weight.dim() == 2 else Conv((1, 1), (1, 1), (1, 1), 1)
        if before:
            return _rule.before(Drop(p, activation, shared_dims, x.stride(), 0, "auto"), product, x, weight)
        return _rule.after("auto", activation, product, x, weight, dtype)


@pytest.fixture(autouse=True)
def _ampere_or_newer(monkeypatch):
    monkeypatch.setattr(_rule, "has_tensor_cores", lambda index: True)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("cuda", BF16, (8192, 4096), (16, 4096)), "linear"),
        (("cuda", BF16, (4, 2048, 4096), (64, 4096)), "linear"),
        (("cuda", BF16, (8192, 4096), (128, 4096)), ""),
        (("cuda", BF16, (64, 4096), (16, 4096)), ""),
        (("cuda", BF16, (8192, 4099), (16, 4099)), ""),
        (("cuda", FP32, (8192, 4096), (16, 4096)), ""),
        (("cuda", BF16, (8192, 64), (4096, 64), (), 0.5, False), "linear"),
        (("cuda", BF16, (8192, 64), (4096, 64), (), 0.5, False, "gelu"), ""),
        (("cuda", BF16, (8192, 4096), (4096, 4096), (), 0.5, False), ""),
        (("cuda", BF16, (128, 256, 32, 32), (16, 256, 3, 3)), ""),
        (("cuda", BF16, (16384, 4096), (4096, 4096), (0,)), "skip"),
        (("cuda", BF16, (16384, 4096), (4096, 4096), (0,), 0.1), ""),
        (("cuda", BF16, (2048, 4096), (4096, 4096), (0,)), ""),
        (("cuda", BF16, (128, 128, 4096), (4096, 4096), (1,)), ""),
        (("cpu", FP32, (1024, 4096), (16, 4096)), "blocked"),
        (("cpu", FP32, (64, 4096), (16, 4096)), ""),
        (("cpu", FP32, (1024, 4096), (128, 4096)), ""),
        (("cpu", FP32, (512, 2048), (2048, 2048), (0,)), "compact"),
        (("cpu", FP32, (512, 2048), (2048, 2048), (0,), 0.1), ""),
        (("cpu", FP32, (512, 2048), (2048, 2048), (1,)), ""),
        (("cpu", FP32, (8, 256, 32, 32), (256, 256, 3, 3), (2, 3)), "compact"),
        (("cpu", BF16, (8, 256, 32, 32), (256, 256, 3, 3), (2, 3)), ""),
        (("cpu", FP32, (8, 256, 16, 16), (256, 256, 3, 3), (2, 3)), ""),
    ],
    ids=str,
)
def test_method(call, expected):
    assert method(*call) == expected


def test_an_older_gpu_streams(monkeypatch):
    monkeypatch.setattr(_rule, "has_tensor_cores", lambda index: False)
    assert method("cuda", BF16, (8192, 4096), (16, 4096)) == ""
