"""Traces what a pass inserts, and adds what that needs to the program being imported."""

from collections.abc import Callable
from typing import Any

import torch

from spotweld import _core
from spotweld._base import devices, locations
from spotweld._base.errors import UnsupportedError
from spotweld._base.nests import leaves, map_leaves
from spotweld._graph.graph import Graph, Value
from spotweld._importer.builder import Builder
from spotweld._importer.regions import Decomposer
from spotweld._importer.sizes.for_passes import InsertedSizes
from spotweld._importer.values import type_of
from spotweld._importer.visitor import Visitor
from spotweld._torch.api.fakes import Fakes, compiling
from spotweld._torch.patches.shapes import unrecorded
from spotweld._torch.tracing.tracer import Input, Tracer, is_traced


class Inserter:
    def __init__(self, builder: Builder, root: _core.Editor) -> None:
        self._builder = builder
        self._root = root

    def _trace(
        self, function: Callable[..., Any], call: Any, values: list[Value], sizes: InsertedSizes
    ) -> tuple[Any, list[Any], Any]:
        """The graph, its inputs, and the function's result with positions among the outputs for its tensors."""
        tracer = sizes.tracer
        examples: list[Any] = []
        result = None

        def body() -> tuple[list[Input], list[Any]]:
            nonlocal result
            numbers = [tracer.add_input(number) for number in sizes.numbers.values()]
            inputs = {value: tracer.add_input(_fake(sizes, value)) for value in values}
            args, kwargs = map_leaves(lambda x: inputs[x].traced if isinstance(x, Value) else x, call)
            given = function(*args, **kwargs)
            outputs = [x if is_traced(x) else tracer.lift(x) for x in leaves(given) if isinstance(x, torch.Tensor)]
            positions = iter(range(len(outputs)))
            result = map_leaves(lambda x: _Output(next(positions)) if isinstance(x, torch.Tensor) else x, given)
            examples.extend([*(x.fake for x in inputs.values()), *(x.real for x in tracer.lifted.values())])
            return [*inputs.values(), *(x.input for x in tracer.lifted.values()), *numbers], outputs

        with torch.no_grad(), sizes.tracing():
            return tracer.trace(body).module, examples, result

    def insert(self, graph: Graph, function: Callable[..., Any], call: Any, before: int) -> Any:
        editor = graph._editable
        values = list(dict.fromkeys(leaf for leaf in leaves(call) if isinstance(leaf, Value)))
        sizes = InsertedSizes(self._builder.propagator.sizes, Tracer(locations.current_stack))
        module, examples, result = self._trace(function, call, values, sizes)
        if module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            raise ValueError("what is inserted may not write to its arguments, because a graph's values never change")
        with compiling(), sizes.importing() as own:
            fakes = Fakes(own and own.symbols.mode, self._builder.propagator.fakes.device)
            part = Builder(fakes, Decomposer(fakes, own), own, outermost=False)
            part.sites = self._builder.sites  # So that its calls get ids of their own.
            visitor = Visitor(part)
            for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
                if position < len(examples):
                    visitor.add_operand(node, examples[position])
                else:
                    visitor.values[node] = node.meta["val"]
            for node in module.graph.nodes:
                visitor.visit(node)
            part.set_outputs(visitor.outputs_of(module.graph))
            sizes.guard(own, part.graph)

        constants = [*examples[len(values) :], *part.constants]
        if editor is not self._root and (constants or part.has_opaque_call):
            raise UnsupportedError("a region cannot gain a tensor from outside, or an operator that runs in eager")
        self._builder.refusals += part.refusals
        arguments = [value._id for value in values] + [self._add_constant(constant) for constant in constants]
        outputs = editor.insert(part.graph, arguments, before)
        return map_leaves(lambda x: Value(graph, outputs[x]) if type(x) is _Output else x, result)

    def _add_constant(self, constant: torch.Tensor) -> int:
        constants = self._builder.constants
        constants.append(constant.clone() if constant.is_inference() else constant.detach())
        return self._root.add_input(f"constant{len(constants) - 1}", type_of(constants[-1]), True)


class _Output(int):
    """A position among the outputs."""


def _fake(sizes: InsertedSizes, value: Value) -> torch.Tensor:
    facts = value._type
    if facts.form != "tensor":
        raise TypeError(f"{value!r} is no tensor that Spotweld computes with, so it cannot be an argument here")
    with unrecorded():
        shape, strides = [*map(sizes.read, facts.shape)], [*map(sizes.read, facts.strides)]
        return sizes.tracer.fake_with(
            devices.device_at(devices.index_of(value.device)),
            value.dtype,
            shape,
            strides,
            sizes.read(facts.offset),
        )
