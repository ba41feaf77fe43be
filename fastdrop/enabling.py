"""`enable` and `disable`. They hold for the process: a checkpoint would recompute outside any narrower scope."""

import threading
from collections.abc import Callable

from fastdrop.ops import aten
from fastdrop.runtime import door, overrides, private

_unregister: Callable[[], None] | None = None
_lock = threading.Lock()


def enable() -> None:
    """Makes every dropout that torch runs in this process fastdrop's. Compiled functions compile again."""
    global _unregister
    with _lock:
        if _unregister is None and private.can_enable():
            _unregister = overrides.register(aten.overrides())
            private.retag_compiled_graphs(door.graph_tag())


def disable() -> None:
    """Gives torch its own kernels, and so its own masks, back. Compiled functions compile again."""
    global _unregister
    with _lock:
        if _unregister is not None:
            _unregister()
            _unregister = None
            private.retag_compiled_graphs(None)


def is_enabled() -> bool:
    """Whether `enable` is in force."""
    return _unregister is not None
