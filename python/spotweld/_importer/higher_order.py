"""Imports a call of a higher-order operator, with a region for each graph that it takes.

src/graph/schema.h describes the result. A call that cannot run natively keeps its regions, for its schema's sake.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from spotweld import _core
from spotweld._base.errors import InternalError
from spotweld._base.layouts import may_overlap_itself
from spotweld._base.nests import leaves, map_leaves
from spotweld._importer import expansions
from spotweld._importer.builder import Builder
from spotweld._importer.propagation import Results
from spotweld._importer.sites import NotFunctional, Refusal, Site, locate, spell_argument
from spotweld._importer.values import Number, NumberValue, TensorValue, Value
from spotweld._torch.api import symints
from spotweld._torch.api.control_flow import WrittenView, clone_with_strides, unwrap_higher_order
from spotweld._torch.api.operators import is_higher_order
from spotweld._torch.patches.shapes import expression

if TYPE_CHECKING:
    from spotweld._importer.visitor import Visitor

aten = torch.ops.aten


class _Arguments(NamedTuple):
    """What an operator gives to its graphs, in their order."""

    carried: Sequence[Any] = ()
    sliced: Sequence[Any] = ()
    passed: Sequence[Any] = ()


_NATIVE: dict[str, Callable[..., _Arguments]] = {
    "cond": lambda _pred, _true_fn, _false_fn, operands: _Arguments(passed=operands),
    "switch": lambda _index, _branches, operands: _Arguments(passed=operands),
    "while_loop": lambda _cond_fn, _body_fn, carried, additional: _Arguments(carried, (), additional),
    "scan": lambda _combine_fn, init, xs, additional: _Arguments(init, xs, additional),
    "map_impl": lambda _f, xs, additional: _Arguments((), xs, additional),
    "associative_scan": lambda _combine_fn, xs, additional: _Arguments((), [*xs, *xs], additional),
    "invoke_subgraph": lambda _subgraph, _identifier, *operands: _Arguments(passed=operands),
}


class _Malformed(ValueError):
    """A call breaks a rule or a limit, which is an error even in a region that never runs."""


def _is_graph(value: object) -> bool:
    return isinstance(value, torch.fx.GraphModule)


def _is_sized_by_data(fake: torch.Tensor) -> bool:
    return any(symints.symbols(size) and not symints.has_example(size) for size in fake.shape)


def takes_graphs(site: Site) -> bool:
    return is_higher_order(site.target) and any(map(_is_graph, leaves((site.args, site.kwargs))))


def check_nesting(module: torch.fx.GraphModule, depth: int = 0) -> None:
    """Quick, so that it can come before tracing, whose time grows steeply with the depth."""
    level = {module}
    for _ in range(_core.MAX_CONTROL_NESTING + 1 - depth):
        level = {child for graph in level for child in graph.children() if isinstance(child, torch.fx.GraphModule)}
    if level:
        raise _Malformed(f"higher-order operators are nested more than {_core.MAX_CONTROL_NESTING} deep, the limit")


@dataclasses.dataclass(frozen=True, eq=False)
class _InEager:
    """The operator, with its results flat and without Nones, and then a new tensor for each argument that it writes."""

    operator: Any
    written: list[int]  # Positions among the leaves of the arguments.

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        flat = leaves(args)
        for position in self.written:
            flat[position] = clone_with_strides(flat[position])
        items = iter(flat)
        results = leaves(self.operator(*map_leaves(lambda _: next(items), args), **kwargs))
        return [x for x in results if x is not None] + [flat[position] for position in self.written]


class _HigherOrderSite(Site):
    target: _InEager

    @property
    def name(self) -> str:
        return f"higher_order.{self.target.operator.name()}"

    def spell(self, results: list[_core.Type], aliases: list[int], opaque: bool = False) -> _core.Call:
        positions = {operand: position for position, operand in enumerate(self.operands)}
        regions = iter(range(len(leaves((self.args, self.kwargs)))))
        arguments = map_leaves(
            lambda x: _core.RegionArgument(next(regions)) if _is_graph(x) else spell_argument(x, positions, True),
            {"*args": self.args} | {key: x for key, x in self.kwargs.items() if key != "mutated_arg_indices"},
        )
        listed = {name: _as_lists(argument) for name, argument in arguments.items()}
        operands = [operand.id for operand in self.operands]
        return _core.Call(self.name, listed, operands, results, aliases, opaque, *locate(self.stack))


def _as_lists(nest: Any) -> Any:
    if isinstance(nest, dict):
        nest = list(nest.values())
    return [_as_lists(item) for item in nest] if isinstance(nest, list | tuple) else nest


@dataclasses.dataclass
class _Region:
    builder: Builder
    outputs: list[Value] = dataclasses.field(default_factory=list)
    writes: set[int] = dataclasses.field(default_factory=set)  # The positions of the inputs.
    obstacle: str | None = None  # Why it cannot run natively.


def _import_region(
    visitor: "Visitor", module: Any, arguments: Sequence[Any], constants: Sequence[Any], models: Sequence[Any]
) -> _Region:
    """`constants` are those of the regions before it, since all regions of a call take the same inputs.

    Its first results are meant to have the sizes of `models`.
    """
    builder = visitor.builder
    region = _Region(builder)
    placeholders = module.graph.find_nodes(op="placeholder")
    if len(placeholders) != len(arguments):
        region.obstacle = "its graph takes other arguments than the call"
        return region
    for node, argument in zip(placeholders, arguments, strict=True):
        visitor.add_parameter(node, argument)
    for constant in constants:
        builder.add_constant(constant)
    try:
        for node in module.graph.nodes:
            if node.target is aten.copy_.default and node.args[0] in placeholders:
                region.writes.add(placeholders.index(node.args[0]))
                visitor.values[node] = visitor.evaluate(visitor.site_of(node), node.meta.get("val"))
            elif node.op not in ("placeholder", "output"):
                if region.writes:
                    raise NotFunctional(str(aten.copy_.default))
                visitor.visit(node)
    except (InternalError, _Malformed):
        raise
    except NotFunctional as name:
        region.obstacle = f"{name} changes a tensor in place within it"
    except (IndexError, RuntimeError, ValueError) as error:  # Eager raises it only if the region runs.
        region.obstacle = str(error).partition("\n")[0]
    else:
        region.outputs = [_as_value(builder, x) for x in visitor.outputs_of(module.graph) if x is not None]
        for position, (output, model) in enumerate(zip(region.outputs, models, strict=False)):
            region.outputs[position] = _sized_like(builder, output, model)
        builder.set_outputs(region.outputs)
    return region


def _sized_like(builder: Builder, output: Value, model: object) -> Any:
    """Equal sizes may have different formulas, such as `n` and `2 * (n // 2)` once a reshape has made `n` even."""
    sizes = builder.propagator.sizes
    if sizes is None or not isinstance(output, TensorValue) or not isinstance(model, TensorValue):
        return output
    own, wanted = output.fake.shape, model.fake.shape
    if len(own) != len(wanted) or [*map(expression, own)] == [*map(expression, wanted)]:
        return output
    if not sizes.assume_equal(own, wanted):
        return output
    fake = builder.propagator.fakes.run(
        aten.empty_like.default, [builder.propagator.own_fake(model)], {"dtype": output.fake.dtype}
    )
    site = Site(aten._reshape_copy.default, (output, list(wanted)), {})
    return builder.define(site, Results([fake], [fake], [-1]))[0]


def _may_overlap(fake: torch.Tensor) -> bool:
    """Comparing symbolic strides would assume that no size is 0 or 1."""
    return not symints.is_always_packed(fake) and may_overlap_itself(fake.shape, fake.stride())


def _as_value(builder: Builder, output: Any) -> Value:
    output = builder.as_value(output)
    if not isinstance(output, Number):
        return output if isinstance(output, Value) else builder.add_constant(output)
    same = Site(operator.eq, (output, True), {}) if isinstance(output, bool) else Site(operator.mul, (output, 1), {})
    return builder.define(same, Results([output], [output], [-1]))[0]


class _Call:
    def __init__(self, visitor: "Visitor", site: Site, traced: Any, unknown: str) -> None:
        """`unknown` is why it runs in eager, if it is no control flow."""
        self._unknown = unknown
        self._visitor, self._builder = visitor, visitor.builder
        self._fakes = self._builder.propagator.fakes
        self._stack = site.stack
        call = unwrap_higher_order(site.target, site.args, site.kwargs)
        self._name = call.operator.name()
        self._bases = list(call.bases)
        flat = [] if traced is None else leaves(traced)
        self._traced = flat[: len(flat) - len(call.bases)]
        self._views = {k: x for k, x in enumerate(leaves(call.args)) if isinstance(x, WrittenView)}
        args = map_leaves(lambda x: self._view(x) if isinstance(x, WrittenView) else x, call.args)
        self._written = [leaves(args)[position] for position in self._views]
        self._site = _HigherOrderSite(_InEager(call.operator, list(self._views)), args, call.kwargs, site.stack)
        if self._name in _NATIVE:
            self._arguments = _NATIVE[self._name](*args)
        else:
            self._arguments = _Arguments(passed=[x for x in leaves(args) if not _is_graph(x)])

    def _apply(self, target: Any, *args: Any) -> Any:
        """For a call that the trace lacks, so that what it says of shared memory does not hold."""
        site = Site(target, (dataclasses.replace(args[0], traced=None), *args[1:]), {}, self._stack)
        example = site.replace(self._builder.propagator.examples(site, []).__getitem__)
        return self._visitor.evaluate(site, self._fakes.run(target, example.args, {}))

    def _view(self, written: WrittenView) -> Any:
        base = self._bases[written.base]
        return base if written.view is None else self._apply(written.view, base, *written.arguments)

    def run(self) -> Iterator[Any]:
        """The results, flat."""
        regions = self._regions()
        if self._name in _NATIVE:
            self._builder.refusals += [refusal for region in regions for refusal in region.builder.refusals]
        self._settle_sizes(regions)
        self._builder.has_opaque_call |= any(region.builder.has_opaque_call for region in regions)
        try:
            values = iter(self._add(regions, self._obstacle(regions)))
        except _Malformed as error:
            if not any(symints.symbols(x.fake.numel()) for x in self._site.operands if isinstance(x, TensorValue)):
                raise
            values = iter(self._add(regions, str(error)))  # Sizes whose formulas differ may yet be equal.
        yield from (None if x is None else next(values) for x in self._traced)
        for written, value in zip(self._views.values(), values, strict=True):
            if written.view is not None:
                value = self._apply(written.put_back, self._bases[written.base], value, *written.arguments)
            self._bases[written.base] = value
        yield from self._bases

    def _settle_sizes(self, regions: Sequence[_Region]) -> None:
        """The trace gives a result a new size wherever it cannot prove its branches' sizes equal."""
        sizes = self._builder.propagator.sizes
        if sizes is None or self._name not in ("cond", "switch") or any(region.obstacle for region in regions):
            return
        present = (x for x in self._traced if x is not None)
        for traced, *outputs in zip(present, *(region.outputs for region in regions), strict=False):
            if isinstance(traced, torch.Tensor) and all(isinstance(x, TensorValue) for x in outputs):
                for merged, first, *others in zip(traced.shape, *(x.fake.shape for x in outputs), strict=False):
                    agreed = all(expression(size) == expression(first) for size in others)
                    if agreed and (size := sizes.of(first)) is not None:
                        sizes.learn(merged, size)

    def _add(self, regions: Sequence[_Region], obstacle: str | None) -> list[Value]:
        builder, opaque = self._builder, obstacle is not None
        results = self._traced_results() if opaque else self._results(regions)
        for argument in self._written:
            known = builder.propagator.fake_for(argument.fake) if isinstance(argument, TensorValue) else None
            results = Results([*results.traced, argument.traced], [*results.known, known], [*results.aliases, -1])
        site = builder.with_numbers(self._site) if opaque else self._site
        call = builder.spell(site, results, opaque)
        for constant in regions[-1].builder.constants:
            call.add_operand(builder.add_constant(constant).id)
        for region in regions:
            call.add_region(region.builder.graph)
        if obstacle is not None:
            builder.refusals.append(Refusal(site, obstacle))
        try:
            return builder.add_spelled(site, results, call, opaque)
        except ValueError as error:
            raise _Malformed(f"{error}, at {':'.join(map(str, locate(self._stack)))}") from None

    def _regions(self) -> list[_Region]:
        carried, sliced, passed = self._arguments
        arguments = [*map(self._state, carried), *map(self._slice, sliced), *passed]
        regions: list[_Region] = []
        for module in filter(_is_graph, leaves((self._site.args, self._site.kwargs))):
            check_nesting(module, depth=1)
            constants = regions[-1].builder.constants if regions else []
            models = regions[0].outputs if regions and not carried else carried
            regions.append(_import_region(self._visitor.enclosure(), module, arguments, constants, models))
        for region in regions:
            for constant in regions[-1].builder.constants[len(region.builder.constants) :]:
                region.builder.add_constant(constant)
        return regions

    def _fresh(self, fake: torch.Tensor) -> torch.Tensor:
        """A new tensor, laid out as a clone would be."""
        return self._fakes.run(aten.empty_like.default, [self._builder.propagator.fake_for(fake)], {})  # type: ignore[no-any-return]

    def _state(self, first: Any) -> Any:
        """Of a loop's state, only the type is known."""
        if isinstance(first, TensorValue):
            return dataclasses.replace(first, fake=self._fresh(first.fake))
        return NumberValue(-1, 0) if isinstance(first, Number | NumberValue | torch.SymInt) else first

    def _slice(self, xs: Any) -> Any:
        if not isinstance(xs, TensorValue):
            return xs
        fake = self._fakes.make(xs.fake.dtype, xs.fake.shape[1:], xs.fake.stride()[1:], 0)
        return dataclasses.replace(xs, fake=self._fresh(fake))

    def _obstacle(self, regions: Sequence[_Region]) -> str | None:
        if self._name not in _NATIVE:
            return self._unknown
        for region in regions:
            inner = region.builder
            if region.obstacle is not None:
                return region.obstacle
            # What is not control flow is inlined, so that only the operators that Spotweld lacks run in eager.
            if inner.has_opaque_call and (self._name != "invoke_subgraph" or inner.has_opaque_view or region.writes):
                return f"it holds {inner.refusals[0].site.name}"
        if any(type(x) is Value for x in (*self._site.operands, *(x for region in regions for x in region.outputs))):
            return "it takes or gives something that kernels cannot hold"
        if len(self._written) != len({x for region in regions for x in region.writes}):
            return "it changes an argument in place"
        if any(
            isinstance(x, torch.Tensor) and self._builder.propagator.substitute(x.numel()) is None for x in self._traced
        ):
            return "the size of a result depends on data"
        return None

    def _traced_results(self) -> Results:
        return self._builder.propagator.results(self._site, [x for x in self._traced if x is not None])

    def _results(self, regions: Sequence[_Region]) -> Results:
        """With the strides that the last graph gives them."""
        traced = [x for x in self._traced if x is not None]
        known: list[Any] = []
        for position, (output, was) in enumerate(zip(regions[-1].outputs, traced, strict=True)):
            if not isinstance(output, TensorValue):
                known.append(was)
                continue
            fake = output.fake
            if self._arguments.sliced and position >= len(self._arguments.carried):
                shape = [self._arguments.sliced[0].fake.shape[0], *fake.shape]
                fake = self._fakes.run(aten.empty.memory_format, [shape], {"dtype": fake.dtype, "device": fake.device})
            elif _is_sized_by_data(fake) or _may_overlap(fake):
                fake = self._fresh(fake)
            known.append(self._builder.propagator.fake_for(fake, was))
        return Results(traced, known, [-1] * len(known))


def evaluate(visitor: "Visitor", site: Site, traced: Any) -> Any:
    """The call's results, nested as `traced` is."""
    unknown = "Spotweld does not know this higher-order operator"
    if expansions.has_definition(site):
        try:
            return expansions.expand(visitor, site, traced)
        except expansions.CannotExpand as reason:
            unknown = str(reason)
    results = iter(list(_Call(visitor, site, traced, unknown).run()))
    return None if traced is None else map_leaves(lambda _: next(results), traced)
