"""Remembers the layout of an operator's result on fake tensors, because a model's layers repeat their calls.

Fake tensors have a cache of their own, but a hit in it takes five times as long.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, disable_fake_tensor_cache

from spotweld._torch.api.operators import Operator
from spotweld._torch.api.tensors import is_dense, storage_id

_META = torch.device("meta")


class Layout(NamedTuple):
    """Of an operator's result."""

    device: torch.device
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    is_view: bool  # Of the first argument.


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is FakeTensor
        and not tensor._has_symbolic_sizes_strides
        and tensor.constant is None
        and is_dense(tensor)
    )


def layout_of(op: Operator, result: Any, first: Any) -> Layout | None:
    """None unless `make_like` can make the result again. `first` is the operator's first argument."""
    if not is_plain(result) or "as_strided" in op._opname:
        return None
    is_view = storage_id(result) == storage_id(first)
    if not is_view and (op.is_view or result.storage_offset() != 0):
        return None
    return Layout(result.fake_device, result.dtype, result.shape, result.stride(), result.storage_offset(), is_view)


def make_like(layout: Layout, mode: Any, first: Any) -> FakeTensor:
    """No dispatch mode may be active."""
    if layout.is_view:
        meta = torch.empty(0, dtype=layout.dtype, device=_META)
        meta.set_(first.untyped_storage(), layout.offset, layout.shape, layout.strides)
    else:
        meta = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=_META)
    return FakeTensor(mode, meta, layout.device)


def _key(argument: Any) -> Any:
    if type(argument) is FakeTensor:
        if not is_plain(argument):
            return object()
        return argument.fake_device, argument.dtype, argument.shape, argument.stride(), argument.storage_offset()
    if type(argument) in (list, tuple):
        return tuple(map(_key, argument))
    if type(argument) is torch.SymFloat:  # What the first call assumed of it is guarded already.
        return torch.SymFloat, argument.node.expr
    return type(argument), argument  # So that 1, 1.0 and True differ.


@functools.cache
def _gives_one_tensor(op: Operator) -> bool:
    return [str(result.type) for result in op._schema.returns] == ["Tensor"]


class ResultMemo:
    def __init__(self) -> None:
        self._results: dict[Any, Layout] = {}

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a functional operator on fake tensors, plain values, symbolic floats and lists of them."""
        if not args or type(first := args[0]) is not FakeTensor:
            return op(*args, **kwargs)
        with torch._C._DisableTorchDispatch():
            key = op, _key(args), tuple(kwargs), _key(tuple(kwargs.values())), torch.get_default_dtype()
            if (known := self._results.get(key)) is not None:
                return make_like(known, first.fake_mode, first)
        with disable_fake_tensor_cache(first.fake_mode) if _gives_one_tensor(op) else contextlib.nullcontext():
            result = op(*args, **kwargs)
        if (layout := layout_of(op, result, first)) is not None:
            self._results[key] = layout
        return result
