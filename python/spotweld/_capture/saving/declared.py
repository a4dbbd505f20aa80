"""The sizes that `dynamic_shapes` declares, in symbols that all traces of the program can share."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import sympy
import torch

from spotweld._capture.dynamic_shapes import Dimension, DynamicShapes, Hints
from spotweld._capture.saving.solver import Box, Point
from spotweld._capture.symbolic_arguments import SizedInputs
from spotweld._importer.sizes.symbols import Sizes
from spotweld._torch.api.symints import expression

_LARGEST = 2**31 - 1  # As for any dynamic size.


class Declared:
    def __init__(self, shapes: DynamicShapes, examples: Mapping[object, int]) -> None:
        self._symbols: dict[object, Any] = {}  # By the root.
        self.marks: dict[Any, Dimension] = {}  # For each symbol, the first dimension that it decides.
        self._words: dict[Any, str] = {}
        self.box: dict[Any, range] = {}
        for name, marks in shapes.marks.items():
            for dim, mark in marks.items():
                if mark.root not in self._symbols:
                    symbol = self._symbols[mark.root] = sympy.Symbol(f"n{len(self.box)}", integer=True)
                    self.marks[symbol], self._words[symbol] = mark, name if dim is None else f"{name}.shape[{dim}]"
                    highest = _LARGEST if mark.highest is None else min(mark.highest, _LARGEST)
                    self.box[symbol] = range(mark.lowest, max(highest, examples[mark.root]) + 1)
        self.example: Point = {symbol: examples[root] for root, symbol in self._symbols.items()}

    @property
    def typical(self) -> Point:
        """Like the example, but for 0 and 1."""
        return {symbol: min(max(value, 2), self.box[symbol][-1]) for symbol, value in self.example.items()}

    def hints(self, point: Point, fixed: Container[Any]) -> Hints:
        roots = self._symbols.items()
        constant = {root for root, symbol in roots if symbol in fixed or len(self.box[symbol]) == 1}
        return Hints({root: point[symbol] for root, symbol in roots}, constant)

    def _renaming(self, sizes: SizedInputs) -> dict[Any, Any]:
        symbolic = ((root, size) for root, size in sizes.roots.items() if isinstance(size, torch.SymInt))
        return {expression(size, original=True): self._symbols[root] for root, size in symbolic}

    def rename(self, sizes: SizedInputs, conditions: Iterable[Any]) -> dict[Any, Any]:
        """Each of a trace's conditions on the declared sizes, with the original."""
        renaming = self._renaming(sizes) | sizes.constants
        return {x.xreplace(renaming): x for x in map(sympy.sympify, conditions) if x.free_symbols <= renaming.keys()}

    def constants(self, sizes: SizedInputs) -> list[Any]:
        """The conditions under which the sizes that a trace took as constants have those values."""
        return [sympy.Eq(self._symbols[root], size) for root, size in sizes.roots.items() if type(size) is int]

    def accepted(self, traced: SizedInputs, imported: Sizes) -> list[Any]:
        """What the compiled program requires of its arguments' shapes, apart from its guards."""
        renaming, conditions = self._renaming(traced), []
        seen: list[tuple[Any, Any]] = []
        for own, symbol in renaming.items():
            simplest = sympy.sympify(imported.symbols.simplest(own))
            size = imported.translate(simplest)
            if simplest != own or size is None:
                conditions.append(sympy.Eq(symbol, simplest.xreplace(renaming | traced.constants)))
                continue
            conditions += [sympy.Ge(symbol, size.bounds[0]), sympy.Le(symbol, size.bounds[1])]
            conditions += [sympy.Eq(symbol, other) for other, its in seen if (size - its).bounds == (0, 0)]
            seen.append((symbol, size))
        return conditions

    def in_words(self, box: Box) -> str:
        """Of the sizes that are restricted."""
        parts = []
        for symbol, values in box.items():
            if values != self.box[symbol]:
                mark = self.marks[symbol]
                low, high = (x * mark.scale + mark.offset for x in (values[0], values[-1]))
                span = low if low == high else f"{low} or more" if values[-1] >= _LARGEST else f"{low} to {high}"
                parts.append(f"{self._words[symbol]} is {span}")
        return " and ".join(parts)

    def at(self, point: Point) -> str:
        return self.in_words({symbol: range(value, value + 1) for symbol, value in point.items()})
