"""Operators' schemas and decompositions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch._decomp

from spotweld._base.nests import leaves
from spotweld._torch.api.compatibility import parameter_name

Operator: TypeAlias = torch._ops.OpOverload[..., Any]


class Parameter(NamedTuple):
    name: str
    type: str  # As in the schema, without Optional: "Tensor", "List[int]", "number", "ScalarType"...
    length: int | None  # Of a list for which one item may stand.
    default: Any


_ENUMERATIONS: dict[str, list[Any]] = {
    "ScalarType": [
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.float32, torch.float64),
    ],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
    "Layout": [torch.strided],
}
_OWN_NAMESPACES = ("aten", "prims", "inductor", "profiler", "sparse", "spotweld")


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


@functools.cache
def parameters(op: Operator) -> list[Parameter]:
    found = []
    for argument in op._schema.arguments:
        kind = str(argument.real_type).replace("SymInt", "int")
        if kind.startswith("Optional["):
            kind = kind.removeprefix("Optional[")[:-1]
        default = argument.default_value
        if kind in _ENUMERATIONS and isinstance(default, int):
            default = _ENUMERATIONS[kind][default]
        name = parameter_name(op._schema.name, argument.name)
        found.append(Parameter(name, kind, argument.N, default))  # type: ignore[attr-defined]
    return found


def bind(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the schema by name, with a list wherever it takes one."""
    bound = {}
    for position, parameter in enumerate(parameters(op)):
        given = args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default)
        if parameter.type.startswith("List") and given is not None and not isinstance(given, list | tuple):
            given = [given] * (parameter.length or 1)
        bound[parameter.name] = given
    return bound


def mutates(target: Any) -> bool:
    return is_operator(target) and bool(target._schema.is_mutable)


def is_built_in(op: Operator) -> bool:
    """Whether it is PyTorch's or Spotweld's own, and so no user's to implement."""
    return op.namespace.startswith(("_", "c10d", "mkl", "onednn", "quantized")) or op.namespace in _OWN_NAMESPACES


def gives_tensors(op: Operator) -> bool:
    """And nothing else."""
    return bool(op._schema.returns) and all("Tensor" in str(result.type) for result in op._schema.returns)


def returns_new_tensors(op: Operator) -> bool:
    """And nothing else."""
    return all(x.alias_info is None and str(x.type) in ("Tensor", "List[Tensor]") for x in op._schema.returns)


def written_arguments(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    given = bind(op, args, kwargs)
    return leaves([given[x.name] for x in op._schema.arguments if x.is_write])


def decomposition_tables() -> list[Mapping[Any, Callable[..., Any]]]:
    return [torch._decomp.decomposition_table, torch._decomp.pre_autograd_decomposition_table]


def composite_kernel(op: Operator) -> Callable[..., Any] | None:
    """The operator's definition in terms of others, for one that has no kernel of its own."""
    return op.decompose if op._can_decompose() else None


def prim_in_aten(op: Operator) -> Callable[..., Any] | None:
    return getattr(op, "impl_aten", None)
