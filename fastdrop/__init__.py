"""Dropout for PyTorch that makes its mask inside the kernel and never stores it."""

from fastdrop import startup

# Before torch loads: that takes seconds, and under OMP_PROC_BIND it pins the process to one core, even across an exec.
if startup.is_being_launched():
    startup.exec_python()

from fastdrop import functional
from fastdrop.comparison import compare
from fastdrop.conversion import convert, explain, revert
from fastdrop.dropouts import Dropout, Dropout1d, Dropout2d, Dropout3d
from fastdrop.enabling import disable, enable, is_enabled
from fastdrop.functional import keep_mask
from fastdrop.layers import (
    ConvDropout1d,
    ConvDropout2d,
    ConvDropout3d,
    DropoutConv1d,
    DropoutConv2d,
    DropoutConv3d,
    DropoutLinear,
    LinearDropout,
    ResidualDropPath,
)
from fastdrop.runtime.forcing import use_backend
from fastdrop.runtime.key import new_key
from fastdrop.sequential import Sequential

__all__ = [
    "ConvDropout1d",
    "ConvDropout2d",
    "ConvDropout3d",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "DropoutConv1d",
    "DropoutConv2d",
    "DropoutConv3d",
    "DropoutLinear",
    "LinearDropout",
    "ResidualDropPath",
    "Sequential",
    "compare",
    "convert",
    "disable",
    "enable",
    "explain",
    "functional",
    "is_enabled",
    "keep_mask",
    "new_key",
    "revert",
    "use_backend",
]
