"""What a step of each op asks of a GPU, at the sizes of real models and by the backend that users get."""

import functools
import itertools
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import without_runtime
from oracle import call, stock
from workloads import CASES, LAYOUTS, inputs

import fastdrop
from benchmarks.host import peak_bytes
from fastdrop.backends import native
from fastdrop.backends.rule import converts
from fastdrop.runtime.drop import DTYPES
from fastdrop.runtime.extension import C
from tools.nullgpu import nullgpu

pytestmark = [
    pytest.mark.usefixtures("on_this_thread"),
    pytest.mark.torch_version,
    pytest.mark.skipif(not native.has_cuda(), reason="needs the CUDA build"),
]
slow = pytest.mark.slow


# Where fastdrop still takes more launches or memory than stock. The test fails once an entry is out of date.
COPIES = {("sliced", "launches")}  # the kernels read dense tensors, where torch's dropout follows any strides
COPIES_TWICE = {*COPIES, ("permuted", "launches")}  # the gradient too, into x's order
BEHIND = {
    "dropout": COPIES,
    "narrow": COPIES_TWICE,
    "lora": COPIES_TWICE,
    "upward, fused": COPIES_TWICE,
    "wide": {("sliced", "memory")} if torch.__version__ < "2.16" else set(),
    "dropout_conv": COPIES,
    "conv_dropout": {("sliced", "memory")},  # by a copy of the bias
}
cases = pytest.mark.parametrize("name", CASES)


def launches(step):
    return nullgpu.launches(step)


def warm_step(forward, tensors):
    grad = torch.empty_like(forward(tensors))

    def step():
        return torch.autograd.grad(forward(tensors), list(tensors.values()), grad)

    step()
    return step


def ours(case, tensors):
    return warm_step(lambda tensors: call(case.op, tensors, p=0.1, **case.options), tensors)


def theirs(case, tensors):
    options = dict(case.options)
    drop = F.dropout2d if options.pop("shared_dims", None) else F.dropout
    return warm_step(lambda tensors: stock(case.op, lambda x: drop(x, 0.1), **tensors, **options), tensors)


@cases
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *(pytest.param(d, marks=slow) for d in (torch.half, torch.float))], ids=str
)
def test_exact_launches_no_wait_and_no_more_than_stock(arch, monkeypatch, name, dtype):
    case, behind = CASES[name], {}
    if arch < 80 and dtype is torch.bfloat16 and "conv" in name:
        pytest.skip("cuDNN has no bf16 here, so torch launches for each image")
    is_fused = arch >= 80 and case.fused and ("bias" in case.shapes or dtype.itemsize == 2)
    tensors = {layout: inputs(case, dtype, layout) for layout in LAYOUTS}
    steps = {layout: (ours(case, t), theirs(case, t)) for layout, t in tensors.items()}
    logs = {layout: launches(pair[0]) for layout, pair in steps.items()}
    assert tuple(map(len, logs.values())) == (case.fused if is_fused else case.launches), logs
    for layout, pair in steps.items():
        assert "sync" not in logs[layout]
        excess = {
            "launches": len(logs[layout]) - len(launches(pair[1])),
            "memory": peak_bytes(pair[0]) - peak_bytes(pair[1]),
        }
        behind |= {(layout, what): amount for what, amount in excess.items() if amount > 0}
    assert behind.keys() == BEHIND.get(f"{name}, fused" if is_fused else None, BEHIND.get(name, set())), behind

    without_runtime(monkeypatch)
    (draw,) = launches(lambda: fastdrop.new_key("cuda"))  # only the C++ runtime works a key out on the host
    for layout, t in tensors.items():
        in_python = launches(ours(case, t))
        in_python.remove(draw)
        assert in_python == logs[layout]


@cases
def test_backward_runs_no_python(name):
    case, frames = CASES[name], []
    tensors = inputs(case, torch.bfloat16)
    ours(case, tensors)
    out = call(case.op, tensors, p=0.1, **case.options)
    grad, wanted = torch.empty_like(out), tuple(tensors.values())
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    try:
        torch.autograd.Variable._execution_engine.run_backward((out,), (grad,), False, False, wanted, False, False)
    finally:
        sys.setprofile(None)
    assert frames == []


@pytest.mark.parametrize("in_python", [False, True])
def test_a_call_takes_from_the_generator_what_new_key_does(monkeypatch, in_python):
    if in_python:
        without_runtime(monkeypatch)
    generator, x = torch.cuda.default_generators[torch.cuda.current_device()], torch.empty(64, device="cuda")
    fastdrop.new_key("cuda")
    taken = generator.get_offset()
    fastdrop.functional.dropout(x)
    assert generator.get_offset() == 2 * taken > 0


def test_the_host_asks_for_the_kernels_that_the_fatbin_has():
    module, asked = C.cuda_module(0), set()
    for source, target, size, has_grad in itertools.product(range(4), range(4), (16, 17), (False, True)):
        given = [True, False, False, has_grad, not has_grad, has_grad]
        job = C.Job(given, size, (source, target, 0), (0, 1), [(1, size)], (), True)
        if converts(DTYPES[source], DTYPES[target]):
            asked |= set(launches(functools.partial(C.cuda_elementwise(job, module), *[0] * 9)))
    built = re.findall(rb"\.text\.(_Z\w*fastdrop_elementwise\w+)\0", Path(C.__file__).read_bytes())
    assert asked == {name.decode() for name in built} and len(asked) == 24
