"""An optimiser's part of the Python state. Unlike other state, its settings are read on each call, and it may grow."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from spotweld import CaptureError, _containers, _trees
from spotweld._routes import Access
from spotweld._state import Place, State
from spotweld._trees import Kind, Tree


def is_optimizer_state(place: Place) -> bool:
    """Whether it is within what an optimiser keeps for its parameters."""
    while place.parent is not None:
        owner = place.parent.parent
        if owner is not None and isinstance(owner.value, torch.optim.Optimizer):
            return bool(place.key == "state")
        place = place.parent
    return False


class Settings:
    """The entries of each parameter group. Their floats are inputs, so that a scheduler may change them."""

    def __init__(self, state: State, bakes_floats: bool) -> None:
        self.floats: list[float] = []
        self.entries: list[tuple[Place, Tree]] = []
        self._bakes_floats = bakes_floats
        self._stand_ins: list[Any] = []
        for group in _groups(state):
            for key, value in group.value.items():
                if key not in ("params", "param_names") and not _holds_tensor(value):
                    self.entries.append((group.child(Access.ITEM, key, value), _containers.describe(value, self._leaf)))

    def _leaf(self, item: Any) -> Tree:
        if not isinstance(item, float) or self._bakes_floats:
            return _trees.constant(item)
        self.floats.append(item)
        return Tree(Kind.NUMBER, (float, type(item)))

    @property
    def names(self) -> list[str]:
        return [name for place, tree in self.entries for name, _ in tree.leaves(place.name)]

    def substitute(self, floats: Sequence[Any]) -> None:
        self._stand_ins = _trees.sequence(list, [tree for _, tree in self.entries]).build(floats)
        for (place, _), value in zip(self.entries, self._stand_ins, strict=True):
            _group_of(place)[place.key] = value

    def restore(self) -> list[str]:
        """Returns the names of those that the trace has changed."""
        changed = []
        for (place, _), value in zip(self.entries, self._stand_ins, strict=False):
            if _group_of(place).get(place.key) is not value:
                changed.append(place.name)
            _group_of(place)[place.key] = place.value
        return changed


def refuse_changes(names: Sequence[str]) -> None:
    if names:
        raise CaptureError(f"the function changes {names[0]!r}; step the scheduler outside it, between calls")


def _group_of(place: Place) -> dict[str, Any]:
    assert place.parent is not None
    return place.parent.value  # type: ignore[no-any-return]


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(item, torch.Tensor) for item in (value if isinstance(value, list | tuple) else [value]))


def _groups(state: State) -> Iterator[Place]:
    for place in state.places.values():
        if isinstance(place.value, torch.optim.Optimizer):
            yield from (state.places[id(group)] for group in place.value.param_groups if id(group) in state.places)
