"""Decides which of a trace's symbolic sizes stay symbolic: all that can, so that one program serves the most calls."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch

from spotweld._base.nests import leaves
from spotweld._importer.builder import Builder
from spotweld._importer.sizes.symbols import MustBeFixed, Sizes, holds, solve, symbols_in
from spotweld._runtime import host
from spotweld._torch.api import symints
from spotweld._torch.patches.shapes import Symbols, allowing_zero_and_one, expression


def _suspects(builder: Builder, given: set[Any]) -> Iterator[set[Any]]:
    """The symbols that may be why operators were refused: theirs without the batch sizes, all theirs, and then all."""
    sites = [refusal.site for refusal in builder.refusals if refusal.site.may_compile]
    traced = [*(x.traced for site in sites for x in site.operands), *(x for site in sites for x in site.symbolic)]
    every = symbols_in(traced)
    yield every - symbols_in(x.shape[0] for x in traced if isinstance(x, torch.Tensor) and x.dim() > 1)
    yield every
    if every:  # Settling only some may upset other operators.
        yield given


class Sizing:
    """For one graph. `conditions` on its symbols are those that its caller does not check."""

    def __init__(self, module: torch.fx.GraphModule, symbols: Symbols, conditions: Sequence[Any]) -> None:
        self._symbols = symbols
        self._conditions = [symbols.simplest(condition) for condition in conditions]
        self._inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
        values = (x for graph in graphs for node in graph.nodes for x in leaves(node.meta.get("val")))
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        used = symbols_in([*tensors, *(x.storage_offset() for x in tensors if x.layout == torch.strided)])
        # The integer arguments that are sizes. Any other is only a number, which may be of any magnitude.
        self.numbers = {
            position
            for position, number in enumerate(self._inputs)
            if isinstance(number, torch.SymInt)
            and (symints.symbols(number) & used or symbols.bounds(expression(number))[0] is not None)
        }
        native = [x for k, x in enumerate(self._inputs) if host.is_native(x) or k in self.numbers]
        self._given = symbols_in(native)
        self._small = any((symbols.bounds(symbol)[0] or 0) < 2 for symbol in symbols_in(filter(host.is_native, native)))

    @staticmethod
    def of(module: torch.fx.GraphModule, conditions: Sequence[Any]) -> "Sizing | None":
        """None if the graph has no symbolic integer."""
        symbols = Symbols.among([x for node in module.graph.nodes for x in leaves(node.meta.get("val"))])
        return None if symbols is None else Sizing(module, symbols, conditions)

    def examples(self) -> dict[Any, int]:
        return {symbol: self._symbols.example(symbol) or 0 for symbol in symbols_in(self._inputs) if symbol.is_integer}

    def values(self, arguments: Sequence[Any], uses_offsets: bool) -> dict[Any, int] | None:
        """Of the symbols in sizes, or None if the trace does not describe these arguments.

        No other number has a value here, since nothing would guard it.
        """
        sized = [x if isinstance(x, torch.Tensor) or k in self.numbers else None for k, x in enumerate(self._inputs)]
        values = solve(sized, arguments)
        for traced, given in zip(self._inputs, arguments, strict=True):
            if host.is_native(traced) != host.is_native(given) or values is None:
                return None
            if host.is_native(traced):
                offset = expression(traced.storage_offset())
                if getattr(offset, "is_Symbol", False):
                    offset = values.setdefault(offset, given.storage_offset())
                if traced.dtype != given.dtype or (uses_offsets and offset != given.storage_offset()):
                    return None
        return values

    def attempt(
        self, values: dict[Any, int], fixed: set[Any], run: Callable[[Sizes], Builder], tied: Container[Any] = ()
    ) -> Builder:
        """With guards for all that the graph assumes. Raises MustBeFixed."""
        offsets = symbols_in(x.storage_offset() for x in self._inputs if host.is_native(x))
        others = symbols_in(x for x in self._inputs if isinstance(x, torch.Tensor))
        constant = fixed | (offsets | others) - self._given  # The compiled program is not told these.
        sizes = Sizes(
            self._symbols,
            {symbol: value for symbol, value in values.items() if symbol in self._given},
            {symbol: value for symbol, value in values.items() if symbol in constant},
            tied,
        )
        with self._symbols.noting(sizes.conditions), allowing_zero_and_one(self._small):
            builder = run(sizes)
        sizes.guard(builder.graph, [*self._conditions, *sizes.conditions])
        return builder

    def best(self, values: dict[Any, int], run: Callable[[Sizes], Builder]) -> Builder | None:
        """None if no import with symbols suits these values."""

        def attempt(fixed: set[Any], tied: Container[Any] = ()) -> Builder | None:
            try:
                builder = self.attempt(values, fixed, run, tied)
            except MustBeFixed as error:
                more = error.symbols & values.keys() - fixed
                return attempt(fixed | more, tied) if more else None
            assert builder.propagator.sizes is not None
            return builder if all(holds(x, values) for x in builder.propagator.sizes.conditions) else None

        best = attempt(set())
        groups = [symbols & values.keys() for symbols in _suspects(best, set(values))] if best else []
        groups = [suspects for k, suspects in enumerate(groups) if suspects and suspects not in groups[:k]]
        # Fake tensors leave some sizes unrelated that a kernel needs equal, such as the lengths of keys and values.
        for suspects in groups:
            if best is not None and best.refusals and len({values[symbol] for symbol in suspects}) < len(suspects):
                other = attempt(set(), suspects)
                best = other if other is not None and len(other.refusals) < len(best.refusals) else best
        for suspects in groups:
            if best is not None and best.refusals:
                other = attempt(suspects)
                best = other if other is None or len(other.refusals) < len(best.refusals) else best
        return best
