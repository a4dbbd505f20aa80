"""The part of the declared sizes that no trace accounts for yet."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from spotweld._capture.saving.solver import Box, Point, Undecided, find, narrow, truth_in

# For the searches that may give up without harm. There are many, and each hard one would take a quarter of a minute.
_FEW_BOXES = 100
_MAX_UNDECIDED = 30  # Each leaves a piece that may be empty, and that every later region divides further.
# In all, since many independent sizes can divide the remainder into very many pieces. A BERT with four takes 437.
_MAX_SEARCHES = 20_000


class Remainder:
    def __init__(self, box: Box, conditions: Sequence[Any] = ()) -> None:
        self.box = box
        self._pieces = [list(conditions)]  # It is their union. Each is the points at which all its conditions hold.
        self._undecided = 0
        self._searches = 0

    def _find(self, box: Box, conditions: Sequence[Any], *most_boxes: int) -> Point | None:
        self._searches += 1
        if self._searches > _MAX_SEARCHES:
            raise Undecided
        return find(box, conditions, *most_boxes)

    def _may_hold(self, conditions: Sequence[Any]) -> bool:
        try:
            return self._find(self.box, conditions, _FEW_BOXES) is not None
        except Undecided:
            self._undecided += 1
            if self._undecided > _MAX_UNDECIDED:
                raise
            return True

    def remove(self, conditions: Sequence[Any]) -> None:
        """The points at which they all hold. What is left of a piece is divided by the first one that fails.

        Raises Undecided.
        """
        if (hull := narrow(self.box, conditions)) is None:
            return
        # Most conditions only bound one size, and two for each size then stand for them all.
        bounds = [x for symbol, values in hull.items() for x in (symbol >= values[0], symbol <= values[-1])]
        conditions = [
            *(condition for condition in bounds if truth_in(condition, self.box) is not True),
            *(condition for condition in conditions if truth_in(condition, hull) is not True),
        ]
        pieces = []
        for piece in self._pieces:
            if not self._may_hold([*piece, *conditions]):
                pieces.append(piece)
                continue
            for condition in conditions:
                if sympy.Not(condition) in piece:
                    pieces.append(piece)
                    break
                if condition not in piece and self._may_hold([*piece, sympy.Not(condition)]):
                    pieces.append([*piece, sympy.Not(condition)])
                    piece = [*piece, condition]
        self._pieces = pieces

    def pick(self, typical: Point, within: Mapping[Any, range] | None = None) -> Point | None:
        """A point with as many `typical` values, and as few of 0 and 1, as come easily. Raises Undecided.

        The trace for such a point holds most widely, and is tuned for sizes like the example's.
        """
        best = None
        for piece in self._pieces:
            box = {**self.box, **(within or {})}
            if (point := self._find(box, piece)) is None:
                continue
            for symbol, values in box.items():
                for wanted in (range(typical[symbol], typical[symbol] + 1), range(2, values.stop)):
                    both = range(max(wanted.start, values.start), min(wanted.stop, values.stop))
                    with contextlib.suppress(Undecided):
                        if both and (better := self._find({**box, symbol: both}, piece, _FEW_BOXES)) is not None:
                            box[symbol], point = both, better
                            break
            if best is None or _small(point) < _small(best):
                best = point
            if not _small(best):
                break
        return best


def _small(point: Point) -> int:
    return sum(value < 2 for value in point.values())
