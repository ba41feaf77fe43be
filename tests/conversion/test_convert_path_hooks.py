"""Converted blocks that skip, under hooks and checkpoints."""

import copy
from functools import partial

import pytest
import torch
from model_zoo import step
from skipping_blocks import assert_same, blocks, record_rows, vit_block
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from vision_zoo import FAMILIES, build, set_rate, with_fastdrop_decisions

import fastdrop

rows = pytest.fixture(record_rows, name="rows")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_hook_anywhere_in_a_block_sees_every_sample(name):
    case = build(name, batch=5)
    set_rate(case.model, 0.5)
    stock, seen = copy.deepcopy(case.model), []
    block, twin = blocks(fastdrop.convert(case.model))[-1], blocks(stock)[-1]
    with twin.register_forward_pre_hook(lambda _, *call: seen.append(call), with_kwargs=True), torch.no_grad():
        stock(**case.inputs)
        args, kwargs = seen.pop()
    for pair in zip(block.modules(), twin.modules(), strict=True):
        shapes = []
        for owner, module in zip((block, twin), pair, strict=True):
            with module.register_forward_pre_hook(
                lambda _, args: seen.extend(getattr(arg, "shape", arg) for arg in args[:1])
            ):
                owner(*args, **kwargs)
            shapes.append(seen[:])
            seen.clear()
        assert shapes[0] == shapes[1], pair[0]


def test_global_hook(rows):
    case, seen = build("timm_vit"), set()
    fastdrop.convert(case.model)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: seen.add(len(out))):
        case()
    assert seen == {7} and not rows


def test_hook_that_returns_a_tensor_to_broadcast():
    hook = lambda module, args, out: out.mean(1, keepdim=True)  # noqa: E731
    assert_same(build("timm_vit"), lambda model: model.blocks[1].mlp.register_forward_hook(hook))


def test_flop_counter_sees_the_share_that_is_left():
    block, x = blocks(build("timm_vit").model)[0], torch.randn(10, 17, 16, dtype=torch.float64, requires_grad=True)
    counts = []
    for model in (block, fastdrop.convert(copy.deepcopy(block))):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[1] * 10 == counts[0] * 6


@pytest.mark.parametrize("name", ["dinov2", "dinov3", "beit", "swin"])
def test_attention_maps_and_hidden_states_have_the_whole_batch(name):
    case = build(name)
    case.model.set_attn_implementation("eager")
    stock = with_fastdrop_decisions(case)
    fastdrop.convert(case.model)
    outputs = []
    for model in (case.model, stock.model):
        torch.manual_seed(0)
        out = model(**case.inputs, output_attentions=True, output_hidden_states=True)
        outputs.append((out.attentions, out.hidden_states))
    assert outputs[1][0] and outputs[1][1]
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("name", ["dinov2", "dinov3", "beit"])
def test_attention_goes_on_skipping_once_hidden_states_were_asked_for(name, rows):
    case = build(name)
    case.model.set_attn_implementation("sdpa")
    stock = with_fastdrop_decisions(case)
    fastdrop.convert(case.model)
    case()
    before, states = rows.copy(), []
    for model in (stock.model, case.model):
        rows.clear()
        torch.manual_seed(0)
        states.append(model(**case.inputs, output_hidden_states=True).hidden_states)
    assert rows == before
    torch.testing.assert_close(*states)


def test_it_compiles_whole_with_those_hooks(fresh_compiler):
    case = build("dinov2")
    case.model.set_attn_implementation("sdpa")
    fastdrop.convert(case.model)(**case.inputs, output_hidden_states=True)
    expected = step(case)
    blocks(case.model)[-1].compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(case), expected)


@pytest.mark.parametrize("name", ["timm_eva", "torchvision_swin", "dinov3"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(name, reentrant, device, rows):
    case = build(name, device=device)
    expected = step(with_fastdrop_decisions(case))
    fastdrop.convert(case.model)
    if name == "dinov3":
        case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        for block in blocks(case.model):
            block.forward = lambda x, forward=block.forward, **kwargs: checkpoint(
                partial(forward, **kwargs), x, use_reentrant=reentrant
            )
    torch.testing.assert_close(step(case), expected)
    assert min(rows) < 7


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_hooked_first", [False, True])
def test_a_hook_that_comes_or_goes_before_a_checkpoint_recomputes(reentrant, is_hooked_first):
    block, x, gradients = vit_block(proj_drop=0.2), torch.randn(8, 3, 8), []
    hook = partial(block.mlp.fc1.register_forward_hook, lambda *_: None)
    for run in (block, partial(checkpoint, block, use_reentrant=reentrant)):
        handle = hook() if is_hooked_first else None
        torch.manual_seed(1)
        out = run(leaf := x.clone().requires_grad_())
        handle = handle.remove() if handle else hook()
        out.sum().backward()
        gradients.append(leaf.grad)
        if handle:
            handle.remove()
    torch.testing.assert_close(*gradients)
