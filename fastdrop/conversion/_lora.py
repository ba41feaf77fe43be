"""The rule for PEFT's LoRA layers."""

from typing import Any

from torch import Tensor

from fastdrop.conversion._rules import _casts_inside
from fastdrop.sequential import chain


def lora_linear(self: Any, x: Tensor) -> Any:
    names = self.active_adapters
    if self.disable_adapters or self.merged or len(names) != 1 or not getattr(self, "cast_input_dtype_enabled", True):
        return NotImplemented
    name = names[0]
    if name not in self.lora_A or name in self.lora_variant:
        return NotImplemented
    base = self.base_layer(x)
    dropout, down = self.lora_dropout[name], self.lora_A[name]
    dtype = down.weight.dtype
    if x.dtype == dtype:
        low = chain(x, dropout, down)
    elif _casts_inside(dropout, down):
        low = chain(x, dropout, down, compute_dtype=dtype)  # keeps x itself, as every adapter beside this one does
    else:
        low = chain(x.to(dtype), dropout, down)
    return (base + self.lora_B[name](low) * self.scaling[name]).to(base.dtype)
