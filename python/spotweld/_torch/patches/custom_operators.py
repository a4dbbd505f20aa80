"""Traces the PyTorch code that users have registered for their operators, in those operators' place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._library.custom_ops import CustomOpDef
from torch._library.utils import has_fake_kernel
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from spotweld._torch.api.symints import example

_decompositions: dict[Any, Callable[..., Any]] = {}
_running: list[Any] = []  # A decomposition may call its own operator. Only the thread that traces uses this.


def overload_of(operator: Any) -> Any:
    if isinstance(operator, CustomOpDef):
        overloads = [operator._opoverload]
    elif isinstance(operator, torch._ops.OpOverloadPacket):
        overloads = [getattr(operator, name) for name in operator.overloads()]
    elif isinstance(operator, torch._ops.OpOverload):
        overloads = [operator]
    else:
        raise TypeError(
            "register_decomposition takes an operator, such as torch.ops.library.name or what "
            f"torch.library.custom_op returns, not a {type(operator).__name__}"
        )
    if len(overloads) > 1:
        raise ValueError(f"{operator} has several overloads; choose one of {', '.join(map(str, overloads))}")
    if any(result.alias_info is not None and not result.alias_info.is_write for result in overloads[0]._schema.returns):
        raise ValueError(f"{overloads[0]} returns a view of an argument, which a decomposition cannot")
    return overloads[0]


def register(overload: Any, function: Callable[..., Any]) -> None:
    if not callable(function):
        raise TypeError(f"a decomposition must be a function, not a {type(function).__name__}")
    _decompositions[overload] = function


def _declared_results(op: Any, args: Any, kwargs: Any) -> Any:
    """By the operator's fake kernel, which Dynamo has traced with."""
    args, kwargs = pytree.tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, (args, kwargs))
    with disable_functional_mode(), disable_proxy_modes_tracing():
        return op(*args, **kwargs)


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {[*map(example, value.shape)]}"
    return "None" if value is None else "a number"


def _conformed(op: Any, made: Any, declared: Any) -> Any:
    """New tensors, with the strides that the operator gives."""
    own, (wanted, structure) = pytree.tree_leaves(made), pytree.tree_flatten(declared)
    if (found := [*map(_describe, own)]) != (expected := [*map(_describe, wanted)]):
        raise ValueError(
            f"the decomposition of {op} gives {' and '.join(found)}, but its fake kernel gives {' and '.join(expected)}"
        )
    results = [
        x.new_empty_strided(x.shape, like.stride()).copy_(x) if isinstance(x, torch.Tensor) else x
        for x, like in zip(own, wanted, strict=True)
    ]
    return pytree.tree_unflatten(results, structure)


def decompose(usual: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    function = _decompositions.get(op)
    if function is None or op in _running:
        return usual(mode, op, types, args, kwargs)
    returns_new = not any(result.alias_info for result in op._schema.returns) and op._schema.returns
    declared = _declared_results(op, args, kwargs) if returns_new and has_fake_kernel(op) else None
    _running.append(op)
    try:
        with mode:
            made = function(*args, **kwargs)
            if not returns_new:
                return made if op._schema.returns else None
            return _conformed(op, made, made if declared is None else declared)
    finally:
        _running.pop()
