"""Builds the C++ runtime for the installed torch, caches it, and loads it. Without it, Python runs the plans."""

import hashlib
import importlib.machinery
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from fastdrop.runtime import extension, plans

SOURCES = Path(__file__).with_name("csrc")
NAME = "fastdrop_runtime"
PATIENCE = 300  # seconds, for a build and for the wait on another process's

# A new binary is first loaded in a process of its own, where a crash does no harm.
_TRIAL = """
import sys
name, file, *sys.path = sys.argv[1:]
import importlib.machinery, importlib.util, torch
loader = importlib.machinery.ExtensionFileLoader(name, file)
loader.exec_module(importlib.util.module_from_spec(importlib.util.spec_from_loader(name, loader)))
"""
_locks: dict[int, threading.Lock] = {}  # by process id, as a fork may copy one that another thread holds


class Unavailable(Exception):
    """Why there is no runtime."""


def _flags() -> list[str]:
    return shlex.split(os.environ.get("CXXFLAGS", ""))


def binary() -> Path:
    """Its name holds all that it depends on, so that an upgrade never meets an old one."""
    python = importlib.machinery.EXTENSION_SUFFIXES[0]  # sysconfig gives None while another thread first reads it
    facts = torch.__version__, torch.version.git_version, torch.version.cuda, python
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.*"))]
    digest = hashlib.sha256(repr((facts, sources, Path(__file__).read_bytes(), _flags())).encode()).hexdigest()[:20]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FASTDROP_CACHE") or f"{home}/fastdrop").absolute() / f"runtime-{digest}.so"


def _sealed(code: bytes) -> bytes:
    """A library that is cut short kills the process that loads it, so each ends in its own digest."""
    return code + hashlib.sha256(code).digest()


def _compile(compiler: list[str], output: Path) -> None:
    """One call of the compiler. torch.utils.cpp_extension needs ninja, and breaks on a space in torch's path."""
    root = Path(torch.__file__).parent
    includes = root / "include", root / "include/torch/csrc/api/include", sysconfig.get_path("include", "posix_prefix")
    options = ["-std=c++2a"]  # C++20, under the name that GCC 9 knows too
    options += ["-O2", "-fPIC", "-fvisibility=hidden", f"-DTORCH_EXTENSION_NAME={NAME}"]
    options += [f"-isystem{folder}" for folder in includes]
    linking = ["-shared", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
    linking += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    run = partial(subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE, check=True)
    run([*compiler, *options, *_flags(), SOURCES / "module.cpp", "-o", output, *linking])
    # Through PYTHONPATH, `python -m fastdrop` would enable the trial too, which would then wait for this build.
    run([sys.executable, "-c", _TRIAL, NAME, output, *sys.path], env=os.environ | {"PYTHONPATH": ""})


def _build(target: Path) -> None:
    from filelock import FileLock

    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise Unavailable(f"there is no C++ compiler named {compiler[0]}")
    target.parent.mkdir(parents=True, exist_ok=True)
    log = target.with_suffix(".log")
    with FileLock(target.with_suffix(".lock"), timeout=PATIENCE):  # the system frees it when its holder dies
        if not target.exists() and not log.exists():
            print("fastdrop: building its C++ runtime for this version of torch; this happens once", file=sys.stderr)
            built = target.with_suffix(f".build-{os.urandom(4).hex()}")  # a killed builder's compiler may live on
            try:
                _compile(compiler, built)
                built.write_bytes(_sealed(built.read_bytes()))
                built.replace(target)
            except subprocess.CalledProcessError as error:
                # The log keeps later starts from failing as slowly. A build that was killed may succeed next time.
                if -error.returncode not in (signal.SIGKILL, signal.SIGTERM):
                    log.write_bytes(error.stdout + error.stderr + os.fsencode(f"{error}\n"))
            finally:
                for leftover in target.parent.glob(f"{target.stem}.build-*"):
                    leftover.unlink(missing_ok=True)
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
def _load_or_warn() -> Any:
    try:
        module = load()
    except Unavailable as reason:
        if not extension.MISSING and os.environ.get("FASTDROP_RUNTIME") != "0":
            advice = "Results are the same, and small calls are slower. `python -m fastdrop` tries again"
            warnings.warn(f"fastdrop runs without its C++ runtime: {reason}. {advice}.", stacklevel=3)
        return None
    plans.signature = module.signature
    return module


def runtime() -> Any:
    """The runtime's module, or None after one warning."""
    with _locks.setdefault(os.getpid(), threading.Lock()):  # `cache` alone lets each thread make the first call
        return _load_or_warn()
