"""A backend that is installed but cannot run gives way to one that can."""

import importlib
import warnings

import pytest
import torch
from oracle import NORM, call, operands

import fastdrop
from fastdrop.backends import native, rule, triton
from fastdrop.runtime.extension import C
from tools.nullgpu import nullgpu

pytestmark = [pytest.mark.torch_version, pytest.mark.skipif(not native.has_cuda(), reason="needs the CUDA build")]


@pytest.fixture(autouse=True)
def _forgetful():
    """The choice of backend is cached for each device."""
    caches = native.why_not, native._cuda_module, rule._warn_once, triton._why_not_on_gpu, triton.has_tensor_cores
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def no_c_compiler(monkeypatch, tmp_path):
    """Triton's driver starts anew, and has to compile its C module."""
    drivers = importlib.import_module("triton").runtime.driver
    for name in ("_active", "_default"):
        monkeypatch.setattr(drivers, name, None)
    build = importlib.import_module("triton.runtime.build")
    if finder := getattr(build, "_find_compiler", None):  # newer versions remember the compiler that they first found
        monkeypatch.setattr(build, "_find_compiler", finder.__wrapped__)
    monkeypatch.setenv("CC", "/absent/cc")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def rocm(monkeypatch, _):
    monkeypatch.setattr(torch.version, "hip", "7.0")


def no_cuda_build(monkeypatch, _):
    monkeypatch.delattr(C, "cuda_module")


def no_machine_code(monkeypatch, _):
    def refuse(*_):
        raise RuntimeError("cuModuleGetFunction failed: no kernel image is available for execution on the device")

    monkeypatch.setattr(C, "cuda_elementwise", refuse)


def sm_60(monkeypatch, _):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (6, 0))


def old_triton_on_sm_100(monkeypatch, _):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (10, 0))
    monkeypatch.setattr("triton.__version__", "3.7.1")


def our_kernels(op):
    tensors = operands(op, "cuda", torch.float16, 64)
    log = nullgpu.launches(lambda: call(op, tensors).sum().backward())
    assert all(tensor.grad is not None for tensor in tensors.values())
    triton_kernels = {name for name in log if name.endswith("_kernel") and not name.startswith("_Z")}
    return triton_kernels | {"cuda" for name in log if "fastdrop_elementwise" in name}


@pytest.mark.parametrize(
    ("faults", "elementwise", "norm"),
    [
        ([no_c_compiler], {"cuda"}, {"cuda"}),
        ([sm_60], {"cuda"}, {"cuda"}),
        ([old_triton_on_sm_100], {"cuda"}, {"cuda"}),
        ([no_cuda_build], {"elementwise_kernel"}, {"norm_kernel", "norm_backward_kernel", "sum_kernel"}),
        ([no_machine_code], {"elementwise_kernel"}, {"norm_kernel", "norm_backward_kernel", "sum_kernel"}),
        ([rocm], set(), set()),
        ([no_cuda_build, no_c_compiler], set(), set()),
        ([no_machine_code, sm_60], set(), set()),
    ],
    ids=lambda value: "+".join(fault.__name__ for fault in value) if isinstance(value, list) else "",
)
def test_training_goes_on(monkeypatch, tmp_path, faults, elementwise, norm):
    for fault in faults:
        fault(monkeypatch, tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert our_kernels("dropout") == elementwise and our_kernels(NORM) == norm
        assert all(our_kernels(op) == elementwise for op in ("dropout_linear", "conv_dropout"))
    assert sum("stock torch ops" in str(warning.message) for warning in caught) == (not elementwise)


@pytest.mark.parametrize(
    ("fault", "backend", "reason"),
    [
        (no_c_compiler, "triton", "Triton cannot start"),
        (rocm, "triton", "inline PTX"),
        (sm_60, "triton", "sm_70"),
        (old_triton_on_sm_100, "triton", "Triton 3.8 or newer"),
        (no_cuda_build, "native", "without nvcc"),
        (no_machine_code, "native", "no kernel image"),
    ],
)
def test_a_forced_backend_says_why_it_cannot(monkeypatch, tmp_path, fault, backend, reason):
    fault(monkeypatch, tmp_path)
    with fastdrop.use_backend(backend), pytest.raises(RuntimeError, match=reason):
        our_kernels("dropout")


def test_tritons_elementwise_pass_serves_each_chip(arch, monkeypatch):
    no_cuda_build(monkeypatch, None)
    assert our_kernels("dropout") == {"elementwise_kernel"}


@pytest.mark.parametrize("options", [{"training": False}, {"p": 0}, {"p": 0.1}], ids=str)
def test_fp32_norm_parameters_with_a_bf16_input(arch, options):
    tensors = operands(NORM, "cuda", torch.bfloat16, 64)
    tensors |= {name: tensors[name].detach().float().requires_grad_() for name in ("weight", "bias")}
    out = call(NORM, tensors, **options)
    out.sum().backward()
    assert out.dtype is torch.bfloat16 and tensors["weight"].grad.dtype is torch.float32
