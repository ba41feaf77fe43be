"""Saving, exporting and tracing a model, and tensors that no kernel serves."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from model_zoo import needs_torchscript
from torch import nn

import fastdrop
from fastdrop import functional

pytestmark = pytest.mark.torch_version


def network():
    return fastdrop.Sequential(
        fastdrop.DropoutConv2d(2, 4, 3, padding=1, p=0.2, channelwise=True),
        fastdrop.ConvDropout2d(4, 3, 2, p=0.2),
        fastdrop.Dropout2d(0.1),
        nn.Flatten(),
        fastdrop.DropoutLinear(27, 16, p=0.1),
        nn.GELU(),
        nn.Dropout(0.3),
        nn.Linear(16, 16),
        fastdrop.LinearDropout(16, 8, p=0.1),
        fastdrop.Dropout(0.1, shared_dims=(0,)),
        Tail(),
    )


class Tail(nn.Module):
    def forward(self, x):
        return functional.dropout_add_layer_norm(x.sin(), x, 8, training=self.training)


def batch(size=3):
    return torch.randn(size, 2, 4, 4)


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save])
def test_a_copy_trains_as_the_original(clone):
    model, x, outs = network(), batch(), []
    for each in (model, clone(model)):
        torch.manual_seed(1)
        outs.append(each(x))
    assert torch.equal(*outs) and not torch.equal(outs[0], model.eval()(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_export_holds_stock_ops(strict, training):
    model, x = network().train(training), batch(5)
    program = torch.export.export(model, (batch(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict)
    assert not any("fastdrop" in str(node.target) for node in program.graph.nodes)
    assert torch.equal(program.module()(x), model.eval()(x)) != training


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@needs_torchscript
@pytest.mark.torch_version
def test_jit_trace_holds_stock_ops():
    model, x = network().eval(), batch(5)
    traced = torch.jit.trace(model, batch())
    assert {node.kind().split("::")[0] for node in traced.inlined_graph.nodes()} <= {"aten", "prim"}
    assert "PythonOp" not in str(traced.inlined_graph) and torch.equal(traced(x), model(x))


def test_onnx_runs_on_a_new_input(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x, path = network().eval(), batch(5), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (batch(),), path, dynamic_shapes=[{0: "batch"}], input_names=["x"], verbose=False)
    (out,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("traced_in_training", [False, True])
def test_an_fx_traced_model_obeys_later_modes(traced_in_training):
    model, x = network()[:-1], batch()
    traced = torch.fx.symbolic_trace(model.train(traced_in_training))
    assert not torch.equal(traced.train()(x), traced(x))
    assert torch.equal(traced.eval()(x), model.eval()(x))


def test_fx_refuses_a_functional_call():
    with pytest.raises(TypeError, match="Proxy"):
        torch.fx.symbolic_trace(Tail())


def jagged():
    return torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)], layout=torch.jagged)


UNUSUAL = {
    "jagged": jagged,
    "nested": lambda: torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)]),
    "sparse": lambda: torch.randn(4, 8).to_sparse(),
    "complex": lambda: torch.randn(4, 8, dtype=torch.complex64),
    "negated view": lambda: torch.randn(4, 8, dtype=torch.complex64).conj().imag,
    "meta": lambda: torch.randn(4, 8, device="meta"),
    "subclass": lambda: torch.randn(4, 8).as_subclass(type("Marked", (torch.Tensor,), {})),
}


def outcome(function, x):
    torch.manual_seed(1)
    try:
        out = function(x)
    except RuntimeError as error:
        return type(error)
    return type(out), out.dtype, out.layout, out.shape if out.is_meta else [row.tolist() for row in out.unbind()]


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_tensors_behave_as_with_stock_layers(kind):
    x = UNUSUAL[kind]()
    weight = torch.randn(3, 8, dtype=x.dtype, device=x.device)
    assert outcome(fastdrop.Dropout(), x) == outcome(nn.Dropout(), x)
    assert outcome(lambda x: functional.dropout_linear(x, weight), x) == outcome(
        lambda x: F.linear(F.dropout(x), weight), x
    )
    if kind not in ("sparse", "negated view"):  # their product is a plain tensor, which gets fastdrop's mask
        ours, theirs = lambda x: functional.linear_dropout(x, weight), lambda x: F.dropout(F.linear(x, weight))
        assert outcome(ours, x) == outcome(theirs, x)
