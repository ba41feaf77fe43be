"""A GPU's path from a plan to the driver, with values: kernels/binding.py, both runners and csrc/launch.cpp."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import simulated_driver
import torch
from conftest import without_runtime
from oracle import NORM, call, operands, results
from torch.utils.flop_counter import FlopCounterMode

import fastdrop
from fastdrop.kernels import binding, launch
from fastdrop.runtime import plans
from fastdrop.runtime.extension import C
from fastdrop.runtime.op import Op

pytestmark = pytest.mark.torch_version
slow = pytest.mark.slow


@pytest.fixture
def record(monkeypatch):
    """After record(gpu), CPU tensors are planned and launched as that GPU's would be. It returns the driver."""
    driver, load = simulated_driver.install(), binding._load

    def start(gpu=0):
        def load_on_gpu(compiled, _):
            driver.loading = compiled
            return load(compiled, gpu)

        def gpu_launch(words, pointers, rate, places, _, handle, sizes):
            assert len(places) == len(simulated_driver.declarations(driver.functions[handle - 1].ptx))
            return C.gpu_launch(words, pointers, rate, places, gpu, handle, sizes)

        monkeypatch.setattr(binding, "_load", load_on_gpu)
        monkeypatch.setattr(binding, "C", SimpleNamespace(Module=C.Module, gpu_launch=gpu_launch))
        monkeypatch.setattr(Op, "is_recordable", lambda *_: True)
        plans.forget()
        driver.launched.clear()
        return driver

    return start


def step(op, tensors, key, p=0.3, **options):
    torch.manual_seed(1)
    grad = torch.randn(1 << 16, generator=torch.Generator().manual_seed(2))
    function = lambda **tensors: call(op, tensors, p=p, key=key, **options)  # noqa: E731
    return results(function, tensors, lambda out: grad[: out.numel()].view(out.shape).to(out))[0]


def first_key():
    torch.manual_seed(1)
    return fastdrop.new_key("cpu")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


BF16, FP16 = torch.bfloat16, torch.float16
CASES = [
    ("dropout", BF16, {}, {"activation": "gelu"}),
    (NORM, BF16, {"width": 48, "rows": (3, 11)}, {}),
    ("dropout_linear", BF16, {"width": 80, "rows": (70,)}, {}),
    pytest.param("dropout", FP16, {"width": 13}, {"activation": "relu", "shared_dims": (0,)}, marks=slow),
    pytest.param("dropout", torch.float64, {"rows": (1, 5)}, {"shared_dims": (2,)}, marks=slow),
    pytest.param(NORM, FP16, {"width": 48, "rows": (3, 11)}, {"eps": 0.25}, marks=slow),
    pytest.param("dropout_linear", FP16, {"width": 528, "outputs": 8, "rows": (9,)}, {}, marks=slow),
    pytest.param(
        "linear_dropout", BF16, {"width": 16, "outputs": 80, "rows": (70,)}, {"activation": "relu"}, marks=slow
    ),
]


@pytest.mark.parametrize(("op", "dtype", "sizes", "options"), CASES, ids=str)
def test_a_plan_gives_the_bits_of_tritons_own_launcher(simulator, record, monkeypatch, op, dtype, sizes, options):
    tensors, key = operands(op, dtype=dtype, **sizes), first_key()
    expected = step(op, tensors, key, **options)
    direct, driver = [(launch.name, launch.grid[0]) for launch in simulator], record()

    def check(key):
        driver.launched.clear()
        assert_same(step(op, tensors, key, **options), expected)
        assert [launched[:2] for launched in driver.launched] == direct and len(simulator) == len(direct)

    check(key)  # read from memory
    check(None)  # by value
    without_runtime(monkeypatch)
    check(key)
    check(None)  # drawn into memory


