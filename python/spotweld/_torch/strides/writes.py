"""Keeps the strides of a tensor that is written in place, as eager does.

Functionalisation gives a written tensor a new value, by the operator and by the inverse of each view that the write
went through. Those choose their strides anew.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from spotweld._torch.api.operators import mutates, written_arguments
from spotweld._torch.api.symints import example, expression
from spotweld._torch.patches.view_writes import owner_of

aten = torch.ops.aten


def _moves_elements(op: Any, target: object) -> bool:
    if not isinstance(target, FunctionalTensor) or target.layout != torch.strided:
        return False
    if op is aten.copy_.default or not op._schema.arguments[0].is_write:
        return False
    if op.namespace != "aten" or len(op._schema.returns) != 1:
        return False
    pointwise = torch.Tag.pointwise in op.tags and op.overloadpacket is not aten.masked_fill_
    if pointwise and torch._prims_common.is_non_overlapping_and_dense_or_false(target):
        return False  # Its result is laid out like its first operand anyway.
    return not torch._prims_common.is_contiguous_or_false(target)


def _unit_strides(tensor: torch.Tensor) -> list[Any]:
    """Those of the dimensions of size 1. They move to no element, but later results are ordered by them."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True) if tensor.layout == torch.strided else ()
    return [example(stride) for size, stride in pairs if expression(size) == 1]


def keep_strides(usual: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not mutates(op) or torch.Tag.inplace_view in op.tags:
        return usual(mode, op, types, args, kwargs)
    owners: list[Any] = [owner_of(x) for x in written_arguments(op, args, kwargs) if type(x) is FunctionalTensor]
    earlier = [(owner, owner.from_functional()) for owner in owners if _unit_strides(owner)]
    if args and _moves_elements(op, args[0]):
        copy = usual(mode, aten.clone.default, types, args[:1], {})
        usual(mode, op, types, (copy, *args[1:]), kwargs)
        result = usual(mode, aten.copy_.default, types, (args[0], copy), {})
    else:
        result = usual(mode, op, types, args, kwargs)
    for owner, old in earlier:
        new = owner.from_functional()
        is_resized = [*map(expression, old.shape)] != [*map(expression, owner.shape)]  # By `out=`.
        if not is_resized and new.dim() == old.dim() and _unit_strides(new) != _unit_strides(old):
            torch._functionalize_replace(owner.elem, aten.copy.default(old, new))
            owner.commit_update()
            owner.sync()
    return result
