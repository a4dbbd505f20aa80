"""An `ExportedProgram` as something to capture: its module, example arguments, and the sizes that may change."""

import inspect
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from spotweld._base import locations
from spotweld._calling import binding
from spotweld._capture.dynamic_shapes import Dimension, Marks, MarksByName, by_name
from spotweld._torch.api import exported, symints

_MARKER = 2**62  # Added to a position, it is an int that no argument has.


def _range_of(program: ExportedProgram, symbol: Any) -> tuple[int, int | None]:
    """PyTorch writes 2 for a size without a minimum, and the exported program itself then takes 1 too."""
    known = program.range_constraints.get(symbol)
    lowest, highest = (getattr(known, end, None) for end in ("lower", "upper"))
    lowest = max(int(lowest), 0) if isinstance(lowest, sympy.Integer) else 0
    return 1 if lowest == 2 else lowest, int(highest) if isinstance(highest, sympy.Integer) else None


def _dimension(program: ExportedProgram, size: Any, place: object) -> Dimension | None:
    formula = symints.expression(size) if isinstance(size, torch.SymInt) else 0
    if isinstance(formula, int):
        return None
    offset, term = formula.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    if not symbol.is_Symbol or not scale.is_Integer or scale < 1:  # The module checks a size such as `a + b` itself.
        return Dimension(place, None, 0, None, is_exported=True)
    lowest, highest = _range_of(program, symbol)
    lowest = max(lowest, -(int(offset) // int(scale)))  # No size is negative.
    return Dimension((str(symbol),), None, lowest, highest, int(scale), int(offset), is_exported=True)


def _marks(program: ExportedProgram, traced: Any, position: int) -> Marks:
    sizes = enumerate(traced.shape) if isinstance(traced, torch.Tensor) else [(None, traced)]
    found = {dim: _dimension(program, size, (position, dim)) for dim, size in sizes}
    return {dim: dimension for dim, dimension in found.items() if dimension is not None}


def _made_up(program: ExportedProgram, traced: Any) -> Any:
    """For a program that has no example of its own."""

    def value(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        if (example := symints.example(size)) is not None:
            return example
        formula = sympy.sympify(symints.expression(size))
        return int(formula.xreplace({x: max(_range_of(program, x)[0], 2) for x in formula.free_symbols}))

    if not isinstance(traced, torch.Tensor):
        return value(traced)
    shape, strides = [*map(value, traced.shape)], [*map(value, traced.stride())]
    return torch.empty_strided(shape, strides, dtype=traced.dtype, device=traced.device)


class Exported:
    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._traced = exported.traced_inputs(program)
        leaves = exported.example_leaves(program) or [_made_up(program, x) for x in self._traced]
        # Each is an object of its own, and has no history: the program's arguments need no gradients.
        self._leaves = [
            _made_up(program, x) if getattr(x, "fake_mode", None) else x.detach() if isinstance(x, torch.Tensor) else x
            for x in leaves
        ]
        self.example = exported.arguments_from(program, self._leaves)
        self.module = exported.checking_module(program, *self.example)
        for part in self.module.modules():
            if isinstance(part, torch.fx.GraphModule):
                locations.note_origins(part)

    def marks(self, signature: inspect.Signature) -> MarksByName:
        marks = [_marks(self._program, traced, position) for position, traced in enumerate(self._traced)]
        leaves = [_MARKER + k if None in marks[k] else leaf for k, leaf in enumerate(self._leaves)]
        named = by_name(signature, binding.bind(signature, *exported.arguments_from(self._program, leaves)))
        names = {id(leaf): name for name, leaf in named}
        return MarksByName({names[id(leaf)]: own for leaf, own in zip(leaves, marks, strict=True) if own})
