"""`enable` and `disable`. They hold for the process: a checkpoint would recompute outside any narrower scope."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path

from fastdrop.ops import aten
from fastdrop.runtime import overrides, private

_unregister: Callable[[], None] | None = None
_lock = threading.Lock()


@cache
def _cache_tag() -> str:
    """torch keys its cached graphs by the model's code, which shows neither `enable` nor what this version traces."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return f"fastdrop-{hashlib.sha256(b''.join(sources)).hexdigest()[:20]}"


def enable() -> None:
    """Makes every dropout that torch runs in this process fastdrop's. Compiled functions compile again."""
    global _unregister
    with _lock:
        if _unregister is None:
            _unregister = overrides.register(aten.overrides())
            private.retag_compiled_graphs(_cache_tag())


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
