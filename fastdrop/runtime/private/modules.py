"""The insides of torch's modules. Read them only after `calls_are_intercepted` has said no."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as _module
from torch.utils.module_tracker import ModuleTracker

from fastdrop.runtime.private.names import FUSING, find, missing, needs

# Keys of a module's __dict__. Reading that is several times cheaper than going through Module.__getattr__.
MODULES, PARAMETERS = "_modules", "_parameters"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS, BACKWARD_PRE_HOOKS = "_backward_hooks", "_backward_pre_hooks"
COMPILED_CALL = "_compiled_call_impl"  # absent until Module.compile sets it
CONV_PADDING = "_reversed_padding_repeated_twice"  # F.pad's argument, which a convolution fixes when it is built

# Methods of a module.
CONV_FORWARD = "_conv_forward"
REPLICATE = "_replicate_for_data_parallel"  # fastdrop only overrides it, so no feature needs it

canonical_mask = find("torch.nn.functional._canonical_mask")
none_or_dtype = find("torch.nn.functional._none_or_dtype")
_disabled_torch_function_impl = find("torch._C._disabled_torch_function_impl")


def _public_children(module: Module) -> dict[str, Any]:
    """named_children() would skip a child's second use."""
    return {name: child for name, child in module.named_modules(remove_duplicate=False) if name and "." not in name}


def _children(module: Module) -> dict[str, Any]:
    return module._modules


children = _public_children if missing(FUSING) else _children


@needs(FUSING, otherwise=True)
def calls_are_intercepted() -> object:
    """Whether a global hook, or a tracer such as torch.fx, expects to see every call of a module."""
    return Module.__call__ is not Module._wrapped_call_impl or (
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


@needs(FUSING, otherwise=False)
def calls_are_only_named() -> bool:
    """Whether all that intercepts calls is the ModuleTracker by which FlopCounterMode names what it counts."""
    before, after = _module._global_forward_pre_hooks, _module._global_forward_hooks
    hooks = [*before.values(), *after.values()]
    others = _module._global_backward_hooks or _module._global_backward_pre_hooks
    is_traced = Module.__call__ is not Module._wrapped_call_impl
    return not (is_traced or others) and all(type(getattr(hook, "__self__", None)) is ModuleTracker for hook in hooks)


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """layer.weight and layer.bias, without Module.__getattr__ where they are ordinary parameters."""
    state, parameters = layer.__dict__, layer._parameters
    if "weight" in parameters and "bias" in parameters and "weight" not in state and "bias" not in state:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


def overrides_functions(cls: type[Tensor]) -> bool:
    """Whether this subclass of Tensor has its own say in what functions such as F.linear do."""
    return cls.__torch_function__ is not _disabled_torch_function_impl
