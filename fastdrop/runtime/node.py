"""Makes an op one node of autograd's graph: the C++ runtime's where that can serve, and else a Python Function.

The Function has a plain `forward(ctx, ...)`. setup_context, jvp and vmap rules cost host time on every call and break
compilation, so torch.func and forward-mode AD go to the reference instead.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime import extension, loader, private, traced
from fastdrop.runtime.key import key_on_host, own_key
from fastdrop.runtime.op import Grads, Op, Operand
from fastdrop.runtime.plans import Plan
from fastdrop.runtime.private import form, is_plain_backward
from fastdrop.runtime.program import Key, Layout, Program
from fastdrop.runtime.recorder import Recorder, conform, layout_of


class HostKeyOp(Op):
    """An op that, though it is not recorded, may want a GPU's key as a number where the host knows that."""

    def takes_host_key(self) -> bool:
        raise NotImplementedError


def _as_kept(kept: Grads, layouts: Sequence[Any], device: torch.device) -> Grads:
    """Undoes a change of dtype, by a hook or by `Module.to`. Kernels trust the sizes and dtypes that were planned."""
    for tensor, layout in zip(kept, layouts, strict=True):
        if tensor is not None and (tensor.shape != layout.shape or tensor.device != device):
            was, now = f"{tuple(layout.shape)} on {device}", f"{tuple(tensor.shape)} on {tensor.device}"
            raise RuntimeError(f"a tensor that fastdrop kept for backward was {was}, and is now {now}")
    return [None if t is None else t.to(layout.dtype) for t, layout in zip(kept, layouts, strict=True)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Any, key: Key, *inputs: Operand) -> Any:
        results = passes.results(key, *inputs)
        ctx.passes, ctx.key = passes, key  # no saved tensor, because a hook that compresses those would change it
        if not is_dynamo_compiling() and private.base_of(results[0]) is not results[0]:
            results[0] = results[0].detach()  # autograd would not let the caller change a view
        if passes.kept:
            if is_dynamo_compiling():
                # Dynamo would hand backward what a later write left there. The compiler removes a needless clone.
                inputs = tuple(
                    [t.clone() if type(t) is Tensor and i in passes.kept else t for i, t in enumerate(inputs)]
                )
            tensors = (*inputs, *results, None)
            kept = [tensors[index] for index in passes.kept]
            ctx.save_for_backward(*kept)
            if not is_dynamo_compiling() and not getattr(passes, "kept_layouts", None):  # a program knows its own
                ctx.planned = [None if t is None else Layout(t.shape, (), t.dtype) for t in kept], results[0].device
        if len(results) == 1 or is_dynamo_compiling():
            return results[0]
        # Only as outputs do the others have a history, and second derivatives run through them.
        ctx.set_materialize_grads(False)
        ctx.output = results[0].shape, results[0].dtype
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Operand) -> Grads:
        if grads[0] is None and (others := [grad for grad in grads if grad is not None]):
            grads = others[0].new_zeros(ctx.output[0], dtype=ctx.output[1]), *grads[1:]
        passes, kept = ctx.passes, ctx.saved_tensors if ctx.passes.kept else ()
        if kept and not is_dynamo_compiling() and hasattr(ctx, "planned"):
            kept = _as_kept(kept, *ctx.planned)
        return None, None, *passes.gradients(ctx.key, grads, kept)


class _MarkDirty(_Function):
    """Its key comes in a list, because autograd takes the first tensor for the one that is changed."""

    @staticmethod
    def forward(ctx: Any, passes: Any, key: Any, *inputs: Operand) -> Any:
        ctx.passes, ctx.key = passes, key[0]
        ctx.mark_dirty(inputs[0])
        return inputs[0]


# Function.apply itself only looks for torch.func, which has been sent elsewhere.
_apply, _mark_dirty = (super(torch.autograd.Function, cls).apply for cls in (_Function, _MarkDirty))


