"""Builds the C++ runtime for the installed torch, caches it, and loads it. Without it, Python runs the plans."""

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fastdrop.runtime import extension, plans

SOURCES = Path(__file__).with_name("csrc")
NAME = "fastdrop_runtime"
PATIENCE = 300  # seconds, for a build and for the wait on another process's

# In a process of its own, where it can be given up, and where a binary that crashes on loading does no harm.
_BUILD = """
import os, sys, ninja
from torch.utils.cpp_extension import load
os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
name, source, folder, *flags = sys.argv[1:]
options = ["-O2", "-fvisibility=hidden", *flags]
load(name, [source], options, extra_ldflags=flags, build_directory=folder, with_cuda=False)
"""


class Unavailable(Exception):
    """Why there is no runtime."""


def _flags() -> list[str]:
    return shlex.split(os.environ.get("CXXFLAGS", ""))


def binary() -> Path:
    """Its name holds all that it depends on, so that an upgrade never meets an old one."""
    facts = torch.__version__, torch.version.git_version, torch.version.cuda, sysconfig.get_config_var("EXT_SUFFIX")
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.*"))]
    digest = hashlib.sha256(repr((facts, sources, Path(__file__).read_bytes(), _flags())).encode()).hexdigest()[:20]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FASTDROP_CACHE") or f"{home}/fastdrop").absolute() / f"runtime-{digest}.so"


def _sealed(code: bytes) -> bytes:
    """A library that is cut short kills the process that loads it, so each ends in its own digest."""
    return code + hashlib.sha256(code).digest()


def _build(target: Path) -> None:
    from filelock import FileLock

    compiler = (shlex.split(os.environ.get("CXX", "")) or ["c++"])[0]
    if not shutil.which(compiler):
        raise Unavailable(f"there is no C++ compiler named {compiler}")
    target.parent.mkdir(parents=True, exist_ok=True)
    log = target.with_suffix(".log")
    with FileLock(target.with_suffix(".lock"), timeout=PATIENCE):  # the system frees it when its holder dies
        if not target.exists() and not log.exists():
            print("fastdrop: building its C++ runtime for this version of torch; this happens once", file=sys.stderr)
            for stale in target.parent.glob(f"{target.stem}.build-*"):
                shutil.rmtree(stale, ignore_errors=True)
            folder = target.with_suffix(f".build-{os.urandom(4).hex()}")
            folder.mkdir()
            command = [sys.executable, "-c", _BUILD, NAME, str(SOURCES / "module.cpp"), str(folder), *_flags()]
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE)
            if done.returncode == 0:
                built = folder / f"{NAME}.so"
                built.write_bytes(_sealed(built.read_bytes()))
                built.replace(target)
            elif done.returncode > 0:  # so that each later start does not fail as slowly
                log.write_bytes(done.stdout + done.stderr)
            shutil.rmtree(folder, ignore_errors=True)
    if not target.exists():
        raise Unavailable(f"its build failed; see {log}" if log.exists() else "its build was killed")


def load(again: bool = False) -> Any:
    """The runtime's module. With `again`, a failed build or a damaged binary is built anew."""
    if extension.MISSING or os.environ.get("FASTDROP_RUNTIME") == "0":
        raise Unavailable(extension.MISSING or "FASTDROP_RUNTIME is 0")
    target = binary()
    try:
        if not target.exists():
            if again:
                target.with_suffix(".log").unlink(missing_ok=True)
            _build(target)
        if (stored := target.read_bytes()) != _sealed(stored[:-32]):
            raise ImportError(f"{target} is damaged")
        spec: Any = importlib.util.spec_from_file_location(NAME, target)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (OSError, ImportError, subprocess.TimeoutExpired) as error:
        if not (again and isinstance(error, ImportError) and os.access(target.parent, os.W_OK)):
            raise Unavailable(str(error)) from error
        target.unlink(missing_ok=True)
        return load()
    module.connect(extension.C.launcher)
    return module


@cache
def runtime() -> Any:
    """The runtime's module, or None after one warning."""
    try:
        module = load()
    except Unavailable as reason:
        if not extension.MISSING and os.environ.get("FASTDROP_RUNTIME") != "0":
            advice = "Results are the same, and small calls are slower. `python -m fastdrop` tries again"
            warnings.warn(f"fastdrop runs without its C++ runtime: {reason}. {advice}.", stacklevel=2)
        return None
    plans.signature = module.signature
    return module
