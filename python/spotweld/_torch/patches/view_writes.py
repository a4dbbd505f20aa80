"""Writes through the views that PyTorch's functionalisation cannot undo.

It applies a write to a view by the view's inverse. That of `unfold` zeroes what no window covers, and sums what several
do. That of `expand` adds a difference, which rounds. `as_strided` has none if it overlaps itself or is chained with
another view. Such a write goes to the tensor that owns the memory instead, at the coordinates that the strides give.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils._pytree as pytree
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._mode_utils import no_dispatch

from spotweld._base.layouts import extent, may_overlap_itself
from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.operators import Operator, is_operator, written_arguments
from spotweld._torch.api.symints import example
from spotweld._torch.api.tensors import storage_id

aten = torch.ops.aten

_FILLS = (aten.fill_, aten.zero_)  # The order of their writes does not matter.
_ALLOW_EXPANDED = (aten.index_fill_, aten.index_put_, aten._index_put_impl_, aten.masked_fill_)
_TAKEN = "it writes to memory that set_ has taken from a tensor"


class _View(NamedTuple):
    owner: torch.Tensor
    invertible: bool
    within_owner: bool  # Otherwise `as_strided` may have reached other memory.


def _view_of(tensor: object) -> _View | None:
    return getattr(tensor, "_spotweld_view", None)


def note_made(tensor: FunctionalTensor) -> FunctionalTensor:
    """Marks a traced tensor as an operator's result, and so no input."""
    tensor._spotweld_made = True  # type: ignore[attr-defined]
    return tensor


def owner_of(tensor: torch.Tensor) -> torch.Tensor:
    """The traced tensor that this one is a view of, or else itself."""
    view = _view_of(tensor)
    return tensor if view is None else view.owner


def _overlaps(tensor: torch.Tensor) -> bool:
    return may_overlap_itself(tensor.shape, tensor.stride())


def _note_views(op: Operator, source: FunctionalTensor, results: Any) -> None:
    earlier = _view_of(source)
    view = earlier or _View(source, invertible=True, within_owner=True)
    if op is aten.as_strided.default:
        # The example's sizes suffice, as a wrong guess only leaves the write to PyTorch's inverse, which then raises.
        overlaps = may_overlap_itself([*map(example, results.shape)], [*map(example, results.stride())])
        view = _View(view.owner, invertible=earlier is None and not overlaps, within_owner=False)
    elif op in (aten.unfold.default, aten.expand.default) or not view.within_owner:
        view = view._replace(invertible=False)
    for result in results if isinstance(results, list | tuple) else [results]:
        if result is not source:
            note_made(result)._spotweld_view = view  # type: ignore[attr-defined]


def _without_repeats(op: Operator, target: torch.Tensor) -> torch.Tensor:
    repeats = [dim for dim in range(target.dim()) if target.stride(dim) == 0 and target.shape[dim] > 1]
    if repeats and op.overloadpacket not in (*_FILLS, *_ALLOW_EXPANDED):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory location. "
            "Please clone() the tensor before performing the operation."
        )
    if op.overloadpacket not in _FILLS and _overlaps(target):
        raise Untraceable(f"{op} writes to a view whose elements may share memory, so their order would decide")
    for dim in repeats:
        target = target.narrow(dim, 0, 1)
    return target


def _lies_in(target: torch.Tensor, owner: torch.Tensor) -> bool:
    start = target.storage_offset() - owner.storage_offset()
    fits = start >= 0 and start + extent(target.shape, target.stride()) <= owner.numel()
    return bool(fits and extent(owner.shape, owner.stride()) == owner.numel())


def _store(values: torch.Tensor, target: torch.Tensor, view: _View) -> None:
    owner = view.owner
    if storage_id(owner) != storage_id(target):
        raise Untraceable(_TAKEN)
    if _overlaps(owner) or owner.dtype.itemsize != target.dtype.itemsize:
        raise Untraceable("it writes through a view of a tensor that overlaps itself, or has elements of another size")
    if not (view.within_owner or _lies_in(target, owner)):
        raise Untraceable("it writes through as_strided to memory that may lie outside the tensor")
    values = values if values.dtype == owner.dtype else values.view(owner.dtype)
    if owner.dim() == 0:
        owner.copy_(values.flatten()[0])
        return
    start = target.storage_offset() - owner.storage_offset()
    address = torch.full(target.shape, start, dtype=torch.int64, device=owner.device)
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        steps = torch.arange(size, device=owner.device) * stride
        address = address + steps.view(size, *[1] * (target.dim() - 1 - dim))
    coordinates = [torch.zeros_like(address)] * owner.dim()
    for stride, dim in sorted(((owner.stride(k), k) for k in range(owner.dim()) if owner.shape[k] > 1), reverse=True):
        coordinates[dim], address = address // stride, address % stride
    owner.index_put_(tuple(coordinates), values)


def _lacks_inverse(tensor: object) -> bool:
    view = _view_of(tensor)
    return view is not None and not view.invertible


def _write_to_owners(op: Operator, targets: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
    parts = {id(target): _without_repeats(op, target) for target in targets}
    copies = {key: part.clone() for key, part in parts.items()}
    args, kwargs = pytree.tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
    results = op(*args, **kwargs)
    for target in targets:
        part, copy, view = parts[id(target)], copies[id(target)], _view_of(target)
        if copy.shape != part.shape:
            raise Untraceable(f"{op} resizes a view that it writes")
        if view is not None and part.numel() != 0:
            _store(copy, part, view)
    originals = {id(copies[id(target)]): target for target in targets}
    return pytree.tree_map(lambda x: originals.get(id(x), x), results)


def _share_memory(mode: FunctionalTensorMode, run: Callable[[], Any], target: Any, source: Any) -> Any:
    """PyTorch's `set_` leaves the wrapper with its old layout, and its result is never known for a view of an input."""
    if not hasattr(target, "_spotweld_made"):
        run()  # It is an input, and the change must be reported.
    else:
        with mode:
            target.elem = aten.alias.default(source).elem
    layout = source.storage_offset(), source.shape, source.stride()
    with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        target.set_(source.untyped_storage(), *layout)
    target._spotweld_view = _view_of(source) or _View(source, invertible=True, within_owner=True)
    return target


def write_through_views(usual: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    run = functools.partial(usual, mode, op, types, args, kwargs)
    if not is_operator(op):
        return run()
    if not op.is_view and not op._schema.is_mutable:
        result = run()
        if type(result) is FunctionalTensor and not op._can_decompose():
            note_made(result)
        return result
    if op.is_view:
        results = run()
        is_plain = type(args[0]) is FunctionalTensor and op is not aten.lift_fresh.default
        if is_plain and results is not NotImplemented and not op._can_decompose():
            _note_views(op, args[0], results)
        return results
    if op is aten.set_.source_Tensor:
        return _share_memory(mode, run, *args)
    if op.overloadpacket is aten.set_:
        raise Untraceable("it calls set_ with something other than one tensor; use a view or as_strided instead")
    if torch.Tag.inplace_view in op.tags:
        return run()
    try:
        if not (targets := [x for x in written_arguments(op, args, kwargs) if _lacks_inverse(x)]):
            return run()
        with mode:
            return _write_to_owners(op, targets, args, kwargs)
    except RuntimeError as error:
        if "frozen storage" not in str(error):
            raise
        raise Untraceable(_TAKEN) from None
