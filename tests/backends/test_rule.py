"""Which kernels a call gets by default. Fake tensors stand in for a GPU's."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fastdrop.backends import native, rule, triton
from fastdrop.runtime.drop import Backend, Drop
from fastdrop.runtime.library import Conv, Linear

Method = rule.Method
BF16, FP32 = torch.bfloat16, torch.float32


def method(device, dtype, x, weight, shared_dims=(), p=0.5, before=True, activation=None, keyed=False):
    with FakeTensorMode():
        x, weight = torch.empty(x, device=device, dtype=dtype), torch.empty(weight, device=device, dtype=dtype)
        layer = Linear() if weight.dim() == 2 else Conv((1, 1), (1, 1), (1, 1), 1)
        drop = Drop(p, activation, shared_dims, tuple(range(x.dim())), Backend.NATIVE)
        key = x.new_empty(1, dtype=torch.int64) if keyed else None
        return rule.before(drop, layer, key, x, weight, dtype) if before else rule.after(drop, layer, x, weight, dtype)


@pytest.fixture(autouse=True)
def _ampere_or_newer(monkeypatch):
    monkeypatch.setenv("FASTDROP_CHECK", "0")
    monkeypatch.setattr(triton, "has_tensor_cores", lambda index: True)
    monkeypatch.setattr(triton, "is_interpreting", lambda: False)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("cuda", BF16, (8192, 4096), (16, 4096)), Method.GEMM),
        (("cuda", BF16, (4, 2048, 4096), (64, 4096)), Method.GEMM),
        (("cuda", BF16, (8192, 4096), (128, 4096)), None),
        (("cuda", BF16, (64, 4096), (16, 4096)), None),
        (("cuda", BF16, (8192, 4099), (16, 4099)), None),
        (("cuda", FP32, (8192, 4096), (16, 4096)), None),
        (("cuda", BF16, (8192, 64), (4096, 64), (), 0.5, False), Method.GEMM),
        (("cuda", BF16, (8192, 64), (4096, 64), (), 0.5, False, "gelu"), None),
        (("cuda", BF16, (8192, 4096), (4096, 4096), (), 0.5, False), None),
        (("cuda", BF16, (128, 256, 32, 32), (16, 256, 3, 3)), None),
        (("cuda", BF16, (16384, 4096), (4096, 4096), (0,)), Method.SKIP),
        (("cuda", BF16, (16384, 4096), (4096, 4096), (0,), 0.1), None),
        (("cuda", BF16, (16384, 4096), (4096, 4096), (0,), 0.5, True, None, True), None),
        (("cuda", BF16, (8, 2048, 4096), (4096, 4096), (0, 1)), Method.SKIP),
        (("cuda", BF16, (2, 16384, 4096), (4096, 4096), (1,)), None),
        (("cuda", BF16, (2**18, 4096), (1024, 4096), (0,)), None),
        (("cuda", BF16, (16, 512, 64, 64), (512, 512, 3, 3), (2, 3)), None),
        (("cuda", BF16, (2048, 4096), (4096, 4096), (0,)), None),
        (("cuda", BF16, (128, 128, 4096), (4096, 4096), (1,)), None),
        (("cpu", FP32, (1024, 4096), (16, 4096)), Method.NARROW),
        (("cpu", FP32, (8, 8), (8, 8)), Method.NARROW),
        (("cpu", FP32, (4, 4096), (16, 4096)), None),
        (("cpu", FP32, (65536, 8), (16, 8)), None),
        (("cpu", FP32, (1024, 4096), (128, 4096)), None),
        (("cpu", FP32, (512, 2048), (2048, 2048), (0,)), Method.SKIP),
        (("cpu", FP32, (512, 2048), (2048, 2048), (0,), 0.1), None),
        (("cpu", FP32, (512, 2048), (2048, 2048), (1,)), None),
        (("cpu", FP32, (8, 256, 32, 32), (256, 256, 3, 3), (2, 3)), Method.SKIP_CONV),
        (("cpu", FP32, (6, 128, 40, 40), (128, 128, 3, 3), (2, 3)), Method.SKIP_CONV),
        (("cpu", FP32, (6, 64, 40, 40), (64, 64, 3, 3), (2, 3), 0.3), Method.SKIP_CONV),
        (("cpu", FP32, (6, 64, 40, 40), (64, 64, 3, 3), (2, 3), 0.2), None),
        (("cpu", FP32, (6, 256, 40, 40), (16, 256, 3, 3), (2, 3)), None),
        (("cpu", BF16, (8, 256, 32, 32), (256, 256, 3, 3), (2, 3)), None),
        (("cpu", FP32, (8, 256, 8, 8), (256, 256, 3, 3), (2, 3)), None),
    ],
    ids=str,
)
def test_method(call, expected):
    assert method(*call) == expected


def test_an_older_gpu_gets_an_elementwise_pass(monkeypatch):
    monkeypatch.setattr(triton, "has_tensor_cores", lambda index: False)
    assert method("cuda", BF16, (8192, 4096), (16, 4096)) is None


@pytest.mark.parametrize(("outputs", "expected"), [(16, Method.NARROW), (17, None)])
def test_a_cpu_with_a_faster_gemm_keeps_it_above_a_low_rank(monkeypatch, outputs, expected):
    monkeypatch.setattr(native, "is_outrun_by_torch", lambda dtype: True)
    assert method("cpu", BF16, (1024, 4096), (outputs, 4096)) == expected
