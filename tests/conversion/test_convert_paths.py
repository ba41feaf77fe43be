"""Converted blocks that skip, against the stock blocks with the same decisions."""

import copy
import inspect
import pickle
import sys
from functools import partial

import pytest
import torch
from conftest import GPU
from drop_path_oracle import P
from model_zoo import Case, step
from skipping_blocks import assert_same, blocks, record_rows, vit_block
from torch import nn
from vision_zoo import FAMILIES, build, paths, set_rate, with_fastdrop_decisions

import fastdrop
from fastdrop.backends import rule

rows = pytest.fixture(record_rows, name="rows")


def uses(model):
    return [(site.status, site.detail) for site in fastdrop.explain(model).sites if site.p]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(name, device, rows):
    case = build(name, device=device)
    assert_same(case)
    assert {status for status, _ in uses(case.model)} == {"skips"}
    assert len(rows) == len(uses(case.model)) and min(rows) < 7


CHANGES = {
    "one sample": (1, lambda model: None),
    "two samples": (2, partial(set_rate, p=0.5)),
    "three samples": (3, partial(set_rate, p=0.7)),
    "all dropped": (3, partial(set_rate, p=1.0)),
    "not scaled": (
        4,
        lambda model: [
            setattr(path, "scale_by_keep", False) for path in paths(model) if hasattr(path, "scale_by_keep")
        ],
    ),
    "channels last": (4, lambda model: model.to(memory_format=torch.channels_last)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_batches_rates_and_layouts(name, monkeypatch):
    """One pair of models goes through all, so each rate is also changed during training."""
    monkeypatch.setattr(rule, "FORK_FROM", {"cpu": 0})
    case = build(name)
    stock = with_fastdrop_decisions(case)
    fastdrop.convert(case.model)
    for label, (batch, change) in CHANGES.items():
        inputs = {argument: images[:batch] for argument, images in case.inputs.items()}
        for model in (case.model, stock.model):
            set_rate(model, P)
            change(model)
        found, expected = (step(each._replace(inputs=inputs)) for each in (case, stock))
        torch.testing.assert_close(found, expected, msg=lambda text, label=label: f"{label}: {text}")


@pytest.mark.parametrize("name", ["timm_vit", "timm_convnext", "torchvision_convnext", "dinov2", "swin"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_autocast(name, weights, device):
    """Each block has stock's dtype and strides, and the gradients are as near to float64's."""
    case = build(name, device=device, dtype=weights)
    stock, exact, found = with_fastdrop_decisions(case), with_fastdrop_decisions(case).to(device, torch.float64), []
    fastdrop.convert(case.model)
    errors, wanted = [], step(exact)
    for each in (case, stock):
        for block in blocks(each.model):
            block.register_forward_hook(lambda *call: found.append(call[2][0] if type(call[2]) is tuple else call[2]))
        results = step(each, wrap=torch.autocast(device, torch.bfloat16))
        errors.append(sum((results[key] - wanted[key]).square().sum() for key in wanted).sqrt())
    layouts = [(out.dtype, out.stride()) for out in found]
    assert layouts[: len(found) // 2] == layouts[len(found) // 2 :] and errors[0] <= 2 * errors[1]


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("timm_eva", "eager"),
        pytest.param("dinov2", "aot_eager", marks=pytest.mark.slow),
        *[pytest.param(name, "aot_eager", marks=pytest.mark.exhaustive) for name in FAMILIES if name != "dinov2"],
    ],
)
def test_compiled_with_a_dynamic_batch(name, backend, fresh_compiler):
    assert_compiles(build(name, batch=13), backend)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=GPU)])
def test_under_inductor(where, fresh_compiler):
    block = blocks(build("torchvision_convnext").model)[-1]
    x = torch.randn(13, 12, 3, 3).to(memory_format=torch.channels_last)
    with torch._inductor.config.patch(fallback_random=True):
        assert_compiles(Case(block, {"input": x}).to(where, torch.float64), "inductor")


def assert_compiles(case, backend):
    stock = with_fastdrop_decisions(case)
    compiled = torch.compile(fastdrop.convert(case.model), backend=backend, fullgraph=True)
    for batch, stance in ((13, "default"), (10, "fail_on_recompile")):
        inputs = {argument: images[:batch].clone() for argument, images in case.inputs.items()}
        torch._dynamo.mark_dynamic(*inputs.values(), 0)
        with torch.compiler.set_stance(stance):
            found = step(
                case._replace(inputs=inputs), wrap=lambda _, inputs=inputs: lambda: case.pick(compiled(**inputs))
            )
        torch.testing.assert_close(found, step(stock._replace(inputs=inputs)))


