"""Times forward plus backward of attention on a CPU: fastdrop's with dropout, and torch's with it and without.

python -m benchmarks.attention [--csv FILE]
python -m benchmarks.attention --tokens 197 --widths 80 --dtypes bfloat16
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import measure
from benchmarks.measure import append_csv
from fastdrop.functional import scaled_dot_product_attention

CONTENDERS = {
    "fastdrop": partial(scaled_dot_product_attention, dropout_p=0.1),
    "torch": partial(F.scaled_dot_product_attention, dropout_p=0.1),
    "no_dropout": F.scaled_dot_product_attention,
}
TOKENS, WIDTHS, DTYPES = (50, 128, 512, 1024, 4096), (32, 64, 128), ("float32", "bfloat16", "float16")
SCORES = 2**20  # in a case, unless one head for each thread has more
ROUNDS = 3, 30  # the fewest and the most


class Case(NamedTuple):
    dtype: str
    tokens: int
    width: int
    is_causal: bool

    def operand(self) -> Tensor:
        """Laid out as a projection leaves it. torch shares out whole heads in backward, so each thread gets one."""
        threads = torch.get_num_threads()
        heads = threads * max(1, min(64, SCORES // self.tokens**2) // threads)
        return torch.randn(1, self.tokens, heads, self.width).to(getattr(torch, self.dtype)).transpose(1, 2)


def cases(options: argparse.Namespace) -> list[Case]:
    """Beyond 1,024 tokens a step is slow, so unless told otherwise each dtype takes one width, in turn."""
    found = []
    for (turn, dtype), tokens in itertools.product(enumerate(options.dtypes), options.tokens):
        grid = list(itertools.product(options.widths, (False, True)))
        if tokens > 1024 and not options.full:
            grid = [(options.widths[-1 - turn % len(options.widths)], turn % 2 == 0)]
        found += [Case(dtype, tokens, *rest) for rest in grid]
    return found


def _step(forward: Callable[[], Tensor], inputs: list[Tensor], grad: Tensor) -> None:
    torch.autograd.grad(forward(), inputs, grad)


def run(case: Case, seconds: float) -> dict[str, object]:
    """It takes about this long, or as long as the fewest rounds do. `measure.interleaved` would take minutes."""
    inputs, grad = [case.operand().requires_grad_() for _ in range(3)], case.operand()
    forwards = {name: partial(function, *inputs, is_causal=case.is_causal) for name, function in CONTENDERS.items()}
    steps = {name: partial(_step, forward, inputs, grad) for name, forward in forwards.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    kept = {name: measure.kept_bytes(forward, ()) for name, forward in forwards.items()}
    orders, start = itertools.cycle(itertools.permutations(steps)), time.perf_counter()
    for done in range(ROUNDS[1]):
        if done >= ROUNDS[0] and time.perf_counter() - start > seconds:
            break
        for name in next(orders):
            before = time.perf_counter()
            steps[name]()
            times[name].append(time.perf_counter() - before)
    return {
        **case._asdict(),
        "heads": grad.shape[1],
        **{f"{name}_us": round(statistics.median(samples) * 1e6, 1) for name, samples in times.items()},
        **{f"{name}_kept_bytes": count for name, count in kept.items()},
        "hardware": measure.hardware("cpu"),
        "versions": f"torch {torch.__version__}",
    }


def line(row: dict) -> str:
    case = "{dtype:9} {tokens:6} {width:5} {heads:5} {is_causal!s:6}".format(**row)
    ratios = "".join(f"{row['fastdrop_us'] / row[f'{name}_us']:13.2f}" for name in ("torch", "no_dropout"))
    kept = "".join(f"{row[f'{name}_kept_bytes'] / 2**20:11.1f}" for name in CONTENDERS)
    return f"{case} {row['fastdrop_us'] / 1000:8.2f}{ratios}   {kept}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--full", action="store_true", help="every width, causal and not, beyond 1,024 tokens too")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each case")
    parser.add_argument("--threads", type=int, default=min(8, torch.get_num_threads()))
    parser.add_argument("--csv", type=Path, help="append the results here")
    options, rows = parser.parse_args(), []
    torch.set_num_threads(options.threads)
    print(measure.hardware("cpu"))
    print("dtype     tokens width heads causal       ms      / torch / no dropout   MiB: ours      torch no dropout")
    for case in cases(options):
        rows.append(run(case, options.seconds))
        print(line(rows[-1]), flush=True)
    append_csv(options.csv, rows)


if __name__ == "__main__":
    main()
