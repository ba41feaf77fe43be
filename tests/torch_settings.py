"""torch's global settings, which outlive the test that changes them."""

from functools import partial, reduce

import torch

# A legacy TF32 flag also writes some fp32_precision, and a parent's writes its children's, so this is the order in
# which to restore them.
FLAGS = [
    "cudnn.allow_tf32",
    "fp32_precision",
    *(f"{owner}.fp32_precision" for owner in ("cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn")),
    *(f"mkldnn.{op}.fp32_precision" for op in ("matmul", "conv", "rnn")),
    *(f"cudnn.{flag}" for flag in ("enabled", "benchmark", "deterministic")),
    *(f"mkldnn.{flag}" for flag in ("enabled", "deterministic")),
    *(f"cuda.matmul.allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
]


def _flag(path):
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, torch.backends)
    return partial(getattr, owner, name), partial(setattr, owner, name)


ACCESSORS = {
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{path: _flag(path) for path in FLAGS},
    "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default device": (torch.get_default_device, torch.set_default_device),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "attention fast path": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    "autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
}
for device in ("cpu", "cuda"):
    ACCESSORS |= {
        f"{device} autocast": (partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)),
        f"{device} autocast dtype": (
            partial(torch.get_autocast_dtype, device),
            partial(torch.set_autocast_dtype, device),
        ),
    }


def _read(get):
    try:
        return get()
    except RuntimeError:  # how a legacy TF32 flag answers once fp32_precision contradicts it
        return "contradicted"


def snapshot():
    return {name: _read(get) for name, (get, _) in ACCESSORS.items()}


def restore(saved):
    """Puts a snapshot back, and returns the settings that differed from it."""
    changed = {name: value for name, value in snapshot().items() if value != saved[name]}
    for name, (get, put) in ACCESSORS.items() if changed else ():
        if _read(get) != saved[name]:
            put(saved[name])
    return changed
