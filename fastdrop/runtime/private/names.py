"""The private names that each feature needs. Where one is missing, only that feature is lost, with one warning."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

# The features. Each text says what happens without it.
KERNELS = "dropout runs stock torch ops, with their time and memory"
COMPILER = "compiled dropout runs stock torch ops"
INDUCTOR = "Inductor does not fuse fastdrop's dropout with the ops around it"
POOLED_KEYS = "each compiled dropout takes a launch to draw its key"
ENABLE = "`enable` does nothing"
FUSING = "dropout modules are not fused with their neighbours"
TRANSFORMER_LAYERS = "torch's own transformer layers are not fused"
FLOP_COUNTS = "FlopCounterMode misses the products in fastdrop's kernels"
RAW_STREAM = "each launch on a GPU takes more host time"
ATTENTION = "attention on a GPU is torch's own, unless it is given a key"
REPEATS = "a hook or `sdpa_kernel` block must not change between a checkpoint's forward and its backward"
WATCHING = "`compare` does not list the dropouts that ran"
TILE_TIMING = "tiles are timed less precisely"
OTHER_DRIVERS = "Triton's kernels run on CPU tensors only under TRITON_INTERPRET=1"

PLAIN_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")

NEEDS = {
    KERNELS: [
        *[f"torch._C.DispatchKey.{key}" for key in (*PLAIN_KEYS, "PreDispatch")],
        *([] if hasattr(torch.Tensor, "const_data_ptr") else ["torch._C._data_address"]),
        "torch._C.DispatchKeySet.raw_repr",
        "torch._C._DisableAutocast",
        "torch._C._TorchDispatchModeKey.FUNCTIONAL",
        "torch._C._TorchDispatchModeKey.PROXY",
        "torch._C._are_functorch_transforms_active",
        "torch._C._dispatch_keys",
        "torch._C._dispatch_tls_is_dispatch_key_included",
        "torch._C._get_deterministic_algorithms",
        "torch._C._get_dispatch_mode",
        "torch._C._is_any_autocast_enabled",
        "torch._C._is_tracing",
        "torch._C._len_torch_dispatch_stack",
        "torch._prims_common.suggest_memory_format",
        "torch.Tensor._base",
        "torch.Tensor._version",
        "torch.autograd.forward_ad._current_level",
    ],
    COMPILER: [
        "constant_function._dynamo_marked_constant",
        "torch._C._dynamo.eval_frame._FrameAction.SKIP",
        "torch._C._dynamo.eval_frame._FrameExecStrategy",
        "torch._C._dynamo.eval_frame.set_code_exec_strategy",
        "torch._dynamo.graph_break",
        "torch._functorch.config.activation_memory_budget",
        "torch._guards.CompileContext.try_get",
        "torch._subclasses.FakeTensor",
        "torch._subclasses.fake_tensor.is_fake",
        "torch._subclasses.functional_tensor.FunctionalTensor",
        "torch.fx.experimental.proxy_tensor.get_proxy_mode",
        "torch.fx.experimental.sym_node.SymNode.hint",
        "torch.fx.experimental.symbolic_shapes.statically_known_true",
        "torch.fx.traceback.get_current_meta",
    ],
    INDUCTOR: [
        "torch._inductor.config.fallback_random",
        "torch._inductor.virtualized.V.fake_mode",
        "torch._subclasses.FakeTensorMode",
    ],
    POOLED_KEYS: [
        "torch._inductor.lowering.fallback_handler",
        "torch._inductor.lowering.inductor_seeds",
        "torch._inductor.lowering.register_lowering",
        "torch._inductor.lowering.slice_",
    ],
    ENABLE: [
        "Library._destroy",
        "Library.m",
        "OpOverload._dispatch_cache",
        "OpOverload._op_dk",
        "OpOverload._schema",
        "OpOverload.py_kernels",
        "cache_key_tag.env_value_force",
        *[f"torch._C.DispatchKey.{key}" for key in ("Autograd", "AutogradOther", "BackendSelect", "PythonDispatcher")],
        "torch._C.DispatchKey.CompositeExplicitAutograd",
        "torch._C.DispatchKey.CompositeImplicitAutograd",
        "torch._C.DisableTorchFunction",
        "torch._C._dispatch_has_kernel_for_dispatch_key",
        "torch._C._dispatch_keyset_full_after",
        "torch.compiler.config._config",
    ],
    FUSING: [
        "Conv1d._backward_hooks",
        "Conv1d._backward_pre_hooks",
        "Conv1d._compiled_call_impl",
        "Conv1d._conv_forward",
        "Conv1d._forward_hooks",
        "Conv1d._forward_pre_hooks",
        "Conv1d._modules",
        "Conv1d._parameters",
        "Conv1d._reversed_padding_repeated_twice",
        "torch._C._disabled_torch_function_impl",
        "torch.nn.Module._wrapped_call_impl",
        "torch.nn.modules.module._global_backward_hooks",
        "torch.nn.modules.module._global_backward_pre_hooks",
        "torch.nn.modules.module._global_forward_hooks",
        "torch.nn.modules.module._global_forward_pre_hooks",
    ],
    TRANSFORMER_LAYERS: ["torch.nn.functional._canonical_mask", "torch.nn.functional._none_or_dtype"],
    FLOP_COUNTS: ["torch.utils._python_dispatch._get_current_dispatch_mode_stack"],
    RAW_STREAM: ["torch._C._cuda_getCurrentRawStream"],
    ATTENTION: ["torch._fused_sdp_choice", "torch.utils._python_dispatch._disable_current_modes"],
    REPEATS: ["torch._C._current_graph_task_id", "torch.utils._python_dispatch._disable_current_modes"],
    WATCHING: ["torch.utils._python_dispatch.TorchDispatchMode"],
    TILE_TIMING: ["torch.cuda._sleep"],
    OTHER_DRIVERS: ["triton.runtime.driver._active"],
}


class _Conv(torch.nn.Conv1d):
    def reset_parameters(self) -> None:
        """Draws no random numbers."""


# Some names exist only on instances. A path that starts with one of these words is looked up on such a sample.
_SAMPLES: dict[str, Callable[[], object]] = {
    "Conv1d": lambda: _Conv(1, 1, 1, device="cpu"),
    "Library": lambda: torch.library.Library("aten", "IMPL"),
    "OpOverload": lambda: torch.ops.aten.dropout.default,
    "cache_key_tag": lambda: find("torch.compiler.config._config", {})["cache_key_tag"],
    "constant_function": lambda: torch.compiler.assume_constant_result(lambda: None),
}
_ABSENT = object()
_missing: dict[str, list[str]] = {}  # by feature. Dynamo would warn of functools.cache
_warned: set[str] = set()


def find(path: str, otherwise: Any = None) -> Any:
    """What a dotted path names. It imports the modules along the way."""
    root, *parts = path.split(".")
    try:
        found = _SAMPLES[root]() if root in _SAMPLES else importlib.import_module(root)
        for part in parts:
            root = f"{root}.{part}"
            found = getattr(found, part) if hasattr(found, part) else importlib.import_module(root)
    except (ImportError, KeyError):
        return otherwise
    return found


def missing(feature: str) -> list[str]:
    if feature not in _missing:
        _missing[feature] = [path for path in NEEDS[feature] if find(path, _ABSENT) is _ABSENT]
    return _missing[feature]


def constant[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def has(feature: str) -> bool:
    """Ask only when the feature is wanted: this imports what it needs, and warns once if a name is missing."""
    if missing(feature) and feature not in _warned:
        _warned.add(feature)
        lacks = f"fastdrop needs {', '.join(missing(feature))}, which this version of torch or Triton lacks"
        warnings.warn(f"{lacks}, so {feature}. A newer fastdrop may mend that.", stacklevel=2)
    return not missing(feature)


def needs[Function: Callable[..., Any]](feature: str, otherwise: Any) -> Callable[[Function], Function]:
    """Replaces a function with one that returns `otherwise`, if the feature is lost. That is decided at import."""

    def lost(*_arguments: Any) -> Any:
        has(feature)
        return otherwise

    return lambda function: lost if missing(feature) else function  # type: ignore[return-value]