@pytest.mark.parametrize("shape", [(4, 1, 17, 17), (4, 2, 1, 17), (1, 2, 17, 17), (17, 17)])
@pytest.mark.parametrize("name", ["timm_vit", "dinov2"])
def test_masks(name, shape, device, rows):
    block = blocks(build(name).model)[-1]
    set_rate(block, 0.5)
    x, mask = ("x", "attn_mask") if name == "timm_vit" else ("hidden_states", "attention_mask")
    if mask not in inspect.signature(block.forward).parameters:
        pytest.skip("this version takes no mask")
    assert_same(Case(block, {x: torch.randn(4, 17, 16), mask: torch.randn(shape)}).to(device, torch.float64))
    assert rows == [4 if name == "dinov2" and len(shape) == 2 else 2, 2]


def test_shared_bias_with_as_many_heads_as_samples(rows):
    case = build("timm_beit", batch=2)
    assert_same(case, partial(set_rate, p=0.5))
    assert rows == [1, 1]


@pytest.mark.parametrize("options", [{}, {"rope_type": "mixed"}])
@pytest.mark.parametrize("batch", [2, 16])
@pytest.mark.parametrize("patch_drop_rate", [0.0, 0.3])
def test_rotary_embeddings(options, batch, patch_drop_rate, rows):
    """A shared one has 16 positions or 2 heads first. After patch dropout each sample has its own."""
    model = FAMILIES["timm_eva"](patch_drop_rate=patch_drop_rate, **options)[0]
    case = Case(model, {"x": torch.randn(batch, 3, 16, 16)}).to("cpu", torch.float64)
    assert_same(case, partial(set_rate, p=0.5))
    assert rows == [batch // 2] * 2


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


OBSTACLES = {
    "BatchNorm1d is not known to treat samples apart": lambda mlp: setattr(mlp, "norm", nn.BatchNorm1d(17).double()),
    "Centre is not known to treat samples apart": lambda mlp: setattr(mlp, "act", Centre()),
    "Softmax has dim=0": lambda mlp: setattr(mlp, "act", nn.Softmax(0)),
    "Linear has a hook": lambda mlp: mlp.fc1.register_forward_hook(lambda module, args, out: out - out.mean(0)),
    "Linear has a forward of its own": lambda mlp: setattr(mlp.fc2, "forward", lambda x: x.flip(0)[..., :16]),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_all_samples_run_and_explain_says_why(reason, rows):
    case = build("timm_vit")
    assert_same(case, lambda model: OBSTACLES[reason](model.blocks[1].mlp))
    assert rows == [5, 7]
    assert uses(case.model)[1] == ("fused", f"with LayerScale, add; all samples run, as {reason}")


def test_patched_class(rows, monkeypatch):
    case = build("timm_vit")
    attention, forward = type(case.model.blocks[1].attn), type(case.model.blocks[1].attn).forward
    assert_same(case, lambda _: monkeypatch.setattr(attention, "forward", lambda *a, **k: forward(*a, **k).flip(0)))
    assert rows == [7, 5] and uses(case.model)[0][1].endswith("Attention has a patched forward")


@pytest.mark.parametrize("converted_first", [True, False])
@pytest.mark.filterwarnings("ignore:fastdrop.convert leaves")
def test_patched_method_of_the_block(converted_first, rows, monkeypatch):
    case = build("timm_swin")
    cls = type(blocks(case.model)[0])
    if converted_first:
        fastdrop.convert(case.model)
    monkeypatch.setattr(cls, "_attn", lambda self, x: x - x.mean(0))
    (case if converted_first else case._replace(model=fastdrop.convert(case.model)))()
    assert not rows and "its _attn" in fastdrop.explain(case.model)


def test_lora_adapters_skip(rows):
    peft, case = pytest.importorskip("peft"), build("timm_vit")
    config = peft.LoraConfig(r=2, target_modules=["qkv", "fc1"], init_lora_weights=False)
    assert_same(case._replace(model=peft.get_peft_model(case.model, config)))
    assert rows == [5, 5]


@pytest.mark.parametrize("name", ["timm_vit", "torchvision_convnext", "dinov2"])
def test_copies_skip_and_eval_and_revert_are_stock(name, rows):
    case = build(name)
    stock, expected = case.copy(), step(with_fastdrop_decisions(case))
    fastdrop.convert(case.model)
    for twin in (copy.deepcopy(case.model), pickle.loads(pickle.dumps(case.model))):
        rows.clear()
        torch.testing.assert_close(step(case._replace(model=twin)), expected)
        assert min(rows) < 7
    assert torch.equal(case._replace(model=case.model.eval())(), stock._replace(model=stock.model.eval())())
    fastdrop.revert(case.model).train(), stock.model.train()
    assert [type(m) for m in case.model.modules()] == [type(m) for m in stock.model.modules()]
    torch.testing.assert_close(step(case), step(stock), rtol=0, atol=0)


def test_dropout_inside_a_branch_still_drops(rows):
    model = fastdrop.convert(FAMILIES["timm_vit"](proj_drop_rate=1.0)[0])
    x = torch.randn(7, 17, 16)
    assert torch.equal(model.blocks[1](x), x) and rows == [5, 5]


def _alone(library):
    if library == "transformers":
        return pytest.importorskip("transformers.models.segformer.modeling_segformer").SegformerDropPath(0.25)
    if library.startswith("timm"):
        return pytest.importorskip("timm.layers").DropPath(0.25, scale_by_keep=library == "timm")
    return pytest.importorskip("torchvision.ops").StochasticDepth(0.25, library.split()[1])


@pytest.mark.parametrize("library", ["timm", "timm unscaled", "torchvision row", "torchvision batch", "transformers"])
def test_other_drop_paths_run_our_kernel(library, device):
    path, x = fastdrop.convert(_alone(library)), torch.randn(400, 3, 2, device=device, requires_grad=True)
    assert uses(path) == [("alone", f"in place of {type(path).__name__}")]
    outs = [path(x) for _ in range(400 if "batch" in library else 1)]
    assert "fastdrop" in outs[0].grad_fn.name().lower() or type(outs[0].grad_fn).__name__ == "_FunctionBackward"
    ratios = torch.stack(outs).flatten(0, 0 if "batch" in library else 1).detach() / x.detach()
    factors = ratios.flatten(1)[:, :1]
    torch.testing.assert_close(ratios.flatten(1), factors.expand(-1, ratios[0].numel()))
    assert abs((factors == 0).float().mean() - 0.25) < 0.11
    assert factors.max().item() == pytest.approx(1 if "unscaled" in library else 4 / 3)


def _small_models_of_timm():
    """The first of the smallest-sounding models in each family whose code has a drop path."""
    timm = pytest.importorskip("timm")
    sizes = "test", "atto", "femto", "pico", "nano", "xx", "tiny", "xs", "mini", "_t", "small", "_s", "b0", "base", ""
    for family in timm.list_modules():
        if "DropPath" in inspect.getsource(sys.modules[f"timm.models.{family}"]):
            names = timm.list_models(module=family)
            yield next(name for size in sizes for name in names if size in name.removeprefix(family))


@pytest.mark.slow
def test_each_family_of_timm(subtests):
    """On the meta device, where a whole model takes no memory and little time. It shows shapes and no values."""
    for name in _small_models_of_timm():
        with subtests.test(name), torch.device("meta"):
            model = sys.modules["timm"].create_model(name, drop_path_rate=0.5).train()
            x = torch.empty(2, *model.pretrained_cfg["input_size"])
            sites = fastdrop.explain(fastdrop.convert(model)).sites
            dropping = {label for label, module in model.named_modules() if getattr(module, "drop_prob", 0)}
            unused = dropping & {site.name for site in sites if site.status == "unused"}
            assert {site.name for site in sites if site.status in ("skips", "fused", "alone")} >= dropping - unused
            for label in unused:
                model.get_submodule(label).register_forward_pre_hook(lambda *_: pytest.fail("an unused one ran"))
            assert len(model(x)) == 2


@pytest.mark.parametrize("place", ["norm_layer", "act_layer"])
def test_a_plain_function_in_a_branch_sees_every_sample(place):
    seen = []
    block = vit_block(**{place: lambda *_, **__: lambda x: seen.append(len(x)) or x - x.mean(0)})
    block(torch.randn(8, 3, 8))
    assert set(seen) == {8} and "is not known to treat samples apart" in fastdrop.explain(block)
