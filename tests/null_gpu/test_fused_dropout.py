"""The code that Inductor writes for a GPU's dropout under `enable`, and what it costs."""

import re

import dropout_programs as programs
import model_zoo
import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fastdrop
from benchmarks import compiled
from tools.nullgpu import nullgpu

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler", "disabled_afterwards", "on_this_thread")]


def _code(program, dynamic=False):
    """Of forward and of backward."""
    x = torch.empty(6, 256, 328, device="cuda", requires_grad=True)
    function = torch.compile(program, fullgraph=True, dynamic=dynamic)
    return run_and_get_code(lambda: function(x).sum().backward())[1]


def _assert_masks_are_ours(forward, backward):
    assert "bits_kernel" in forward and not re.search(r"tl\.rand|rand4x|bernoulli", forward + backward)
    # Backward may draw a key only from forward's state of the generator.
    draws = re.findall(r"^ .*(?:draw_key\.default|randint\.low_out).*", re.sub(r"#.*", "", backward), re.MULTILINE)
    assert all("with_rng_state" in line for line in draws)


@pytest.mark.torch_version
def test_a_checkpoint_of_a_transposed_dropout():
    fastdrop.enable()
    _assert_masks_are_ours(*_code(programs.checkpointed))


@pytest.mark.parametrize(("budget", "dynamic"), [(0.0, False), (0.01, False), (1.0, True)])
def test_no_mask_is_left_to_inductor(budget, dynamic):
    fastdrop.enable()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        _assert_masks_are_ours(*_code(programs.all_kinds, dynamic))


def test_math_attention():
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            return checkpoint(F.scaled_dot_product_attention, x, x, x, dropout_p=0.5, use_reentrant=False)

    fastdrop.enable()
    _assert_masks_are_ours(*_code(attend))


def test_a_size_that_depends_on_data():
    is_wanted = torch.arange(6) < 4
    fastdrop.enable()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        _assert_masks_are_ours(*_code(lambda x: programs.selected(x, is_wanted)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_backends_run_our_kernel(backend):
    fastdrop.enable()
    x, function = torch.empty(6, 256, 328, device="cuda"), torch.compile(programs.in_place, backend=backend)
    function(x)
    assert not [name for name in nullgpu.launches(lambda: function(x)) if "dropout" in name]


exhaustive = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("nanoGPT", "UNet")]


@pytest.mark.parametrize("name", [pytest.param("SwiGLU", marks=pytest.mark.torch_version), *exhaustive])
def test_blocks_peak_near_no_dropout_and_launch_little_more_than_stock(name):
    fastdrop.enable()
    peak, launches = {}, {}
    for label in compiled.DROPOUTS:
        variant = compiled.variant(name, label, "cuda")
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            peak[label] = compiled.held_bytes(variant, "cuda")
            launches[label] = nullgpu.launches(variant.step)
    assert peak["enable"] <= 1.03 * peak[compiled.BASELINE]
    masks = sum(launch.startswith("bits_kernel") for launch in launches["enable"])
    stock = len(launches["stock"])
    assert 0 < masks <= 2 * compiled.LAYERS and len(launches["enable"]) <= max(stock + masks, 1.1 * stock)


@pytest.mark.parametrize(("name", "is_ruled"), [("encoder", False), ("llama_lora", False), ("bart", True)])
def test_a_compiled_class_leaves_fusing_to_inductor_unless_its_rule_supplies_the_dropout(name, is_ruled):
    case, ops = model_zoo.build(name, "cuda"), set()

    def record(graph, inputs):
        ops.update(str(node.target) for node in graph.graph.nodes if "fastdrop" in str(node.target))
        return graph

    fastdrop.convert(case.model)
    torch.compile(case, backend=record, fullgraph=True)()
    assert ops and (ops != {"fastdrop.dropout.default"}) == is_ruled
