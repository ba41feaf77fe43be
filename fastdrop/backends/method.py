"""The ways to compute a layer that has a dropout beside it."""

from enum import Enum, auto
from typing import Any

from fastdrop.backends import narrow, skip, skip_conv


class Method(Enum):
    LIBRARY = auto()  # an elementwise pass beside torch's own layer. The others make the mask as they multiply
    GEMM = auto()
    CONV = auto()
    NARROW = auto()
    SKIP = auto()
    SKIP_CONV = auto()

    def kernels(self) -> Any:
        """A module with `dropout_layer` and `dropout_layer_backward`. Triton's two also have `layer_dropout`."""
        if self in (Method.GEMM, Method.CONV):
            from fastdrop.kernels import conv, linear  # Triton takes long to import

            return linear if self is Method.GEMM else conv
        return {Method.NARROW: narrow, Method.SKIP: skip, Method.SKIP_CONV: skip_conv}[self]

    def is_recordable(self) -> bool:
        return self in (Method.LIBRARY, Method.GEMM, Method.NARROW)

    def writes_copy(self) -> bool:
        """Whether its forward kernel can copy its input as it reads it."""
        return self in (Method.GEMM, Method.NARROW)
