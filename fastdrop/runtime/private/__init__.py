"""Every use of a private name of torch's or Triton's. `names` lists them, each under the feature that needs it."""

# ruff: noqa: F401
from fastdrop.runtime.private.compiler import (
    can_compile,
    example_size,
    graph_break,
    has_unknown_size,
    is_compiled,
    is_compiling,
    is_known,
    marked,
    memory_budget,
    never_compiled,
)
from fastdrop.runtime.private.dispatcher import (
    add_kernel,
    autograd_kernel,
    backend_kernel,
    by_position,
    call_by_position,
    can_enable,
    can_watch,
    composite_kernel,
    destroy_library,
    forget_dispatch,
    has_kernel,
    has_python_dispatcher,
    retag_compiled_graphs,
    watching,
)
from fastdrop.runtime.private.gpu import attention_backend, current_stream, keep_gpu_busy, triton_driver
from fastdrop.runtime.private.inductor import falls_back_for_random, is_traced_for_inductor, lower_as_seeds
from fastdrop.runtime.private.modules import (
    BACKWARD_HOOKS,
    BACKWARD_PRE_HOOKS,
    COMPILED_CALL,
    CONV_FORWARD,
    CONV_PADDING,
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    MODULES,
    PARAMETERS,
    REPLICATE,
    calls_are_intercepted,
    calls_are_only_named,
    canonical_mask,
    children,
    none_or_dtype,
    overrides_functions,
    weight_and_bias,
)
from fastdrop.runtime.private.names import REPEATS, TRANSFORMER_LAYERS, constant, has
from fastdrop.runtime.private.state import (
    is_counting_flops,
    is_exporting,
    is_in_backward,
    is_plain_backward,
    is_traced,
    is_transformed,
    settings,
    without_autocast,
    without_modes,
)
from fastdrop.runtime.private.tensors import (
    PLAIN_TYPES,
    address,
    form,
    is_fake,
    is_plain,
    is_view,
    suggest_memory_format,
    version,
)
