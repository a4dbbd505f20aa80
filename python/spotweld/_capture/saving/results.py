"""Gives the variants of an entry one form of result."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from spotweld._base.errors import UnsupportedError
from spotweld._calling.trees import Kind, Tree
from spotweld._capture.saving.draft import Draft


def _number_type(tree: Tree) -> type | None:
    if tree.kind is Kind.NUMBER:
        return tree.types[0]
    return type(tree.value) if tree.kind is Kind.CONSTANT and type(tree.value) in (bool, int, float) else None


def common_result(trees: Sequence[Tree], name: str = "the result") -> Tree:
    """A number is an output unless it is the same constant in all. `x.shape[0]` is a constant in a variant for 1."""
    first = trees[0]
    if all(tree.kind is Kind.CONSTANT and first.flatten(tree.value) is not None for tree in trees):
        return first
    if (number := _number_type(first)) and all(_number_type(tree) is number for tree in trees):
        return Tree(Kind.NUMBER, (number,))
    forms = [(tree.kind, tree.types, tree.keys, len(tree.children)) for tree in trees]
    if first.kind is Kind.CONSTANT or any(form != forms[0] for form in forms):
        raise UnsupportedError(
            f"cannot save the program, because the type, length or keys of {name} differ between its declared sizes "
            "or between its calls. Return the same form for all."
        )
    columns = zip(*(tree.children for tree in trees), strict=True)
    return dataclasses.replace(first, children=tuple(map(common_result, columns, first.child_names(name))))


def _outputs(common: Tree, own: Tree, traced: Iterator[tuple[int, Any]]) -> Iterator[tuple[int | None, Any]]:
    if common.is_leaf:
        yield next(traced) if own.is_leaf else (None, own.value)
    for pair in zip(common.children, own.children, strict=True):
        yield from _outputs(*pair, traced)


def conform(draft: Draft, common: Tree) -> bool:
    """Returns whether the graph has gained outputs."""
    before = draft.outputs
    outputs = list(_outputs(common, draft.result, enumerate(before)))
    draft.set_outputs([output for _, output in outputs])
    draft.input_views = frozenset(k for k, (old, _) in enumerate(outputs) if old in draft.input_views)
    draft.result = common
    return len(outputs) > len(before)
