"""What every callback does when training starts."""

import sys
from collections import Counter

from torch import nn

from fastdrop.conversion._convert import convert, own_class
from fastdrop.conversion._fusions import label
from fastdrop.conversion.classes import is_converted_dropout, stock_of
from fastdrop.enabling import enable, is_enabled


def summary(model: nn.Module) -> str:
    """One line on what is converted."""
    blocks = Counter(label(each) for each in model.modules() if stock_of(own_class(each)) is not own_class(each))
    dropouts = sum(is_converted_dropout(module) and module.p != 0 for module in model.modules())
    listed = ", ".join(f"{count} {name}" for name, count in blocks.most_common()) or "no block"
    state = "enabled" if is_enabled() else "not enabled"
    return f"fastdrop: {state}; converted {listed} and {dropouts} dropout module{'s' * (dropouts != 1)} with p > 0"


def adopt(model: nn.Module, is_first_rank: bool) -> None:
    """Nothing undoes this. Hugging Face has no hook for an error, and `disable` would break another thread's step."""
    enable()
    convert(model)
    if is_first_rank:
        print(summary(model), file=sys.stderr)  # Python's and Hugging Face's loggers hide INFO by default
