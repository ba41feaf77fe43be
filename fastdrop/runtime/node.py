"""Makes an op one node of autograd's graph: the C++ runtime's where that can serve, and else a Python Function.

The Function has a plain `forward(ctx, ...)`. setup_context, jvp and vmap rules cost host time on every call, so
torch.func and forward-mode AD go to the reference instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime import extension, loader, private, traced
from fastdrop.runtime.drop import AT_CALL
from fastdrop.runtime.key import own_key
from fastdrop.runtime.op import Op, Operand, Operands
from fastdrop.runtime.plans import Plan
from fastdrop.runtime.private import form, is_plain_backward
from fastdrop.runtime.program import Layout, Program
from fastdrop.runtime.recorder import Recorder, conform, layout_of


def _as_saved(saved: Operands, layouts: Operands, device: torch.device) -> list[Operand]:
    """Undoes a change of dtype, by a hook or by `Module.to`. Kernels trust the sizes and dtypes that were planned."""
    for tensor, layout in zip(saved, layouts, strict=True):
        if tensor is not None and (tensor.shape != layout.shape or tensor.device != device):
            was, now = f"{tuple(layout.shape)} on {device}", f"{tuple(tensor.shape)} on {tensor.device}"
            raise RuntimeError(f"a tensor that fastdrop kept for backward was {was}, and is now {now}")
    return [None if t is None else t.to(layout.dtype) for t, layout in zip(saved, layouts, strict=True)]


def _is_beyond_kernels(tensors: Operands) -> bool:
    """Whether this backward is itself differentiated, batched or exported."""
    if torch.is_grad_enabled() or private.is_transformed() or private.is_exporting():
        return True
    return not all(tensor is None or private.is_plain(tensor) or private.is_fake(tensor) for tensor in tensors)


class Node:
    """An op that runs through its ops of torch's, for any sizes and layouts."""

    saved_layouts: Any = None  # each call remembers its own

    def __init__(self, op: Op, device: torch.device, returned: str | None) -> None:
        self.op, self.device, self.name, self.in_place = op, device, type(op).__name__, op.in_place
        self.input_count, self.sources, self.results = len(op.inputs), op.sources(), op.results()
        self.saved = [(*op.inputs, *self.results).index(source) for source in self.sources.values()]
        self.needs = sum(1 << op.inputs.index(name) for name in op.needs)  # sets of inputs go to C++ as bits
        self.returned = 0 if returned is None else self.results.index(returned)

    def __call__(self, key: Operand, p: float, *inputs: Any) -> Any:
        key, inputs = own_key(key, self.device), (*inputs, *[None] * (self.input_count - len(inputs)))
        if self.in_place:
            _mark_dirty(self, p, [key], *inputs)  # autograd refuses a leaf here, before anything is written
            inputs[0].data_ptr()  # if the caller made it copy-on-write, this copies it
            return self.forward(key, p, *inputs)[0]
        results = _apply(self, p, key, *inputs) if self.op.needs else self.forward(key, p, *inputs)
        return (results[0], results[self.returned]) if self.returned else results[0]

    def forward(self, key: Tensor, p: float, *inputs: Operand) -> list[Tensor]:
        return traced.forward(self.op.at_rate(p), key, inputs)

    def backward(self, key: Tensor, p: float, grads: Operands, saved: Operands, layouts: Operands) -> list[Operand]:
        return self.general_backward(key, p, self.needs, grads, _as_saved(saved, layouts, self.device))

    def narrowed(self, wanted: int) -> Op:
        """The op for a backward that asks for only some gradients, as autograd.grad may."""
        if wanted == self.needs:
            return self.op
        needs = tuple(name for i, name in enumerate(self.op.inputs) if name in self.op.needs and wanted >> i & 1)
        return replace(self.op, needs=needs)

    def general_backward(self, key: Tensor, p: float, wanted: int, grads: Operands, saved: Operands) -> list[Operand]:
        """Whatever the sizes: compiled autograd gives one node the tensors of others that have the same op."""
        op, by_name = self.narrowed(wanted).at_rate(p), dict(zip(self.sources, saved, strict=True))
        grads = [grad if grad is None or grad.layout is torch.strided else grad.to_dense() for grad in grads]
        second = {name: grad for name, grad in zip(self.results[1:], grads[1:], strict=True) if grad is not None}
        if not second and not _is_beyond_kernels((grads[0], *saved)):
            return op.in_order(grads[0], traced.backward(op, key, grads[0], by_name))
        found = op.differentiable_backward(key, grads[0], second, **by_name)
        for name in op.needs:
            if f"{name}_copy" in second:
                found[name] = found[name] + second[f"{name}_copy"]
        return op.in_order(grads[0], found)


