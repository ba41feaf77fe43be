"""The rules for PEFT's LoRA layers. Each is compared with PEFT's forward along the branch in which nothing is stock."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdrop.dropouts import Dropout
from fastdrop.ops import lora
from fastdrop.runtime.private import weight_and_bias
from fastdrop.sequential import KINDS, LINEAR, chain, is_stock

_LINEARS, _DROPOUTS = (nn.Linear,), (nn.Dropout, nn.Identity, Dropout)


def _runs_its_own(self: Any, names: Any) -> Any:
    """Whether the layer does anything but add one plain adapter."""
    if self.disable_adapters or self.merged or len(names) != 1 or not getattr(self, "cast_input_dtype_enabled", True):
        return True
    return names[0] not in self.lora_A or names[0] in self.lora_variant


def _fused(self: Any, name: str, x: Tensor, keeps_dtype: Any = True) -> Any:
    """The layer's result from one op, or None if anybody could tell that the adapter's modules were not called."""
    dropout, down, up = self.lora_dropout[name], self.lora_A[name], self.lora_B[name]
    if not (is_stock(dropout, _DROPOUTS) and is_stock(down, _LINEARS) and is_stock(up, _LINEARS)):
        return None
    if x.is_nested:  # `explain`, which has no input, also leaves here, and finds the dropout in `_branch`
        return None
    (down, down_bias), (up, up_bias), layer = weight_and_bias(down), weight_and_bias(up), self.base_layer
    if type(dropout) is nn.Identity:
        p, training = 0.0, True
    elif dropout.inplace or (type(dropout) is Dropout and dropout.shared_dims):
        return None
    else:
        p, training = dropout.p, dropout.training
    if down_bias is not None:
        return None
    cls, options = type(layer), (self.scaling[name], bool(training))
    if KINDS.get(cls) == LINEAR and is_stock(layer, (cls,)):
        weight, bias = weight_and_bias(layer)
        tensors = x, down, up, None, up_bias, weight if cls is nn.Linear else weight.t(), bias
        return lora.call(None, p, training, tensors, options)
    base = layer(x)
    if base.shape != (*x.shape[:-1], up.shape[0]):  # a hook has made it one to broadcast
        return (base + _branch(self, name, x)).to(base.dtype)
    out = lora.call(None, p, training, (x, down, up, base, up_bias, None, None), options)
    return out.to(base.dtype) if keeps_dtype and out.dtype is not base.dtype else out


def _branch(self: Any, name: str, x: Tensor, casts: Any = True) -> Tensor:
    dropout, down = self.lora_dropout[name], self.lora_A[name]
    if casts and x.dtype != down.weight.dtype:
        x = x.to(down.weight.dtype)
    return self.lora_B[name](chain(x, dropout, down)) * self.scaling[name]


def lora_linear(self: Any, x: Tensor) -> Any:
    names = self.active_adapters
    if _runs_its_own(self, names):
        return NotImplemented
    out = _fused(self, names[0], x)
    if out is not None:
        return out
    base = self.base_layer(x)
    return (base + _branch(self, names[0], x)).to(base.dtype)


def lora_linear_4bit(self: Any, x: Tensor) -> Any:
    """QLoRA. Under CUDA's autocast PEFT casts nothing itself."""
    names = self.active_adapters
    if _runs_its_own(self, names):
        return NotImplemented
    out = _fused(self, names[0], x, not torch.is_autocast_enabled())
    if out is not None:
        return out
    base = self.base_layer(x).clone()
    if torch.is_autocast_enabled():
        return base + _branch(self, names[0], x, casts=False)
    return base + _branch(self, names[0], x).to(base.dtype)
