"""Which modules are known to treat samples apart: a sample's result does not depend on the rest of its batch."""

import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from fastdrop.dropouts import unpatched
from fastdrop.runtime.private import (
    BACKWARD_HOOKS,
    BACKWARD_PRE_HOOKS,
    COMPILED_CALL,
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    MODULES,
)
from fastdrop.sequential import FORWARDS, IDENTITY, KINDS, LAYERS, NORM, kind_of

_HUGGING_FACE = "beit convnext convnextv2 dinov2 dinov2_with_registers dinov3_convnext dinov3_vit swin"
# By Python module, a pattern for the names of its classes. Each child of an instance must be known as well.
_CLASSES = {
    "torch.nn.modules.activation": "C?ELU|GELU|Hardswish|LeakyReLU|Mish|ReLU6?|Sigmoid|SiLU|Softmax|Tanh",
    "torch.nn.modules.container": "ModuleDict|ModuleList|ParameterDict|Sequential",
    "torch.nn.modules.conv": "Conv[123]d",
    "torch.nn.modules.dropout": "Dropout([123]d)?",
    "torch.nn.modules.linear": "Identity|Linear",
    "torch.nn.modules.normalization": "GroupNorm|LayerNorm|RMSNorm",
    "fastdrop.dropouts": "Dropout([123]d)?",
    "fastdrop.sequential": "Sequential",
    "peft.tuners.lora.layer": "Conv2d|Linear",
    "peft.tuners.lora.bnb": "Linear4bit",
    "bitsandbytes.nn.modules": "Linear4bit",
    "timm.layers.activations": "GELU|GELUTanh|Mish|QuickGELU|Sigmoid|Swish|Tanh",
    "timm.layers.attention": "Attention|AttentionRope",
    "timm.layers.conv2d_same": "Conv2dSame",
    "timm.layers.grn": "GlobalResponseNorm",
    "timm.layers.layer_scale": "LayerScale(2d)?",
    "timm.layers.mlp": "(Gated|GlobalResponseNorm|Glu)?Mlp|SwiGLU",
    "timm.layers.norm": "GroupNorm1?|(Layer|Rms|Simple)Norm(2d)?(Fp32)?",
    "timm.models.beit": "Attention",
    "timm.models.eva": "EvaAttention",
    "timm.models.hiera": "MaskUnitAttention",
    "timm.models.mlp_mixer": "Affine|SpatialGatingUnit",
    "timm.models.swin_transformer": "WindowAttention",
    "timm.models.swin_transformer_v2": "WindowAttention",
    "torchvision.models.swin_transformer": "ShiftedWindowAttention(V2)?",
    "torchvision.ops.misc": "MLP|Permute",
    "transformers.activations": r"\w*GELU\w*|SiLUActivation",
    **{
        f"transformers.models.{model}.modeling_{model}": (
            r"\w+(Attention|GRN|LayerNorm|LayerScale|MLP|RelativePositionBias|SelfOutput|SwiGLUFFN)"
        )
        for model in _HUGGING_FACE.split()
    },
}
# Where those classes keep what a user has given them to call, which may be a plain function.
_STEPS = ("act", "act_fn", "activation_fn", "norm", "q_norm", "k_norm")


def _attention_setting(module: Any) -> str | None:
    """Another attention function could do anything. Swin's layers also return the maps, which only sdpa leaves out."""
    if "config" not in module.__dict__:
        return None
    name = getattr(module.config, "_attn_implementation", None) or "eager"
    if name == "sdpa" or ("Swin" not in type(module).__name__ and (name == "eager" or name.startswith("flash"))):
        return None
    return f"has attn_implementation={name!r}"


def _only_records_maps(module: Any) -> bool:
    """Once asked for hidden states, transformers leaves a hook on each attention for its map, and sdpa gives none."""
    state = module.__dict__
    if "config" not in state or getattr(module.config, "_attn_implementation", None) != "sdpa":
        return False
    homes = [getattr(hook, "__module__", None) for hook in state[FORWARD_HOOKS].values()]
    others = [state.get(name) for name in (FORWARD_PRE_HOOKS, BACKWARD_HOOKS, BACKWARD_PRE_HOOKS, COMPILED_CALL)]
    return set(homes) == {"transformers.utils.output_capturing"} and "forward" not in state and not any(others)


def _setting_check(cls: type) -> Callable[[Any], str | None] | None:
    if cls is nn.Softmax:
        return lambda module: None if module.dim == -1 else f"has dim={module.dim}"
    if cls.__name__ == "Permute":
        return lambda module: None if module.dims[0] == 0 else "moves the batch"
    return _attention_setting if cls.__module__.startswith("transformers.") and "Attention" in cls.__name__ else None


class _Known(NamedTuple):
    stock: Any
    forward: object  # the stock class's, as its library wrote it
    kind: int
    setting: Callable[[Any], str | None] | None  # names one with which an instance may mix samples


_known: dict[type, _Known] = {}


def admit(cls: Any, stock: Any) -> None:
    """`cls` is `stock` or its converted class."""
    if cls in _known or not re.fullmatch(_CLASSES.get(stock.__module__, ""), stock.__name__):
        return
    if forward := unpatched(next(base for base in stock.__mro__ if "forward" in vars(base))):
        FORWARDS.setdefault(cls, cls.forward)
        kind = KINDS[cls] if KINDS.get(cls) in (*LAYERS, NORM) else IDENTITY
        _known[cls] = _Known(stock, forward, kind, _setting_check(stock))


def admit_imported() -> None:
    for name in _CLASSES.keys() & sys.modules.keys():
        for value in list(vars(sys.modules[name]).values()):
            if isinstance(value, type) and value.__module__ == name:
                admit(value, value)


def first_mixing(modules: Iterable[Any]) -> tuple[Any, str | None] | None:
    """The first module in these trees that could mix samples or see that some are missing, and why.

    The reason is None where something was done to the module, such as adding a hook.
    """
    for module in modules:
        known = _known.get(type(module))
        if known is None:
            if module is None:
                continue
            return module, "is not known to treat samples apart"
        stock, forward, kind, setting = known
        if stock.forward is not forward:
            return module, "has a patched forward"
        if not kind_of(module, kind) and not _only_records_maps(module):
            return module, None
        if setting and (reason := setting(module)):
            return module, reason
        if inner := getattr(module, MODULES):
            functions = map(module.__dict__.get, _STEPS)  # None, where they are children or absent
            if found := first_mixing((*inner.values(), *functions)):
                return found
    return None
