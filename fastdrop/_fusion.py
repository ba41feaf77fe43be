"""Which stock modules may be run as one fused call, and that call.

Everything here is read at each call, so a hook, a new `p` or a swapped child takes effect at once.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.nn.modules.conv import _ConvNd

from fastdrop import functional
from fastdrop.dropouts import TWINS, shared_dims_of

DROPOUTS = (*TWINS, *TWINS.values())
PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
ACTIVATIONS = (nn.ReLU, nn.GELU, nn.SiLU)
# Other libraries' linear layers with an [inputs, outputs] weight. Conversion adds one after checking its forward.
TRANSPOSED: list[type] = []


def _unpatched(cls: type, name: str) -> object:
    """The method, unless it was put there from another file."""
    method = getattr(cls, name)
    return method if getattr(method, "__globals__", {}).get("__name__") == cls.__module__ else None


# What each class is known to compute. Some libraries replace these methods for the whole process.
FORWARDS = {
    cls: _unpatched(cls, "forward")
    for cls in (*DROPOUTS, *PRODUCTS, *ACTIVATIONS, nn.LayerNorm, nn.Identity, nn.Sequential)
}
_CONV_FORWARDS = tuple(_unpatched(cls, "_conv_forward") for cls in PRODUCTS[1:])


def has_own_convolution(module: Any) -> bool:
    """Whether `_conv_forward`, the usual place to change padding or weights, is not torch's."""
    if not isinstance(module, _ConvNd):
        return False
    return "_conv_forward" in module.__dict__ or type(module)._conv_forward not in _CONV_FORWARDS


def is_stock(module: object, types: tuple[type, ...]) -> bool:
    """Whether calling the module would run the forward of one of exactly these types, and nothing else."""
    if type(module) not in types:
        return False
    assert isinstance(module, nn.Module)
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or type(module).forward is not FORWARDS[type(module)]
        or has_own_convolution(module)
    )


def active_dims(dropout: Any, x: object) -> tuple[int, ...] | None:
    """The shared_dims of a dropout that may be fused and would drop something now; otherwise None."""
    if is_stock(dropout, DROPOUTS) and dropout.training and dropout.p != 0 and isinstance(x, Tensor):
        return shared_dims_of(dropout, x.dim())
    return None


def activation_name(step: Any) -> str | None:
    """The kernels' name for a stock activation module or function; None for anything else."""
    if not is_stock(step, ACTIVATIONS):
        return "relu" if step is F.relu else "gelu" if step is F.gelu else "silu" if step is F.silu else None
    if isinstance(step, nn.GELU):
        return "gelu" if step.approximate == "none" else f"gelu_{step.approximate}"
    return "relu" if isinstance(step, nn.ReLU) else "silu"


def is_product(step: object) -> bool:
    return is_stock(step, (*PRODUCTS, *TRANSPOSED))


def fused(layer: Any, x: Tensor, dropout_first: bool, **options: Any) -> Tensor:
    """A Linear or Conv layer with a dropout before or after it."""
    if isinstance(layer, nn.Linear) or type(layer) in TRANSPOSED:
        linear = functional.dropout_linear if dropout_first else functional.linear_dropout
        return linear(x, layer.weight if isinstance(layer, nn.Linear) else layer.weight.t(), layer.bias, **options)
    conv = functional.dropout_conv if dropout_first else functional.conv_dropout
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    return conv(x, layer.weight, layer.bias, *geometry, padding_mode=layer.padding_mode, **options)
