"""Converted models with checkpointing, autocast, the compiler, torch.distributed and files."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from model_zoo import Case, P, build, needs_torchscript, step, with_fastdrop_masks
from oracle import assert_as_exact, error_of
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint

import fastdrop

RULED = ["sequential", "encoder", "decoder_pre_norm", "bert", "gpt2", "t5", "llama_lora", "timm_vit"]
RULED += ["distilbert", "bart", "resnet_block"]


def converted(name, *where):
    case = build(name, *where)
    fastdrop.convert(case.model)
    return case


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "llama_lora"])
def test_gradient_checkpointing(name, reentrant, device):
    case = converted(name, device, torch.float64)
    expected = step(case)
    case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    case.model.enable_input_require_grads()
    torch.testing.assert_close(step(case), expected)


def test_checkpoint_of_a_torch_layer(device):
    case = converted("encoder", device, torch.float64)
    expected, layer = step(case), case.model
    layer.forward = lambda **inputs: checkpoint(type(layer).forward, layer, use_reentrant=False, **inputs)
    torch.testing.assert_close(step(case), expected)


@pytest.mark.parametrize("name", RULED)
def test_autocast(name, device):
    cast = torch.autocast(device, torch.bfloat16)

    def flat(results):
        return torch.cat([tensor.flatten().double() for tensor in results.values()])

    case = build(name, device)
    for module in case.model.modules():  # torch's attention kernels draw other masks in other dtypes
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
        elif "Attention" in type(module).__name__:
            getattr(module, "attn_dropout", getattr(module, "dropout", nn.Dropout())).p = 0
    stock = with_fastdrop_masks(case)
    exact, expected = flat(step(stock)), step(stock, wrap=cast)
    fastdrop.convert(case.model)
    actual = step(case, wrap=cast)
    assert {key: value.dtype for key, value in actual.items()} == {key: value.dtype for key, value in expected.items()}
    assert_as_exact(flat(actual), exact, error_of(flat(expected), exact), name)


def compiled_step(case, backend):
    torch._dynamo.reset()
    return step(case, wrap=torch.compile(backend=backend, fullgraph=True))


MARKS = {"sequential": pytest.mark.torch_version, "encoder": pytest.mark.torch_version, "llama_lora": ()}


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in RULED])
def test_compiles_to_one_graph(name, device):
    case = converted(name, device)
    torch.testing.assert_close(compiled_step(case, "aot_eager"), step(case), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_inductor(device):
    case = converted("encoder", device)
    case.model.self_attn.dropout = 0.0
    with torch._inductor.config.patch(fallback_random=True):  # so that it draws eager's keys
        torch.testing.assert_close(compiled_step(case, "inductor"), step(case), rtol=1e-4, atol=1e-4)


def test_compiled_model_obeys_eval_and_p():
    torch._dynamo.reset()
    case = converted("sequential")
    compiled = case._replace(model=torch.compile(case.model, backend="aot_eager", fullgraph=True))
    first = step(compiled)["out"]
    case.model[2].p = 0.75
    second = step(compiled)["out"]
    assert not torch.equal(first, second)
    torch.testing.assert_close(second, step(case)["out"])
    case.model.eval()
    torch.testing.assert_close(compiled(), case())


class Head(nn.Sequential):
    pass


# Pairs of classes whose forwards fastdrop makes from one definition.
SIBLINGS = {
    "ruled": lambda n: (nn.TransformerEncoderLayer(n, 2, n, P), nn.TransformerDecoderLayer(n, 2, n, P)),
    "sequential": lambda n: (Head(nn.Dropout(P), nn.Linear(n, n)), nn.Sequential(nn.Dropout(P), nn.Linear(n, n))),
    "layers": lambda n: (fastdrop.DropoutLinear(n, n), fastdrop.LinearDropout(n, n)),
}


@pytest.mark.torch_version
@pytest.mark.parametrize("name", SIBLINGS)
def test_each_class_has_its_own_limit_of_compilations(name, fresh_compiler):
    graphs, widths = [], (2, 4)

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    with torch._dynamo.config.patch(recompile_limit=len(widths)):
        for width in widths:
            for block in map(fastdrop.convert, SIBLINGS[name](width)):
                block.compile(fullgraph=True, dynamic=False, backend=record)
                block(*[torch.randn(3, width)] * (2 if isinstance(block, nn.TransformerDecoderLayer) else 1))
    assert len(graphs) == 2 * len(widths)


@pytest.mark.torch_version
def test_export_in_eval_holds_stock_ops():
    case = converted("encoder")
    program = torch.export.export(case.model.eval(), (), case.inputs)
    assert "fastdrop" not in program.graph_module.code
    torch.testing.assert_close(program.module()(**case.inputs), case())


@pytest.mark.parametrize("name", ["sequential", "timm_mlp_norm"])
def test_fx_trace_obeys_a_later_eval(name):
    model, inputs, _ = converted(name)
    traced, (x,) = torch.fx.symbolic_trace(model), inputs.values()
    assert not torch.equal(traced(x), traced(x))
    assert torch.equal(traced.eval()(x), model.eval()(x))


@pytest.mark.parametrize("name", RULED)
def test_copies(name):
    case = converted(name)
    for model in (copy.deepcopy(case.model), pickle.loads(pickle.dumps(case.model))):
        assert [type(m) for m in model.modules()] == [type(m) for m in case.model.modules()]
        torch.testing.assert_close(step(case._replace(model=model)), step(case), rtol=0, atol=0)


LOAD = """
import sys, torch
saved = torch.load(sys.argv[1], weights_only=False)
for model, inputs, expected in saved:
    torch.manual_seed(1)
    out = model(**inputs)
    torch.testing.assert_close(getattr(out, "last_hidden_state", out), expected)
    assert any(type(m).__module__ == "fastdrop.conversion.classes" for m in model.modules())
