"""What the tests of both trainers share."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

ON_THIS_MACHINE = {"HF_HUB_DISABLE_TELEMETRY": "1", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ONE_WORKER = pytest.mark.xdist_group("trainers")  # the libraries take seconds to import


def contain(disabled_afterwards, scratch_settings, tmp_path, monkeypatch):
    """A fixture. Trainers write to the environment, to torch's settings and to the working directory."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, ON_THIS_MACHINE):
        yield


def lines(captured):
    return [line for line in captured.readouterr().err.splitlines() if line.startswith("fastdrop:")]


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_no_trace(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"fastdrop" in path.read_bytes().lower()]