class Node:
    """An op's programs for one signature. The C++ runtime copies them from here."""

    def __init__(self, op: Op, inputs: tuple[Any, ...]) -> None:
        self.op, self.name, self.in_place, self.device = op, type(op).__name__, op.in_place, inputs[0].device
        self.kept = op.kept() if any(op.needs) else ()
        self.forward: Any = None
        self.kept_layouts: Any = ()
        self.backward: Program | None = None
        if extension.MISSING or not op.is_recordable(self.device):
            return
        recorder = Recorder(self.device)
        buffers = recorder.inputs([layout_of(tensor) for tensor in inputs])
        results: list[Any] = op.forward(recorder.key(), *buffers)
        self.forward = recorder.finish(results)
        if any(op.needs):
            self.kept_layouts = [layout_of((*buffers, *results, None)[index]) for index in self.kept]
            recorder, out = Recorder(self.device), results[0]
            grad, kept = recorder.buffer(None), recorder.inputs(self.kept_layouts)
            order = sorted(range(out.dim()), key=lambda dim: (-out.strides[dim], out.shape[dim] == 1))
            grad = conform(grad, out.shape, order, out.dtype)
            self.backward = recorder.finish(op.backward(recorder.key(), [grad], *kept))

    def in_python(self) -> Plan:
        self.results: Any = self.forward.in_python() if self.forward else self.op.forward
        self.run_backward = self.backward and self.backward.in_python()
        self.kept_forms = [layout and (*layout, self.device) for layout in self.kept_layouts]
        on_host = self.forward or (isinstance(self.op, HostKeyOp) and self.op.takes_host_key())
        self.gpu = self.device.index if on_host else None
        return self._apply_in_place if self.in_place else self._apply

    @cached_property
    def general(self) -> traced.Passes:
        return traced.passes_of(self.op)

    def general_backward(self, key: Tensor, grads: Grads, kept: Grads) -> Grads:
        return self.general.gradients(key, grads, _as_kept(kept, self.kept_layouts, self.device))

    def any_backward(self, key: Tensor, grads: Grads, kept: Grads) -> Grads:
        """Whatever the sizes. Compiled autograd gives one node the tensors of others that have the same op."""
        return self.general.gradients(key, grads, kept)

    def gradients(self, key: Key, grads: Any, kept: Any) -> Grads:
        # Not if backward is itself differentiated or traced, or if a hook has laid a kept tensor out anew.
        if not is_dynamo_compiling() and is_plain_backward() and form(grads[0]):
            is_alone = len(grads) == 1 or all(grad is None for grad in grads[1:])
            if is_alone and self.run_backward and [*map(form, kept)] == self.kept_forms:
                return self.run_backward(key, grads[0], *kept)
            if is_alone and not self.forward and type(key) is int and all(t is None or form(t) for t in kept):
                return self.op.backward(key, grads, *kept)  # type: ignore[arg-type]
        key = key if isinstance(key, Tensor) else torch.full((1,), key, device=self.device)
        if is_dynamo_compiling():
            return traced.passes_of(self.op).gradients(key, grads, kept)
        return (self.general_backward if self.forward else self.any_backward)(key, grads, kept)

    def _apply(self, key: Operand, *inputs: Any) -> Tensor:
        own = key_on_host(self.gpu) if key is None and self.gpu is not None else own_key(key, self.device)
        out = _apply(self, own, *inputs)
        return out[0] if type(out) is tuple else out

    def _apply_in_place(self, key: Operand, *inputs: Any) -> Tensor:
        own = key_on_host(self.gpu) if key is None and self.gpu is not None else own_key(key, self.device)
        _mark_dirty(self, [own], *inputs)  # autograd refuses a leaf here, before anything is written
        inputs[0].data_ptr()  # parts it from any lazy clone
        return self.results(own, *inputs)[0]


def _traced(passes: traced.Passes) -> Plan:
    def apply(key: Operand, *inputs: Any) -> Tensor:
        key = own_key(key, inputs[0].device)
        if not any(passes.needs):
            return passes.results(key, *inputs)[0].detach()
        # Dynamo refuses to pass a Function one tensor twice, as `residual=x` would.
        seen = [any(tensor is earlier for earlier in inputs[:i]) for i, tensor in enumerate(inputs)]
        distinct = [t.view_as(t) if t is not None and again else t for t, again in zip(inputs, seen, strict=True)]
        out = _Function.apply(passes, key, *distinct)
        if is_dynamo_compiling():
            traced.first_order_only(out)
        return out[0] if isinstance(out, tuple) else out

    return apply


def bind(op: Op, *inputs: Operand) -> Plan:
    """The op as a plan that takes a key or None, and then inputs of the same signature as these."""
    if private.is_traced():
        return _traced(traced.passes_of(op))
    node = Node(op, inputs)
    return runtime.bind_plan(node) if node.forward and (runtime := loader.runtime()) else node.in_python()
