"""Attention under autocast, checkpoints, hooks, transforms, the compiler and export."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_oracle import KEY, LAYOUTS, LONG, check, of_shapes, operands, ours, stock
from conftest import INDUCTOR
from oracle import results
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fastdrop.functional import scaled_dot_product_attention as attend


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(implementation, dtype):
    tensors = operands() | of_shapes({"attn_mask": (19, 27)})
    tensors["keys"] = tensors["keys"].detach().half().requires_grad_()
    found, grad = results(torch.autocast("cpu", dtype)(ours), tensors)
    expected = results(lambda **t: ours(**{name: t[name].to(dtype) for name in t}), tensors, grad)[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with torch.autocast("cpu", dtype):
        assert found["out"].dtype is F.scaled_dot_product_attention(*tensors.values(), 0.3).dtype
        assert ours(**operands(torch.float64)).dtype is torch.float64


def _selective(policy):
    return {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(lambda *_, **__: policy)}


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "selective_save": _selective(CheckpointPolicy.MUST_SAVE),
    "selective_recompute": _selective(CheckpointPolicy.PREFER_RECOMPUTE),
}


def _seeded_gradients(function, tensors):
    torch.manual_seed(3)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors.values()]
    out = function(*leaves)
    out.sin().sum().backward()
    return [out, *[leaf.grad for leaf in leaves]]


def _two_layers(query, keys, value):
    return attend(attend(query, keys, keys, None, 0.3), keys, value, None, 0.3)


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_checkpointing(runner, kind, dtype):
    tensors = operands(dtype, keys=LONG)
    found = _seeded_gradients(lambda *inputs: checkpoint(_two_layers, *inputs, **CHECKPOINTS[kind]), tensors)
    torch.testing.assert_close(found, _seeded_gradients(_two_layers, tensors), rtol=0, atol=0)


@pytest.mark.parametrize("change", [LAYOUTS["transposed"], torch.Tensor.double], ids=["strides", "dtype"])
def test_hooks_that_change_what_is_kept(runner, change):
    def hooked(function):
        def call(**tensors):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: change(t.detach()), lambda t: t):
                return function(**tensors)

        return call

    check(operands(keys=LONG) | of_shapes({"attn_mask": (19, LONG)}), wrap=hooked)


def _small():
    return operands(torch.float64, 3, 5, (4, 2), widths=(2, 3)) | of_shapes({"attn_mask": (4, 1, 5)}, torch.float64)


def _positional(function, **options):
    return lambda query, keys, value, attn_mask: function(
        query=query, keys=keys, value=value, attn_mask=attn_mask, enable_gqa=True, **options
    )


def test_double_backward(runner):
    def penalised(function):
        inputs = list(tensors.values())
        first = torch.autograd.grad(_positional(function)(*inputs).sin().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    tensors = _small()
    torch.testing.assert_close(penalised(ours), penalised(stock))


def _tangent(function, *inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*[forward_ad.make_dual(t, t.cos()) for t in inputs])).tangent


TRANSFORMS = {
    "grad": lambda f, *inputs: torch.func.grad(lambda *t: f(*t).sin().sum(), (0, 1, 2, 3))(*inputs),
    "jacrev": lambda f, *inputs: torch.func.jacrev(f, (0, 1, 2, 3))(*inputs),
    "forward_ad": _tangent,
    "batched_backward": lambda f, *inputs: torch.autograd.functional.jacobian(f, inputs, vectorize=True),
    "vmap": lambda f, *inputs: torch.func.vmap(f, (0, 0, 0, None))(*inputs),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    inputs = _small().values()
    torch.testing.assert_close(*(TRANSFORMS[transform](_positional(f), *inputs) for f in (ours, stock)))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_randomness(randomness):
    query = torch.randn(2, 19, 16).expand(2, -1, -1, -1)
    out = torch.func.vmap(lambda x: attend(x, x, x, None, 0.3), randomness=randomness)(query)
    assert torch.equal(*out) == (randomness == "same")


@pytest.mark.torch_version
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("folded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiles_once_for_all_sizes(fresh_compiler, backend, folded):
    counter = CompileCounterWithBackend(backend)

    def block(query, keys, value, attn_mask):
        query, attn_mask = query.transpose(1, 2), attn_mask[0, 0] if folded else attn_mask
        return attend(query, keys, value[0] if folded else value, attn_mask, 0.3, enable_gqa=True, key=KEY)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    for batch, queries, keys in ((3, 19, 27), (5, 40, LONG)):
        tensors = operands(torch.float32, queries, keys, (4, 2), batch)
        tensors |= of_shapes({"query": (batch, queries, 4, 16), "attn_mask": (batch, 1, queries, keys)})
        found, grad = results(compiled, tensors)
        expected = results(block, tensors, grad)[0]
        torch.testing.assert_close(found, expected)
        assert found["out"].stride() == expected["out"].stride()
    assert counter.frame_count == 1


@pytest.mark.torch_version
def test_compiled_self_attention_under_autocast_draws_eagers_masks(fresh_compiler):
    @torch.autocast("cpu")
    def block(x):
        return attend(x, x, x, None, 0.3, True) - attend(x, key=x, value=x, dropout_p=0.3, is_causal=True, scale=0.25)

    compiled, tensors = torch.compile(block, fullgraph=True, backend="aot_eager"), of_shapes({"x": (2, 2, 19, 16)})
    found = _seeded_gradients(compiled, tensors)
    torch.testing.assert_close(found, _seeded_gradients(block, tensors))
    assert found[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0.5, 1])
def test_compiled_backward_uses_forwards_mask(fresh_compiler, budget):
    query, value = torch.zeros(1, 2, 32, 8), torch.eye(32).repeat(1, 2, 1, 1).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out = torch.compile(lambda value: attend(query, query, value * 2, None, 0.5), fullgraph=True)(value)
        torch.testing.assert_close(torch.autograd.grad(out, value, value.detach())[0].mT, out)


@pytest.mark.slow
def test_transform_inside_compiled_code(fresh_compiler):
    inputs = _small().values()
    compiled = torch.compile(partial(TRANSFORMS["grad"], _positional(ours)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), TRANSFORMS["grad"](_positional(stock), *inputs))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_registered_ops_pass_opcheck(dtype):
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            if function.namespace == "fastdrop":
                calls.append((function, tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)))
            return function(*arguments, **named or {})

    with Spy():
        results(ours, operands(dtype) | of_shapes({"attn_mask": (19, 27)}))
    assert len(calls) == 2
    for function, arguments in calls:
        torch.library.opcheck(function, arguments)


def test_export_holds_only_stock_ops():
    class Model(torch.nn.Module):
        def forward(self, x):
            return attend(x, x, x, None, 0.3)

    graph = torch.export.export(Model(), (torch.randn(2, 2, 5, 8),)).graph
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    assert targets == [torch.ops.aten.scaled_dot_product_attention.default]
