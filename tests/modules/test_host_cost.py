"""The module layer costs the host no more than the stock modules' own calls. The work is counted, never timed."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from model_zoo import P
from torch import nn

import fastdrop
from fastdrop import sequential

# Both sides stop counting at their public functions.
OPS = (vars(F), vars(fastdrop.functional))


def count(function):
    """The Python calls that a function makes outside the ops."""
    calls, inside = [], []

    def trace(frame, event, argument):
        if event == "return":
            inside.pop()
        elif event == "call" and not inside:
            is_op = any(frame.f_globals is scope for scope in OPS)
            (inside if is_op else calls).append(frame.f_code)
            return trace if is_op else None

    function()
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return len(calls)


def feed_forward():
    return nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout(P), nn.Linear(4, 4), nn.Dropout(P))


def convolutions():
    block = [layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True))]
    return nn.Sequential(*block, nn.Dropout2d(P), nn.Conv2d(4, 4, 1))


def test_a_sequence_of_module_types_is_planned_once():
    runs = sequential._CACHED[1]
    runs.cache_clear()
    for _ in range(3):
        fastdrop.convert(feed_forward())(torch.randn(2, 4))
    assert runs.cache_info().misses == 1 and runs.cache_info().maxsize


def stock_and_converted(model, x):
    converted = fastdrop.convert(copy.deepcopy(model))
    return count(lambda: model(x)), count(lambda: converted(x))


@pytest.mark.torch_version
@pytest.mark.parametrize("make", [nn.Dropout, feed_forward, convolutions])
def test_converted_model_makes_no_more_calls(make):
    calls, our_calls = stock_and_converted(make(), torch.randn(2, 4, 4, 4))
    assert our_calls <= calls


def test_fused_layer_makes_fewer_calls_than_its_two_modules():
    x, fused, apart = torch.randn(2, 4), fastdrop.DropoutLinear(4, 4), nn.Sequential(nn.Dropout(), nn.Linear(4, 4))
    assert count(lambda: fused(x)) < count(lambda: apart(x))


def test_steps_far_from_a_dropout_are_not_read():
    def extra(length):
        model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(length)], nn.Dropout(P), nn.Linear(4, 4))
        stock, converted = stock_and_converted(model, torch.randn(2, 4))
        return converted - stock

    assert extra(20) == extra(2) <= 0
