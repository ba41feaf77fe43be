"""Whether the user has chosen among torch's attention kernels, as with `sdpa_kernel`. Such a call stays torch's.

A checkpoint may recompute it after that context has ended, and must get the same kernel, or the masks would differ. The
checkpoint restores the generator first, so the generator's state tells which call is being repeated.
"""

from collections import deque

import torch
from torch import Tensor

from fastdrop.runtime import private

_states: deque[tuple[torch.device, int]] = deque(maxlen=4096)  # at the latest calls that were left for that reason


def _state(device: torch.device) -> tuple[torch.device, int]:
    state = torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)
    return device, hash(tuple(state.view(torch.int64).tolist()))


def user_has_chosen(query: Tensor) -> bool:
    if not private.has(private.ATTENTION):
        return True
    settings = torch.backends.cuda
    is_free = settings.flash_sdp_enabled()  # the CPU's flash kernel obeys this too
    if query.is_cuda:
        is_free = is_free and settings.mem_efficient_sdp_enabled() and settings.math_sdp_enabled()
    if is_free and not (_states and private.is_in_backward()):
        return False
    if private.is_compiling() or private.is_exporting() or (query.is_cuda and torch.cuda.is_current_stream_capturing()):
        return not is_free
    with private.without_modes():
        state = _state(query.device)
    if not is_free:
        _states.append(state)
    return not is_free or state in _states
