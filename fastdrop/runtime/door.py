"""The way into each public function: to its plan in eager mode, and to one op of torch's under Dynamo.

That op is a composite whose kernel is the eager way. So Dynamo records the op alone, and the planner runs below it, as
ordinary Python on fake tensors. The compiler then sees whatever ops the plan calls.
"""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import NoneType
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
_SCHEMA_TAKES = {NoneType, bool, int, float, str, torch.dtype}


@cache
def version_tag() -> str:
    """torch keys its cached graphs by what Dynamo recorded, which does not show what this version plans."""
    package = Path(__file__).parents[1]
    sources = [path.read_bytes() for path in sorted({*package.rglob("*.py"), *package.glob("kernels/*.py")})]
    return f"fastdrop-{hashlib.sha256(b''.join(sources)).hexdigest()[:20]}"


def graph_tag() -> str:
    """A graph that was planned with no check of its kernels must not serve a process that wants one."""
    return version_tag() + "-unchecked" * (os.environ.get("FASTDROP_CHECK") == "0")


@private.constant  # so that Dynamo adds no guards for it
def _tag_for(tensor_types: tuple[type, ...], option_types: tuple[type, ...]) -> str | None:
    """None for a call that ends in stock ops or the reference, which Dynamo traces as it does the user's code."""
    is_plain = set(tensor_types) <= {*private.PLAIN_TYPES, NoneType} and set(option_types) <= _SCHEMA_TAKES
    return graph_tag() if is_plain and private.can_compile() and not private.is_exporting() else None


def define(name: str, planner: Callable[..., Plan], parameters: str, returns: str = "Tensor") -> Door:
    """Defines fastdrop::<name>. `parameters` declares the planner's tensors and then its options."""
    count = parameters.count("Tensor")
    # The options for which a single size stands for a list.
    sizes = tuple(i for i, parameter in enumerate(parameters.split(",")[count:]) if "[1]" in parameter)

    def kernel(_tag: str, key: Any, p: float, *arguments: Any) -> Tensor:
        return run(planner, key, p, arguments[:count], arguments[count:])

    LIBRARY.define(
        f"{name}(str tag, Tensor? key, float p, {parameters}) -> {returns}", tags=torch.Tag.pt2_compliant_tag
    )
    LIBRARY.impl(name, kernel, "CompositeImplicitAutograd")
    op = getattr(torch.ops.fastdrop, name).default

    @private.never_compiled  # as a frame of its own. Dynamo still traces it as part of a caller's
    def door(key: Any, p: Any, training: Any, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor:
        if type(p) is not float or not 0 <= p <= 1:
            p = probability(p)
        if not training:
            p = 0.0
        if is_dynamo_compiling():
            options = tuple([tuple(option) if isinstance(option, range) else option for option in options])
            values = [
                item for option in options for item in (option if isinstance(option, (tuple, list)) else [option])
            ]
            tag = _tag_for((type(key), *map(type, tensors)), (*map(type, values),))
            if tag is not None and not private.is_transformed():
                backend = forced()  # Dynamo guards only on what it has read
                listed = [[v] if i in sizes and isinstance(v, int) else v for i, v in enumerate(options)]
                return op(tag + backend.name if backend else tag, key, p, *tensors, *listed)
        return run(planner, key, p, tensors, options)

    return door
