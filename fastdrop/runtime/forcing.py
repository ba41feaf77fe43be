"""`use_backend`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fastdrop.runtime.drop import Backend

BACKENDS = {"reference": Backend.REFERENCE, "native": Backend.NATIVE, "triton": Backend.TRITON}

blocks: dict[object, Backend] = {}  # the open ones of all threads, oldest first
_newest: Backend | None = None
_lock = threading.Lock()


class _Own(threading.local):
    backend: Backend | None = None


_own = _Own()


def forced() -> Backend | None:
    """This thread's choice. Threads with none follow the newest, as autograd's must when they recompute."""
    return _newest and (_own.backend or _newest)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Serves every call in this process with one backend, and raises where that backend cannot."""
    global _newest
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {tuple(BACKENDS)}, not {name!r}")
    block, outer = object(), _own.backend
    with _lock:
        blocks[block] = _newest = _own.backend = BACKENDS[name]
    try:
        yield
    finally:
        with _lock:
            del blocks[block]
            _own.backend, _newest = outer, next(reversed(blocks.values()), None)