torch.nn.TransformerDecoderLayer._ff_block = lambda self, x: x
print(type(torch.load(sys.argv[2], weights_only=False)).__module__)
"""


@pytest.mark.slow
def test_whole_model_loads_in_a_fresh_process(tmp_path):
    cases = [converted(name) for name in ("sequential", "encoder", "bert_lora", "torchvision_vit", "timm_vit")]
    torch.save([(case.model, case.inputs, step(case)["out"]) for case in cases], tmp_path / "models.pt")
    torch.save(converted("decoder").model, tmp_path / "outdated.pt")
    assert python(LOAD, tmp_path / "models.pt", tmp_path / "outdated.pt").strip() == "torch.nn.modules.transformer"


SCRIPT_CLASS = """
import sys, cloudpickle, fastdrop
from torch import nn
class Head(nn.Sequential): pass
with open(sys.argv[1], "wb") as file:
    cloudpickle.dump(fastdrop.convert(Head(nn.Dropout(), nn.Linear(2, 2))), file)
"""


@pytest.mark.slow
def test_cloudpickle_carries_a_class_from_a_script(tmp_path):
    pytest.importorskip("cloudpickle")
    python(SCRIPT_CLASS, tmp_path / "head")
    model = pickle.loads((tmp_path / "head").read_bytes())
    assert type(model).__module__ == "fastdrop.conversion.classes"
    assert type(fastdrop.revert(model)).__bases__ == (nn.Sequential,)


FROM_PRETRAINED = """
import sys
sys.modules["fastdrop"] = None
import peft, torch, transformers
folder = sys.argv[1]
inputs, expected = torch.load(f"{folder}/expected.pt")
model = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(f"{folder}/base"), f"{folder}/adapter")
torch.testing.assert_close(model.eval()(**inputs).last_hidden_state, expected)
"""


@pytest.mark.slow
def test_save_pretrained_loads_without_fastdrop(tmp_path):
    peft, case = pytest.importorskip("peft"), converted("bert")
    case.model.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=4, lora_dropout=P, target_modules=["dense"], init_lora_weights=False)
    case = case._replace(model=fastdrop.convert(peft.get_peft_model(case.model, config)).eval())
    case.model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    torch.save((case.inputs, case().detach()), tmp_path / "expected.pt")
    python(FROM_PRETRAINED, tmp_path)
    assert not any("fastdrop" in path.read_text() for path in tmp_path.glob("*/*.json"))


@pytest.mark.slow
def test_no_library_is_imported():
    code = """
