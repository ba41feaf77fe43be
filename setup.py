"""Builds fastdrop._C with ninja. The extension includes no torch header, so the build needs no torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
X86 = platform.machine() == "x86_64"
ISA_FLAGS = {"portable": []}
if X86:
    ISA_FLAGS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    ISA_FLAGS["avx512"] = [*ISA_FLAGS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprfchw"]
# On Linux, libgomp resolves to the copy that torch has loaded, so the two share one thread pool.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
SHARED = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
ARCH_NAMES = {"Ampere": "8.0;8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX", "Blackwell": "10.0;12.0+PTX"}


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=f"{home}/bin" if home else os.environ.get("PATH", "") + ":/usr/local/cuda/bin")


def gencode_flags(nvcc: str) -> list[str]:
    """Machine code for each major architecture from sm_80 and PTX for the newest, unless TORCH_CUDA_ARCH_LIST says."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if not wanted:
        known = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
        majors = sorted({int(major) for major in re.findall(r"compute_(\d+)0\b", known) if int(major) >= 8})
        wanted = ";".join(f"{major}.0" for major in majors) + "+PTX"
    for name, versions in ARCH_NAMES.items():
        wanted = wanted.replace(name, versions)
    flags = []
    for entry in wanted.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)*", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST: cannot read {entry!r}; write a list such as '8.0;9.0+PTX'")
        arch = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{arch},code=sm_{arch}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{arch},code=compute_{arch}")
    return flags


def cuda_link_flags(nvcc: str) -> list[str]:
    # nvcc may be a wrapper script, so ask it where its libraries are. The static runtime needs no driver to load.
    plan = subprocess.run([nvcc, "--dryrun", "x.o"], capture_output=True, text=True, check=True).stderr
    folders = shlex.split(" ".join(re.findall(r"#\$ LIBRARIES=(.*)", plan)))
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]


def build(target: Path, folder: Path, nvcc: str | None) -> None:
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    host = ["-fPIC", "-fvisibility=hidden", *extra]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    cxx = [*compiler, "-std=c++17", "-O3", *host]
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    steps = {}
    if nvcc:
        forwarded = [f"-Xcompiler={flag}" for flag in host]
        steps["cuda.o"] = "cuda/stream.cu", [nvcc, "-std=c++17", "-O3", "--threads=0", *forwarded, *gencode_flags(nvcc)]
    steps["bindings.o"] = "bindings.cpp", [*cxx, *includes, *["-DFD_X86"] * X86, *["-DFD_CUDA"] * bool(nvcc)]
    for isa, flags in ISA_FLAGS.items():
        for source in sorted(CSRC.glob("cpu/*.cpp")):
            steps[f"{source.stem}_{isa}.o"] = source, [*cxx, *OPENMP, *flags, "-ffp-contract=fast", f"-DFD_ISA={isa}"]
    libraries = [*SHARED, *OPENMP, *extra, *(cuda_link_flags(nvcc) if nvcc else [])]

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.ninja", "w") as file:
        writer = ninja.Writer(file)
        writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", description="compile $out")
        writer.rule("link", f"{shlex.join(compiler)} $in -o $out {ninja.escape(shlex.join(libraries))}")
        for name, (source, tool) in steps.items():
            writer.build(name, "compile", str(CSRC / source), variables={"tool": ninja.escape(shlex.join(tool))})
        writer.build(str(target), "link", list(steps))
    subprocess.run([sys.executable, "-m", "ninja", "-C", str(folder)], check=True)


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target, folder = Path(self.get_ext_fullpath(ext.name)).resolve(), Path(self.build_temp)
        if nvcc := find_nvcc():
            try:
                return build(target, folder, nvcc)
            except subprocess.CalledProcessError:
                self.warn(f"{nvcc} could not build the CUDA kernels; GPUs will use the Triton ones")
        try:
            return build(target, folder, None)
        except subprocess.CalledProcessError as error:
            raise CompileError("no working C++17 compiler; CPU tensors will use stock torch ops") from error


setup(ext_modules=[Extension("fastdrop._C", sources=[], optional=True)], cmdclass={"build_ext": NinjaBuild})
