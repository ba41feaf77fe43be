"""Compares calls before and after `enable`."""

import torch

import fastdrop


def seeded(function, *arguments):
    """Its result or its error, and the generator's state after it."""
    torch.manual_seed(1)
    try:
        result = function(*arguments)
    except (RuntimeError, NotImplementedError) as error:
        result = str(error)
    return result, torch.get_rng_state()


def assert_same(actual, expected):
    if isinstance(expected[0], str):
        assert actual[0] == expected[0]
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_left_to_torch(function):
    stock = seeded(function)
    fastdrop.enable()
    assert_same(seeded(function), stock)
