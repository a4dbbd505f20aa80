"""Builds the compiler's graph call by call: each by its own rule, else decomposed, else left to eager."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from spotweld import _core
from spotweld._base import devices
from spotweld._importer.propagation import Propagator, Results
from spotweld._importer.sites import Inexpressible, Refusal, Site
from spotweld._importer.sizes.symbols import Sizes
from spotweld._importer.specialization import Specialization
from spotweld._importer.values import Handle, Number, NumberValue, TensorValue, Value
from spotweld._runtime import host
from spotweld._torch.api import symints
from spotweld._torch.api.fakes import Fakes
from spotweld._torch.api.operators import is_operator
from spotweld._torch.distributed.collective import collective_operator

_INDEX_FROM_DATA = "a size or an index depends on data"


class Region(NamedTuple):
    """A graph that computes an operator's results from its operands and then from `constants`."""

    graph: _core.Graph
    constants: list[Any]


class Builder:
    def __init__(
        self,
        fakes: Fakes,
        decompose: Callable[[Site, Results], Region | None],
        sizes: Sizes | None = None,
        outermost: bool = True,
        specialization: Specialization | None = None,
    ) -> None:
        """Only the `outermost` graph can read a size from data."""
        self.specialization = specialization or Specialization()
        self.graph = _core.Graph()
        self.constants: list[Any] = []  # The inputs that follow the arguments.
        self.sites: list[tuple[Site, int]] = []  # By the id of each call, with its number of results.
        self.refusals: list[Refusal] = []
        self.number_outputs: list[int] = []  # The positions of those that are Python numbers.
        self.eager_writes: list[int] = []  # The arguments that eager is to overwrite, with the last outputs.
        self.without_python = False  # Whether kernels do all arithmetic on numbers, as in a region or a saved file.
        self.has_native_work = False
        self.has_opaque_call = False
        self.has_opaque_view = False
        self.propagator = Propagator(fakes, sizes, self.specialization)
        self.device = devices.index_of(fakes.device)  # That its kernels run on.
        self.sizes = sizes
        self.outermost = outermost
        self._decompose = decompose
        self.enclosed = False  # Whether the graph is a region of a higher-order call.
        self._constant_values: dict[int, Value] = {}

    @property
    def baked(self) -> frozenset[int]:
        """The arguments whose values the graph is specialised for, but for the sizes among them."""
        return self.specialization.guarded

    def enclosure(self) -> "Builder":
        """A builder for a region of a higher-order call in this graph."""
        inner = Builder(self.propagator.fakes, self._decompose, self.sizes, False, self.specialization)
        inner.propagator, inner.sites, inner.enclosed = self.propagator, self.sites, True
        inner.without_python = True
        return inner

    def add_constant(self, constant: Any, traced: Any = None) -> Value:
        if id(constant) not in self._constant_values:
            # Prepared results are checked against version counters, which inference tensors lack.
            held = constant.clone() if isinstance(constant, torch.Tensor) and constant.is_inference() else constant
            value = self.add_input(f"constant{len(self.constants)}", traced, held, isinstance(held, torch.Tensor))
            self._constant_values[id(constant)] = value
            self.constants.append(held)
        return self._constant_values[id(constant)]

    def add_input(self, name: str, traced: Any, given: Any, constant: bool) -> Value:
        type_of = self.propagator.type_of
        # The dispatcher reads no address from an argument that was traced as something that kernels cannot read.
        if host.is_native(given) and (host.is_native(traced) or not isinstance(traced, torch.Tensor)):
            general = self.sizes is not None and self.outermost and host.is_native(traced)
            fake = traced if general else self.propagator.fake_for(given, traced)
            return TensorValue(self.graph.add_input(name, type_of(fake), constant), traced, fake)
        handle = self.specialization.constant(given) if isinstance(given, Number) else given
        if isinstance(handle, Handle) and handle.zero is not None:
            return NumberValue(self.graph.add_input(name, type_of(handle.zero), False), traced, handle)
        return Value(self.graph.add_input(name, type_of(None), False), traced)

    @property
    def _keeps_numbers_on_host(self) -> bool:
        """Python would have to wait for one that a GPU computed."""
        return self.device != devices.CPU and self.outermost and not self.without_python

    def as_value(self, number: Any) -> Any:
        """Has the program compute a constant that depends on sizes. Anything else stays as it is."""
        if self.sizes is None or not isinstance(number, torch.SymInt | torch.SymBool):
            return number
        if self._keeps_numbers_on_host:
            site, results = Site(operator.pos, (self.sizes.of(number),), {}), Results([0], [0], [-1])
            size = self.add_spelled(site, results, self.spell(site, results, opaque=True), opaque=True)[0]
            if isinstance(number, torch.SymInt):
                return dataclasses.replace(size, traced=number)
            return self.define_opaque(Site(operator.ge, (size, 0), {}), Results([number], [number], [-1]))[0]
        site = Site(operator.add if isinstance(number, torch.SymInt) else operator.ge, (self.sizes.of(number), 0), {})
        results = Results([number], [number], [-1])
        return self.add_spelled(site, results, self.spell(site, results), opaque=False)[0]

    def add_item(self, site: Site, traced: Any, handle: Handle) -> NumberValue:
        """The number in a 0-d argument."""
        results = Results([traced], [handle.zero], [-1])
        id = self.define_opaque(site, results)[0].id if self._keeps_numbers_on_host else self._add(site, results)[0]
        return NumberValue(id, traced, handle)

    def with_numbers(self, site: Site) -> Site:
        """For eager, which knows no symbols."""
        return site.replace_symbolic(self.as_value)

    def spell(self, site: Site, results: Results, opaque: bool = False) -> _core.Call:
        # For a result of None, such as an unwanted gradient.
        absent = _core.Type.tensor(_core.DType.float32, [0], [1], 0, self.device)
        pairs = zip(results.known, results.traced, strict=True)
        types = [absent if traced is None and not opaque else self.propagator.type_of(known) for known, traced in pairs]
        return site.replace_symbolic(self.propagator.spell).spell(types, results.aliases, opaque)

    def define(self, site: Site, results: Results) -> list[Value]:
        handle = None
        if site.is_bookkeeping and len(handles := _handles(site)) == len(site.operands):

            def compute(*numbers: Any) -> Any:
                result = site.replace(dict(zip(handles, numbers, strict=True)).__getitem__).run()
                return result if self.sizes is None else self.sizes.resolve(result)

            handle = self.specialization.derive(compute, list(handles.values()))
            if handle is not None and handle.zero is not None:
                results.known = [handle.zero]
        return _values(self._add(site, results), results, handle)

    def add_spelled(self, site: Site, results: Results, call: _core.Call, opaque: bool) -> list[Value]:
        return _values(self._append(site, results, call, opaque), results)

    def _add(self, site: Site, results: Results) -> list[int]:
        outcome = self.add_native(site, results)
        if not isinstance(outcome, str):
            return outcome
        if self.without_python or not site.is_bookkeeping:
            self.refusals.append(Refusal(site, outcome))
        return [value.id for value in self.define_opaque(site, results)]

    def define_opaque(self, site: Site, results: Results) -> list[Value]:
        eager = self.with_numbers(site)
        aliases = [-1 if alias < 0 else eager.operands.index(site.operands[alias]) for alias in results.aliases]
        results = dataclasses.replace(results, aliases=aliases)
        return self.add_spelled(eager, results, self.spell(eager, results, opaque=True), opaque=True)

    def _append(
        self, site: Site, results: Results, call: _core.Call, opaque: bool = False, region: _core.Graph | None = None
    ) -> list[int]:
        self.sites.append((site, len(results.known)))
        self.has_native_work |= not opaque and not site.is_bookkeeping
        self.has_opaque_call |= opaque
        self.has_opaque_view |= opaque and any(alias >= 0 for alias in results.aliases)
        return self.graph.add_call(call, len(self.sites) - 1, opaque, region)

    def add_native(self, site: Site, results: Results) -> list[int] | str:
        """Adds the call by its own rule, else with its numbers baked in, else decomposed; or says why it cannot."""
        in_kernels = site.is_bookkeeping and (self.without_python or self._is_root_of_size(site))
        if not in_kernels and (reason := _obstacle(site, results) or self._distance(site, results)) is not None:
            return reason
        if site.target is collective_operator and self.enclosed:
            return "a collective needs the host, which control flow never returns to"
        outcome = _INDEX_FROM_DATA if site.takes_number_as_index() else self._add_as(site, site, results)
        if isinstance(outcome, str) and not site.is_bookkeeping and _handles(site):
            return self.specialization.attempt(lambda: self._add_with_values(site, results))
        return outcome

    def _add_with_values(self, site: Site, results: Results) -> list[int] | str:
        values = {number: self.specialization.value_of(handle) for number, handle in _handles(site).items()}
        fixed = site.replace(lambda x: values.get(x, x))
        return _INDEX_FROM_DATA if fixed.takes_number_as_index() else self._add_as(site, fixed, results)

    def _add_as(self, site: Site, spelling: Site, results: Results) -> list[int] | str:
        """`spelling` is the site, perhaps with constants for some of its operands."""
        aliases = [-1 if alias < 0 else spelling.operands.index(site.operands[alias]) for alias in results.aliases]
        try:
            call = self.spell(spelling, dataclasses.replace(results, aliases=aliases))
        except Inexpressible as error:
            return str(error)
        region = None
        if (reason := self.graph.why_unsupported(call)) is not None:
            if (region := self._decompose(spelling, results)) is None:
                return reason
            for constant in region.constants:
                call.add_operand(self.add_constant(constant).id)
        return self._append(spelling, results, call, region=region and region.graph)

    def _distance(self, site: Site, results: Results) -> str | None:
        """Why the call does not belong on the graph's device."""
        if site.is_bookkeeping:
            numbers = (x for x in site.operands if isinstance(x, NumberValue))
            from_data = any(x.handle is None and not symints.has_example(x.traced) for x in numbers)
            return "the host has its numbers" if self._keeps_numbers_on_host and not from_data else None

        def is_far(tensor: object, may_join: bool) -> bool:
            if not isinstance(tensor, torch.Tensor) or devices.index_of(tensor) == self.device:
                return False
            return not (may_join and tensor.dim() == 0 and devices.index_of(tensor) == devices.CPU)

        if any(is_far(x.fake, may_join=True) for x in site.operands if isinstance(x, TensorValue)):
            return "it takes a tensor from another device"
        far = any(is_far(x, may_join=not self.outermost) for x in results.known)
        return "it gives a tensor on another device" if far else None

    def _is_root_of_size(self, site: Site) -> bool:
        """As in `features ** -0.5`, which cannot overflow."""
        if self.sizes is None or site.target is not operator.pow or not isinstance(site.args[1], float):
            return False
        return abs(site.args[1]) <= 1 and self.sizes.is_size(getattr(site.args[0], "traced", site.args[0]))

    def set_outputs(self, outputs: Sequence[Any]) -> None:
        self.graph.set_outputs([(x if isinstance(x, Value) else self.add_constant(x)).id for x in outputs])


