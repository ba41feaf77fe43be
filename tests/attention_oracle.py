"""Attention as torch computes it around the mask that docs/mask.md specifies, and the comparison in float64."""

import math
from contextlib import contextmanager
from functools import lru_cache, partial

import torch
from oracle import assert_as_exact, error_of, results, widen

import fastdrop
from fastdrop.functional import scaled_dot_product_attention as attend
from fastdrop.runtime.drop import Backend
from fastdrop.runtime.forcing import forced

KEY = torch.tensor([-0x1234567890ABCDEF])
LONG = 300  # keys; more than one tile holds


@contextmanager
def using_threads(count):
    """Only around our kernels: on few cores, each small op of the reference would wait for the whole team."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if forced() is Backend.REFERENCE else count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def operands(dtype=torch.float32, queries=19, keys=27, heads=(2, 2), batch=2, widths=(16, 24)):
    shapes = {
        "query": (batch, heads[0], queries, widths[0]),
        "keys": (batch, heads[1], keys, widths[0]),
        "value": (batch, heads[1], keys, widths[1]),
    }
    return of_shapes(shapes, dtype)


def of_shapes(shapes, dtype=torch.float32):
    return {name: torch.randn(shape).to(dtype).requires_grad_() for name, shape in shapes.items()}


@lru_cache(maxsize=1)
def keep_of(shape, p, key=KEY):
    padded = torch.empty(*shape[:-1], math.ceil(shape[-1] / 8) * 8)
    return fastdrop.keep_mask(padded, p, key)[..., : shape[-1]]


def stock(query, keys, value, attn_mask=None, dropout_p=0.3, is_causal=False, scale=None, enable_gqa=False, key=KEY):
    """What torch runs on a CPU when there is dropout, around our mask. It widens 16-bit operands."""
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, keys, value = query.to(wide), keys.to(wide), value.to(wide)
    if enable_gqa:
        keys, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (keys, value))
    scores = query @ keys.mT * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores + (attn_mask if attn_mask.is_floating_point() else attn_mask.to(wide).log())
    weights = torch._safe_softmax(scores, -1) * keep_of(scores.shape, dropout_p, key)
    return (weights * (1 / (1 - dropout_p) if dropout_p < 1 else 0) @ value).to(dtype)


def ours(dropout_p=0.3, key=KEY, **arguments):
    is_on_gpu = key is KEY and getattr(arguments["query"], "is_cuda", False)
    return attend(**arguments, dropout_p=dropout_p, key=KEY.cuda() if is_on_gpu else key)


def check(tensors, grad=None, wrap=lambda f: f, threads=1, **options):
    """Runs forward and backward, and holds every result to the oracle."""
    with using_threads(threads):
        actual, grad = results(wrap(lambda **tensors: ours(**tensors, **options)), tensors, grad)
    # The largest of a few rounding errors is itself noisy, so stock's is taken from several inputs of the same size.
    nearby = [{n: (t.detach() * f).requires_grad_(t.requires_grad) for n, t in tensors.items()} for f in (0.99, 1.01)]
    theirs = partial(stock, **options)
    runs = [(results(theirs, t, grad)[0], results(theirs, widen(t), grad)[0]) for t in (tensors, *nearby)]
    for name, expected in runs[0][0].items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype), name
        stock_error = max(error_of(rounded[name], exact[name]) for rounded, exact in runs)
        assert_as_exact(actual[name], runs[0][1][name], stock_error, name)
    return actual


LAYOUTS = {
    "heads_inside": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "time_first": lambda t: t.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: t.new_ones(*t.shape[:3], 2 * t.shape[3] + 1)[..., 1::2].copy_(t),
    "expanded": lambda t: t[:1].expand(t.shape),
}
