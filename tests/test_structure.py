"""Imports go one way, and torch's private names stand in one file."""

import ast
import re
from functools import reduce
from pathlib import Path

import pytest
import torch

from fastdrop.runtime import private

PACKAGE = Path(private.__file__).parents[1]
SOURCES = [*PACKAGE.glob("*.py"), *PACKAGE.glob("*/*.py")]
# Lowest first. The Triton kernels are one of the backends.
LEVELS = ["runtime", "backends kernels", "ops", "functional enabling", "dropouts", "sequential", "layers", "conversion"]


def level(name):
    return next((index for index, names in enumerate(LEVELS) if name in names.split()), len(LEVELS))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def dotted_private_names(path):
    names = {ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)}
    return sorted(name for name in names if re.fullmatch(r"(torch|_C|_module|F|nn|forward_ad|Module)(\.\w+)+", name))


def test_imports_go_one_way():
    for path in SOURCES:
        own = level(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        upward = [name for name in imported(path) if name.startswith("fastdrop.") and level(name.split(".")[1]) > own]
        assert not upward, path


def test_only_one_file_names_torchs_private_parts():
    for path in set(SOURCES) - {Path(private.__file__)}:
        names = [*dotted_private_names(path), *(name for name in imported(path) if name.startswith("torch"))]
        assert not [name for name in names if re.search(r"\._[^_]", name)], path


@pytest.mark.torch_version
@pytest.mark.parametrize("name", dotted_private_names(Path(private.__file__)))
def test_torch_has(name):
    import torch._dynamo  # noqa: F401

    root, *path = name.split(".")
    assert reduce(getattr, path, vars(private)[root]) is not NotImplemented


@pytest.mark.torch_version
@pytest.mark.parametrize("name", [text for key, text in vars(private).items() if key.isupper() and type(text) is str])
def test_a_convolution_has(name):
    assert hasattr(torch.nn.Conv1d(1, 1, 1), name)
