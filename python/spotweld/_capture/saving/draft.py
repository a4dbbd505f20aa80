"""The graph of one variant, before it is imported."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from spotweld._base.nests import leaves
from spotweld._calling.trees import Tree
from spotweld._capture.dynamic_shapes import Hints
from spotweld._capture.saving.source import Source
from spotweld._capture.state.places import Path
from spotweld._capture.trace import Trace
from spotweld._compile.fallback import Reporter
from spotweld._compile.specializer import Specializer, find_writes
from spotweld._importer.builder import Builder
from spotweld._torch.api.functional_graph import FunctionalGraph


class Used(NamedTuple):
    """A tensor of the Python state."""

    name: str  # As the function's code would write it.
    path: Path | None
    tensor: torch.Tensor


@dataclasses.dataclass
class Draft:
    """Its graph takes the arguments, an optimiser's settings, and then `tensors`. It gives the result alone."""

    source: Source
    hints: Hints
    trace: Trace
    module: torch.fx.GraphModule  # A copy of the trace's, which may be edited.
    floats: dict[int, float]  # By their positions among the inputs.
    tensors: list[Used]
    result: Tree
    input_views: frozenset[int]
    conditions: list[Any]  # On the trace's symbols.
    assumed: list[Trace]  # Those whose assumptions about floats apply.

    @staticmethod
    def of(source: Source, hints: Hints, trace: Trace) -> "Draft":
        inputs = source.inputs(trace)
        count = len(inputs) - len(trace.lifted)
        graph, used = copy.deepcopy(trace.module.graph), []
        nodes = graph.find_nodes(op="placeholder")[count:]
        for node, (name, path), x in zip(nodes, trace.lifted, inputs[count:], strict=True):
            if x.layout == torch.strided or node.users:
                used.append(Used(name, path, x))
            else:  # The program reads only this sparse matrix's parts.
                graph.erase_node(node)
        return Draft(
            source,
            hints,
            trace,
            torch.fx.GraphModule(trace.module, graph),
            {k: float(x) for k, x in enumerate(inputs[:count]) if isinstance(x, float)},
            used,
            trace.result,
            trace.input_views,
            list(trace.sizes.conditions),
            [trace],
        )

    @property
    def inputs(self) -> list[Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @property
    def argument_count(self) -> int:
        return len(self.trace.argument_names) + len(self.trace.settings)

    @property
    def outputs(self) -> list[Any]:
        return leaves(self.module.graph.output_node().args)

    def set_outputs(self, outputs: Sequence[Any]) -> None:
        self.module.graph.output_node().args = (list(outputs),)

    def written(self) -> Iterator[Used]:
        positions = (position - self.argument_count for position in find_writes(self.module).values())
        return (self.tensors[position] for position in positions if position >= 0)

    def imported(self) -> tuple[Builder, str]:
        """With the reason, if it had to make constants of sizes that the trace leaves open."""
        names = (*self.trace.argument_names, *self.trace.settings, *(used.name for used in self.tensors))
        frozen = set(self.trace.weight_names)
        weights = frozenset(k for k, name in enumerate(names) if k >= self.argument_count and name in frozen)
        graph = FunctionalGraph(self.module, weights, input_views=self.input_views, is_whole=True, names=names)
        options = self.source.options
        specializer = Specializer(graph, options, Reporter(options), conditions=self.conditions)
        return specializer.for_saving(self.floats, [used.tensor for used in self.tensors])
