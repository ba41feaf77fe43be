"""Times forward plus backward of single ops for fastdrop, torch eager, torch.compile and no dropout.

A ratio is fastdrop's speed-up over that row's peer, but its time over that of no dropout. `gpu` times are of a CUDA
graph's replay. For a shape of your own: --op dropout_linear --shape 2048 4096 --outputs 16
"""

import argparse
import multiprocessing
from concurrent import futures
from functools import partial

import torch

from benchmarks import measure
from benchmarks.cases import ACTIVATIONS, CASES, OPS, Case
from benchmarks.contenders import Setup, set_up, training_step
from benchmarks.models import MODELS
from benchmarks.records import Cases, Row

_COMPILED: dict[Case, tuple[Setup, dict[str, measure.Call]]] = {}  # in this process, and not yet timed


def _compile(case: Case, device: str) -> None:
    if not _COMPILED:
        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = 256  # cases share code objects
    if device == "cuda" and torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    setup = set_up(case, device)
    calls = {name: training_step(step, setup) for name, step in setup.steps.items()}
    for call in calls.values():
        call()
    _COMPILED[case] = setup, calls


def rows(case: Case, device: str, rounds: int) -> list[Row]:
    if case not in _COMPILED:
        _compile(case, device)
    setup, calls = _COMPILED.pop(case)
    clocks, found = {"wall": measure.interleaved(calls, device, rounds)}, []
    if device == "cuda" and case.op not in MODELS:  # the libraries' models cannot all be captured
        clocks["gpu"] = measure.interleaved({name: measure.captured(calls[name]) for name in calls}, device, rounds)
    for name, step in setup.steps.items():
        kept = measure.kept_bytes(partial(step, *setup.inputs), setup.parameters)
        found.append(row := {"contender": name, "kept_mib": round(kept / 2**20, 6)})
        for clock, times in clocks.items():
            speedup = times[name] / times.get("module", times.get("functional"))
            ratio = {"eager": speedup, "compile": speedup, "no_dropout": 1 / speedup}.get(name)
            row |= {f"{clock}_us": round(times[name], 1), f"{clock}_ratio": ratio and round(ratio, 2)}
    return found


def _in_workers(chosen: list[Case], options: argparse.Namespace) -> Cases:
    """All compile at once. Then each case is timed alone, in the process that compiled it."""
    pools = [futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(options.jobs)]
    homes = {case: pools[index % options.jobs] for index, case in enumerate(chosen)}
    futures.wait([pool.submit(_compile, case, options.device) for case, pool in homes.items()])

    def timed(case: Case) -> list[Row]:
        return homes[case].submit(rows, case, options.device, options.rounds).result()

    return {str(case): partial(timed, case) for case in chosen}


def add_options(parser: argparse.ArgumentParser) -> None:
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


def cases(options: argparse.Namespace) -> Cases:
    if bool(options.op) != bool(options.shape):
        raise SystemExit("--op and --shape go together")
    chosen = CASES[options.device]
    if options.op:
        if bool(options.outputs) != any(word in options.op for word in ("linear", "conv", "feed", "lora")):
            raise SystemExit(f"--op {options.op} {'takes no' if options.outputs else 'needs'} --outputs")
        given = {field: value for field in Case._fields if (value := getattr(options, field, None)) is not None}
        chosen = [Case(**{field: tuple(v) if isinstance(v, list) else v for field, v in given.items()})]
    if options.jobs > 1:
        return _in_workers([case for case in chosen if options.only.search(str(case))], options)
    return {str(case): partial(rows, case, options.device, options.rounds) for case in chosen}
