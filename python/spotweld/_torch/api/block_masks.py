"""flex_attention's BlockMask as a container, whose items include all that its mask function closes over."""

import dataclasses
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch.utils._pytree as pytree


@dataclasses.dataclass(frozen=True)
class _Function:
    code: types.CodeType
    globals_id: int
    globals: dict[str, Any] = dataclasses.field(compare=False)
    inner: "_Skeleton"  # Of its closure and its defaults.


_Skeleton = tuple[Any, tuple[_Function | None, ...]]  # A nest's structure, and which of its leaves are functions.


def _take_apart(nest: Any, items: list[Any], enclosing: tuple[Any, ...]) -> _Skeleton:
    leaves, structure = pytree.tree_flatten(nest)
    functions: list[_Function | None] = []
    for leaf in leaves:
        if type(leaf) is types.FunctionType and leaf not in enclosing and not vars(leaf):
            held = [cell.cell_contents for cell in leaf.__closure__ or ()], leaf.__defaults__, leaf.__kwdefaults__
            inner = _take_apart(held, items, (*enclosing, leaf))
            functions.append(_Function(leaf.__code__, id(leaf.__globals__), leaf.__globals__, inner))
        else:
            items.append(leaf)
            functions.append(None)
    return structure, tuple(functions)


def _put_together(skeleton: _Skeleton, items: Iterator[Any]) -> Any:
    def remade(function: _Function) -> types.FunctionType:
        closure, defaults, keywords = _put_together(function.inner, items)
        made = types.FunctionType(function.code, function.globals, None, defaults, tuple(map(types.CellType, closure)))
        made.__kwdefaults__ = keywords
        return made

    structure, functions = skeleton
    return pytree.tree_unflatten([next(items) if x is None else remade(x) for x in functions], structure)


def is_block_mask(cls: type) -> bool:
    return cls is getattr(sys.modules.get("torch.nn.attention.flex_attention"), "BlockMask", None)


def flatten(mask: Any) -> tuple[list[Any], Any]:
    items: list[Any] = []
    return items, (type(mask), _take_apart(dict(vars(mask)), items, ()))


def unflatten(items: list[Any], context: Any) -> Any:
    cls, skeleton = context
    mask = object.__new__(cls)
    vars(mask).update(_put_together(skeleton, iter(items)))
    return mask
