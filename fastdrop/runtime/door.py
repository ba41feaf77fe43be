"""The way into each public function: to its plan in eager mode, and to one op of torch's under Dynamo.

That op is a composite whose kernel is the eager way. So Dynamo records the op alone, and the planner runs below it, as
ordinary Python on fake tensors. The compiler then sees whatever ops the plan calls.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastdrop.runtime import private
from fastdrop.runtime.drop import probability
from fastdrop.runtime.forcing import forced
from fastdrop.runtime.plans import Plan, run
from fastdrop.runtime.traced import LIBRARY

Door = Callable[[Any, Any, Any, tuple[Any, ...], tuple[Any, ...]], Tensor]  # key, p, training, tensors, options
_SCHEMA_TAKES = (type(None), bool, int, float, str, torch.dtype)


@cache
def _source_digest() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:20]


@private.constant
def version_tag() -> str:
    """torch keys its cached graphs by what Dynamo recorded, which does not show what this version plans."""
    return f"fastdrop-{_source_digest()}"


def _fits_schema(option: Any) -> bool:
    if isinstance(option, (tuple, list)):
        return all(isinstance(item, int) for item in option)
    return isinstance(option, _SCHEMA_TAKES)


def _is_for_kernels(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> bool:
    """Any other call ends in stock ops or the reference, which Dynamo traces as it does the user's code."""
    is_plain = all(tensor is None or type(tensor) in private.PLAIN_TYPES for tensor in tensors)
    is_typed = all(_fits_schema(option) for option in options)
    return is_plain and is_typed and not (private.is_exporting() or private.is_transformed()) and private.can_compile()


def define(name: str, planner: Callable[..., Plan], parameters: str, returns: str = "Tensor") -> Door:
    """Defines fastdrop::<name>. `parameters` declares the planner's tensors and then its options."""
    count = parameters.count("Tensor")
    lists = ["[1]" in parameter for parameter in parameters.split(",")[count:]]  # a single size stands for a list

    def kernel(_tag: str, key: Any, p: float, *arguments: Any) -> Tensor:
        return run(planner, key, p, arguments[:count], arguments[count:])

    LIBRARY.define(
        f"{name}(str tag, Tensor? key, float p, {parameters}) -> {returns}", tags=torch.Tag.pt2_compliant_tag
    )
    LIBRARY.impl(name, kernel, "CompositeImplicitAutograd")
    op = getattr(torch.ops.fastdrop, name).default

    @private.never_compiled  # by itself, that is: Dynamo traces it from its caller, or else leaves the whole call eager
    def door(key: Any, p: Any, training: Any, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
        if type(p) is not float or not 0 <= p <= 1:
            p = probability(p)
        if not training:
            p = 0.0
        if is_dynamo_compiling() and _is_for_kernels((key, *tensors), options):
            backend = forced()  # Dynamo guards only on what it has read
            listed = [(v,) if is_list and isinstance(v, int) else v for v, is_list in zip(options, lists, strict=True)]
            return op(version_tag() + (backend.name if backend else ""), key, p, *tensors, *listed)
        return run(planner, key, p, tensors, options)

    return door
