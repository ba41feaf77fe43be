"""Checks a family of GPU kernels before its first use on a chip, and remembers the verdict.

The check runs in a child process. There it shares no generator, allocator, autograd mode or CUDA graph capture with the
caller, and a kernel that crashes or corrupts its CUDA context harms nobody.
"""

import hashlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from fastdrop.backends import triton
from fastdrop.runtime import extension, loader
from fastdrop.runtime.drop import Backend

TIMEOUT = 300  # seconds, for a check and for the wait on another process's

# It takes the parent's import path before it imports anything, so that both have the same torch and fastdrop.
_CHILD = "import sys; sys.path[:] = sys.argv[1:]; import pickle; pickle.load(sys.stdin.buffer)()"
_PACKAGE = Path(__file__).parents[1]
_ANSWER = "fastdrop's verdict: "
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE
_OUT_OF_MEMORY = re.compile("out.of.memory|alloc_failed|can't allocate", re.IGNORECASE)  # CUDA, cuBLAS, the CPU


class Family(NamedTuple):
    """Kernels that are checked together, and give way together."""

    name: str
    backend: Backend
    dtypes: tuple[torch.dtype, ...]
    check: Callable[[torch.device, torch.dtype], None]  # raises if they are wrong. It must be picklable


class Verdict(NamedTuple):
    fault: str | None  # None if the kernels passed
    is_final: bool = True  # False if the check could not run, which says nothing about the kernels


class Trial(NamedTuple):
    """One check of a family, with one verdict."""

    family: Family
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, family: Family, dtype: torch.dtype) -> "Trial":
        """Triton takes seconds to compile for each dtype. Kernels that pip has built are checked in all at once."""
        return cls(family, family.dtypes if family.backend is Backend.NATIVE else (dtype,))

    def __str__(self) -> str:
        return f"{self.family.name} kernels in {', '.join(str(dtype).removeprefix('torch.') for dtype in self.dtypes)}"

    def run_here(self, device: torch.device) -> Verdict:
        try:
            for dtype in self.dtypes:
                self.family.check(device, dtype)
        except Exception as error:  # a compiler or a driver can fail in any way
            is_shortage = isinstance(error, (OSError, MemoryError)) or _OUT_OF_MEMORY.search(str(error))
            return Verdict(f"{type(error).__name__}: {str(error).strip()[-1000:]}", is_final=not is_shortage)
        return Verdict(None)

    def run_in_child(self, device: torch.device) -> Verdict:
        loader.runtime()  # or the child would build it, and nobody would say why that takes so long
        job = pickle.dumps(partial(_answer, self, device, (_chip(device), _build())))
        command = [
            sys.executable,
            "-c",
            _CHILD,
            *sys.path,
            str(_PACKAGE.parent),
        ]  # the program may have left a checkout
        environment = os.environ | {"FASTDROP_CHECK": "0", "PYTHONPATH": ""}
        try:
            done = subprocess.run(command, input=job, env=environment, capture_output=True, timeout=TIMEOUT)
        except OSError as error:
            return Verdict(f"its process did not start: {error}", is_final=False)
        except subprocess.TimeoutExpired:
            return Verdict(f"it took over {TIMEOUT} s", is_final=False)
        if answer := re.search(f"{_ANSWER}(.*)".encode(), done.stdout):
            return Verdict(*json.loads(answer[1]))
        last_words = done.stderr.decode(errors="replace").strip()[-1000:]
        return Verdict(f"its process ended with status {done.returncode}: {last_words}", -done.returncode in _CRASHES)

    def setting(self, device: torch.device) -> str:
        """All that the verdict depends on."""
        compiler = f", Triton {triton.version()}" if self.family.backend is Backend.TRITON else ""
        return f"{_chip(device)}, driver {_driver()}, torch {torch.__version__}{compiler}, fastdrop build {_build()}"

    def file(self, device: torch.device) -> Path:
        digest = hashlib.sha256(ascii((str(self), self.setting(device))).encode()).hexdigest()[:20]
        return loader.binary().with_name(f"check-{digest}.json")

    def remember(self, device: torch.device, verdict: Verdict) -> None:
        if verdict.is_final:
            record = {"checked": str(self), "with": self.setting(device), "fault": verdict.fault}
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
        from filelock import FileLock

        if known := self.recall(device):
            return known
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # a folder that is read-only, or has no locks
                stack.enter_context(FileLock(self.file(device).with_suffix(".lock"), timeout=TIMEOUT))
            if not (verdict := self.recall(device)):
                self.remember(device, verdict := self.run_in_child(device))
        return verdict


def _answer(trial: Trial, device: torch.device, chip_and_build: tuple[str, str]) -> None:
    """The child's work. What fails before the check, such as a GPU in exclusive mode, gives no verdict."""
    if (_chip(device), _build()) != chip_and_build:
        sys.exit("CUDA_VISIBLE_DEVICES, the import path or fastdrop has changed since the program started")
    torch.cuda.set_device(device)
    torch.ones(1, device=device)
    torch.set_num_threads(1)
    torch.backends.cudnn.enabled = False  # slow to load, and no fault of its own is a fault of these kernels
    print(_ANSWER + json.dumps(trial.run_here(device)), flush=True)


def _chip(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


@cache
def _driver() -> str:
    """The path of the loaded library, which holds the driver's release. CUDA's own version number does not."""
    with suppress(OSError):
        mapped = Path("/proc/self/maps").read_text(errors="replace")
        return " ".join(sorted(set(re.findall(r"/\S*libcuda\.so\S*", mapped))))
    return "unknown"


@cache
def _build() -> str:
    files = sorted([*_PACKAGE.glob("*.py"), *_PACKAGE.glob("*/*.py"), *loader.SOURCES.glob("*.*")])
    files += [] if extension.MISSING else [Path(extension.C.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


FAMILIES: dict[str, Family] = {}  # `families` fills it, because the checks call the public functions
_passed: dict[tuple[Trial, str], bool] = {}  # by chip. It never changes its answer: a checkpoint must recompute alike
_lock = threading.Lock()


def holds(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this family may serve on this GPU. The first call waits for its check, and warns if it may not."""
    family = FAMILIES[name]
    if os.environ.get("FASTDROP_CHECK") == "0":
        return True
    trial = Trial.of(family, dtype)
    entry = trial, _chip(device)
    with _lock:
        if entry in _passed:
            return _passed[entry]
        verdict = trial.verdict(device)
        _passed[entry] = verdict.fault is None
    if verdict.fault is not None:
        if verdict.is_final:
            what, advice = "failed their check", "Please report this warning, with the output of `python -m fastdrop`"
        else:
            what, advice = "could not be checked", "Run `python -m fastdrop` once while the GPU is free"
        message = f"fastdrop's {trial} {what}, so slower ones serve instead. {advice}."
        warnings.warn(f"{message}\n{trial.setting(device)}\n{verdict.fault}", stacklevel=2)
    return verdict.fault is None
