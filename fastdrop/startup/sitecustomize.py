"""Calls `fastdrop.enable()` once this process has imported torch. Python runs it at startup, from PYTHONPATH.

Every Python process below `python -m fastdrop` runs it, so it imports next to nothing and suits Python 3.6.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _after_import(name: str) -> None:
    """Imports fastdrop after torch, and enables it once its import ends: that import may be what asked for torch."""
    try:
        import fastdrop

        if name == "fastdrop":
            fastdrop.enable()
    except Exception as error:  # the program's `import torch` must not fail
        if not (isinstance(error, ModuleNotFoundError) and error.name == "fastdrop"):  # another environment
            print(f"fastdrop is not enabled in {sys.executable}: {error!r}", file=sys.stderr)


class _Loader:
    """Wraps a module's loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _after_import(module.__name__)


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ("torch", "fastdrop"):
            return None
        if name == "fastdrop" and os.environ.get("FASTDROP_LAUNCHED_FROM") == sys.prefix:
            # The launcher's own copy, which it may have found in the working directory. Other environments use theirs.
            path = [os.path.dirname(os.path.dirname(_FOLDER))]
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


def _run_hidden_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)  # the import that is running this file looks it up


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    sys.meta_path.insert(0, _Finder())
    if "torch" in sys.modules:  # a .pth file has imported it
        _after_import("fastdrop")
    _run_hidden_sitecustomize()