import sys, torch
loaded = set(sys.modules)
import fastdrop
fastdrop.explain(fastdrop.convert(torch.nn.TransformerEncoderLayer(4, 2, 4)))
print({"transformers", "peft", "timm", "torchvision", "accelerate", "triton"} & (set(sys.modules) - loaded))
"""
    assert python(code).strip() == "set()"


def _stack():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(8, 2, 12, P, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers, nn.Dropout(P), nn.Linear(8, 4)).double()


def _train_as_rank(rank, store):
    from torch.distributed._composable import replicate as ddp_replicate
    from torch.distributed._composable.replicate_with_fsdp import replicate as fsdp_replicate
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(rank)
    inputs = {"input": torch.randn(3, 5, 8, dtype=torch.float64)}
    expected = step(with_fastdrop_masks(Case(_stack(), inputs)), seed=rank)
    for name, grad in expected.items():
        if name != "out":
            dist.all_reduce(grad.div_(2))

    def check(model):
        results = step(Case(model, inputs), seed=rank)
        whole = {key.removeprefix("module."): getattr(t, "full_tensor", t.clone)() for key, t in results.items()}
        torch.testing.assert_close(whole, expected)

    def shard(model):
        for module in (model[0].linear2, model[0], model[1], model):
            fully_shard(module, mesh=mesh)
        return model

    check(nn.parallel.DistributedDataParallel(fastdrop.convert(_stack())))
    check(fastdrop.convert(nn.parallel.DistributedDataParallel(_stack())))
    for model in (shard(fastdrop.convert(_stack())), fastdrop.convert(shard(_stack()))):
        check(model)
        sites = {site.name: site.detail for site in fastdrop.explain(model).sites}
        assert (sites["0.dropout"], sites["1.dropout"]) == (
            "with Linear, relu; FSDPLinear is parametrized or sharded",
            "with relu, Linear",
        )
        assert type(model[0]).forward is not nn.TransformerEncoderLayer.forward
        fastdrop.revert(model)
        assert type(model[0]).__bases__ == (FSDPModule, nn.TransformerEncoderLayer)
        assert type(model).__bases__ == (FSDPModule, nn.Sequential) and type(model[2]) is nn.Dropout
        check(fastdrop.convert(model))
    for replicate in (
        ddp_replicate,
        partial(fsdp_replicate, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("r",))),
    ):
        model = replicate(fastdrop.convert(_stack()))
        check(model)
        assert type(fastdrop.revert(model)).__bases__[1:] == (nn.Sequential,)
        assert type(fastdrop.convert(model)).__name__ in ("DDPSequential", "ReplicateSequential")
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(_train_as_rank, (tmp_path / "store",), nprocs=2)


def _per_sample_model():
    convs = nn.Dropout2d(P), nn.Conv2d(2, 3, 1), nn.ReLU(), nn.Dropout(P), nn.Flatten()
    model = nn.Sequential(*convs, nn.GELU(), nn.Dropout(P), nn.Linear(12, 5), nn.Linear(5, 2), nn.Dropout(P))
    model[-2].weight.requires_grad_(False)  # only its bias is expanded
    return Case(model, {"input": torch.randn(4, 2, 2, 2)}).to("cpu", torch.float64)


def _assert_same_per_sample_gradients(wrap):
    def gradients(case):
        torch.manual_seed(1)
        wrap(case.model)(case.inputs["input"]).square().sum().backward()
        return [parameter.grad_sample for parameter in case.model.parameters() if parameter.requires_grad]

    case = _per_sample_model()
    expected = gradients(with_fastdrop_masks(case))
    fastdrop.convert(case.model)
    torch.testing.assert_close(gradients(case), expected)


@pytest.mark.torch_version
def test_call_for_per_sample_grads():
    _assert_same_per_sample_gradients(call_for_per_sample_grads)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew"])
def test_opacus(mode):
    opacus = pytest.importorskip("opacus")
    assert opacus.validators.ModuleValidator.is_valid(fastdrop.convert(_per_sample_model().model))
    _assert_same_per_sample_gradients(partial(opacus.grad_sample.wrap_model, grad_sample_mode=mode))


@pytest.mark.torch_version
def test_strict_export_names_the_parameters_as_stock_does():
    def inputs(model):
        program = torch.export.export(model, (torch.randn(2, 4),), strict=True)
        return [(spec.arg.name, spec.target) for spec in program.graph_signature.input_specs]

    model = nn.Sequential(nn.Dropout(P), nn.Linear(4, 4))
    assert inputs(model) == inputs(fastdrop.convert(model))


@pytest.mark.torch_version
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=needs_torchscript)])
def test_children_that_are_scripted_traced_or_compiled(scripted):
    x, first, head = torch.randn(2, 4), nn.Linear(4, 4), nn.Sequential(nn.Dropout(1.0), nn.Linear(4, 4))
    foreign = torch.jit.script(first) if scripted else first, torch.fx.symbolic_trace(copy.deepcopy(head))
    model = nn.Sequential(*foreign, nn.Dropout(P), torch.compile(head, backend="eager"))
    assert [site.status for site in fastdrop.explain(fastdrop.convert(model)).sites] == ["alone", "alone", "fused"]
    assert torch.equal(model(x), head[1].bias.expand(2, 4))
    assert torch.equal(fastdrop.revert(model)(x), head[1].bias.expand(2, 4))
