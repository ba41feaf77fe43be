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
from fastdrop.backends import narrow, native, rule, skip, skip_conv
from fastdrop.runtime.drop import Drop
from fastdrop.selfcheck import families

ROOT = Path(__file__).parents[1]


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_import_neither_loads_triton_or_a_trainer_nor_starts_cuda():
    loaded = "{'triton', 'transformers', 'lightning', 'pytorch_lightning'} & sys.modules.keys()"
    code = f"import sys, torch, fastdrop, fastdrop.integrations; print({loaded}, torch.cuda.is_initialized())"
    assert python(code).stdout.split() == ["set()", "False"]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.torch_version
def test_self_check_reports_each_family_and_leaves_the_generator(no_gpu, capsys):
    state = torch.get_rng_state()
    assert selfcheck.main() == 0 and torch.equal(torch.get_rng_state(), state)
    out = capsys.readouterr().out
    assert re.search(r"cpu \(\w+, \d+ threads\)\n  elementwise kernels match", out)
    names = ["elementwise", "bias", "samples", "narrow Linear", "LoRA", "mixed LoRA", "skipping", "attention"]
    assert re.findall(r"  (.*) kernels match the reference", out) == names


@pytest.mark.parametrize(
    ("owner", "kernel", "failing"),
    [
        (native, "elementwise", {"elementwise", "bias", "skipping"}),
        (narrow._Pass, "run", {"narrow Linear", "LoRA", "mixed LoRA"}),
        (skip, "dropout_layer", {"skipping"}),
        (skip_conv, "dropout_layer", {"skipping"}),
        (native, "attention", {"attention"}),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_self_check_fails_on_a_wrong_kernel(no_gpu, capsys, monkeypatch, owner, kernel, failing):
    right = getattr(owner, kernel)

    def wrong(*arguments):
        right(*(value._replace(p=families.P + 0.01) if isinstance(value, Drop) else value for value in arguments))

    monkeypatch.setattr(owner, kernel, wrong)
    monkeypatch.setattr(selfcheck, "ON_CPU", {name: selfcheck.ON_CPU[name] for name in failing})
    assert selfcheck.main() == 1
    assert set(re.findall(r"FAILED in the (.*) kernels: AssertionError", capsys.readouterr().out)) == failing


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


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/api.md", "docs/compare.md", "docs/attention.md", "docs/mask.md", "docs/stochastic-depth.md"],
)
@pytest.mark.usefixtures("disabled_afterwards")
def test_snippets_run(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})
