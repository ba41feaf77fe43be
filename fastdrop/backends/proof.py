"""Has a family of GPU kernels checked before its first use on a chip, and remembers the verdict.

The check, from `selfcheck`, runs in a child process. There it shares no generator, allocator, mode, hook or CUDA graph
capture with the caller, and a kernel that crashes or corrupts its CUDA context harms nobody.
"""

import hashlib
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from fastdrop.runtime import door, extension, loader

TIMEOUT = 300  # seconds, for a check and for the wait on another process's
STARTED, ANSWER = "fastdrop's check has started", "fastdrop's verdict: "  # what the child prints
# How CUDA, cuBLAS, C++ and torch's CPU allocator report it, and how Triton reports a killed ptxas.
OUT_OF_MEMORY = re.compile("out.of.memory|alloc_failed|bad_alloc|can't allocate|error code -9", re.IGNORECASE)

# It takes the parent's import path first, so that both have the same torch and fastdrop.
_CHILD = "import sys; job, *sys.path = sys.argv[1:]; from fastdrop.selfcheck import child"
_PACKAGE = Path(__file__).parents[1]
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE


class Verdict(NamedTuple):
    fault: str | None  # None if the kernels passed
    is_final: bool = True  # False if the check could not run, which says nothing about the kernels


class Trial(NamedTuple):
    """What one verdict is about."""

    family: str  # a name in `selfcheck.families`
    dtype: torch.dtype | None = None  # None for all of the family's

    def __str__(self) -> str:
        return f"{self.family} kernels" + (f" in {_name(self.dtype)}" if self.dtype else "")

    def run_in_child(self, device: torch.device) -> Verdict:
        job = json.dumps([self.family, self.dtype and _name(self.dtype), device.index, identity(device)])
        path = *sys.path, str(_PACKAGE.parent)  # the program may have left the checkout that it started in
        command = [sys.executable, "-Wignore", "-c", f"{_CHILD}; child.main(job)", job, *path]
        # PYTHONPATH could enable fastdrop there. The runtime is built here, where the user is told why that is slow.
        variables = {"FASTDROP_CHECK": "0", "PYTHONPATH": "", "FASTDROP_RUNTIME": "1" if loader.runtime() else "0"}
        try:
            done = subprocess.run(command, input=b"", env=os.environ | variables, capture_output=True, timeout=TIMEOUT)
        except OSError as error:
            return Verdict(f"its process did not start: {error}", is_final=False)
        except subprocess.TimeoutExpired:
            return Verdict(f"it took over {TIMEOUT} s", is_final=False)
        output, errors = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        if answer := re.search(f"{ANSWER}(.*)\n", output):
            return Verdict(*json.loads(answer[1]))
        crashed = STARTED in output and -done.returncode in _CRASHES and not OUT_OF_MEMORY.search(errors)
        return Verdict(f"its process ended with status {done.returncode}: {errors.strip()[-1000:]}", is_final=crashed)

    def file(self, device: torch.device) -> Path:
        digest = hashlib.sha256(ascii((str(self), _setting(device))).encode()).hexdigest()[:20]
        return loader.binary().with_name(f"check-{digest}.json")

    def remember(self, device: torch.device, verdict: Verdict) -> None:
        if verdict.is_final:
            record = {"checked": str(self), "with": _setting(device), "fault": verdict.fault}
            with suppress(OSError):  # then each process checks for itself
                self.file(device).parent.mkdir(parents=True, exist_ok=True)
                self.file(device).write_text(json.dumps(record))

    def recall(self, device: torch.device) -> Verdict | None:
        try:
            return Verdict(json.loads(self.file(device).read_text())["fault"])
        except (OSError, ValueError, LookupError, TypeError):  # absent, half written or damaged
            return None

    def verdict(self, device: torch.device) -> Verdict:
        """Of several processes that start together, one checks and the others read its verdict."""
        if known := self.recall(device):
            return known
        from filelock import FileLock

        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # a folder that is read-only, or has no locks
                stack.enter_context(FileLock(self.file(device).with_suffix(".lock"), timeout=TIMEOUT))
            if not (verdict := self.recall(device)):
                print(f"fastdrop: checking its {self} on this GPU", file=sys.stderr)
                self.remember(device, verdict := self.run_in_child(device))
        return verdict


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


@cache
def _build() -> str:
    files = sorted(loader.SOURCES.glob("*.*"))
    files += [] if extension.MISSING else [Path(extension.C.__file__)]
    return hashlib.sha256(b"".join([door.version_tag().encode(), *map(Path.read_bytes, files)])).hexdigest()[:12]


@cache
def _driver() -> str:
    """The path of the loaded library, which holds the driver's release. CUDA's own version number does not."""
    with suppress(OSError):
        mapped = Path("/proc/self/maps").read_text(errors="replace")
        return " ".join(sorted(set(re.findall(r"/\S*libcuda\.so\S*", mapped))))
    return "unknown"


def identity(device: torch.device) -> str:
    """The chip and the code, on which a parent and its child must agree."""
    chip = torch.cuda.get_device_name(device)
    return f"{chip}, torch {torch.__version__}, Triton {version('triton')}, fastdrop build {_build()}"


def _setting(device: torch.device) -> str:
    """All that a verdict depends on."""
    given = [f"{name}={os.environ[name]}" for name in ("TRITON_PTXAS_PATH", "TRITON_INTERPRET") if name in os.environ]
    return ", ".join([identity(device), f"driver {_driver()}", *given])


_passed: dict[tuple[Trial, str], bool] = {}  # by chip. An answer never changes, as a checkpoint must recompute alike
_lock = threading.Lock()


def holds(family: str, device: torch.device, dtype: torch.dtype | None = None) -> bool:
    """Whether this family may serve on this GPU. The first call waits for its check, and warns if it may not."""
    if os.environ.get("FASTDROP_CHECK") == "0":
        return True
    trial, chip = Trial(family, dtype), torch.cuda.get_device_name(device)
    with _lock:
        if (trial, chip) in _passed:
            return _passed[trial, chip]
        verdict = trial.verdict(device)
        _passed[trial, chip] = verdict.fault is None
    if verdict.fault is not None:
        if verdict.is_final:
            what, advice = "failed their check", "Please report this warning, with the output of `python -m fastdrop`"
        else:
            what, advice = "could not be checked", "Run `python -m fastdrop` once while the GPU is free"
        message = f"fastdrop's {trial} {what}, so slower ones serve instead. {advice}."
        warnings.warn(f"{message}\n{_setting(device)}\n{verdict.fault}", stacklevel=2)
    return verdict.fault is None