def _values(ids: list[int], results: Results, handle: Handle | None = None) -> list[Value]:
    values: list[Value] = []
    for id, was, known in zip(ids, results.traced, results.known, strict=True):
        if isinstance(known, torch.Tensor):
            values.append(TensorValue(id, was, known))
        else:
            values.append(Value(id, was) if known is None else NumberValue(id, was, handle))
    return values


def _handles(site: Site) -> dict[Value, Handle]:
    return {x: x.handle for x in site.operands if isinstance(x, NumberValue) and x.handle is not None}


def _kind_of(traced: object) -> str:
    if not isinstance(traced, torch.Tensor):
        return "an object that is no tensor"
    if host.is_native(traced):
        return "a tensor whose size depends on data"
    if traced.dim() > _core.MAX_RANK:
        return f"a tensor of more than {_core.MAX_RANK} dimensions"
    plain = traced.dtype in host.DTYPES and traced.layout == torch.strided and traced.device.type in ("cpu", "cuda")
    described = f"a {traced.dtype} {traced.layout} tensor on {traced.device}"
    return "a lazily conjugated, negated or wrapped tensor" if plain else described


def _obstacle(site: Site, results: Results) -> str | None:
    """Why no rule needs to be asked."""
    if results.error is not None:
        return results.error
    if site.is_bookkeeping:
        gives_int = any(isinstance(x, torch.SymInt) or type(x) is int for x in results.known)  # It may pass 64 bits.
        return "only Python gets it right" if gives_int or site.differs_in_kernels else None
    if not is_operator(site.target):
        return "it has side effects or holds a graph"
    for operand in site.operands:
        if type(operand) is Value:
            return f"it takes {_kind_of(operand.traced)}"
    for known, traced in zip(results.known, results.traced, strict=True):
        if known is None and traced is not None:
            return f"it gives {_kind_of(traced)}"
    return None
