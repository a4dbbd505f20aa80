"""A function may set items of a dict that it takes as an argument, if it returns that dict."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from spotweld._base.errors import CaptureError
from spotweld._calling.trees import Tree


class Update(NamedTuple):
    parameter: int
    keys: tuple[Any, ...]  # Those that the function sets.
    others: frozenset[Any]

    def apply(self, arguments: Sequence[Any], result: Any) -> Any:
        target = arguments[self.parameter]
        for key in self.keys:
            target[key] = result[key]
        return target

    def has_changed(self, tree: Tree, arguments: Sequence[Any]) -> bool:
        """Whether the argument differs from its `tree` just by keys that a call sets, as after an earlier call."""
        given = arguments[self.parameter]
        return type(given) in tree.types and set(given) != set(tree.keys) and set(given) - {*self.keys} == self.others


class Watch:
    """Finds what a function has done to its arguments."""

    def __init__(self, trees: Sequence[Tree], arguments: Sequence[Any]) -> None:
        self._trees, self._arguments = trees, arguments
        self._leaves = [tree.flatten(value) for tree, value in zip(trees, arguments, strict=True)]
        self._items = [dict(x) if type(x) is dict or isinstance(x, collections.UserDict) else None for x in arguments]

    def _is_as_before(self, position: int, value: Any) -> bool:
        before, after = self._leaves[position], self._trees[position].flatten(value)
        return before is not None and after is not None and all(a is b for a, b in zip(before, after, strict=True))

    def update(self, result: Any) -> Update | None:
        found = None
        for position, value in enumerate(self._arguments):
            if self._is_as_before(position, value):
                continue
            before, tree = self._items[position], self._trees[position]
            if value is not result or before is None or list(value)[: len(before)] != list(before):
                raise _refusal()
            if not self._is_as_before(position, before if tree.make is None else tree.make(list(before.values()))):
                raise _refusal()
            keys = tuple(key for key in value if key not in before or value[key] is not before[key])
            found = Update(position, keys, frozenset(value) - {*keys})
        return found


def _refusal() -> CaptureError:
    return CaptureError("the function changes a container that it takes as an argument; return the new one")