@slow
@pytest.mark.parametrize(("op", "dtype", "sizes", "options"), CASES[:3], ids=str)
def test_the_passes_as_ops_of_their_own(record, op, dtype, sizes, options):
    """A dispatch mode sees the ops that a compiled graph calls."""
    tensors, key = operands(op, dtype=dtype, **sizes), first_key()
    expected, driver = step(op, tensors, key, **options), record()
    with FlopCounterMode(display=False):
        assert_same(step(op, tensors, key, **options), expected)
    assert driver.launched


@slow
@pytest.mark.parametrize("adapters", [BF16, torch.float32], ids=str)
def test_a_lora_branch(simulator, record, adapters):
    tensors = {"x": torch.randn(70, 80).to(BF16), "residual": torch.randn(70, 48).to(BF16)}
    tensors |= {"down": torch.randn(16, 80).to(adapters), "up": torch.randn(48, 16).to(adapters)}
    tensors = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    expected = step("dropout_lora", tensors, None, scale=0.7)
    direct, driver = [launch.name for launch in simulator], record()
    assert_same(step("dropout_lora", tensors, None, scale=0.7), expected)
    assert [launched[0] for launched in driver.launched] == direct != []


@pytest.mark.parametrize("in_python", [False, True])
def test_a_launch_takes_its_rate_from_each_call(record, monkeypatch, in_python):
    tensors, rates = operands("dropout", dtype=BF16), (0.3, 0.34, 0.399)
    expected = [step("dropout", tensors, None, p, activation="gelu") for p in rates]
    if in_python:
        without_runtime(monkeypatch)
    driver = record()
    assert_same([step("dropout", tensors, None, p, activation="gelu") for p in rates], expected)
    assert len(plans._plans) == 1 and len(driver.launched) == 2 * len(rates)


@slow
def test_an_empty_grid_launches_nothing(record):
    driver = record()
    C.gpu_launch([0, 0], 0, (-1, -1), [], 0, 1, (0, 128, 0))(0, 0, 0)
    assert not driver.launched


@slow
def test_a_negative_key_an_unaligned_input_and_64_bit_offsets(record, monkeypatch):
    monkeypatch.setattr(launch, "NARROW_OFFSETS", 0)
    tensors, key = {"x": torch.randn(65).half()[1:].requires_grad_()}, torch.tensor([-(2**62) - 12345])
    expected = step("dropout", tensors, key)
    driver = record()
    assert_same(step("dropout", tensors, key), expected)
    assert len(driver.launched) == 2


@slow
def test_more_shared_memory_than_a_launch_has_by_default(record):
    tensors = operands("dropout_linear", dtype=BF16, width=64, outputs=128, rows=(16,))
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    expected = step("dropout_linear", tensors, None)
    driver = record()
    assert_same(step("dropout_linear", tensors, None), expected)
    assert driver.launched[0][2] > 48 * 1024


@pytest.mark.parametrize(("before", "gpu", "after"), [(None, 0, 1), (None, 1, None), (1, 1, 1), (2, 0, 2), (2, 1, 2)])
def test_any_thread_can_launch_and_keeps_its_device(record, before, gpu, after):
    """Autograd's threads start with no context, which CUDA's runtime takes for the first device's."""
    tensors = operands("dropout", dtype=BF16)
    expected, driver = step("dropout", tensors, None, activation="gelu"), record(gpu)

    def work():
        driver.context = before
        return step("dropout", tensors, None, activation="gelu"), driver.context

    with ThreadPoolExecutor(1) as thread:
        actual, context = thread.submit(work).result()
    assert_same(actual, expected)
    assert context == after and len(driver.launched) == 2


def test_a_refused_launch_raises_with_the_drivers_reason(record):
    tensors, driver = operands("dropout", dtype=BF16), record()
    step("dropout", tensors, None, activation="gelu")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=r"cuLaunchKernel failed.*context"):
        for function in driver.functions:
            patch.setattr(function, "device", 7)
        step("dropout", tensors, None, activation="gelu")
