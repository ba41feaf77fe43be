"""PyTorch's own sample inputs: the dropout OpInfos and the Linear and Conv ModuleInfos."""

import os
import subprocess
import sys

import pytest
import torch
from oracle import check
from torch import nn

import fastdrop


def check_dropout_samples(op_db):
    twins = {"dropout": "Dropout", "dropout2d": "Dropout2d", "dropout3d": "Dropout3d"}
    for info in op_db:
        if name := twins.get(info.name.removeprefix("nn.functional.")):
            for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True):
                x, p, training = sample.input, sample.kwargs.get("p", 0.5), sample.kwargs.get("training", True)
                out, stock = (getattr(where, name)(p).train(training)(x) for where in (fastdrop, nn))
                assert (out.shape, out.stride()) == (stock.shape, stock.stride())
                (grad,) = torch.autograd.grad(out.sum(), x)
                torch.testing.assert_close(out, grad * x)
                scale = (1 / (1 - p) if p < 1 else 0) if training else 1
                assert ((grad == 0) & training | torch.isclose(grad, torch.tensor(float(scale)))).all()
                check("dropout", {"x": x}, p)
                yield


def check_layer_samples(module_db):
    for info in module_db:
        if info.module_cls in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
            for sample in info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=True):
                made, given = sample.constructor_input, sample.forward_input
                stock, (x,) = info.module_cls(*made.args, **made.kwargs).double(), (*given.args, *given.kwargs.values())
                name = info.module_cls.__name__
                for twin in (f"Dropout{name}", f"{name[:-2]}Dropout{name[-2:]}" if "Conv" in name else "LinearDropout"):
                    layer = getattr(fastdrop, twin)(*made.args, **made.kwargs, p=0.5).double()
                    layer.load_state_dict(stock.state_dict())
                    assert torch.equal(layer.eval()(x), stock(x))
                    torch.manual_seed(0)
                    out = layer.train()(x)
                    torch.manual_seed(0)
                    first = twin.startswith("Dropout")
                    keep = fastdrop.keep_mask(x if first else stock(x), 0.5, fastdrop.new_key("cpu")) * 2
                    expected = stock(x * keep) if first else stock(x) * keep
                    pairs = (out, layer), (expected, stock)
                    torch.testing.assert_close(
                        *([y, *torch.autograd.grad(y.sin().sum(), [x, *m.parameters()])] for y, m in pairs)
                    )
                    yield


@pytest.mark.slow
def test_samples():
    """In a process of their own, because importing them freezes torch's global flags."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) >= 20


if __name__ == "__main__":
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    print(len(list(check_dropout_samples(op_db))), len(list(check_layer_samples(module_db))))
