"""GPU time of attention's forward plus backward: fastdrop's with dropout, beside each of torch's kernels.

Each step is replayed from a CUDA graph, so the host's time is left out. "torch" is the kernel that torch picks, and
`ratio` is fastdrop's time over the row's.
"""

import argparse
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastdrop
from benchmarks import measure
from benchmarks.models import spread_lengths
from benchmarks.records import Cases, Row

P = 0.1
PEERS = {  # the backend and the rate. cuDNN takes only sixteenths
    "torch": (None, P),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, P),
    "flash": (SDPBackend.FLASH_ATTENTION, P),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, 0.125),
    "no_dropout": (None, 0.0),
}


class Case(NamedTuple):
    mask: str
    tokens: int
    width: int = 64
    heads: int = 12
    batch_tokens: int = 16384
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        sizes = self.batch_tokens // self.tokens, self.heads, self.tokens, self.width
        return f"{self.mask} {'x'.join(map(str, sizes))}" + " float16" * (self.dtype is torch.float16)

    def operand(self) -> Tensor:
        """Laid out as a projection leaves it."""
        shape = self.batch_tokens // self.tokens, self.tokens, self.heads, self.width
        return torch.randn(shape, device="cuda", dtype=self.dtype).transpose(1, 2)

    def attn_mask(self) -> Tensor | None:
        batch, tokens = self.batch_tokens // self.tokens, self.tokens
        padded = spread_lengths(batch, tokens, "cuda")[:, None, None].expand(-1, 1, tokens, -1).contiguous()
        if self.mask.startswith("learned"):
            bias = torch.randn(batch, self.heads, tokens, tokens, device="cuda", dtype=self.dtype)
            lowest = torch.finfo(self.dtype).min
            return (bias.masked_fill(~padded, lowest) if "padded" in self.mask else bias).requires_grad_()
        masks = {"padded": padded, "nothing hidden": torch.ones_like(padded), "causal and padded": padded.tril()}
        return masks.get(self.mask)


CASES = [
    *[Case(mask, 512) for mask in ("nothing hidden", "padded", "causal and padded", "learned", "learned and padded")],
    *[Case(mask, tokens) for mask in ("none", "causal") for tokens in (128, 512, 2048)],
    *[Case(mask, tokens) for mask in ("nothing hidden", "padded") for tokens in (64, 128, 197, 2048)],
    *[Case(mask, 512, width) for mask in ("nothing hidden", "causal") for width in (32, 80, 128)],
    Case("nothing hidden", 512, dtype=torch.float16),
    Case("nothing hidden", 64, batch_tokens=512),
    Case("nothing hidden", 512, batch_tokens=1024),
]


def rows(case: Case, rounds: int) -> list[Row]:
    inputs = [case.operand().requires_grad_() for _ in range(3)]
    mask, grad = case.attn_mask(), case.operand()
    trained = [tensor for tensor in (*inputs, mask) if tensor is not None and tensor.requires_grad]

    def graphed(attend: Callable[..., Tensor], p: float, context: Any) -> measure.Call:
        def step() -> object:
            return torch.autograd.grad(attend(*inputs, mask, p, case.mask == "causal"), trained, grad)

        with context:
            step()
            return step if measure.is_null_gpu() else measure.captured(step)  # that has no graphs

    steps = {"fastdrop": graphed(fastdrop.functional.scaled_dot_product_attention, P, fastdrop.use_backend("triton"))}
    for name, (backend, p) in PEERS.items():
        try:
            steps[name] = graphed(F.scaled_dot_product_attention, p, sdpa_kernel(backend) if backend else nullcontext())
        except RuntimeError:  # that backend does not take this case
            continue
    times = measure.interleaved(steps, "cuda", rounds)
    return [
        {"kernel": name, "us": round(us, 1), "ratio": round(times["fastdrop"] / us, 2)} for name, us in times.items()
    ]


def cases(options: argparse.Namespace) -> Cases:
    warnings.simplefilter("ignore")  # each backend says why it declines
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    return {str(case): partial(rows, case, options.rounds) for case in CASES}
