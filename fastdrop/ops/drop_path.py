"""residual + drop_path(gamma * branch(x)), where the branch runs only on the samples that may be kept.

`split` gathers those into rows, and `merge` scales the branch's rows and adds each to its sample. Both work the order
out from one key. A branch that has a row for every sample has them in their own order, so `merge` also serves alone.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.backends import reference, rule, samples
from fastdrop.ops import checks, dropout
from fastdrop.ops.casting import cast
from fastdrop.runtime import door, private, traced
from fastdrop.runtime.drop import Backend, Dims, Drop, dense_in, distinct_part, memory_order, most_kept, scale
from fastdrop.runtime.key import new_key, own_key
from fastdrop.runtime.node import bind
from fastdrop.runtime.op import Names, Op, Operand, Tensors, needs_of
from fastdrop.runtime.operands import Pass, Samples, Weights
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.recorder import contiguous, empty

MOST_SAMPLES = 2**31 - 1


@traced.register
@dataclass
class SampleTable(Op):
    """`reference.sample_table` in one launch. `like` names the device."""

    count: int | torch.SymInt
    rows: int | torch.SymInt

    def forward(self, key: Tensor, like: Tensor) -> Tensors:
        results = self.empty_results(like)
        samples.write_table(self.drop, key, int(self.rows), results["out"])
        return results

    def empty_results(self, like: Tensor) -> Tensors:
        return {"out": empty(like, (3, self.count), torch.int64)}  # type: ignore[arg-type]

    def backward(self, key: Tensor, grad: Tensor) -> Tensors:
        return {}


class _Pick(torch.autograd.Function):
    """index_select whose backward gathers too, by `back`: Inductor fuses that, and not a scatter.

    An entry of `back` beyond the result means a gradient of 0. So must any repeat in `index`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor, back: Tensor) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(back)
        return x.index_select(dim, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (back,), dim = ctx.saved_tensors, ctx.dim
        picked = grad.index_select(dim, back.clamp(max=grad.shape[dim] - 1))
        return torch.where(_along(dim, back < grad.shape[dim], grad), picked, 0), None, None, None


def _along(dim: int, values: Tensor, like: Tensor) -> Tensor:
    return values.reshape([-1] + [1] * (like.dim() - 1 - dim))


class _Shuffle:
    """The two passes in torch's ops, for a compiler, a transform or a layout that no kernel takes."""

    def __init__(self, drop: Drop, key: Tensor, count: int, rows: int) -> None:
        if drop.backend is Backend.REFERENCE or private.is_transformed() or private.is_exporting():
            table = reference.sample_table(drop.p, key, count, rows)
        else:
            table = traced.forward(SampleTable(Drop(drop.p, backend=drop.backend), (), count, rows), key, [key])[0]
        self.drop, self.rows, self.is_whole = drop, rows, private.is_known(rows == count)
        self.row_of, self.sample_at, self.is_kept = table[0], table[1].narrow(0, 0, rows), table[2] != 0

    def _pick(self, x: Tensor, index: Tensor, back: Tensor) -> Tensor:
        if self.is_whole:
            return x
        order = self.drop.order
        dim, fuses = order.index(0), private.is_compiled(x) and not private.is_transformed()
        return dense_in(x, order, lambda x: _Pick.apply(x, dim, index, back) if fuses else x.index_select(dim, index))

    def take(self, batch: Tensor) -> Tensor:
        return self._pick(batch, self.sample_at, self.row_of)

    def weigh(self, batch: Tensor, weights: Weights) -> Tensor:
        counts = self.row_of < self.rows if weights is Weights.ONES else self.is_kept
        batch = torch.where(_along(0, counts, batch), batch, 0)
        return batch * scale(self.drop.p) if weights is Weights.SCALED else batch

    def put(self, rows: Tensor, weights: Weights) -> Tensor:
        return self.weigh(self._pick(rows, self.row_of.clamp(max=self.rows - 1), self.sample_at), weights)


@traced.register
@dataclass
class Split(Op):
    """`drawn` is the key, which only the kernel may know."""

    count: int
    rows: int

    def forward(self, key: Tensor, x: Tensor) -> Tensors:
        results = self.empty_results(x)
        operands = Samples(x, None, None, results["out"], drawn=results["drawn"])
        samples.move(self.drop, key, Pass.TAKE, Weights.ONES, operands)
        return results

    def saved(self) -> dict[str, str]:
        return {}

    def results(self) -> Names:
        return "out", "drawn"

    def backward(self, key: Tensor, grad: Tensor) -> Tensors:
        grads = self.empty_grads(grad)
        samples.move(self.drop, key, Pass.PUT, Weights.ONES, Samples(grad, None, None, grads["x"]))
        return grads

    def differentiable_backward(self, key: Tensor, grad: Tensor, second: Tensors) -> Tensors:
        return {"x": _Shuffle(self.drop, key, self.count, self.rows).put(grad, Weights.ONES)}

    def empty_results(self, x: Tensor) -> Tensors:
        out = empty(x, (self.rows, *x.shape[1:]), x.dtype, self.drop.order)
        return {"out": out, "drawn": empty(x, (1,), torch.int64)}

    def empty_grads(self, grad: Tensor) -> Tensors:
        return {"x": empty(grad, (self.count, *grad.shape[1:]), grad.dtype, self.drop.order)}


@traced.register
@dataclass
class Merge(Op):
    """gamma lies along the Drop's bias_dim."""

    weights: Weights
    rows: int
    input_dtype: torch.dtype
    output_dtype: torch.dtype

    def forward(self, key: Tensor, y: Tensor, residual: Operand, gamma: Operand) -> Tensors:
        results = self.empty_results(y, residual, gamma)
        samples.move(self.drop, key, Pass.PUT, self.weights, Samples(y, gamma, residual, results["out"]))
        return results

    def saved(self) -> dict[str, str]:
        return {"gamma": "gamma"} | ({"y": "y"} if "gamma" in self.needs else {})

    def backward(self, key: Tensor, grad: Tensor, gamma: Operand, y: Operand = None) -> Tensors:
        if self.needs in ((), ("residual",)):
            return {}
        grad_y, grad_gamma = self._empty_grad_y(grad), None
        if gamma is not None and "gamma" in self.needs:
            grad_gamma = empty(grad, gamma.shape, samples.gamma_dtype(self.drop, gamma, grad.dtype))
        operands = Samples(grad, gamma, None if grad_gamma is None else y, grad_y, grad_gamma)
        samples.move(self.drop, key, Pass.TAKE, self.weights, operands)
        return {"y": grad_y, "gamma": None if gamma is None else contiguous(grad_gamma, gamma.dtype)}

    def differentiable_backward(
        self, key: Tensor, grad: Tensor, second: Tensors, gamma: Operand, y: Operand = None
    ) -> Tensors:
        shuffle, dim = _Shuffle(self.drop, key, grad.shape[0], self.rows), self.drop.bias_dim
        through = shuffle.take(shuffle.weigh(grad, self.weights))
        grads = {"y": cast(_times(through, gamma, dim), self.input_dtype)}
        if gamma is not None and y is not None:
            others = [other for other in range(y.dim()) if other != dim]
            grads["gamma"] = cast((through * y).sum(others).reshape(gamma.shape), gamma.dtype)
        return grads

    def empty_results(self, y: Tensor, residual: Operand, gamma: Operand) -> Tensors:
        return {"out": empty(y, (y if residual is None else residual).shape, self.output_dtype, self.drop.order)}

    def _empty_grad_y(self, grad: Tensor) -> Tensor:
        return empty(grad, (self.rows, *grad.shape[1:]), self.input_dtype, self.drop.order)

    def empty_grads(self, grad: Tensor, gamma: Operand, y: Operand = None) -> Tensors:
        grad_gamma = None if gamma is None else empty(grad, gamma.shape, gamma.dtype)
        return {"y": self._empty_grad_y(grad), "gamma": grad_gamma}


def _times(y: Tensor, gamma: Operand, dim: int) -> Tensor:
    return y if gamma is None else y * _along(dim, gamma, y)


class _Fork(torch.autograd.Function):
    """A Split that also hands x on as the residual, so that one pass makes the sum of x's two gradients."""

    @staticmethod
    def forward(ctx: Any, node: Plan, key: Operand, p: float, x: Tensor) -> Any:
        rows, ctx.key = node(key, p, x)
        ctx.p, ctx.shape = p, x.shape
        ctx.set_materialize_grads(False)
        return rows, x, ctx.key

    @staticmethod
    def backward(ctx: Any, grad_rows: Operand, grad: Operand, _: None) -> Any:
        if grad_rows is not None:
            grad_rows = grad_rows.to_dense()
            grad = grad_rows.new_zeros(ctx.shape) if grad is None else grad.to_dense()
            grad = merge(ctx.key, ctx.p, grad_rows, grad, weighting="ONES")
        return None, None, None, grad


_fork = super(torch.autograd.Function, _Fork).apply  # Function.apply only looks for torch.func


def _order_of(x: Tensor) -> Dims:
    order = memory_order(x)
    return (0, *[dim for dim in order if dim]) if private.is_known(x.shape[0] == 1) else order


def _has_kernel(drop: Drop) -> bool:
    return drop.backend not in rule.UNFUSED and drop.order[0] == 0 and not private.is_compiling()


def _is_empty(x: Tensor) -> bool:
    return not private.has_unknown_size(x) and x.numel() == 0


def plan_split(key: Operand, p: float, x: Tensor, skips: bool) -> Plan:
    """Gives the rows, x as the residual, and the key for `merge`."""
    drop = checks.options(key, p, x)
    if x.dim() == 0 or private.example_size(x.size(0)) > MOST_SAMPLES:
        raise ValueError(f"x must have a first dimension of up to {MOST_SAMPLES} samples, but has shape {x.shape}")
    backend = rule.backend_for_samples(drop, key, x) if p else Backend.STOCK
    if backend is Backend.STOCK or _is_empty(x):
        return lambda key, p, x: (x, x, key)
    drop, count, skips = drop.over(_order_of(x), backend), x.shape[0], skips and not private.has_unknown_size(x)

    def in_torch_ops(key: Operand, p: float, x: Tensor) -> Any:
        key, rows = own_key(key, x.device), most_kept(count, p) if skips else count
        return x if private.is_known(rows == count) else _Shuffle(drop._replace(p=p), key, count, rows).take(x), x, key

    if not _has_kernel(drop):
        return in_torch_ops
    forks, nodes = bool(needs_of(x=x)) and rule.sums_gradients(x), {}
    needs = () if forks else needs_of(x=x)
    # This must not depend on gradients: a reentrant checkpoint runs forward without them, and then with them.
    least = math.inf if not skips else 0.0 if rule.sums_gradients(x) else rule.SKIPS_FROM

    def plan(key: Operand, p: float, x: Tensor) -> Any:
        if p < least or (rows := most_kept(count, p)) == count:
            return x, x, key
        if rows not in nodes:
            nodes[rows] = bind(Split(drop, needs, count, rows), x, returned="drawn")
        if forks:
            return _fork(nodes[rows], key, p, x)
        taken, key = nodes[rows](key, p, x)
        return taken, x, key

    return plan


def plan_take(key: Operand, p: float, values: Tensor, taken: Tensor) -> Plan:
    """Gives the entries of `values` for the samples in `taken`, which is from `split`."""
    count, rows = values.shape[0], taken.shape[0]
    if key is None or private.is_known(rows == count):
        return lambda key, p, values, taken: values
    drop = Drop(p).over(tuple(range(values.dim())), rule.backend_for_samples(Drop(p), key, taken))
    if private.is_plain(values) and not values.requires_grad and (once := distinct_part(values)):
        if once[0].stop:  # all samples share it
            return lambda key, p, values, taken: values.narrow(0, 0, rows)
        shape = rows, *values.shape[1:]
        return lambda key, p, values, taken: run(plan_take, key, p, (values[once], taken), ()).expand(shape)
    drop = drop._replace(order=memory_order(values)) if private.is_plain(values) else drop
    return lambda key, p, values, taken: _Shuffle(drop._replace(p=p), key, count, rows).take(values)


def _sum(y: Tensor, residual: Operand, branch_first: bool) -> Tensor:
    return y if residual is None else y + residual if branch_first else residual + y


def plan_merge(
    key: Operand, p: float, y: Tensor, residual: Operand, gamma: Operand, weighting: str, dim: int, branch_first: bool
) -> Plan:
    """The sum has the strides of its first term."""
    weights, drop = Weights[weighting], checks.options(key, p, y)._replace(bias_dim=dim)
    batch = y if residual is None else residual
    if p == 0 or _is_empty(batch):
        return lambda key, p, y, residual, gamma: _sum(_times(y, gamma, dim), residual, branch_first)
    backend = rule.backend_for_samples(drop, key, y, residual, gamma)
    if backend is Backend.STOCK:
        checks.droppable(y)

        def with_torchs_mask(key: Operand, p: float, y: Tensor, residual: Operand, gamma: Operand) -> Tensor:
            y = dropout.stock(_times(y, gamma, dim), p, tuple(range(1, y.dim())))
            return _sum(y if weights is Weights.SCALED else y * (1 - p), residual, branch_first)

        return with_torchs_mask
    drop, count, rows = drop.over(_order_of(y if branch_first else batch), backend), batch.shape[0], y.shape[0]

    def in_torch_ops(key: Operand, p: float, y: Tensor, residual: Operand, gamma: Operand) -> Tensor:
        shuffle = _Shuffle(drop._replace(p=p), new_key(y.device) if key is None else key, count, rows)
        return dense_in(_sum(shuffle.put(_times(y, gamma, dim), weights), residual, False), drop.order)

    if not _has_kernel(drop):
        return in_torch_ops
    dtype = y.dtype
    for operand in (residual, gamma):
        dtype = dtype if operand is None else torch.promote_types(dtype, operand.dtype)
    takes_gamma = gamma is None or (drop.order[-1] == dim and rule.scales_rows(backend, dtype))
    if not takes_gamma or not rule.converts(y.dtype, dtype):
        options = weighting, dim, branch_first
        wide = y.dtype if gamma is None and rule.converts(y.dtype, dtype) else dtype
        return lambda key, p, y, residual, gamma: run(
            plan_merge, key, p, (cast(_times(y, gamma, dim), wide), residual, None), options
        )
    op = Merge(drop, needs_of(y=y, residual=residual, gamma=gamma), weights, rows, y.dtype, dtype)
    return bind(op, y, residual, gamma)


_split: Any = door.define("split_samples", plan_split, "Tensor x, bool skips", "(Tensor, Tensor, Tensor?)")
_take = door.define("take_samples", plan_take, "Tensor values, Tensor taken")
_merge = door.define(
    "merge_samples", plan_merge, "Tensor y, Tensor? residual, Tensor? gamma, str weighting, int dim, bool branch_first"
)


def split(key: Operand, p: float, x: Tensor) -> tuple[Tensor, Tensor, Operand]:
    """Dynamo must make this choice, as its graph holds sizes that follow from it, wherever that graph then runs."""
    return _split(key, p, True, (x,), (not is_dynamo_compiling() or p >= rule.COMPILED_SKIPS_FROM,))


def take(key: Operand, p: float, values: Tensor, taken: Tensor) -> Tensor:
    return _take(key, p, True, (values, taken), ())


def merge(
    key: Operand,
    p: float,
    y: Tensor,
    residual: Operand,
    gamma: Operand = None,
    dim: int = 0,
    weighting: str = "SCALED",
    branch_first: bool = False,
) -> Tensor:
    """`weighting` names one of Weights. gamma lies along `dim`, which is not negative."""
    return _merge(key, p, True, (y, residual, gamma), (weighting, dim, branch_first))
