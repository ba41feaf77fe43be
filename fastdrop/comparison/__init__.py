"""`compare`: the user's own training step as stock, with fastdrop, and with no dropout."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from fastdrop.comparison._listing import Call, dropouts_in
from fastdrop.comparison._measuring import Meter
from fastdrop.comparison._report import Comparison, Result, report
from fastdrop.comparison._restoring import restored
from fastdrop.comparison._variants import VARIANTS
from fastdrop.conversion._convert import check_model

ROUNDS, COMPILED_ROUNDS = 6, 3  # six has every order of the three variants
TURN_SECONDS, FEWEST_STEPS, MOST_STEPS = 0.2, 2, 200
# A turn starts with steps that are not timed. A compiled one compiles, warms up and records its CUDA graphs.
WARM_UPS, COMPILED_WARM_UPS = 1, 3


def _is_compiled(run: Callable[[], object]) -> bool:
    graphs = []

    def backend(graph: Any, _inputs: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    with torch.compiler.set_stance(force_backend=backend):
        run()
    return bool(graphs)


def _steps_in_a_turn(seconds: float) -> int:
    """Ranks that exchange gradients must all take the same number, so there the clock has no say."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return 2 * FEWEST_STEPS
    return min(MOST_STEPS, max(FEWEST_STEPS, math.ceil(TURN_SECONDS / seconds)))


def _turns(rounds: int) -> list[str]:
    """Each variant takes each place in a round in turn, forwards and then backwards, so that drift hits all alike."""
    names = list(VARIANTS)
    return [names[(index + place * (-1) ** (index // 3)) % 3] for index in range(rounds) for place in range(3)]


def _take_turns(model: nn.Module, run: Callable[[], object], meter: Meter, rounds: int | None) -> Comparison:
    from tqdm.auto import tqdm  # it takes long to import

    calls: dict[str, list[Call] | None] = {}
    memory: dict[str, int | None] = {}
    seconds: dict[str, list[float]] = {name: [] for name in VARIANTS}
    with VARIANTS["stock"](model):
        is_compiled = _is_compiled(run)
    turns = _turns(rounds or (COMPILED_ROUNDS if is_compiled else ROUNDS))
    for name in tqdm(turns, "fastdrop.compare", leave=False, unit="turn", disable=None):
        try:
            with VARIANTS[name](model):
                is_first = name not in calls
                for _ in range(COMPILED_WARM_UPS if is_compiled else WARM_UPS + is_first):
                    latest = meter.seconds(run)
                if is_first:
                    memory[name] = meter.memory(run)
                seconds[name].append(statistics.median(meter.seconds(run) for _ in range(_steps_in_a_turn(latest))))
                if is_first:
                    calls[name] = dropouts_in(model, run)
        except Exception as error:
            error.add_note(f"fastdrop.compare was running the step as {name!r}")
            raise
    results = {name: Result(tuple(seconds[name]), memory[name], calls[name]) for name in VARIANTS}
    return report(results, meter, is_compiled, model.training)


def compare[Model: nn.Module](
    model: Model, step: Callable[[Model], object], *, rounds: int | None = None
) -> Comparison:
    """Times `step(model)`, one forward and backward, as stock, with `enable` and `convert`, and with every dropout off.

    Print the result. In each of the `rounds`, the three take a turn of a few steps. The model, its gradients, any
    optimizer that steps, the generators and `enable` are put back as they were, also after an error.
    """
    check_model(model)
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"step must be a function that runs forward and backward on a model, not {type(step).__name__}")
    if rounds is not None and (not isinstance(rounds, int) or rounds < 2):
        raise ValueError(f"rounds must be a whole number from 2, as noise shows only between rounds, not {rounds!r}")
    with restored(model) as set_aside:
        return _take_turns(model, partial(step, model), Meter(model, set_aside), rounds)
