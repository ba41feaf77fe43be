"""The suite's own machinery: which cases run, and the check on global settings."""

import itertools

import pairwise
import pytest
import torch
import torch_settings

pytest_plugins = ["pytester"]


@pytest.mark.parametrize("sizes", [(4,), (3, 4), (7, 5, 4, 5), (2, 2, 2, 2, 2)], ids=str)
def test_a_cover_holds_every_pair_in_few_rows(sizes):
    rows = list(itertools.product(*map(range, sizes)))
    chosen = [rows[index] for index in pairwise.cover(rows)]
    for a, b in itertools.combinations_with_replacement(range(len(sizes)), 2):
        assert {(row[a], row[b]) for row in chosen} == {(row[a], row[b]) for row in rows}
    assert len(chosen) <= 2 * max(sizes) ** 2


def test_a_table_stays_whole_and_skipped_cases_cover_nothing(pytester):
    items = pytester.getitems("""
        import itertools, pytest

        @pytest.mark.parametrize("a, b, c", list(itertools.product([0, 1], repeat=3)))
        def test_table(a, b, c): pass

        @pytest.fixture(params=[pytest.param(0, marks=pytest.mark.skipif(True, reason="")), 1])
        def backend(): pass

        @pytest.mark.parametrize("a", [[0], [1]])
        @pytest.mark.parametrize("b", [0, 1])
        def test_product(backend, a, b): pass
    """)
    assert len(items) == 16 and not pairwise.redundant(items)


@pytest.mark.torch_version
@pytest.mark.parametrize(
    "change",
    [
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: torch.use_deterministic_algorithms(True, warn_only=True),
        lambda: torch.set_grad_enabled(False),
        lambda: torch.set_autocast_enabled("cpu", True),
    ],
)
def test_a_changed_setting_is_seen_and_undone(change):
    saved = torch_settings.snapshot()
    change()
    assert torch_settings.restore(saved)
    assert torch_settings.snapshot() == saved
