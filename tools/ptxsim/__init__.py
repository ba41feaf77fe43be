"""Runs the PTX that Triton compiles for sm_80 or sm_90 on CPU tensors, in NumPy."""

from tools.ptxsim.launch import Launch, simulate
from tools.ptxsim.memory import Fault

__all__ = ["Fault", "Launch", "simulate"]
