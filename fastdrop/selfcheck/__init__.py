"""`python -m fastdrop`: prints versions, builds the C++ runtime, and checks every family of kernels afresh."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

from fastdrop.backends import native, triton
from fastdrop.backends.proof import Trial, Verdict
from fastdrop.comparison._report import versions
from fastdrop.runtime import extension, loader
from fastdrop.runtime.drop import Backend
from fastdrop.selfcheck.families import ON_CPU, ON_GPU, Family

MOST_CHILDREN = 8  # each holds a CUDA context


def _why_not(family: Family, device: torch.device) -> str | None:
    if family.backend is Backend.NATIVE:
        return native.why_not(device)
    fits = family.is_elementwise or triton.has_tensor_cores(device)
    return triton.why_not(device) or (None if fits else "they need sm_80 or newer")


def _trials(table: dict[str, Family], device: torch.device) -> list[Trial]:
    trials = []
    for name, family in table.items():
        if reason := _why_not(family, device):
            print(f"  {name} kernels: not used: {reason}")
        elif family.is_elementwise or device.type == "cpu":
            trials.append(Trial(name))
        else:
            trials += [Trial(name, dtype) for dtype in family.dtypes]
    return trials


def _report(trial: Trial, verdict: Verdict) -> bool:
    print(f"  {trial} match the reference" if verdict.fault is None else f"  FAILED in the {trial}: {verdict.fault}")
    return verdict.fault is None


def _check_cpu() -> list[bool]:
    print("cpu" if extension.MISSING else f"cpu ({native.instruction_set()}, {torch.get_num_threads()} threads)")
    device = torch.device("cpu")
    return [_report(trial, ON_CPU[trial.family].check(device)) for trial in _trials(ON_CPU, device)]


def _check_gpu(device: torch.device) -> list[bool]:
    print(f"{device} ({torch.cuda.get_device_name(device)})")
    trials, passed = _trials(ON_GPU, device), []
    with ThreadPoolExecutor(min(MOST_CHILDREN, os.cpu_count() or 1)) as pool:
        verdicts = list(pool.map(lambda trial: trial.run_in_child(device), trials))
    for trial, verdict in zip(trials, verdicts, strict=True):
        if not verdict.is_final:  # the GPU may have room for only one process
            verdict = ON_GPU[trial.family].check(device, trial.dtype)
        trial.remember(device, verdict)
        passed.append(_report(trial, verdict))
    return passed


def main() -> int:
    print(versions())
    try:
        print(f"Plans run in the C++ runtime, {loader.load(again=True).__file__}")
    except loader.Unavailable as reason:
        print(f"Plans run in Python, without the C++ runtime: {reason}")
    passed = _check_cpu()
    chips = {torch.cuda.get_device_name(index): index for index in reversed(range(torch.cuda.device_count()))}
    for index in sorted(chips.values()):  # the first GPU of each kind
        passed += _check_gpu(torch.device("cuda", index))
    if not torch.cuda.is_available():
        print(f"cuda: torch sees no GPU; fastdrop's CUDA kernels were {'' if native.has_cuda() else 'not '}built")
    return int(not all(passed))
