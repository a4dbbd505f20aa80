"""Turns a functional fx graph of ATen operators into the compiler's graph, for one signature."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from spotweld import _core, _host, _torch
from spotweld._calls import SIZE_QUERIES, Inexpressible, Site, addresses_storage, makes_view
from spotweld._propagation import Propagator, Results
from spotweld._values import Number, NumberValue, TensorValue, Value, fits_int64, leaves, map_leaves, type_of

aten = torch.ops.aten


class Region(NamedTuple):
    """A graph that computes an operator's results from its operands and then from `constants`."""

    graph: _core.Graph
    constants: list[Any]


class Refusal(NamedTuple):
    site: Site
    reason: str


class NotFunctional(Exception):
    """The graph changes a tensor in a way that has no place in the compiler's graph."""


class Importer:
    def __init__(self, fakes: _torch.Fakes, decompose: Callable[[Site, Results], Region | None]) -> None:
        self.graph = _core.Graph()
        self.constants: list[Any] = []  # The inputs that follow the arguments.
        self.sites: list[tuple[Site, int]] = []  # By the id of each call, with its number of results.
        self.refusals: list[Refusal] = []
        self.baked: set[int] = set()  # The arguments whose values the graph is specialised for.
        self.has_native_work = False
        self.has_opaque_call = False
        self.has_opaque_view = False
        self.values: dict[torch.fx.Node, Any] = {}  # Values and Python constants, or lists of them.
        self._propagator = Propagator(fakes)
        self._decompose = decompose
        self._arguments: dict[Value, tuple[int, Any]] = {}
        self._constant_values: dict[int, Value] = {}

    def add_argument(
        self, node: torch.fx.Node, position: int, given: Any, constant: bool = False, name: str | None = None
    ) -> Value:
        value = self._add_input(node.name if name is None else name, node.meta.get("val"), given, constant)
        if isinstance(value, NumberValue):
            value = dataclasses.replace(value, sources=frozenset([position]))
        self._propagator.bind(value.traced, given)
        self._arguments[value] = position, given
        self.values[node] = given if isinstance(value, NumberValue) and position in self.baked else value
        return value

    def add_constant(self, constant: Any, traced: Any = None) -> Value:
        if id(constant) not in self._constant_values:
            # Prepared results are checked against version counters, which inference tensors lack.
            held = constant.clone() if isinstance(constant, torch.Tensor) and constant.is_inference() else constant
            value = self._add_input(f"constant{len(self.constants)}", traced, held, isinstance(held, torch.Tensor))
            self._constant_values[id(constant)] = value
            self.constants.append(held)
        return self._constant_values[id(constant)]

    def _add_input(self, name: str, traced: Any, given: Any, constant: bool) -> Value:
        if _host.is_native(given):
            fake = self._propagator.fake_for(given, traced)
            return TensorValue(self.graph.add_input(name, type_of(fake), constant), traced, fake)
        if isinstance(given, float) or (isinstance(given, int) and fits_int64(given)):
            return NumberValue(self.graph.add_input(name, type_of(given), False), traced, given)
        return Value(self.graph.add_input(name, type_of(None), False), traced)

    def site_of(self, node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> Site:
        args, kwargs = map_leaves(lambda x: values[x] if isinstance(x, torch.fx.Node) else x, (node.args, node.kwargs))
        return Site(node.target, args, kwargs, node.meta.get("stack_trace"))

    def visit(self, node: torch.fx.Node) -> None:
        """Adds any node but a placeholder, a write or the output."""
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(node.target))(node.graph.owning_module)
            is_tensor = isinstance(attribute, torch.Tensor)
            self.values[node] = self.add_constant(attribute, node.meta.get("val")) if is_tensor else attribute
        elif node.op != "call_function" or _torch.mutates(node.target):
            raise NotFunctional(str(node.target))
        else:
            site, traced = self.site_of(node, self.values), node.meta.get("val")
            gathers = _selects_by_data(site) and not _shows_its_memory(node)
            self.values[node] = self._gather(site, traced) if gathers else self.evaluate(site, traced)

    def _gather(self, site: Site, traced: object) -> Value:
        """`x[i]` with a 0-d tensor `i` is a view at an offset that only the data knows, so it is read as a copy."""
        source, dim, index = site.args
        scalar = self._propagator.fakes.make(torch.int64, (), (), 0)
        to_tensor = Site(aten.scalar_tensor.default, (index,), {"dtype": torch.int64}, site.stack)
        (position,) = self._define(to_tensor, Results([scalar], [scalar], [-1]))
        axis = dim % source.fake.dim()
        shape = [size for k, size in enumerate(source.fake.shape) if k != axis]
        strides = [stride for k, stride in enumerate(source.fake.stride()) if k != axis]
        fake = self._propagator.fakes.make(source.fake.dtype, shape, strides, 0)
        gather = Site(aten.index.Tensor, (source, [None] * axis + [position]), {}, site.stack)
        return self._define(gather, Results([traced], [fake], [-1]))[0]

    def evaluate(self, site: Site, traced: Any) -> Any:
        """The site's results, nested as `traced` is: Python constants where the signature settles them."""
        target = site.target
        if target is operator.getitem and isinstance(site.args[0], list | tuple):
            return site.run()
        if target is aten._assert_tensor_metadata.default:  # The trace has checked it.
            return None
        if site.is_bookkeeping and not site.operands:
            return site.run()
        if target in SIZE_QUERIES:
            if isinstance(site.args[0], TensorValue):
                return site.replace(lambda _: site.args[0].fake).run()
            if (
                target is not aten.sym_storage_offset.default
                and (size := self._propagator.substitute(traced)) is not None
            ):
                return size
        if (
            target is aten._local_scalar_dense.default
            and site.args[0] in self._arguments
            and _torch.has_example(traced)
        ):
            return self._unwrap_number(site, traced)

        flat = [] if traced is None else leaves(traced)
        results = self._propagator.results(site, flat)
        if _torch.is_higher_order(target) and target.name() == "with_effects":
            results.known[0] = None  # The token, which is None when the graph runs.
        values = iter(self._define(site, results))
        return None if traced is None else map_leaves(lambda _: next(values), traced)

    def _unwrap_number(self, site: Site, traced: Any) -> Any:
        """Dynamo passes a float that has changed as a 0-d tensor."""
        position, tensor = self._arguments[site.args[0]]
        number = tensor.item()
        self._propagator.bind(traced, number)
        if position in self.baked:
            return number
        (id,) = self._add(site, Results([traced], [number], [-1]))
        return NumberValue(id, traced, number, frozenset([position]))

    def _define(self, site: Site, results: Results) -> list[Value]:
        example, sources = None, frozenset[int]()
        if site.is_bookkeeping and (numbers := _known_numbers(site)) == site.operands:
            example = site.replace(self._propagator.example).run()
            sources = sources.union(*(number.sources for number in numbers))
            if isinstance(example, Number):
                results.known = [example]
        values: list[Value] = []
        for id, was, known in zip(self._add(site, results), results.traced, results.known, strict=True):
            if isinstance(known, torch.Tensor):
                values.append(TensorValue(id, was, known))
            else:
                values.append(Value(id, was) if known is None else NumberValue(id, was, example, sources))
        return values

    def _add(self, site: Site, results: Results) -> list[int]:
        outcome = self.add_native(site, results)
        if not isinstance(outcome, str):
            return outcome
        if not site.is_bookkeeping:
            self.refusals.append(Refusal(site, outcome))
        self.has_opaque_call = True
        self.has_opaque_view |= any(alias >= 0 for alias in results.aliases)
        call = site.spell([type_of(x) for x in results.known], results.aliases, opaque=True)
        return self._append(site, results, call, opaque=True)

    def _append(
        self, site: Site, results: Results, call: _core.Call, opaque: bool = False, region: _core.Graph | None = None
    ) -> list[int]:
        self.sites.append((site, len(results.known)))
        self.has_native_work |= not opaque and not site.is_bookkeeping
        return self.graph.add_call(call, len(self.sites) - 1, opaque, region)

    def add_native(self, site: Site, results: Results) -> list[int] | str:
        """Adds the call by its own rule, else with its numbers baked in, else decomposed; or says why it cannot."""
        if (reason := _obstacle(site, results)) is not None:
            return reason
        types = [type_of(x) for x in results.known]
        numbers = [] if site.is_bookkeeping else _known_numbers(site)
        attempts = [] if site.takes_number_as_index() else [site]
        if numbers:
            attempts.append(site.replace(lambda x: x.example if isinstance(x, NumberValue) and x in numbers else x))
        reason = "a size or an index depends on data"
        for attempt in attempts:
            if attempt is not site and attempt.takes_number_as_index():
                break
            aliases = [-1 if alias < 0 else attempt.operands.index(site.operands[alias]) for alias in results.aliases]
            try:
                call = attempt.spell(types, aliases)
            except Inexpressible as error:
                return str(error)
            region = None
            if (refused := self.graph.why_unsupported(call)) is not None:
                reason = refused
                if (region := self._decompose(attempt, results)) is None:
                    continue
                for constant in region.constants:
                    call.add_operand(self.add_constant(constant).id)
            if attempt is not site:
                self.baked.update(*(number.sources for number in numbers))
            return self._append(attempt, results, call, region=region and region.graph)
        return reason

    def set_outputs(self, outputs: Sequence[Any]) -> None:
        self.graph.set_outputs([(x if isinstance(x, Value) else self.add_constant(x)).id for x in outputs])


