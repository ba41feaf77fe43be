"""Times randomly drawn cases through every interface, and ranks them by how far they fall behind torch.

The ranking goes to stderr, and the rows sum up its speed-ups.
OMP_NUM_THREADS sets the threads, and ATEN_CPU_CAPABILITY=avx2 the instruction set of both torch and fastdrop.
"""

import argparse
import math
import random
import statistics
import sys
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import measure
from benchmarks.cases import ACTIVATIONS, OPS, Case
from benchmarks.contenders import set_up, training_step
from benchmarks.records import Cases, Row

OURS, PEERS = ("functional", "module", "layer", "compiled"), ("eager", "compile")


def draw(rng: random.Random, most: int) -> Case:
    op, elements = rng.choice(OPS), 2 ** rng.uniform(6, math.log2(most))
    has_layer = "linear" in op or "conv" in op or op in ("feed_forward", "dropout_lora")
    width = max(2, min(round(elements ** rng.uniform(0.3, 0.6)), 96 if "conv" in op else 2048))
    width = width if rng.random() < 0.3 else -(-width // 8) * 8
    shape, shared = (math.ceil(elements / width), width), (0,)
    if "conv" in op:
        side = min(rng.randint(4, 48), math.isqrt(shape[0]))
        shape, shared = (math.ceil(shape[0] / side**2), width, side, side), (2, 3)
    if op == "attention":
        head, length = rng.choice([16, 40, 64, 128]), min(shape[0], rng.randint(8, 600))
        shape = math.ceil(min(elements, 2**19) / (4 * length * head)), 4, length, head
    is_bare = op in ("dropout_add_layer_norm", "dropout_lora", "attention")  # it takes no activation and no shared mask
    # Most processors have no fast 16-bit convolution, and its time would hide everything else.
    dtypes = ["float32"] * 3 + ["float64"] + ["bfloat16", "float16"] * ("conv" not in op)
    return Case(
        op,
        shape,
        outputs=has_layer * rng.choice([4, 16, 48] if "conv" in op else [2, 8, 16, 64, 200, 512]),
        p=rng.choice([0.01, 0.1, 0.3, 0.5, 0.9]),
        activation=None if is_bare or rng.random() < 0.5 else rng.choice(list(ACTIVATIONS)),
        shared_dims=shared if not is_bare and rng.random() < 0.2 else (),
        taps=rng.choice([1, 3]),
        channels_last="conv" in op and rng.random() < 0.5,
        transposed="conv" not in op and rng.random() < 0.2,
        dtype=rng.choice(dtypes),
        training=rng.random() < 0.9,
    )


def _speedups(case: Case, options: argparse.Namespace) -> dict[str, float]:
    """Compiled code is held to torch.compile, and the rest to the faster peer."""
    torch.compiler.reset()
    setup = set_up(case, options.device)
    names = [name for name in setup.steps if name in (*OURS, *PEERS) and (options.compile or "compile" not in name)]
    calls = {name: training_step(setup.steps[name], setup) for name in names}
    times = measure.interleaved(calls, options.device, options.rounds)
    best = min(times[name] for name in PEERS if name in times)
    return {name: (times["compile"] if name == "compiled" else best) / times[name] for name in OURS if name in times}


def rows(options: argparse.Namespace) -> Iterator[Row]:
    rng, groups = random.Random(options.seed), {"training": [], "training, compiled": [], "eval": []}
    found = [(case, _speedups(case, options)) for case in (draw(rng, options.most) for _ in range(options.cases))]
    for case, gains in sorted(found, key=lambda pair: min(pair[1].values())):
        print(f"{case}:", *(f"{name} {gain:.2f}x" for name, gain in gains.items()), file=sys.stderr)
        if (compiled := gains.pop("compiled", None)) and case.training:
            groups["training, compiled"].append(round(compiled, 2))
        groups["training" if case.training else "eval"].append(round(min(gains.values()), 2))
    for group, gains in groups.items():
        if gains := sorted(gains):
            ends = {"worst": gains[0], "second_worst": gains[:2][-1], "best": gains[-1]}
            yield {"group": group, "cases": len(gains), "median": round(statistics.median(gains), 2), **ends}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", type=int, default=100, help="to draw (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the draw")
    parser.add_argument("--most", type=int, default=2**23, help="elements in the largest input")
    parser.add_argument("--compile", action="store_true", help="also time compiled fastdrop and torch.compile")


def cases(options: argparse.Namespace) -> Cases:
    name = f"--cases {options.cases} --seed {options.seed} --most {options.most}" + " --compile" * options.compile
    return {name: partial(rows, options)}
