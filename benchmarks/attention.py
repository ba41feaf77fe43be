"""Times forward plus backward of attention on a CPU: fastdrop's with dropout, and torch's with it and without.

`time` and `memory` are ratios to torch's with no dropout. A case is named by its dtype, tokens and head width:
"float32 512x64 causal".
"""

import argparse
import itertools
from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import measure
from benchmarks.records import Cases, Row
from fastdrop.functional import scaled_dot_product_attention

CONTENDERS = {
    "fastdrop": partial(scaled_dot_product_attention, dropout_p=0.1),
    "torch": partial(F.scaled_dot_product_attention, dropout_p=0.1),
    "no dropout": F.scaled_dot_product_attention,
}
TOKENS, WIDTHS, DTYPES = (50, 128, 512, 1024, 4096), (32, 64, 128), ("float32", "bfloat16", "float16")
SCORES = 2**20  # in a case, unless one head for each thread has more


def rows(dtype: str, tokens: int, width: int, is_causal: bool, rounds: int) -> Iterable[Row]:
    """Laid out as a projection leaves it. torch shares out whole heads in backward, so each thread gets one."""
    threads = torch.get_num_threads()
    heads = threads * max(1, min(64, SCORES // tokens**2) // threads)
    grad, *inputs = (torch.randn(1, tokens, heads, width).to(getattr(torch, dtype)).transpose(1, 2) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    forwards = {name: partial(attend, *inputs, is_causal=is_causal) for name, attend in CONTENDERS.items()}
    variants = {name: measure.Variant(forward, inputs, grad=grad) for name, forward in forwards.items()}
    return [{"heads": heads} | row for row in measure.compare(variants, "no dropout", "cpu", rounds).values()]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS, help="of queries and keys")
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS, help="of a head")
    parser.add_argument("--full", action="store_true", help="every width, causal and not, beyond 1,024 tokens too")


def cases(options: argparse.Namespace) -> Cases:
    """Beyond 1,024 tokens a step is slow, so unless told otherwise each dtype takes one width, in turn."""
    found = {}
    for (turn, dtype), tokens in itertools.product(enumerate(DTYPES), options.tokens):
        grid = list(itertools.product(options.widths, (False, True)))
        if tokens > 1024 and not options.full:
            grid = [(options.widths[-1 - turn % len(options.widths)], turn % 2 == 0)]
        for width, is_causal in grid:
            name = f"{dtype} {tokens}x{width}" + " causal" * is_causal
            found[name] = partial(rows, dtype, tokens, width, is_causal, options.rounds)
    return found
