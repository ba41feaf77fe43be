"""What the CPU's and the GPU's kernels know of a LoRA branch. Both offer the same three functions.

`lora` writes low = scale * dropout(x) @ down.T and out = added + low @ up.T + bias. `lora_up_backward` writes the
gradients of low, up and the bias, and `lora_down_backward` those of x and down. What is added may be the result itself.
"""

from typing import NamedTuple

import torch

from fastdrop.runtime.drop import Drop


class Branch(NamedTuple):
    drop: Drop
    scale: float
    wide: torch.dtype  # what x and the output's gradient are multiplied as: x's dtype, or autocast's
    thin: torch.dtype  # and the adapter and low: the same, or float32 beside a 16-bit x
