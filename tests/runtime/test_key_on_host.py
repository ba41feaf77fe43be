"""The key that the host works out for a GPU, against the code that torch.randint runs there."""

import ctypes
import importlib.util
import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
from torch import __file__ as torch_file

from fastdrop.runtime.extension import C

# Thread 0 of random_from_to_kernel in ATen/native/cuda/DistributionTemplates.h, with cuRAND compiled for the host.
RANDINT = """
#define QUALIFIERS static inline
#include <cuda_runtime.h>
#include <curand_kernel.h>
#include <ATen/core/TransformationHelper.h>

extern "C" int64_t randint(uint64_t seed, uint64_t offset) {
  curandStatePhilox4_32_10_t state;
  curand_init(seed, 0, offset, &state);
  const uint4 words = curand4(&state);
  return at::transformation::uniform_int_from_to<int64_t>(uint64_t(words.x) << 32 | words.y, INT64_MAX, 0);
}
"""
TORCH_HEADERS = Path(torch_file).with_name("include")
pytestmark = pytest.mark.torch_version


def test_torch_still_draws_a_large_integer_that_way():
    source = (TORCH_HEADERS / "ATen/native/cuda/DistributionTemplates.h").read_text()
    assert "curand_init(seed, idx, offset, &state);" in source
    assert "ret.x = (static_cast<uint64_t>(rand_val.x) << 32) | rand_val.y;" in source
    assert "transformation::uniform_int_from_to<scalar_t>(rand, range, base)" in source


def test_key_at_is_curands(tmp_path):
    wheels = importlib.util.find_spec("nvidia")
    found = [path for root in (wheels.submodule_search_locations if wheels else ()) for path in Path(root).glob("*")]
    folders = [path / "include" for path in found if (path / "include/curand_kernel.h").exists()]
    if not folders or not (nvcc := shutil.which("nvcc")):
        pytest.skip("needs the headers of cuRAND and of CUDA's toolkit")
    folders += [TORCH_HEADERS, Path(nvcc).resolve().parents[1] / "include", Path("/usr/local/cuda/include")]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", *(f"-I{folder}" for folder in folders), "-x", "c++", "-"]
    subprocess.run([*command, "-o", tmp_path / "randint.so"], input=RANDINT, text=True, check=True)
    randint = ctypes.CDLL(tmp_path / "randint.so").randint
    randint.argtypes, randint.restype = [ctypes.c_uint64] * 2, ctypes.c_int64
    seeds = 0, 1, 67280421310721, 2**32, 2**63, 2**64 - 1
    offsets = *range(0, 64, 4), 2**32, 2**34 - 4, 2**34, 2**63 + 4  # a generator takes only multiples of 4
    for seed, offset in itertools.product(seeds, offsets):
        assert C.key_at(seed, offset) == randint(seed, offset), (seed, offset)
