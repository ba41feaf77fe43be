"""Converted models under Accelerate's hooks, device maps and mixed precision."""

import copy

import pytest
import torch
from model_zoo import build, record_calls, statuses, step, with_fastdrop_masks
from torch import nn

import fastdrop

calls = pytest.fixture(record_calls, name="calls")


@pytest.mark.parametrize("convert_first", [True, False])
def test_accelerate_hooks(convert_first, calls):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return output * 2

    case = build("encoder", dtype=torch.float64)
    stock = with_fastdrop_masks(case)
    if convert_first:
        fastdrop.convert(case.model)
    for module in (case.model, case.model.norm2, stock.model, stock.model.norm2):
        hooks.add_hook_to_module(module, Doubling())
    fastdrop.convert(case.model)
    torch.testing.assert_close(step(case), step(stock))
    assert calls == ["dropout_add_layer_norm", "dropout_linear", "dropout"]
    fastdrop.revert(case.model)
    case()
    assert len(calls) == 3


def test_accelerate_finds_converted_classes_by_name():
    accelerate = pytest.importorskip("accelerate")
    model = fastdrop.convert(nn.Sequential(*[nn.TransformerEncoderLayer(8, 2, 8) for _ in range(4)]))
    room = {"cpu": sum(p.nbytes for p in model[0].parameters()) * 5 // 2}
    placed = accelerate.infer_auto_device_map(model, room, no_split_module_classes=["TransformerEncoderLayer"])
    assert placed == {"0": "cpu", "1": "disk", "2": "disk", "3": "disk"}


@pytest.mark.torch_version
@pytest.mark.parametrize("convert_first", [True, False])
@pytest.mark.parametrize(("name", "expected"), [("sequential", 2), ("encoder", 3)])
def test_accelerate_mixed_precision(name, expected, convert_first, calls):
    accelerate = pytest.importorskip("accelerate")
    case = build(name)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        model = accelerator.prepare(fastdrop.convert(case.model) if convert_first else case.model)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    fastdrop.convert(model)
    assert case().dtype == torch.float32 and len(calls) == expected and "dropout_linear" in calls
    assert "fused" in statuses(model).values() and "not converted" not in fastdrop.explain(model)
    fastdrop.revert(copy.deepcopy(model))(**case.inputs)
    case()
    assert len(calls) == 2 * expected
    fastdrop.revert(model)(**case.inputs)
    assert len(calls) == 2 * expected
