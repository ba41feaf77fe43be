"""Hugging Face's GradientCheckpointingLayer wraps the forward of each subclass, and only the outermost wrapper acts.

So a rule is checked against what is inside the wrapper, and a converted class gets a wrapper of its own.
"""

import sys
from typing import Any

_HOME = "transformers.modeling_layers"


def is_checkpointing(forward: Any) -> bool:
    home = getattr(forward, "__globals__", {}).get("__name__")
    return home == _HOME and forward.__code__.co_name == "forward_with_checkpointing"


def without_checkpointing(forward: Any) -> Any:
    while is_checkpointing(forward):
        forward = forward.__wrapped__
    return forward


def add_checkpointing(cls: type) -> None:
    sys.modules[_HOME].GradientCheckpointingLayer.__init_subclass__.__func__(cls)
