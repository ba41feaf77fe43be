"""Trains a few steps with an installed fastdrop. The argument says which kernels it must have: cuda, cpu or none."""

import subprocess
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import fastdrop
from fastdrop.backends import native
from fastdrop.runtime import extension, loader

package = Path(fastdrop.__file__).parent
assert package.is_relative_to(sys.prefix), package
for name in ("py.typed", "kernels/mask.py", "runtime/csrc/module.cpp", "runtime/csrc/node.h"):
    assert (package / name).is_file(), name
assert [path.name for path in package.parent.iterdir() if path.is_dir() and not path.suffix] == ["fastdrop"]
built = "none" if extension.MISSING else "cuda" if native.has_cuda() else "cpu"
assert built == sys.argv[1], (built, extension.MISSING)

torch.manual_seed(0)
model = fastdrop.convert(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1)))
optimizer, x, losses = torch.optim.Adam(model.parameters(), 0.01), torch.randn(128, 8), []
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(50):
        optimizer.zero_grad()
        losses.append((model(x) - x[:, :1]).square().mean())
        losses[-1].backward()
        optimizer.step()
assert (loader.runtime() is None) == (built == "none")
assert losses[-1] < losses[0] / 5
assert sum("fastdrop" in str(warning.message) for warning in caught) == (built == "none")
is_enabled = "import sys, torch; sys.exit(not sys.modules['fastdrop'].is_enabled())"
subprocess.run([sys.executable, "-W", "ignore", "-m", "fastdrop", "-c", is_enabled], check=True)
print(f"torch {torch.__version__}, kernels: {built}, loss {losses[0].item():.2f} to {losses[-1].item():.2f}")
