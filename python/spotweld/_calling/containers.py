"""Finds how a live argument or result nests."""

import collections
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import is_tensor

from spotweld._base.errors import CaptureError
from spotweld._calling import trees
from spotweld._calling.trees import Kind, Style, Tree
from spotweld._torch.api import pytrees, sparse
from spotweld._torch.api.dtensors import (
    LOCAL_TENSOR,
    distribute_like,
    is_distributed_like,
    is_dtensor_type,
    local_tensor,
)
from spotweld._torch.api.numpy_arrays import TracedArray, array_of, is_array, tensor_of


def registered(cls: type, context: Any, keys: Sequence[Any] | None, children: Sequence[Tree]) -> Tree:
    """For a class in PyTorch's registry of pytree nodes."""
    container = pytrees.registered_container(cls)
    assert container is not None

    def split(value: Any) -> list[Any] | None:
        items, own = container.flatten(value)
        return items if own == context else None

    style = Style.POSITIONS if keys is None else Style.KEYS if issubclass(cls, dict) else Style.ATTRIBUTES
    return Tree(
        Kind.OTHER,
        (cls,),
        tuple(children),
        style,
        tuple(keys or ()),
        value=context,
        split=split,
        make=lambda items: container.unflatten(items, context),
        family="registered",
    )


def distributed(dtensor: Any, local: Tree) -> Tree:
    fits, wrap, keys = is_distributed_like(dtensor), distribute_like(dtensor), (LOCAL_TENSOR,)
    return Tree(
        Kind.OTHER,
        (type(dtensor),),
        (local,),
        Style.ATTRIBUTES,
        keys,
        split=lambda other: [getattr(other, LOCAL_TENSOR)] if fits(other) else None,
        make=lambda items: wrap(*items),
        family="distributed",
    )


def sparse_matrix(form: tuple[Any, ...], parts: Sequence[Tree]) -> Tree:
    """It is made of its parts again inside the trace."""

    def split(value: Any) -> Sequence[Any] | None:
        own = sparse.parts_of(value)
        return own.tensors if own is not None and sparse.form_of(value) == form else None

    return Tree(
        Kind.OTHER,
        (),
        tuple(parts),
        Style.ATTRIBUTES,
        sparse.PART_NAMES[form[0]],
        value=form,
        split=split,
        make=lambda items: sparse.assemble(form, items),
        family="sparse",
    )


def _array(value: Any, tensor: Tree) -> Tree:
    is_scalar = type(value) is TracedArray and value.is_scalar
    return Tree(
        Kind.OTHER,
        (sys.modules["numpy"].ndarray, TracedArray),
        (tensor,),
        split=lambda other: None if (own := tensor_of(other)) is None else [own],
        make=lambda items: array_of(items[0], is_scalar),
        family="array",
    )


def _is_only_items(value: Any, is_argument: bool) -> bool:
    """An argument may also have private attributes, if code that reads one where it is missing gets an error."""
    if not issubclass(type(value), collections.UserDict) or not any(is_tensor(x) for x in value.data.values()):
        return False
    others = vars(value).keys() - {"data"}
    return all(is_argument and name.startswith("_") and not hasattr(type(value), name) for name in others)


def describe(value: Any, leaf: Callable[[Any], Tree | None], is_argument: bool = False, depth: int = 0) -> Tree:
    """`leaf` is asked, in order, about all that is no container. For None, the object is taken as its attributes."""
    if depth > trees.MAX_DEPTH:
        raise CaptureError(f"an argument or a result contains itself, or nests more than {trees.MAX_DEPTH} deep")

    def each(items: Any) -> list[Tree]:
        return [describe(item, leaf, is_argument, depth + 1) for item in items]

    cls = type(value)
    if is_dtensor_type(cls):
        return distributed(value, *each([local_tensor(value)]))
    if (cls is TracedArray or (is_argument and is_array(value))) and (tensor := tensor_of(value)) is not None:
        return _array(value, *each([tensor]))
    if is_argument and (parts := sparse.parts_of(value)) is not None:
        return sparse_matrix(sparse.form_of(value), each(parts.tensors))
    if cls is dict:
        return Tree(Kind.DICT, (dict,), tuple(each(value.values())), Style.KEYS, tuple(value))
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make"):
        return trees.named_tuple(cls, each(value))
    if cls in (tuple, list) or (issubclass(cls, tuple) and cls.__module__ in ("torch", "torch.return_types")):
        return trees.sequence(cls, each(value))
    is_dataclass = dataclasses.is_dataclass(cls) and not issubclass(cls, dict)
    if not is_dataclass and (container := pytrees.registered_container(cls)) is not None:
        items, context = container.flatten(value)
        return registered(cls, context, container.keys(value), each(items))
    if _is_only_items(value, is_argument):
        return trees.mapping(cls, tuple(value.data), each(value.data.values()))
    if not is_dataclass and (tree := leaf(value)) is not None:
        return tree
    keys = trees.attribute_names(value)
    return trees.record(cls, keys, each(getattr(value, key) for key in keys))
