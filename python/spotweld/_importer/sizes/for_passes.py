"""The sizes of a graph as the symbols of a new trace, for what a pass inserts."""

import ast
import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from spotweld import _core
from spotweld._base.errors import UnsupportedError
from spotweld._importer.sizes.symbols import MustBeFixed, Sizes
from spotweld._torch.api.symints import expression
from spotweld._torch.patches.shapes import Symbols, allowing_zero_and_one, keeping_sizes_symbolic, new_size
from spotweld._torch.tracing.tracer import Tracer

_OPERATORS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


class InsertedSizes:
    def __init__(self, sizes: Sizes | None, tracer: Tracer) -> None:
        self.tracer = tracer
        self._outer = sizes
        self._variables = sizes.variables if sizes else []
        self.numbers = {
            f"s{id}": new_size(tracer.shape_env, example, lowest, highest)
            for id, (lowest, highest, example) in enumerate(self._variables)
        }

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        return keeping_sizes_symbolic(zero_and_one=True) if self.numbers else contextlib.nullcontext()

    def read(self, size: int | str) -> Any:
        """From the compiler's text, whose syntax is Python's."""
        return size if isinstance(size, int) else self._evaluate(ast.parse(size, mode="eval").body)

    def _evaluate(self, node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._evaluate(node.left), self._evaluate(node.right))
        if isinstance(node, ast.Call):
            return _OPERATORS[ast.unparse(node.func)](*map(self._evaluate, node.args))
        if isinstance(node, ast.UnaryOp):
            return -self._evaluate(node.operand)
        return self.numbers[node.id] if isinstance(node, ast.Name) else node.value

    @contextlib.contextmanager
    def importing(self) -> Iterator[Sizes | None]:
        if not self.numbers:
            yield None
            return
        sizes = Sizes(Symbols(self.tracer.fake_mode), {}, {})
        for id, (name, number) in enumerate(self.numbers.items()):
            sizes.learn(number, _core.Size.variable(id, *self._variables[id]))
            sizes.name(number, name)
        try:
            with sizes.symbols.noting(sizes.conditions), allowing_zero_and_one():
                yield sizes
        except MustBeFixed as error:
            raise UnsupportedError(f"{error}, in what a pass inserts") from None

    def guard(self, sizes: Sizes | None, graph: _core.Graph) -> None:
        """Has the graph check what tracing and importing it have assumed."""
        if sizes is None or (outer := self._outer) is None:
            return
        conditions = [*sizes.symbols.assumptions(), *sizes.conditions]
        sizes.guard(graph, conditions)
        symbols = {  # So that saving knows for which sizes the whole graph holds.
            expression(number, original=True): symbol
            for id, number in enumerate(self.numbers.values())
            for symbol in outer.given
            if (_core.Size.variable(id, *self._variables[id]) - (outer.translate(symbol) or 0)).bounds == (0, 0)
        }
        outer.conditions += [x.xreplace(symbols) for x in conditions if x.free_symbols <= symbols.keys()]
