"""Walks a functional fx graph of ATen operators, folds what the signature settles, and hands a builder the rest."""

import dataclasses
import operator
from typing import Any

import torch

from spotweld._base.errors import InternalError
from spotweld._base.nests import leaves, map_leaves
from spotweld._importer import higher_order, lazy_views, positions
from spotweld._importer.builder import Builder
from spotweld._importer.sites import NUMBER_CHECKS, SIZE_QUERIES, NotFunctional, Site, addresses_storage, makes_view
from spotweld._importer.sizes.from_data import DataSizes, is_used_as_size
from spotweld._importer.values import Handle, Number, NumberValue, TensorValue, Value
from spotweld._torch.api import symints
from spotweld._torch.api.operators import is_higher_order, mutates
from spotweld._torch.api.tensors import is_fake
from spotweld._torch.distributed.collective import Collective, collective_operator

aten = torch.ops.aten
_CHECK_INFO = aten._linalg_check_errors.default


class Visitor:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.values: dict[torch.fx.Node, Any] = {}  # Values and Python constants, or lists of them.
        self._propagator = builder.propagator
        self._data = builder.sizes and DataSizes(builder, builder.sizes)
        self._scalars: dict[Value, tuple[int, bool]] = {}  # Each 0-d argument's position, and whether it is fixed.

    def enclosure(self) -> "Visitor":
        return Visitor(self.builder.enclosure())

    def add_parameter(self, node: torch.fx.Node, like: Any) -> None:
        """An input of a region, for a Python constant or for something like a value of the graph around it."""
        traced = node.meta.get("val")
        if isinstance(like, TensorValue):
            like = dataclasses.replace(like, fake=self._propagator.fake_for(like.fake, traced))
            known = like.fake
        elif isinstance(like, NumberValue):
            known = like.traced if like.handle is None else like.handle.zero
        else:
            known = like if isinstance(like, Number | symints.Symbolic) else None
        id = self.builder.graph.add_input(node.name, self._propagator.type_of(known), False)
        self.values[node] = dataclasses.replace(like, id=id, traced=traced) if isinstance(like, Value) else like

    def add_operand(self, node: torch.fx.Node, like: torch.Tensor) -> None:
        """An input of a graph that stands for one operator, or that a pass inserts."""
        self.values[node] = self.builder.add_input(node.name, node.meta.get("val"), like, constant=False)
        self._propagator.bind(node.meta.get("val"), like)

    def add_argument(self, node: torch.fx.Node, position: int, name: str, constant: bool, fixed: bool) -> None:
        """An argument of the call. The graph is specialised for the number in a `fixed` one."""
        traced, given = node.meta.get("val"), self.builder.specialization.argument(position)
        self.values[node] = value = self.builder.add_input(name, traced, given, constant)
        if isinstance(given, Handle) and fixed:
            self.values[node] = self._fix(traced, given)
        elif isinstance(given, torch.Tensor):
            self._propagator.bind(traced, given)
            if given.dim() == 0:
                self._scalars[value] = position, fixed

    def add_size(self, node: torch.fx.Node, name: str) -> None:
        """An integer argument that is a size. The plan checks it against its formula, or against its constant."""
        self.values[node] = traced = node.meta["val"]
        id = self.builder.graph.add_input(name, self._propagator.type_of(traced), False)
        self.builder.graph.read_size(id, self._propagator.spell(traced), False, "", 0)

    def _fix(self, traced: Any, handle: Handle) -> Any:
        number = self.builder.specialization.value_of(handle)
        self._propagator.bind(traced, number)
        return number

    def site_of(self, node: torch.fx.Node, values: dict[torch.fx.Node, Any] | None = None) -> Site:
        values = values or self.values
        args, kwargs = map_leaves(lambda x: values[x] if isinstance(x, torch.fx.Node) else x, (node.args, node.kwargs))
        return Site(node.target, args, kwargs, node.meta.get("stack_trace"))

    def outputs_of(self, graph: torch.fx.Graph) -> list[Any]:
        return leaves(self.site_of(graph.output_node()).args)

    def visit(self, node: torch.fx.Node) -> None:
        """Adds any node but a write. Placeholders have methods of their own."""
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(node.target))(node.graph.owning_module)
            is_tensor = isinstance(attribute, torch.Tensor)
            if is_tensor and self.builder.outermost and is_fake(attribute):
                raise InternalError("tracing lost track of a tensor, and left it in the graph without its data")
            self.values[node] = self.builder.add_constant(attribute, node.meta.get("val")) if is_tensor else attribute
        elif node.op == "call_function" and not mutates(node.target):
            site, traced = self.site_of(node), node.meta.get("val")
            # A copy may stand for a view that nothing could tell from one.
            may_copy = self.builder.enclosed or not makes_view(node.target)
            if positions.is_placed_by_data(site, traced) and (may_copy or not _shows_its_memory(node)):
                self.values[node] = positions.gather_or_scatter(self.builder, site, traced)
            elif lazy_views.may_compute(self.builder, node, site):
                self.values[node] = lazy_views.compute(self.builder, site, traced)
            else:
                self.values[node] = self.evaluate(site, traced)
            self._read_if_size(node, site)
        elif node.op not in ("placeholder", "output"):
            raise NotFunctional(str(node.target))

    def _read_if_size(self, node: torch.fx.Node, site: Site) -> None:
        value = self.values[node]
        from_data = isinstance(value, NumberValue) and value.handle is None and isinstance(value.traced, torch.SymInt)
        if from_data and self._data and self.builder.outermost and is_used_as_size(node):
            is_index = any(user.target in (aten.select.int, aten.select_scatter.default) for user in node.users)
            self._data.read(value, value.traced, site, is_index)
            if self._propagator.substitute(value.traced) is not None:
                self.values[node] = value.traced

    def evaluate(self, site: Site, traced: Any) -> Any:
        """The site's results, nested as `traced` is: Python constants where the signature settles them."""
        target, sizes = site.target, self.builder.sizes
        if target is operator.getitem and isinstance(site.args[0], list | tuple):
            return site.run()
        if target is collective_operator:
            Collective.of(site.args).check()
        if is_higher_order(target) and target.name() == "with_effects" and site.args[1] is _CHECK_INFO:
            self.evaluate(Site(_CHECK_INFO, site.args[2:], site.kwargs, site.stack), None)
            return site.args[0], None  # Kernels keep their faults in order without the token.
        if target is aten._assert_tensor_metadata.default:  # The trace has checked it.
            return None
        if self._data and target in NUMBER_CHECKS and self._data.check(site):
            return None
        if site.is_bookkeeping and not site.operands:
            result = site.run()
            if sizes is None or not site.symbolic or (result := sizes.resolve(result)) is not None:
                return result
        site = site.replace_symbolic(lambda x: self.builder.as_value(x) if isinstance(x, torch.SymBool) else x)
        if higher_order.takes_graphs(site):
            return higher_order.evaluate(self, site, traced)
        if target is aten._assert_scalar.default and self.builder.without_python:
            site = Site(aten._assert_async.msg, site.args, {}, site.stack)
        if target in SIZE_QUERIES:
            if isinstance(site.args[0], TensorValue):
                return site.replace(lambda _: site.args[0].fake).run()
            size = None if target is aten.sym_storage_offset.default else self._propagator.substitute(traced)
            if size is not None:
                return size
        is_item = target is aten._local_scalar_dense.default and site.args[0] in self._scalars
        if is_item and symints.has_example(traced) and not (sizes and isinstance(traced, torch.SymInt)):
            return self._unwrap_number(site, traced)

        if self._data:
            self._data.prepare(site, traced, may_read=self.builder.outermost)
        flat = [] if traced is None else leaves(traced)
        results = self._propagator.results(site, flat)
        if is_higher_order(target) and target.name() == "with_effects":
            results.known[0] = None  # The token, which is None when the graph runs.
        defined = self.builder.define(site, results)
        if self._data and self.builder.outermost:
            pairs = zip(defined, results.aliases, strict=True)
            defined = [self._data.adopt(value, site) if alias < 0 else value for value, alias in pairs]
        present = (None if leaf is None else value for leaf, value in zip(flat, defined, strict=True))
        return None if traced is None else map_leaves(lambda _: next(present), traced)

    def _unwrap_number(self, site: Site, traced: Any) -> Any:
        """Dynamo passes a float that has changed as a 0-d tensor."""
        position, fixed = self._scalars[site.args[0]]
        handle = self.builder.specialization.item(position)
        return self._fix(traced, handle) if fixed else self.builder.add_item(site, traced, handle)


def _shows_its_memory(node: torch.fx.Node) -> bool:
    """Whether the program could tell the node's result from a copy."""
    return any(
        user.op == "output" or addresses_storage(user.target) or (makes_view(user.target) and _shows_its_memory(user))
        for user in node.users
    )
