"""An op's two passes as ops of torch's, for a compiler or a dispatch mode to see.

The schemas list the op's tensors and then its fields. The kernels plan when they run, so one graph serves every size.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Any, get_type_hints

import torch
from torch import Tensor

from fastdrop.runtime import extension, loader, plans, private
from fastdrop.runtime.drop import Dims
from fastdrop.runtime.library import Conv, Layer, Linear
from fastdrop.runtime.op import Names, Op, Operand, Tensors
from fastdrop.runtime.recorder import Recorder, empty, layout_of

LIBRARY = torch.library.Library("fastdrop", "FRAGMENT")
_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "int",
    int | torch.SymInt: "SymInt",
    float: "float",
    float | None: "float?",
    str | None: "str?",
    torch.dtype: "ScalarType",
    Dims: "int[]",
    Names: "str[]",
    Layer: "int[]",  # a convolution's geometry, or nothing for a Linear
}
_fields: dict[type, dict[str, Any]] = {}  # the annotations of each op, and of the named tuples among its fields
_forward_ops: dict[str, type] = {}  # each op, by the name of its forward in the dispatcher
_saved_names: dict[type, Names] = {}  # `backward`'s parameters after the gradient


# A compiler removes a clone, and would then save the original, which its caller may hold. It leaves this op in.
LIBRARY.define("copy(Tensor x) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
LIBRARY.impl("copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("fastdrop::copy", torch.empty_like, lib=LIBRARY)
torch.library.register_autograd("fastdrop::copy", lambda _ctx, grad: grad, lib=LIBRARY)
opaque_copy = torch.ops.fastdrop.copy.default


def _declared(name: str, kind: Any) -> list[str]:
    if kind in _SCHEMA_TYPES or issubclass(kind, Enum):
        return [f"{_SCHEMA_TYPES.get(kind, 'str')} {name}"]
    hints = get_type_hints(kind)
    _fields[kind] = {field: hints[field] for field in inspect.signature(kind).parameters}
    return [entry for field in _fields[kind].items() for entry in _declared(*field)]


def flattened(value: Any) -> list[Any]:
    """An op as the arguments that its schemas declare."""
    if isinstance(value, (Linear, Conv)):
        return [[*value.stride, *value.padding, *value.dilation, value.groups] if isinstance(value, Conv) else []]
    if type(value) in _fields:
        return [argument for name in _fields[type(value)] for argument in flattened(getattr(value, name))]
    return [value.name if isinstance(value, Enum) else list(value) if isinstance(value, tuple) else value]


def _rebuilt(kind: Any, arguments: Iterator[Any]) -> Any:
    if kind in _fields:
        return kind(**{name: _rebuilt(field, arguments) for name, field in _fields[kind].items()})
    value = next(arguments)
    if kind == Layer:
        axes = len(value) // 3
        stride, padding, dilation = (tuple(value[i * axes : (i + 1) * axes]) for i in range(3))
        return Conv(stride, padding, dilation, value[-1]) if value else Linear()
    return kind[value] if kind not in _SCHEMA_TYPES else tuple(value) if isinstance(value, list) else value


def _returned_grads(op: Op) -> list[str]:
    """An op of torch's may not return an argument, as the residual's gradient is."""
    return [name for name in op.needs if name != "residual"]


def _forward(op: Op, key: Operand, *inputs: Any) -> list[Tensor]:
    if key is None:
        originals = [(name, tensor) for name, tensor in zip(op.inputs, inputs, strict=True) if name in op.copies]
        copies = {f"{name}_copy": empty(t, t.shape, t.dtype, op.copy_order()) for name, t in originals}
        results = op.empty_results(*inputs) | copies
    else:
        results = op.forward(key, *inputs)
    return [results[name] for name in op.results()]


def _backward(op: Op, key: Operand, grad: Tensor, *saved: Operand) -> list[Tensor]:
    grads = op.empty_grads(grad, *saved) if key is None else op.backward(key, grad, *saved)
    return [grads[name] for name in _returned_grads(op)]


def _without_history(run: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    """The Function gives the results their history, and the op has fixed their dtypes."""
    with torch.no_grad(), private.without_autocast():
        return run(*arguments)


def _define(cls: type[Op], name: str, work: Callable[..., list[Tensor]], tensors: Names) -> None:
    """`work` takes the op, the key and the tensors. Given no key, it only allocates."""
    count = len(tensors)

    def plan(key: Tensor, _p: float, *arguments: Any) -> plans.Plan:
        op = _rebuilt(cls, iter(arguments[count:]))
        if extension.MISSING or not op.is_recordable(key.device):
            return lambda key, _p, *tensors: _without_history(work, op, key, *tensors)
        recorder = Recorder(key.device)
        buffers = recorder.inputs([layout_of(tensor) for tensor in arguments[:count]])
        program = recorder.finish(_without_history(work, op, recorder.key(), *buffers))
        runtime = loader.runtime()
        return runtime.bind_program(program) if runtime else partial(_without_history, program.in_python())

    def kernel(key: Tensor, *arguments: Any) -> list[Tensor]:
        fields = tuple([tuple(value) if type(value) is list else value for value in arguments[count:]])
        return plans.run(plan, key, 0.0, arguments[:count], fields)  # the rate is among the fields

    def fake(_key: Tensor, *arguments: Any) -> list[Tensor]:
        return work(_rebuilt(cls, iter(arguments[count:])), None, *arguments[:count])

    declared = ", ".join(["Tensor key", *[f"Tensor? {tensor}" for tensor in tensors], *_declared("", cls)])
    LIBRARY.define(f"{name}({declared}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdrop::{name}", fake, lib=LIBRARY)


def register[Class: type[Op]](cls: Class) -> Class:
    """Defines fastdrop::<class>Forward and fastdrop::<class>Backward."""
    _self, _key, *inputs = inspect.signature(cls.forward).parameters
    _self, _key, _grad, *saved = inspect.signature(cls.backward).parameters
    cls.inputs, _saved_names[cls] = tuple(inputs), tuple(saved)
    _forward_ops[f"fastdrop::{cls.__name__}Forward"] = cls
    _define(cls, f"{cls.__name__}Forward", _forward, cls.inputs)
    _define(cls, f"{cls.__name__}Backward", _backward, ("grad", *saved))
    return cls


def op_of(function: Any, arguments: dict[str, Any]) -> Op | None:
    """The op whose forward a dispatch mode has been shown, if it is one."""
    cls: Any = _forward_ops.get(function.name())
    return cls and _rebuilt(cls, iter([*arguments.values()][1 + len(cls.inputs) :]))


def forward(op: Op, key: Tensor, inputs: Sequence[Operand]) -> list[Tensor]:
    return getattr(torch.ops.fastdrop, f"{type(op).__name__}Forward").default(key, *inputs, *flattened(op))


def backward(op: Op, key: Tensor, grad: Tensor, saved: Tensors) -> Tensors:
    if not (names := _returned_grads(op)):
        return {}
    run = getattr(torch.ops.fastdrop, f"{type(op).__name__}Backward").default
    grads = run(key, grad, *[saved.get(name) for name in _saved_names[type(op)]], *flattened(op))
    return dict(zip(names, grads, strict=True))
