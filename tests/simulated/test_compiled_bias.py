"""The 16-bit values of the kernels that run beside torch's layer, as compiled. Their twins for a GPU are
gpu_kernels/test_bias_kernel.py and backends/test_methods.py."""

import pytest
from oracle import check, images, operands
from test_compiled_values import in_both_dtypes, names

from fastdrop.backends import rule

pytestmark = pytest.mark.torch_version


@in_both_dtypes((None, (), 24), ("relu", (0,), 8), ("gelu", (), 136))
def test_bias_by_columns(simulator, monkeypatch, case, dtype):
    activation, shared_dims, outputs = case
    monkeypatch.setattr(rule, "after", lambda *arguments: rule.Method.LIBRARY)
    tensors = operands("linear_dropout", dtype=dtype, outputs=outputs, rows=(70,), residual=False)
    check("linear_dropout", tensors, shared_dims=shared_dims, activation=activation)
    assert "bias_backward_kernel" in names(simulator)


@in_both_dtypes(("relu", ()), (None, (2, 3)))
def test_bias_by_planes(simulator, monkeypatch, case, dtype):
    monkeypatch.setattr(rule, "after", lambda *arguments: rule.Method.LIBRARY)
    check("conv_dropout", images("cpu", dtype, (3, 4, 7, 5), 3, (2, 2)), shared_dims=case[1], activation=case[0])
    assert "bias_backward_kernel" in names(simulator)
