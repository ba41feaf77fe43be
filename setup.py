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
SHARED = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared", "-ldl", "-pthread"]
ARCH_NAMES = {
    "Kepler": "3.5+PTX",
    "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=f"{home}/bin" if home else os.environ.get("PATH", "") + ":/usr/local/cuda/bin")


def default_gencode_flags(known: list[int]) -> list[str]:
    """Machine code for sm_75 and each later major architecture, and PTX for chips to come.

    The kernels use nothing newer than sm_80, so its PTX serves the later ones, and spares each a run of the front end.
    """
    archs = [arch for arch in known if arch == 75 or (arch >= 80 and arch % 10 == 0)]
    archs = [arch for arch in archs if not (X86 and arch == 110)]  # Jetson Thor's host is always an ARM
    flags = [f"-gencode=arch=compute_{min(arch, 80)},code=sm_{arch}" for arch in archs]
    return [*flags, "-gencode=arch=compute_80,code=compute_80"]


def gencode_flags(nvcc: str) -> list[str]:
    known = re.findall(r"compute_(\d+)", subprocess.check_output([nvcc, "--list-gpu-arch"], text=True))
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if wanted == "native":
        return ["-arch=native"]
    if not wanted:
        return default_gencode_flags(sorted(map(int, known)))
    for name, versions in ARCH_NAMES.items():
        wanted = re.sub(rf"{name}(\+Tegra|\+Tesla)?", versions, wanted)
    flags = []
    for entry in wanted.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)*", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST: cannot read {entry!r}; write a list such as '8.0;9.0+PTX'")
        arch = "".join(match.group(1, 2, 3))
        if match[1] + match[2] in known:  # a list made for another toolkit may name chips that this one has dropped
            flags += [
                f"-gencode=arch=compute_{arch},code={kind}_{arch}" for kind in ("sm", "compute")[: 1 + bool(match[4])]
            ]
    return flags


def cuda_includes(nvcc: str) -> list[str]:
    # nvcc may be a wrapper script, so ask it where its headers are.
    steps = subprocess.run([nvcc, "--dryrun", "x.cu"], capture_output=True, text=True, check=True).stderr
    return shlex.split(" ".join(re.findall(r"#\$ (?:SYSTEM_)?INCLUDES=(.*)", steps)))


def openmp_flags(cxx: list[str], folder: Path) -> list[str]:
    """On Linux, libgomp resolves to the copy that torch has loaded, so the two share one thread pool."""
    trial = [*cxx, "-fopenmp", "-x", "c++", "-", "-o", str(folder / "openmp")]
    source = b"int main() {\n#pragma omp parallel\n;\n}"
    works = sys.platform == "linux" and subprocess.run(trial, input=source, capture_output=True).returncode == 0
    return ["-fopenmp"] * works


def build(target: Path, folder: Path, nvcc: str | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    compiler, extra = shlex.split(os.environ.get("CXX", "c++")), shlex.split(os.environ.get("CXXFLAGS", ""))
    openmp, includes = openmp_flags(compiler, folder), [pybind11.get_include(), sysconfig.get_path("include")]
    features = ["-DFD_X86"] * X86 + ["-DFD_CUDA"] * bool(nvcc)
    steps = {}

    def cxx(level: str, *flags: str) -> list[str]:
        return [*compiler, "-std=c++17", level, "-fPIC", "-fvisibility=hidden", *extra, "-c", *flags]

    if nvcc:
        host = next(word for word in reversed(compiler) if not word.startswith("-"))  # past ccache and its like
        fatbin = [nvcc, "-std=c++17", "-O3", "--threads=0", f"-ccbin={host}", *gencode_flags(nvcc), "-fatbin"]
        steps["elementwise.fatbin"] = "cuda/elementwise.cu", fatbin
        steps["cuda.o"] = "cuda/elementwise_host.cpp", cxx("-O1", "-fno-strict-aliasing", *cuda_includes(nvcc))
    # The bindings only build jobs and pass calls on. pybind11 compiles fastest at this level.
    steps["bindings.o"] = "bindings.cpp", cxx("-Og", *(f"-I{folder}" for folder in includes), *features)
    steps["launch.o"] = "launch.cpp", cxx("-O3")
    for isa, flags in ISA_FLAGS.items():
        steps[f"{isa}.o"] = "cpu/all.cpp", cxx("-O3", *openmp, *flags, "-ffp-contract=fast", f"-DFD_ISA={isa}")

    with open(folder / "build.ninja", "w") as file:
        writer = ninja.Writer(file)
        writer.rule("compile", "$tool -MD -MF $out.d $in -o $out", depfile="$out.d", description="compile $out")
        writer.rule("link", f"{shlex.join(compiler)} $in -o $out {ninja.escape(shlex.join(SHARED + openmp + extra))}")
        for name, (source, tool) in steps.items():
            embedded = ["elementwise.fatbin"] * (name == "cuda.o")
            writer.build(
                name, "compile", str(CSRC / source), embedded, variables={"tool": ninja.escape(shlex.join(tool))}
            )
        writer.build(str(target), "link", [name for name in steps if name.endswith(".o")])
    subprocess.run([sys.executable, "-m", "ninja", "-C", str(folder)], check=True)


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target, folder = Path(self.get_ext_fullpath(ext.name)).resolve(), Path(self.build_temp)
        if nvcc := find_nvcc():
            try:
                return build(target, folder, nvcc)
            except (subprocess.CalledProcessError, OSError):
                self.warn(f"{nvcc} could not build the CUDA kernels; GPUs will use the Triton ones")
        try:
            return build(target, folder, None)
        except (subprocess.CalledProcessError, OSError) as error:
            raise CompileError("no working C++17 compiler; CPU tensors will use stock torch ops") from error


setup(ext_modules=[Extension("fastdrop._C", sources=[], optional=True)], cmdclass={"build_ext": NinjaBuild})
