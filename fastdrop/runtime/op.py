"""What the runtime knows of an op: its decisions, its two passes, and what it saves between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fastdrop.runtime.drop import Backend, Dims, Drop

Operand = Tensor | None
Operands = Sequence[Any]  # tensors, of which those that a call lacks or does not need are None
Names = tuple[str, ...]
Tensors = dict[str, Any]  # by name


@dataclass
class Op:
    """Every decision about one autograd node but those that depend on exact sizes.

    `forward` and `backward` are written for tensors, and move data only through the functions of `recorder`.
    An input named "residual" gets the output's gradient as it is.
    """

    drop: Drop
    needs: Names  # the inputs that get a gradient
    # The inputs of which backward gets a copy, because the caller may change them. That of x is the result "x_copy".
    copies: Names = field(default=(), kw_only=True)

    inputs: ClassVar[Names]  # `forward`'s parameters after the key
    in_place = False  # whether the output is the first input

    def forward(self, key: Tensor, *inputs: Any, **named: Any) -> Tensors:
        """The output as "out", and the other results that `saved` names."""
        raise NotImplementedError

    def saved(self) -> dict[str, str]:
        """For each parameter of `backward` that it needs, the input or result to save."""
        raise NotImplementedError

    def backward(self, key: Tensor, grad: Tensor, *unused: Any, **saved: Any) -> Tensors:
        """The gradients of the inputs in `needs`, which may be fewer than forward was planned for."""
        raise NotImplementedError

    def differentiable_backward(
        self, key: Tensor, grad: Tensor, second: Tensors, *unused: Any, **saved: Any
    ) -> Tensors:
        """`backward` in ops that autograd and vmap can follow. `second` has the other results' gradients."""
        raise NotImplementedError

    def empty_results(self, *inputs: Any, **named: Any) -> Tensors:
        """Unwritten tensors laid out as `forward`'s results. Under a compiler, this is the fake implementation."""
        raise NotImplementedError

    def empty_grads(self, grad: Tensor, *unused: Any, **saved: Any) -> Tensors:
        """The same for `backward`."""
        raise NotImplementedError

    def is_recordable(self, device: torch.device) -> bool:
        return self.drop.backend is Backend.NATIVE or device.type == "cuda"

    def copy_order(self) -> Dims:
        """How the copies lie in memory."""
        return self.drop.order

    def at_rate(self, p: float) -> Self:
        """A plan serves many rates, so its op holds only a nominal one."""
        return self if self.drop.p in (0, p) else replace(self, drop=self.drop._replace(p=p))

    def sources(self) -> dict[str, str]:
        """`saved`, with the copies in place of their originals."""
        saved = self.saved() if self.needs else {}
        return {name: f"{source}_copy" if source in self.copies else source for name, source in saved.items()}

    def results(self) -> Names:
        return "out", *[source for source in self.sources().values() if source not in ("out", *self.inputs)]

    def in_order(self, grad: Tensor, grads: Tensors) -> list[Operand]:
        """A gradient or None for each input."""
        return [None if name not in self.needs else grad if name == "residual" else grads[name] for name in self.inputs]


def needs_of(**inputs: Operand) -> Names:
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return ()
    return tuple(name for name, tensor in inputs.items() if tensor is not None and tensor.requires_grad)
