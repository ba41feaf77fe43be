"""The commands that setup.py gives the compilers. .ci/ship builds for real."""

import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

# It notes its arguments and makes its outputs.
COMPILER = """#!/bin/sh
case "$*" in
  --list-gpu-arch) printf 'compute_%s\\n' 75 80 86 89 90 100 120; exit ;;
  *"$REFUSED"*) [ -z "$REFUSED" ] || exit 1 ;;
esac
printf '%s\\n' "$*" >>"$0.log"
while [ $# -gt 1 ]; do
  [ "$1" != -o ] || : >"$2"
  shift
done
"""


@pytest.fixture
def setup(monkeypatch):
    pytest.importorskip("pybind11")
    monkeypatch.setattr(pytest.importorskip("setuptools"), "setup", lambda **_: None)
    for name in ("TORCH_CUDA_ARCH_LIST", "CXXFLAGS", "CXX"):
        monkeypatch.delenv(name, raising=False)
    return runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))


@pytest.fixture
def build(setup, tmp_path, monkeypatch):
    """Builds with these variables set. It returns the words of each command for c++, and of the one for nvcc."""

    def run(**variables):
        for name in ("c++", "nvcc"):
            (tmp_path / name).write_text(COMPILER)
            (tmp_path / name).chmod(0o755)
        for name, value in {"CXX": str(tmp_path / "c++"), "REFUSED": "", **variables}.items():
            monkeypatch.setenv(name, value)
        setup["build"](tmp_path / "built.so", tmp_path / "build", str(tmp_path / "nvcc"))
        assert (tmp_path / "built.so").exists()
        cxx, nvcc = ((tmp_path / f"{name}.log").read_text().splitlines() for name in ("c++", "nvcc"))
        return [shlex.split(line) for line in cxx if "-x c++" not in line], shlex.split(nvcc[-1])

    return run


ARCH_LISTS = {
    "": ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_80"],
    "Turing": ["sm_75", "compute_75"],
    "Ampere;Hopper": ["sm_80", "sm_86", "compute_86", "sm_90", "compute_90"],
    "6.0 8.9,9.0a": ["sm_89", "sm_90a"],
    "native": ["native"],
}


@pytest.mark.parametrize("wanted", ARCH_LISTS)
def test_arch_list(build, wanted):
    _, nvcc = build(TORCH_CUDA_ARCH_LIST=wanted)
    assert [word.split("=")[-1] for word in nvcc if word.startswith(("-gencode", "-arch"))] == ARCH_LISTS[wanted]


@pytest.mark.parametrize("wanted", ["", "Turing", "native"])
def test_nvcc_takes_the_flags(setup, monkeypatch, wanted):
    if not (nvcc := shutil.which("nvcc")):
        pytest.skip("needs nvcc")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", wanted)
    done = subprocess.run([nvcc, *setup["gencode_flags"](nvcc), "-fatbin", "--dryrun", "x.cu"], capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("machine", "chips"), [("x86_64", [75, 80, 90, 120]), ("aarch64", [75, 80, 90, 110, 120])])
def test_by_default_the_front_end_runs_twice_and_thor_is_for_arm(monkeypatch, request, machine, chips):
    monkeypatch.setattr("platform.machine", lambda: machine)
    flags = request.getfixturevalue("setup")["default_gencode_flags"]([75, 80, 86, 90, 110, 120])
    assert {flag.split(",")[0] for flag in flags} == {"-gencode=arch=compute_75", "-gencode=arch=compute_80"}
    assert [int(flag.split("sm_")[1]) for flag in flags if "sm_" in flag] == chips


def test_an_unreadable_arch_list_is_named(build):
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST.*'sm_90'"):
        build(TORCH_CUDA_ARCH_LIST="sm_90")


def test_cxxflags_stay_whole_and_away_from_nvcc(build):
    flag = "-Wl,-rpath,$ORIGIN"  # nvcc would split it at the commas, and ninja would expand it
    cxx, nvcc = build(CXXFLAGS=flag)
    assert all(flag in command for command in cxx) and "rpath" not in " ".join(nvcc)


def test_a_compiler_without_openmp_still_builds(build):
    cxx, _ = build(REFUSED="-fopenmp")
    assert "-shared" in cxx[-1] and not any("-fopenmp" in command for command in cxx)


@pytest.mark.parametrize("form", ["{}", "env {} -m64"])
def test_cxx_reaches_nvcc(build, tmp_path, form):
    _, nvcc = build(CXX=form.format(tmp_path / "c++"))
    assert f"-ccbin={tmp_path / 'c++'}" in nvcc
