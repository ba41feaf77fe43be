"""The 16-bit values of every Triton kernel as compiled. tests/stand_ins.py says how this folder runs."""

import copy_oracle
import lora_oracle
import pytest
import torch
from oracle import NORM, check, images, operands

from fastdrop.kernels import linear, lora
from tools import ptxsim

pytestmark = pytest.mark.torch_version
slow = pytest.mark.slow
# One parameter with the case, because each pair is compiled separately.
DTYPES = [torch.bfloat16, torch.float16]


def in_both_dtypes(*cases, quick=()):
    """Each case as bf16 and as fp16. Compiling is the cost, so `make test` has only the `quick` ones, as bf16."""
    return pytest.mark.parametrize(
        ("case", "dtype"),
        [
            pytest.param(case, dtype, marks=[] if case in quick and dtype is torch.bfloat16 else slow)
            for case in (*quick, *cases)
            for dtype in DTYPES
        ],
        ids=str,
    )


def names(simulator):
    return {launch.name for launch in simulator}


@in_both_dtypes(("silu", (1,), 16), ("relu", (0,), 13), quick=[("gelu", (), 24)])
def test_elementwise(simulator, case, dtype):
    activation, shared_dims, width = case
    check("dropout", operands("dropout", dtype=dtype, width=width), shared_dims=shared_dims, activation=activation)
    assert names(simulator) == {"elementwise_kernel"}


@in_both_dtypes(quick=[48])
def test_norm(simulator, case, dtype):
    check(NORM, operands(NORM, dtype=dtype, width=case, rows=(3, 11)))
    assert {"norm_kernel", "norm_backward_kernel"} <= names(simulator)


@in_both_dtypes(("linear_dropout", "relu"), quick=[("dropout_linear", None)])
def test_gemm(simulator, case, dtype):
    op, activation = case
    widths = (80, 16) if op == "dropout_linear" else (16, 80)
    check(op, operands(op, "cpu", dtype, *widths, rows=(70,)), activation=activation)
    assert "elementwise_kernel" not in names(simulator)


@slow
def test_the_copy_has_the_inputs_bits(simulator):
    copy_oracle.check_linear(linear, "cpu", torch.bfloat16, torch.bfloat16, (70, 336), 16, "relu")
    copy_oracle.check_lora(lora, "cpu", torch.bfloat16, torch.float32, (70, 144), 16)


@in_both_dtypes("dropout_conv", "conv_dropout")
def test_convolution(simulator, case, dtype):
    check(case, images("cpu", dtype, (2, 16, 5, 4), 16, (2, 2), channels_last=True), padding=(1, 0))
    assert names(simulator) >= {"conv_kernel", "conv_weight_kernel"}


@slow
class TestOnSm90:
    """Its matrix instructions are another path through the compiler. Each sum takes several turns of its loop."""

    @pytest.fixture(autouse=True)
    def _as_sm_90(self, simulator):
        with ptxsim.simulate(arch=90) as launches:
            yield
        assert any("wgmma" in launch.ptx for launch in launches) and not simulator

    @pytest.mark.parametrize(
        ("op", "dtype", "widths", "activation"),
        [("dropout_linear", torch.bfloat16, (272, 16), None), ("linear_dropout", torch.float16, (64, 144), "relu")],
        ids=str,
    )
    def test_gemm(self, op, dtype, widths, activation):
        check(op, operands(op, "cpu", dtype, *widths, rows=(200,)), activation=activation)

    def test_the_copy_with_each_tile(self, each_tile):
        copy_oracle.check_linear(linear, "cpu", torch.bfloat16, torch.bfloat16, (70, 400), 16)

    @pytest.mark.parametrize("adapter", [torch.bfloat16, torch.float32], ids=str)
    def test_lora(self, adapter):
        lora_oracle.check(lora_oracle.operands("cpu", torch.bfloat16, adapter, 16, "weight", (200, 144), 144))

    @pytest.mark.parametrize("op", ["dropout_conv", pytest.param("conv_dropout", marks=pytest.mark.exhaustive)])
    def test_convolution(self, op):
        check(op, images("cpu", torch.bfloat16, (2, 16, 9, 8), 16, (2, 2), channels_last=True), padding=(1, 0))
