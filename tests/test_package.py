"""The self-check, what importing costs, and what is left where a backend is missing."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastdrop
from fastdrop import functional, selfcheck
from fastdrop.backends import native, rule

ROOT = Path(__file__).parents[1]


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_import_neither_loads_triton_nor_starts_cuda():
    code = "import sys, torch, fastdrop; print('triton' in sys.modules, torch.cuda.is_initialized())"
    assert python(code).stdout.split() == ["False", "False"]


@pytest.mark.torch_version
def test_self_check_reports_each_backend(capsys):
    assert selfcheck.main() == 0
    assert re.search(
        r"cpu \(\w+, \d+ threads\)\n  native: matches the reference in float32, float16, bfloat16\n  triton: ",
        capsys.readouterr().out,
    )


def test_self_check_fails_on_a_wrong_kernel(capsys, monkeypatch):
    elementwise = native.elementwise
    monkeypatch.setattr(native, "elementwise", lambda drop, *rest: elementwise(drop._replace(p=drop.p + 0.01), *rest))
    assert selfcheck.main() == 1 and "native: FAILED" in capsys.readouterr().out


@pytest.fixture
def forgetful():
    """The choice of backend is cached for each device."""
    caches = native.why_not, rule._warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_without_the_extension_torch_serves_and_one_warning_says_so(forgetful, monkeypatch):
    monkeypatch.setattr(native, "MISSING", "no compiler")
    x, key, outs = torch.randn(50), fastdrop.new_key("cpu"), []
    with pytest.warns(UserWarning, match="stock torch ops.*no compiler") as warnings:
        for function in (functional.dropout, functional.dropout, F.dropout):
            torch.manual_seed(1)
            outs.append(function(x))
    assert len(warnings) == 1 and torch.equal(outs[0], outs[2])
    assert torch.equal(functional.dropout(x, key=key), x * 2 * fastdrop.keep_mask(x, 0.5, key))


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/mask.md"])
def test_snippets_run(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})
