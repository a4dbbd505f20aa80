"""Writes an operator that has no rule as a graph of operators that have, by tracing a decomposition."""

from collections.abc import Callable
from typing import Any

import torch

from spotweld._base.errors import InternalError
from spotweld._base.nests import leaves
from spotweld._importer import decompositions
from spotweld._importer.builder import Builder, Region
from spotweld._importer.propagation import Propagator, Results
from spotweld._importer.sites import NotFunctional, Site
from spotweld._importer.sizes.symbols import MustBeFixed, Sizes
from spotweld._importer.specialization import Specialization
from spotweld._importer.values import TensorValue, Value
from spotweld._importer.visitor import Visitor
from spotweld._torch.api.fakes import Fakes
from spotweld._torch.api.operators import is_operator, mutates
from spotweld._torch.api.tensors import is_fake
from spotweld._torch.patches.shapes import expression

_MAX_DEPTH = 12  # Decompositions within decompositions. PyTorch's own go about half as deep.


def _signature(site: Site) -> str:
    def describe(value: Value) -> tuple[Any, ...]:
        assert isinstance(value, TensorValue)
        fake = value.fake
        return (
            site.operands.index(value),
            fake.dtype,
            fake.device,
            tuple(fake.shape),
            fake.stride(),
            fake.storage_offset(),
        )

    described = site.replace(describe)
    return repr((site.target, described.args, described.kwargs))  # Text tells 1 from 1.0 and True, and -0.0 from 0.0.


class Decomposer:
    """Traces once for each operator and signature, so the layers of a model share the work."""

    def __init__(self, fakes: Fakes, sizes: Sizes | None = None) -> None:
        self._fakes = fakes
        self._sizes = sizes
        self._regions: dict[str, Region | None] = {}
        self._depth = 0

    def __call__(self, site: Site, results: Results) -> Region | None:
        if not is_operator(site.target) or mutates(site.target) or not results.known:
            return None
        if self._depth >= _MAX_DEPTH or not all(isinstance(operand, TensorValue) for operand in site.operands):
            return None
        signature = _signature(site)
        if signature not in self._regions:
            self._regions[signature] = None  # A decomposition that leads back here fails.
            self._depth += 1
            try:
                attempts = (
                    self._attempt(function, site, results) for function in decompositions.candidates(site.target)
                )
                self._regions[signature] = next(filter(None, attempts), None)
            finally:
                self._depth -= 1
        return self._regions[signature]

    def _attempt(self, decomposition: Callable[..., Any], site: Site, results: Results) -> Region | None:
        conditions = [] if self._sizes is None else self._sizes.conditions
        count = len(conditions)
        if (region := self._trace(decomposition, site, results)) is None:
            del conditions[count:]  # Nothing rests on them.
        return region

    def _trace(self, decomposition: Callable[..., Any], site: Site, results: Results) -> Region | None:
        def function(*operands: Any) -> list[Any]:
            numbers = iter(operands[len(site.operands) :])
            call = site.replace_symbolic(lambda _: next(numbers))
            call = call.replace(lambda value: operands[site.operands.index(value)])
            result = decomposition(*call.args, **call.kwargs)
            if result is NotImplemented:
                raise NotImplementedError
            pairs = zip(leaves(result), results.traced, strict=True)
            return [
                torch.empty(0, dtype=torch.float32, device=self._fakes.device) if traced is None else made
                for made, traced in pairs
            ]

        propagator = Propagator(self._fakes, self._sizes, Specialization())
        examples = [propagator.fake_for(operand.fake) for operand in site.operands if isinstance(operand, TensorValue)]
        try:
            module = self._fakes.trace(function, [*examples, *site.symbolic])
        except Exception:  # It declines, or it branches on data. Either way eager can run the operator.
            return None

        builder = Builder(self._fakes, self, self._sizes, outermost=False)
        builder.without_python = True  # As for `2.0 / x.numel()`, where that is dynamic.
        visitor = Visitor(builder)
        placeholders = module.graph.find_nodes(op="placeholder")
        for node, example in zip(placeholders, examples, strict=False):
            visitor.add_operand(node, example)
        visitor.values.update(zip(placeholders[len(examples) :], site.symbolic, strict=True))
        try:
            for node in module.graph.nodes:
                visitor.visit(node)
                if builder.has_opaque_call:
                    return None
        except InternalError:
            raise
        except (NotFunctional, MustBeFixed, IndexError, RuntimeError, ValueError):  # Eager knows if it raises too.
            return None
        outputs = visitor.outputs_of(module.graph)
        if len(outputs) != len(results.known) or not all(map(_stands_for, outputs, results.known)):
            return None
        if any(is_fake(constant) for constant in builder.constants):
            return None
        builder.set_outputs(outputs)
        return Region(builder.graph, builder.constants)


def _stands_for(output: object, expected: object) -> bool:
    if expected is None:
        return isinstance(output, TensorValue) and output.fake.shape == (0,)
    if not isinstance(output, TensorValue) or not isinstance(expected, torch.Tensor):
        return False
    own, wanted = ([*map(expression, x.shape)] for x in (output.fake, expected))
    return output.fake.dtype == expected.dtype and own == wanted