class RecordedNode(Node):
    """An op's programs for one signature. The C++ runtime copies them from here."""

    def __init__(self, op: Op, inputs: Sequence[Operand], device: torch.device, returned: str | None) -> None:
        super().__init__(op, device, returned)
        recorder = Recorder(device)
        buffers = recorder.inputs([*map(layout_of, inputs), *[None] * (self.input_count - len(inputs))])
        by_name = op.at_rate(AT_CALL).forward(recorder.key(), *buffers)
        results = [by_name[name] for name in self.results]
        self.forward_program, self.output = recorder.finish(results), results[0].layout
        self.saved_layouts = [layout_of((*buffers, *results)[index]) for index in self.saved]
        self.backward_programs: dict[int, Program] = {}

    def backward_program(self, wanted: int) -> Program:
        """It takes the output's gradient, in any layout, and then the saved tensors."""
        op, out, recorder = self.narrowed(wanted).at_rate(AT_CALL), self.output, Recorder(self.device)
        grad, saved = recorder.buffer(None), recorder.inputs(self.saved_layouts)
        # Nobody has seen what forward made only for backward, unless a hook has: the runtime checks that.
        made = zip(saved, self.sources.values(), strict=True)
        recorder.borrowed -= {buffer.slot for buffer, source in made if source in self.results[1:]}
        order = sorted(range(len(out.shape)), key=lambda dim: (-out.strides[dim], out.shape[dim] == 1))
        grad = conform(grad, out.shape, order, out.dtype)
        grads = op.backward(recorder.key(), grad, **dict(zip(self.sources, saved, strict=True)))
        return self.backward_programs.setdefault(wanted, recorder.finish(op.in_order(grad, grads)))

    def in_python(self) -> Plan:
        self.forward = self.forward_program.in_python()  # type: ignore[method-assign]
        self.run_backward = self.backward_program(self.needs).in_python() if self.op.needs else None
        self.saved_forms = [layout and (*layout, self.device) for layout in self.saved_layouts]
        return self

    def backward(self, key: Tensor, p: float, grads: Operands, saved: Operands, layouts: Operands) -> list[Operand]:
        # Not if backward is itself differentiated or traced, or if a hook has laid a saved tensor out anew.
        is_planned = is_plain_backward() and form(grads[0]) and [*map(form, saved)] == self.saved_forms
        if self.run_backward and is_planned and all(grad is None for grad in grads[1:]):
            return self.run_backward(key, p, grads[0], *saved)
        return super().backward(key, p, grads, saved, layouts)

    def checked_backward(self, key: Tensor, p: float, wanted: int, grads: Operands, saved: Operands) -> list[Operand]:
        """What the C++ runtime calls where its program cannot serve."""
        return self.general_backward(key, p, wanted, grads, _as_saved(saved, self.saved_layouts, self.device))

    def description(self, p: float) -> str:
        """Compiled autograd keeps one graph for each."""
        return repr(self.op.at_rate(p))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node, p: float, key: Tensor, *inputs: Operand) -> Any:
        results = node.forward(key, p, *inputs)
        if private.is_view(results[0]):
            results[0] = results[0].detach()  # autograd would not let the caller change it
        tensors = (*inputs, *results)
        saved = [tensors[index] for index in node.saved]
        ctx.save_for_backward(*saved)
        ctx.node, ctx.p, ctx.key = node, p, key  # no saved tensor, because a hook that compresses those would change it
        ctx.layouts = node.saved_layouts or [None if t is None else Layout(t.shape, (), t.dtype) for t in saved]
        ctx.output = results[0].shape, results[0].dtype
        ctx.set_materialize_grads(False)
        return tuple(results)  # only as outputs do the others have a history, and second derivatives run through them

    @staticmethod
    def backward(ctx: Any, grad: Any, *others: Operand) -> Any:
        node = ctx.node
        if grad is None:
            if not (given := [other for other in others if other is not None]):
                return (None,) * (3 + node.input_count)
            grad = given[0].new_zeros(ctx.output[0], dtype=ctx.output[1])
        saved = ctx.saved_tensors if node.saved else ()
        if is_dynamo_compiling():  # compiled autograd
            op, by_name = node.op.at_rate(ctx.p), dict(zip(node.sources, saved, strict=True))
            return None, None, None, *op.in_order(grad, traced.backward(op, ctx.key, grad, by_name))
        return None, None, None, *node.backward(ctx.key, ctx.p, (grad, *others), saved, ctx.layouts)


class _MarkDirty(_Function):
    """Its key comes in a list, because autograd takes the first tensor for the one that is changed."""

    @staticmethod
    def forward(ctx: Any, node: Node, p: float, key: Any, *inputs: Operand) -> Any:
        ctx.node, ctx.p, ctx.key, ctx.layouts = node, p, key[0], ()
        ctx.mark_dirty(inputs[0])
        return inputs[0]


# Function.apply itself only looks for torch.func, which has been sent elsewhere.
_apply, _mark_dirty = (super(torch.autograd.Function, cls).apply for cls in (_Function, _MarkDirty))


class _InPlaceNode(Node):
    """An op of torch's that writes to its argument would need a schema of its own."""

    def forward(self, key: Tensor, p: float, *inputs: Operand) -> list[Tensor]:
        return [self.op.at_rate(p).forward(key, *inputs)["out"]]


def bind(op: Op, *inputs: Any, returned: str | None = None) -> Plan:
    """The op as a plan for inputs of the same signature as these. With `returned`, it gives that result as well."""
    device = inputs[0].device
    if private.is_traced() or extension.MISSING or not op.is_recordable(device):
        return (_InPlaceNode if op.in_place else Node)(op, device, returned)
    node, runtime = RecordedNode(op, inputs, device, returned), loader.runtime()
    return runtime.bind_plan(node) if runtime else node.in_python()


def at_first_call(bind_to: Callable[..., Plan]) -> Plan:
    """For a node whose inputs are casts, which do not exist while the call is planned."""
    node = None

    def plan(key: Operand, p: float, *inputs: Operand) -> Any:
        nonlocal node
        node = node or bind_to(*inputs)
        return node(key, p, *inputs)

    return plan
