"""Times forward plus backward for fastdrop, torch eager, torch.compile and no dropout.

python -m benchmarks.run                                                      # every case
python -m benchmarks.run --op dropout_linear --shape 2048 4096 --outputs 16   # a shape of your own
"""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import measure, report
from benchmarks.cases import ACTIVATIONS, CASES, OPS, Case
from benchmarks.contenders import Setup, set_up, training_step
from benchmarks.models import MODELS

Row = dict[str, object]


def _prepare(case: Case, device: str) -> tuple[Setup, dict[str, measure.Call]]:
    setup = set_up(case, device)
    calls = {name: training_step(step, setup) for name, step in setup.steps.items()}
    for call in calls.values():
        call()
    return setup, calls


def _time(case: Case, setup: Setup, calls: dict[str, measure.Call], device: str, rounds: int) -> Iterator[Row]:
    wall = measure.interleaved(calls, device, rounds)
    gpu = {}
    if device == "cuda" and case.op not in MODELS:  # the libraries' models cannot all be captured
        gpu = measure.interleaved({name: measure.captured(call) for name, call in calls.items()}, device, rounds)
    versions = " ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton")[: 1 + (device == "cuda")]
    )
    for name, step in setup.steps.items():
        yield {
            "case": str(case),
            "contender": name,
            "wall_us": round(wall[name], 1),
            "gpu_us": round(gpu[name], 1) if gpu else "",
            "kept_bytes": measure.kept_bytes(lambda step=step: step(*setup.inputs), setup.parameters),
            "hardware": measure.hardware(device),
            "versions": versions,
        }


def _work(cases: list[Case], options: argparse.Namespace, ready: Any = None, turn: Any = None) -> list[Row]:
    """Alone, it takes one case at a time. With others, all compile at once and then take turns to time."""
    if options.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch._dynamo.config.recompile_limit = 256  # cases share code objects
    rows: list[Row] = []
    for batch in [cases] if ready else [[case] for case in cases]:
        torch.compiler.reset()
        prepared = {}
        for case in batch:
            with _surviving(case):
                prepared[case] = _prepare(case, options.device)
        if ready:
            ready.wait()
        with turn or contextlib.nullcontext():
            for case, (setup, calls) in prepared.items():
                with _surviving(case):
                    results = list(_time(case, setup, calls, options.device, options.rounds))
                    print(report.line(results), flush=True)
                    rows += results
                    measure.append_csv(options.csv, results)  # at once, so that a time limit loses nothing
    return rows


@contextlib.contextmanager
def _surviving(case: Case) -> Iterator[None]:
    """Time on a GPU is scarce, so one broken case must not cost the others."""
    try:
        yield
    except Exception:
        print(f"{case} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)


def parse() -> argparse.Namespace:
    parser = measure.option_parser(__doc__, None, 15)
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile; one times at a time")
    own = parser.add_argument_group("a case of your own")
    own.add_argument("--op", choices=OPS)
    own.add_argument("--shape", type=int, nargs="+")
    own.add_argument("--outputs", type=int, help="features or channels of the layer, or LoRA's rank")
    own.add_argument("--p", type=float)
    own.add_argument("--activation", choices=list(ACTIVATIONS))
    own.add_argument("--shared-dims", type=int, nargs="+")
    own.add_argument("--taps", type=int, help="side of the convolution's filter")
    own.add_argument("--channels-last", action="store_true")
    own.add_argument("--transposed", action="store_true")
    own.add_argument("--dtype", choices=["float16", "bfloat16", "float32", "float64"])
    options = parser.parse_args()
    if bool(options.op) != bool(options.shape):
        parser.error("--op and --shape go together")
    if options.op and bool(options.outputs) != any(word in options.op for word in ("linear", "conv", "feed", "lora")):
        parser.error(f"--op {options.op} {'takes no' if options.outputs else 'needs'} --outputs")
    return options


def main() -> int:
    options = parse()
    cases = [case for case in CASES[options.device] if re.search(options.only, str(case))]
    if options.op:
        given = {field: value for field in Case._fields if (value := getattr(options, field, None)) is not None}
        cases = [Case(**{field: tuple(v) if isinstance(v, list) else v for field, v in given.items()})]
    if options.csv:
        options.csv.write_text("")
    print(report.header(options.device == "cuda"), flush=True)
    if options.jobs == 1:
        rows = _work(cases, options)
    else:
        context, jobs = multiprocessing.get_context("spawn"), options.jobs
        with context.Manager() as manager, context.Pool(jobs) as pool:
            shared = options, manager.Barrier(jobs), manager.Lock()
            shards = pool.starmap(_work, [(cases[job::jobs], *shared) for job in range(jobs)], chunksize=1)
        rows = [row for shard in shards for row in shard]
    return int({row["case"] for row in rows} != set(map(str, cases)))


if __name__ == "__main__":
    sys.exit(main())
