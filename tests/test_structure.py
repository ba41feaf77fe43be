"""Imports go one way, and every private name of torch's or Triton's is listed in one place."""

import ast
import re
from pathlib import Path

import pytest
import torch

from fastdrop.runtime.private import names

PACKAGE = Path(names.__file__).parents[2]
SOURCES = [*PACKAGE.glob("*.py"), *PACKAGE.glob("*/*.py"), *PACKAGE.glob("*/*/*.py")]
# Lowest first. The Triton kernels are one of the backends.
LEVELS = ["runtime", "backends kernels", "ops", "functional enabling", "dropouts", "sequential", "layers", "conversion"]


def level(name):
    return next((index for index, names in enumerate(LEVELS) if name in names.split()), len(LEVELS))


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_go_one_way():
    for path in SOURCES:
        own = level(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        upward = [name for name in imported(path.read_text()) if name.startswith("fastdrop.")]
        assert not [name for name in upward if level(name.split(".")[1]) > own], path


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


OURS = {name for path in SOURCES for name in defined(path.read_text())} | {path.stem for path in SOURCES}
OURS |= {"_fastdrop_converted", "_fastdrop_match", "_copy", "_call", "_trace", "_value"}  # in strings
OF_PYTHON = {"_abc_impl", "_getframe", "_make", "_replace", "_asdict", "_fields", "_NONE"}
# Keys that are only overridden, or read with a default, so that nothing happens where they are missing.
OPTIONAL = {"_old_forward", "_original_forward", "_attn_implementation"}
OPTIONAL |= {"_attn", "_log_api_usage_once"}  # timm's and torchvision's. Where one changes, its rule is refused
OPTIONAL_IN_PRIVATE = {"_region_activation_memory_budget", "_replicate_for_data_parallel"}
LISTED = [path for paths in names.NEEDS.values() for path in paths]
LISTED += ["torch._C._data_address"] * hasattr(torch.Tensor, "const_data_ptr")  # listed only where it is used
ALIASES = {"_C": "torch._C", "_module": "torch.nn.modules.module", "F": "torch.nn.functional", "nn": "torch.nn"}


def private_names(source):
    """Whole paths where they start at torch or Triton. Of any other object, the attribute or the key alone."""
    words, paths = set(), set(imported(source))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            words.add(node.attr)
            paths.add(f"{ALIASES.get(root, root)}.{rest}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
            paths.add(node.value)
    paths = {path for path in paths if re.fullmatch(r"(torch|triton)(\.\w+)+", path)}
    words = set(filter(is_private, words)) - OURS - OF_PYTHON - OPTIONAL
    return words | {path for path in paths if any(map(is_private, path.split(".")))}


def unlisted(source):
    known = {part for path in LISTED for part in path.split(".")} | OPTIONAL_IN_PRIVATE
    return {name for name in private_names(source) - known if not any(f"{p}.".startswith(f"{name}.") for p in LISTED)}


def test_private_names_stand_in_one_package_and_each_under_a_feature():
    for path in SOURCES:
        assert not (unlisted if path.parent.name == "private" else private_names)(path.read_text()), path


@pytest.mark.parametrize(
    "source",
    [
        "torch.compiler._is_exporting_flag",
        "_C.DispatchKey.Conjugate",
        "from torch._inductor.lowering import lowerings",
        "import torch._refs",
        "tensor._cdata",
        "getattr(module, '_buffers')",
        "find('torch.cuda._sleep_longer')",
        "triton.runtime.jit._normalize_ty",
    ],
)
def test_a_new_private_name_is_noticed(source):
    assert unlisted(source)


@pytest.mark.torch_version
def test_this_torch_has_every_name():
    absent = {path for feature in names.NEEDS for path in names.missing(feature)}
    assert absent == set(() if torch.version.cuda else names.NEEDS[names.RAW_STREAM])
