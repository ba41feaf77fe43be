"""Picks the cases of each test so that every pair of its parameters' values still meets in one."""

import itertools
from collections import defaultdict


def cover(rows):
    """The indices of few rows that hold every pair of values that all of them hold. Greedy; ties go to the first."""
    # A value paired with itself keeps every row of a test with one parameter.
    unmet = [set(itertools.combinations_with_replacement(enumerate(row), 2)) for row in rows]
    chosen = []
    while any(unmet):
        chosen.append(max(range(len(rows)), key=lambda index: len(unmet[index])))
        met = unmet[chosen[-1]]
        unmet = [pairs - met for pairs in unmet]
    return chosen


def _row(item):
    """One value for each parametrized fixture and each `parametrize`, so that a table of cases stays whole."""
    values, row = {name: id(value) for name, value in item.callspec.params.items()}, []  # not all are hashable
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        row.append(tuple(map(values.pop, names.replace(",", " ").split() if isinstance(names, str) else names)))
    return [*row, *values.values()]


def _group(item):
    """Cases that are skipped, or that run elsewhere or at another time, cannot stand in for each other."""
    marks = {mark.name for mark in item.iter_markers() if mark.name != "skipif" or any(mark.args)}
    return item.parent, item.originalname, frozenset(marks & {"gpu", "slow", "skip", "skipif", "xfail"})


def redundant(items):
    """The cases that the cover does without."""
    groups, spare = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("exhaustive"):
            spare.add(item)
        elif hasattr(item, "callspec"):
            groups[_group(item)].append(item)
    for cases in groups.values():
        spare |= set(cases) - {cases[index] for index in cover([_row(case) for case in cases])}
    return spare
