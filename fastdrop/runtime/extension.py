"""fastdrop._C, which pip builds: the CPU and CUDA kernels, and the launching of any kernel."""

import importlib
from typing import Any

C: Any = None
MISSING: str | None = None
try:
    C = importlib.import_module("fastdrop._C")
except ImportError as error:
    MISSING = f"the compiled extension did not load ({error}); reinstall with a C++17 compiler"
