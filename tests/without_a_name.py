"""`python without_a_name.py FOLDER NAME...` uses fastdrop once for each private name, as if torch lacked it.

Torch is imported once. Each forked child renames one name throughout fastdrop's `private` package, so that every use of
it fails there while torch itself still works, and writes what it saw to FOLDER/NAME.json.
"""

import ast
import gc
import json
import os
import sys
import traceback
import warnings
from importlib.machinery import SourceFileLoader
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.lowering
import torch.nn.functional as F
from torch import nn
from torch._inductor.virtualized import V
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

P = 0.25


def hide(path):
    name, get_code = path.rpartition(".")[2], SourceFileLoader.get_code

    def renamed(loader, module):
        if not module.startswith("fastdrop.runtime.private."):
            return get_code(loader, module)
        tree = ast.parse(loader.get_source(module))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr == name:
                node.attr += "_gone"
            elif isinstance(node, ast.Constant) and str(node.value).rpartition(".")[2] == name:
                node.value += "_gone"
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                for alias in (alias for alias in node.names if alias.name == name):
                    alias.name, alias.asname = f"{name}_gone", alias.asname or name
        return compile(tree, loader.path, "exec")

    SourceFileLoader.get_code = renamed


def check_step(run, undropped, x, parameters=()):
    """`run` ends in a dropout, so its output shows the mask. Says whether a kernel of fastdrop's made it."""
    inputs = x.requires_grad_(), *parameters
    out = run(x)
    expected, grad = undropped(x) * (out != 0) / (1 - P), torch.randn_like(out)
    is_ours = out.grad_fn.name().startswith(("Fastdrop", "_Function"))
    assert 0.1 < (out == 0).float().mean() < 0.4
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, inputs, grad))
    return is_ours


def check_slope(run, x):
    """For a function whose masks do not show."""

    def seeded(x):
        torch.manual_seed(0)
        return run(x)

    assert torch.autograd.gradcheck(seeded, x.double().requires_grad_(), fast_mode=True)


def stock_models():
    block = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(P))
    return block, nn.TransformerEncoderLayer(8, 2, 16, P, "gelu", dtype=torch.float64)


def as_if_inductor(graph, inputs):
    """Traces as Inductor does, and skips its seconds of code generation."""
    with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def use_eagerly(folder):
    import fastdrop
    from fastdrop import functional

    block, encoder = torch.load(folder / "models.pt", weights_only=False)
    x, key, conv = torch.randn(16, 16), fastdrop.new_key("cpu"), fastdrop.ConvDropout1d(16, 16, 1, p=P)
    kept = {"kernels": check_step(block, lambda x: F.gelu(block[0](x)), x, block.parameters())}
    check_step(conv, lambda x: F.conv1d(x, conv.weight, conv.bias), x, conv.parameters())
    check_step(lambda x: checkpoint(fastdrop.Dropout(P), x, use_reentrant=False), torch.clone, x)
    check_step(lambda x: functional.dropout_lora(x, torch.eye(16), torch.eye(16), p=P), torch.clone, x)
    keep = fastdrop.keep_mask(x, P, key)
    assert torch.equal(functional.dropout(x, P, key=key) != 0, keep)
    assert torch.equal(torch.func.grad(lambda x: functional.dropout(x, P, key=key).sum())(x) != 0, keep)
    with FlopCounterMode(display=False):
        check_step(lambda x: functional.dropout_linear(x, torch.eye(16), p=P), torch.clone, x)
    for name, model in {"fusing": block, "transformer layers": encoder}.items():
        kept[name] = any(site.status == "fused" for site in fastdrop.explain(model).sites)

    fastdrop.enable()
    kept["enable"] = check_step(nn.Dropout(P), torch.clone, x)
    assert fastdrop.is_enabled() == kept["enable"]
    check_slope(encoder, torch.randn(3, 2, 8))
    return kept


def use_compiled(fullgraph):
    import fastdrop

    block, x = fastdrop.Sequential(*stock_models()[0]), torch.randn(16, 16)
    check_step(torch.compile(block, backend=as_if_inductor, fullgraph=fullgraph), lambda x: F.gelu(block[0](x)), x)

    def with_key(x):
        return fastdrop.functional.dropout(x, P, key=fastdrop.new_key("cpu")) * F.dropout(x, 1e-9)

    check_step(torch.compile(with_key, backend=as_if_inductor), torch.square, x)


def use_gpu_helpers():
    """They need no GPU where their name is missing."""
    from fastdrop.kernels import launch
    from fastdrop.runtime.private import gpu, names

    assert not launch.has_other_driver()
    if names.missing(names.TILE_TIMING):
        gpu.keep_gpu_busy(1)
    if names.missing(names.RAW_STREAM) and "_gone" in names.missing(names.RAW_STREAM)[0]:
        with mock.patch("torch.cuda.current_stream", lambda index: mock.Mock(cuda_stream=index + 7)):
            assert gpu.current_stream(1) == 8


def use_attention():
    import fastdrop
    from fastdrop.runtime.private import gpu, names

    x = torch.randn(1, 1, 3, 4)
    if names.missing(names.REPEATS):
        fastdrop.enable()
        with sdpa_kernel(SDPBackend.MATH):
            check_slope(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=P), x)
        fastdrop.disable()
    elif names.missing(names.ATTENTION):
        assert gpu.attention_backend((x, x, x, None), P, False, False) is None


def use_compare():
    import fastdrop

    found = fastdrop.compare(stock_models()[0], lambda model: model(torch.randn(4, 16)).sum().backward(), rounds=2)
    assert found.results["fastdrop"].calls is None and "No dropout ran" not in found


def use_without(path, folder):
    hide(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fastdrop
        from fastdrop.runtime.private import names

        assert not caught
        if not (folder / "models.pt").exists():
            torch.save([fastdrop.convert(model) for model in stock_models()], folder / "models.pt")
        kept = use_eagerly(folder)
        compiled = names.KERNELS, names.COMPILER, names.INDUCTOR, names.POOLED_KEYS
        if any(map(names.missing, compiled)):
            use_compiled(fullgraph=not path.endswith("_marked_constant"))  # without that, Dynamo must stop to ask
        fastdrop.disable()
        use_attention()
        if names.missing(names.WATCHING):
            use_compare()
        if any(map(names.missing, (names.TILE_TIMING, names.RAW_STREAM, names.OTHER_DRIVERS))):
            use_gpu_helpers()
    return {"kept": kept, "warnings": [str(each.message) for each in caught if "fastdrop" in str(each.message)]}


def main(folder, *paths):
    torch.set_num_threads(1)
    block, x = stock_models()[0], torch.randn(16, 16)
    with FlopCounterMode(display=False):  # what torch imports on first use, it imports once for all children
        torch.func.grad(torch.sum)(x)
    check_step(lambda x: checkpoint(block, x, use_reentrant=False), block[:2], x)
    check_step(torch.compile(block, backend=as_if_inductor), block[:2], x)
    check_slope(torch.sin, x)
    sys.dont_write_bytecode = False  # or each child would compile fastdrop's sources
    gc.disable()  # in a child, a collection would copy most of the parent's pages
    for path in paths:
        if not os.fork():
            try:
                seen = use_without(path, Path(folder))
            except Exception:
                seen = {"error": traceback.format_exc()}
            Path(folder, f"{path}.json").write_text(json.dumps(seen))
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
