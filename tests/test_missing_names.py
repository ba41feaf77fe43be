"""A torch or Triton that lacks a private name costs the feature that needs it, with one warning."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastdrop
from fastdrop.runtime.private import names

pytestmark = pytest.mark.xdist_group("missing names")

FEATURE_OF = {path: feature for feature, paths in names.NEEDS.items() for path in paths}
LOST = {
    names.KERNELS: {"kernels", "enable"},
    names.ENABLE: {"enable"},
    names.FUSING: {"fusing", "transformer layers"},
    names.TRANSFORMER_LAYERS: {"transformer layers"},
}


def python(*arguments):
    variables = {"PYTHONPATH": str(Path(fastdrop.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def seen_without(tmp_path_factory, request):
    """The first run lacks nothing, and stores the models that the others load."""
    folder = tmp_path_factory.mktemp("names")
    paths = [item.callspec.params["path"] for item in request.session.items if item.originalname == "test_without"]
    python(Path(__file__).with_name("without_a_name.py"), folder, "nothing", *paths)

    def seen(path):
        result = json.loads((folder / f"{path}.json").read_text())
        assert "error" not in result, result["error"]
        return {feature for feature, is_kept in result["kept"].items() if not is_kept}, result["warnings"]

    return seen


def test_with_every_name_nothing_is_lost(seen_without):
    assert seen_without("nothing") == (set(), [])


SAMPLE = {path for paths in names.NEEDS.values() for path in (paths[0], paths[-1])}


@pytest.mark.parametrize(
    "path", [pytest.param(path, marks=() if path in SAMPLE else pytest.mark.exhaustive) for path in FEATURE_OF]
)
def test_without(seen_without, path):
    lost, warnings = seen_without(path)
    assert lost == LOST.get(FEATURE_OF[path], set())
    assert len(warnings) == 1 and path in warnings[0] and FEATURE_OF[path] in warnings[0]


DELETING = """
import sys, torch
del torch.cuda._sleep, torch._C._get_deterministic_algorithms
import fastdrop
assert not {"torch._dynamo", "torch._inductor", "triton"} & sys.modules.keys()
print("imported", file=sys.stderr)
x = torch.randn(64, requires_grad=True)
for _ in range(2):
    out = fastdrop.Dropout(0.5)(x)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], (out != 0) * 2.0)
"""


def test_names_that_are_really_deleted():
    errors = python("-Walways", "-c", DELETING).stderr
    assert errors.count("fastdrop needs") == 1
    assert "_get_deterministic_algorithms" in errors.partition("imported")[2] and "_sleep" not in errors
