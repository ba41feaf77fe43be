"""On sm_90 no product may run on while its left operand's registers are reused. kernels/tile.py says why one would."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import lora_oracle
import oracle
import pytest
import torch
from lora_oracle import BF16, F16, F32
from stand_ins import TESTS

import fastdrop
from fastdrop import functional

FIXED_PTXAS = [13, 3]

# (family, dtype, the third dimension, activation, which calls). Together they reach each tile in tuning.py.
CASES = {
    "narrow": [
        ("linear", "bfloat16", 16, None, "first"),
        ("linear", "float16", 64, "relu", "copy|both|last, grad"),
        ("lora", "bfloat16", 16, None, "up's backward bfloat16"),
    ],
    "mixed": [
        ("lora", "bfloat16", 16, None, "(forward|copy|backward) float32"),
        ("lora", "bfloat16", 64, None, "from fp32 bfloat16"),
        ("lora", "float16", 32, None, "up's backward float32"),
    ],
    "attention": [("attention", "bfloat16", 64, None, "padded")],
    "wide": [
        ("lora", "bfloat16", 128, None, "(forward|copy) bfloat16"),
        ("linear", "bfloat16", 1024, "relu", "last, grad_weight"),
        ("conv", "bfloat16", 64, None, "first"),
        ("conv", "float16", 1024, None, "first n|last n|last, grad_weight"),
    ],
}
EVERY_CASE = [
    (family, dtype, other, activation, "")
    for family, dtype, other, activation in itertools.product(
        ["linear", "conv", "lora"], ["bfloat16", "float16", "float32"], [16, 32, 64, 128], [None, "relu", "gelu"]
    )
    if family != "lora" or (dtype != "float32" and activation is None)
] + [("attention", dtype, width, None, "") for dtype in ("bfloat16", "float16") for width in (16, 32, 64, 128)]


def find_races(cases, *options):
    """From another process, because this one may have Triton interpreting."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS.parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, Path(__file__).with_name("find_races.py"), json.dumps(cases), *options]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.torch_version
class TestMachineCode:
    @pytest.mark.parametrize(
        "cases",
        [pytest.param(cases, id=name) for name, cases in CASES.items()]
        + [pytest.param([case], id="-".join(map(str, case[:4])), marks=pytest.mark.exhaustive) for case in EVERY_CASE],
    )
    def test_no_kernel_races(self, cases):
        kernels = find_races(cases)["kernels"]
        assert [kernel for kernel in kernels if kernel["left_running"] or kernel["hazards"]] == []

    def test_a_racy_kernel_is_found(self):
        found = find_races([("linear", "bfloat16", 16, None, "first n")], "--racy")
        assert {kernel["left_running"] for kernel in found["kernels"]} == {True}
        assert any(kernel["hazards"] for kernel in found["kernels"]) == (found["ptxas"] < FIXED_PTXAS)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("triton_target", "each_tile")
class TestOnGpu:
    """Enough rows to fill every multiprocessor several times, and enough columns for a long loop."""

    ROWS, WIDTH, REPEATS = 16384, 4096, 20

    def check(self, against_oracle, function, tensors):
        """With x's gradient and without it, because other kernels run."""
        function = partial(function, p=0.3, key=fastdrop.new_key(tensors["x"].device))
        for operands in (tensors, tensors | {"x": tensors["x"].detach()}):
            against_oracle(operands)
            first, grad = oracle.results(function, operands)
            for _ in range(self.REPEATS):
                torch.testing.assert_close(oracle.results(function, operands, grad)[0], first, rtol=0, atol=0)
                with torch.no_grad():  # which writes no copy of x
                    assert torch.equal(function(**operands), first["out"])

    @pytest.mark.parametrize(("dtype", "rank"), [(BF16, 16), (F16, 64)], ids=str)
    def test_narrow_linear(self, dtype, rank):
        tensors = oracle.operands("dropout_linear", "cuda", dtype, self.WIDTH, rank, (self.ROWS,))
        self.check(partial(oracle.check, "dropout_linear"), functional.dropout_linear, tensors)

    @pytest.mark.parametrize(
        ("dtype", "adapter", "rank"), [(BF16, BF16, 16), (BF16, BF16, 64), (BF16, F32, 16), (F16, F32, 64)], ids=str
    )
    def test_lora(self, dtype, adapter, rank):
        tensors = lora_oracle.operands("cuda", dtype, adapter, rank, "residual", (self.ROWS, self.WIDTH), 256)
        self.check(lora_oracle.check, lora_oracle.ours, tensors)
