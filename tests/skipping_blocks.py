"""What the tests of converted blocks that skip have in common."""

import pytest
import torch
import vision_zoo
from model_zoo import step
from vision_zoo import paths, with_fastdrop_decisions

import fastdrop
from fastdrop.ops import drop_path


def record_rows(monkeypatch):
    """A fixture: how many samples each branch ran on."""
    seen, merge = [], drop_path.merge

    def spy(key, p, y, *others, **options):
        seen.extend([len(y)] * (options.get("weighting") != "ONES"))
        return merge(key, p, y, *others, **options)

    monkeypatch.setattr(drop_path, "merge", spy)
    return seen


def blocks(model):
    """Those with a drop path that drops."""
    dropping = [path for path in paths(model) if getattr(path, vision_zoo.rate_name(path))]
    return [module for module in model.modules() if any(child in dropping for child in module.children())]


def assert_same(case, change=lambda model: None, **options):
    """Converts the case, applies `change` to it and to its stock twin, and compares a step of each."""
    stock = with_fastdrop_decisions(case)
    fastdrop.convert(case.model)
    for model in (stock.model, case.model):
        torch.manual_seed(0)
        change(model)
    found, expected = step(case), step(stock)
    torch.testing.assert_close(found, expected, **options)
    assert found["out"].stride() == expected["out"].stride()


def vit_block(**options):
    blocks = pytest.importorskip("timm.models.vision_transformer")
    return fastdrop.convert(blocks.Block(8, 2, drop_path=0.5, **options))