def _selects_by_data(site: Site) -> bool:
    if site.target is not aten.select.int:
        return False
    source, _, index = site.args
    return isinstance(source, TensorValue) and isinstance(index, NumberValue) and index.example is None


def _shows_its_memory(node: torch.fx.Node) -> bool:
    """Whether the program could tell the node's result from a copy."""
    return any(
        user.op == "output" or addresses_storage(user.target) or (makes_view(user.target) and _shows_its_memory(user))
        for user in node.users
    )


def _known_numbers(site: Site) -> list[NumberValue]:
    return [x for x in site.operands if isinstance(x, NumberValue) and x.example is not None]


def _kind_of(traced: object) -> str:
    if not isinstance(traced, torch.Tensor):
        return "an object that is no tensor"
    if _host.is_native(traced):
        return "a tensor whose size depends on data"
    plain = traced.dtype in _host.DTYPES and traced.layout == torch.strided and traced.device.type == "cpu"
    return (
        "a lazily negated or wrapped tensor" if plain else f"a {traced.dtype} {traced.layout} tensor on {traced.device}"
    )


def _obstacle(site: Site, results: Results) -> str | None:
    """Why no rule needs to be asked."""
    if results.error is not None:
        return results.error
    if site.is_bookkeeping:
        gives_int = any(isinstance(x, torch.SymInt) or type(x) is int for x in results.known)  # It may pass 64 bits.
        return "only Python gets it right" if gives_int or site.may_raise_in_python else None
    if not _torch.is_operator(site.target):
        return "it has side effects or holds a graph"
    for operand in site.operands:
        if type(operand) is Value:
            return f"it takes {_kind_of(operand.traced)}"
    for known, traced in zip(results.known, results.traced, strict=True):
        if known is None and traced is not None:
            return f"it gives {_kind_of(traced)}"
    return None
