"""`compare`: the user's own training step as stock, with fastdrop, and with no dropout."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdrop.comparison._listing import Call, dropouts_in
from fastdrop.comparison._measuring import Meter, allocations
from fastdrop.comparison._report import Comparison, Result, report
from fastdrop.comparison._restoring import restored
from fastdrop.comparison._variants import VARIANTS, rates_of
from fastdrop.conversion._convert import check_model

ROUNDS, COMPILED_ROUNDS = 6, 3  # six has every order of the three variants
TURN_SECONDS, FEWEST_STEPS, MOST_STEPS = 0.2, 2, 25
COMPILED_WARM_UPS = 3  # in each turn: to compile, to warm up, and to record CUDA graphs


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


def _take_turns(model: nn.Module, run: Callable[[], object], set_aside: list[Tensor], rounds: int | None) -> Comparison:
    from tqdm.auto import tqdm  # it takes long to import

    model.zero_grad()
    before = allocations()
    is_compiled = _is_compiled(run)
    meter = Meter(model, set_aside, [gpu for gpu, count in allocations().items() if count > before[gpu]])
    calls: dict[str, list[Call] | None] = {}
    memory: dict[str, list[int | None]] = {name: [] for name in VARIANTS}
    seconds: dict[str, list[float]] = {name: [] for name in VARIANTS}
    turns = _turns(rounds or (COMPILED_ROUNDS if is_compiled else ROUNDS))
    for name in tqdm(turns, "fastdrop.compare", leave=False, unit="turn", disable=None):
        try:
            with VARIANTS[name](model):
                for _ in range(COMPILED_WARM_UPS if is_compiled else name not in calls):
                    meter.seconds(run)
                memory[name].append(meter.memory(run))  # this step also warms the caches
                times = [meter.seconds(run)]
                times += [meter.seconds(run) for _ in range(_steps_in_a_turn(times[0]) - 1)]
                seconds[name].append(statistics.median(times))
                if name not in calls:
                    calls[name] = dropouts_in(model, run)
        except Exception as error:
            error.add_note(f"fastdrop.compare was running the step as {name!r}")
            raise
    results = {
        name: Result(tuple(seconds[name]), max((m for m in memory[name] if m is not None), default=None), calls[name])
        for name in VARIANTS
    }
    resting = [name for name, module in model.named_modules() if rates_of(module) and not module.training]
    return report(results, meter, is_compiled, resting)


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
        return _take_turns(model, partial(step, model), set_aside, rounds)
