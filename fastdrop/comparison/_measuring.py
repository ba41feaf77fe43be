"""The time and memory of one step."""

import gc
import platform
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from fastdrop.runtime import private

Run = Callable[[], object]


def _memory_of(tensor: Tensor) -> tuple[int, int]:
    """An identity for the memory under a tensor, and its bytes."""
    if private.is_plain(tensor):
        start = private.address(tensor) - int(tensor.storage_offset()) * tensor.itemsize
        return start, tensor.untyped_storage().nbytes()
    return id(tensor), tensor.numel() * tensor.itemsize if tensor.layout is torch.strided else 0


def kept_bytes(run: Run, parameters: Iterable[Tensor]) -> int:
    """The most that autograd holds for backward at any moment of `run`, apart from the parameters."""
    holders = Counter(map(_memory_of, parameters))
    held = most = 0

    class Saved:
        def __init__(self, tensor: Tensor) -> None:
            nonlocal held, most
            self.tensor, self.memory = tensor.detach(), _memory_of(tensor)
            held += 0 if holders[self.memory] else self.memory[1]
            holders[self.memory] += 1
            most = max(most, held)

        def __del__(self) -> None:
            nonlocal held
            holders[self.memory] -= 1
            held -= 0 if holders[self.memory] else self.memory[1]

    with torch.autograd.graph.saved_tensors_hooks(torch.compiler.disable(Saved), lambda saved: saved.tensor):
        run()
    return most


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    name, threads = torch.cpu.get_capabilities().get("cpu_name") or platform.machine(), torch.get_num_threads()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {threads} thread{'s' * (threads > 1)}"


def accelerators(model: nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in model.parameters() if not (tensor.is_cpu or tensor.is_meta)}


def allocations() -> dict[torch.device, int]:
    """How many torch has made so far on each GPU. It starts none."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return {gpu: torch.cuda.memory_stats(gpu).get("allocation.all.allocated", 0) for gpu in gpus}


def _extra_bytes(grad: Tensor) -> int:
    """What a gradient that was set aside adds to a GPU's memory. A view lies in DDP's bucket, which is still in use."""
    if local := getattr(grad, "to_local", None):  # FSDP2's shard
        return local().nbytes * grad.is_cuda
    return _memory_of(grad)[1] if grad.is_cuda and not private.is_view(grad) else 0


class Meter:
    """Each step starts with no gradients, as after `zero_grad`."""

    def __init__(self, model: nn.Module, set_aside: list[Tensor], gpus: Iterable[torch.device] = ()) -> None:
        """The step uses `gpus`, though the parameters may be offloaded from them."""
        devices = {*gpus, *accelerators(model)}
        self.model, self.devices = model, sorted(devices, key=str) or [torch.device("cpu")]
        self.is_on_gpu = self.devices[0].type == "cuda"
        self.set_aside_bytes = sum(map(_extra_bytes, set_aside))

    def _wait(self) -> None:
        for device in self.devices:
            torch.get_device_module(device).synchronize(*[device] * (device.type != "mps"))

    def seconds(self, run: Run) -> float:
        self.model.zero_grad()
        self._wait()
        start = time.perf_counter()
        run()
        self._wait()
        return time.perf_counter() - start

    def memory(self, run: Run) -> int | None:
        """The peak on GPUs, weights included. Elsewhere, the bytes kept for backward, if the step lets them be seen."""
        self.model.zero_grad()
        if self.is_on_gpu:
            gc.collect()  # garbage from an earlier step would count
            for device in self.devices:
                torch.cuda.reset_peak_memory_stats(device)
            run()
            return sum(map(torch.cuda.max_memory_allocated, self.devices)) - self.set_aside_bytes
        try:
            return kept_bytes(run, self.model.parameters())
        except RuntimeError as error:
            if not re.search("saved.tensors?.hooks", str(error)):  # torch.func and selective checkpoints refuse them
                raise
            return None
