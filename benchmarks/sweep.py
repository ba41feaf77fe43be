"""Times randomly drawn cases through every interface, and ranks them by how far they fall behind torch.

OMP_NUM_THREADS sets the threads, and ATEN_CPU_CAPABILITY=avx2 the instruction set of both torch and fastdrop.
"""

import argparse
import math
import random

import torch

from benchmarks import measure
from benchmarks.cases import ACTIVATIONS, OPS, Case
from benchmarks.contenders import set_up, training_step

PEERS = ("eager", "compile")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most", type=int, default=2**23, help="elements in the largest input")
    parser.add_argument("--compile", action="store_true", help="also time compiled fastdrop and torch.compile")
    options = parser.parse_args()
    device, rng, lines = "cuda" if torch.cuda.is_available() else "cpu", random.Random(options.seed), []
    for _ in range(options.cases):
        torch.compiler.reset()
        case = draw(rng, options.most)
        setup = set_up(case, device)
        steps = {name: step for name, step in setup.steps.items() if options.compile or "compile" not in name}
        times = measure.interleaved({name: training_step(step, setup) for name, step in steps.items()}, device, 5)
        # Compiled code is held to torch.compile, and the rest to the best peer.
        best = min(times[name] for name in PEERS if name in times)
        ours = [name for name in ("functional", "module", "layer", "compiled") if name in times]
        gains = {name: (times["compile"] if name == "compiled" else best) / times[name] for name in ours}
        figures = " ".join(f"{name} {gain:.2f}x" for name, gain in gains.items())
        cost = times["functional"] / times["no_dropout"]
        line = f"{case}: {figures}; {cost:.2f} of no dropout, {times['functional']:.0f} µs"
        lines.append((min(gains.values()), line))
    print("\n".join(line for _, line in sorted(lines)))


if __name__ == "__main__":
    main()
