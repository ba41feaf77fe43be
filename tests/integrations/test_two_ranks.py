"""Every rank is enabled and converted, and only the first says so."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from trainer_checks import assert_equal, contain, lines

contained = pytest.fixture(contain, autouse=True)


@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("accelerate", "lightning"))), reason="needs both trainers")
def test_ddp_under_each_trainer(capfd):
    script = Path(__file__).with_name("two_ranks.py")
    os.environ.update(PYTHONPATH=str(script.parents[2]), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    subprocess.run([sys.executable, script], check=True, timeout=600)
    assert [line.split()[4] for line in lines(capfd)] == ["BertSelfOutput,", "BertSelfOutput,", "Sequential"]
    for trainer in ("hugging_face", "lightning"):
        assert_equal(torch.load(f"{trainer}0.pt"), torch.load(f"{trainer}1.pt"))
