"""What the GPU kernels compile to. It needs no GPU."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest

from benchmarks.kernel_report import SHARED_BYTES, TMEM_COLUMNS
from fastdrop.backends import native
from fastdrop.kernels import tuning
from fastdrop.kernels.lora import ONE_READ_RANK


def report(arguments):
    """From another process, because this one may have Triton interpreting."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks", "kernels", "--json", *arguments.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def products(rows):
    return [row for row in rows if row["function"].startswith(("masked", "both", "up_", "conv"))]


def sampled(names, sample, *axes):
    """A kernel takes a second to compile, so even pairs are too many: the axes' product waits for --exhaustive."""
    product = [pytest.param(*case, marks=pytest.mark.exhaustive) for case in itertools.product(*axes)]
    return pytest.mark.parametrize(names, [*sample, *product])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.slow
def test_cuda_kernels_are_built_and_lean():
    assert native.has_cuda()
    rows = {row["kernel"]: row for row in report("--families")}
    assert len(rows) == 3 and all(row["wide_loads"] and not row["spilled_bytes"] for row in rows.values())
    assert rows["cuda plain"]["per_element"] <= 16


@sampled(
    ("family", "dtype", "others"),
    [
        ("linear", "bfloat16", "16"),
        ("linear", "float16", "64"),
        ("lora", "bfloat16", "16"),
        ("conv", "bfloat16", "64"),
    ],
    ["linear", "conv"],
    ["bfloat16", "float16"],
    ["16 32 64 1024"],
)
@pytest.mark.slow
def test_16_bit_products_on_sm_90(family, dtype, others):
    rows = products(report(f"--families {family} --dtype {dtype} --others {others}"))
    assert rows
    for row in rows:
        assert row["tensor_cores"] and row["wide_loads"] and not row["spilled_bytes"], row
        assert row["shared_bytes"] <= SHARED_BYTES[90], row


@sampled(
    ("dtype", "options"),
    [("float32", "--others 16 --families linear"), ("tf32", "--others 1024 --families conv")],
    ["float32", "tf32"],
    ["--others 16 1024"],
)
@pytest.mark.slow
def test_only_tf32_puts_fp32_on_tensor_cores(dtype, options):
    rows = products(report(f"--dtype {dtype} {options} --activation silu"))
    assert {row["tensor_cores"] for row in rows} == {dtype == "tf32"}


@sampled(
    ("arch", "options"),
    [
        (86, "--others 1024 --activation relu"),  # the least memory, and a saved tensor beside the operand
        pytest.param(80, "--others 1024 --families conv", marks=pytest.mark.torch_version),
        (100, "--others 1024 --families linear --activation relu"),
    ],
    [80, 86, 90, 100],
    [f"--others 1024 64{activation}" for activation in ("", " --activation relu")],
)
@pytest.mark.slow
def test_the_largest_tiles_fit_in_shared_and_tensor_memory(arch, options):
    rows = report(f"--arch {arch} {options}")
    assert products(rows) and [row for row in rows if row["shared_bytes"] > SHARED_BYTES[arch]] == []
    assert [row for row in rows if row["tmem_columns"] > TMEM_COLUMNS] == []


@sampled(("arch", "mask"), [(90, "padded")], [80, 86, 90], ["padded", "causal", "learned"])
@pytest.mark.slow
@pytest.mark.torch_version
def test_attentions_main_loops_spill_nothing_at_width_64(arch, mask):
    rows = report(f"--arch {arch} --families attention --others 64 --only {mask}")
    rows = [row for row in rows if row["function"].startswith("attention")]
    assert len(rows) == 3
    for row in rows:
        assert row["tensor_cores"] and row["wide_loads"] and not row["loop_spills"], row
        assert row["shared_bytes"] <= SHARED_BYTES[arch], row


@pytest.mark.parametrize("role", sorted({*tuning._NARROW, *tuning._WIDE}))
def test_the_smallest_chip_has_a_tile_for_every_product(role):
    chip = tuning.Chip(1, min(SHARED_BYTES.values()))
    for other in {"both": (1, 32, 64), "unmasked_both": (1, ONE_READ_RANK)}.get(role, (1, 32, 64, 128, 4096)):
        assert tuning.tiles(role, other, False, role in ("input", "transposed", "window_transposed"), chip), other
