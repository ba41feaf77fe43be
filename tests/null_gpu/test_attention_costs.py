"""Which kernel takes a call of attention on a GPU, and what the call asks of it."""

import importlib
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastdrop
from benchmarks.host import peak_bytes
from fastdrop.conversion import attend
from fastdrop.functional import scaled_dot_product_attention
from tools.nullgpu import nullgpu

pytestmark = [
    pytest.mark.usefixtures("on_this_thread", "disabled_afterwards", "without_cudnn_attention"),
    pytest.mark.torch_version,
]
OURS = ["survey_kernel", "attention_kernel", "attention_query_kernel", "attention_keys_kernel"]


def warm_step(mask=torch.bool, tokens=256, p=0.1, dtype=torch.bfloat16, function=F.scaled_dot_product_attention):
    inputs = [
        torch.empty(4, tokens, 8, 64, dtype=dtype, device="cuda").transpose(1, 2).requires_grad_() for _ in range(3)
    ]
    attn_mask = mask and torch.empty(4, 1, tokens, tokens, dtype=mask, device="cuda")
    grad = torch.empty_like(inputs[0])

    def step():
        return torch.autograd.grad(function(*inputs, attn_mask, p), inputs, grad)

    step()
    return step


def launches(step):
    return nullgpu.launches(step)


@pytest.mark.parametrize("function", [F.scaled_dot_product_attention, scaled_dot_product_attention])
def test_a_masked_call_takes_no_more_launches_or_memory_than_torchs(function):
    stock = warm_step()
    stock_launches, stock_peak = launches(stock), peak_bytes(stock)
    fastdrop.enable()
    ours = warm_step(function=function)
    assert launches(ours) == OURS and len(OURS) <= len(stock_launches)
    assert peak_bytes(ours) <= stock_peak


@pytest.mark.parametrize(
    ("arguments", "backends"),
    [
        ({"mask": None}, None),
        ({"dtype": torch.float32}, None),
        ({}, SDPBackend.EFFICIENT_ATTENTION),
        ({}, SDPBackend.MATH),
        ({}, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]),
    ],
    ids=str,
)
def test_what_stays_torchs(arguments, backends):
    with sdpa_kernel(backends) if backends else nullcontext():
        stock = launches(warm_step(**arguments))
        fastdrop.enable()
        assert launches(warm_step(**arguments)) == stock


@pytest.mark.parametrize("mask", [torch.bool, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
def test_a_new_length_or_rate_compiles_nothing(mask, monkeypatch):
    fastdrop.enable()
    warm_step(mask)
    compiled = []
    knobs = importlib.import_module("triton").knobs
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["repr"]))
    for tokens, p in ((17, 0.1), (64, 0.3), (129, 0.11), (1000, 0.1), (2050, 0.1)):
        assert set(OURS) <= set(launches(warm_step(mask, tokens, p)))
    assert not compiled


@pytest.mark.slow
def test_inductor_keeps_the_kernels(fresh_compiler):
    fastdrop.enable()
    step = warm_step(function=torch.compile(lambda *inputs: F.scaled_dot_product_attention(*inputs), fullgraph=True))
    assert [name for name in launches(step) if name in OURS] == OURS


def test_a_wrapper_around_torchs_function_runs_once(monkeypatch):
    calls, stock = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *given: calls.append(None) or stock(*given))
    fastdrop.enable()
    warm_step(mask=None, function=F.scaled_dot_product_attention)
    assert len(calls) == 1


@pytest.mark.parametrize("arch", [75, pytest.param(90, marks=pytest.mark.slow)])
def test_float32_terms_beside_16_bits(arch):
    """As MPNet has them under autocast. torch's fused kernels refuse them."""
    query, bias = (torch.empty(2, 4, 70, width, device="cuda", requires_grad=True) for width in (64, 70))

    def step():
        with torch.autocast("cuda", torch.float16):
            out = attend(query, query, query, torch.nn.Dropout(0.1), torch.empty(2, 1, 1, 70, device="cuda"), bias=bias)
        assert out.dtype is torch.float16 and torch.autograd.grad(out.sum(), (query, bias))[1].shape == bias.shape

    assert ("attention_kernel" in launches(step)) == (arch == 90)
