"""Compiles a functional graph: once if its sizes can stay symbolic, and else for each signature that it meets."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from spotweld import _core
from spotweld._base import devices, progress
from spotweld._base.errors import UnsupportedError
from spotweld._base.layouts import may_overlap_itself
from spotweld._base.nests import leaves
from spotweld._base.options import Environment, Options, read_environment
from spotweld._compile import communicator, program_cache, quantizing, splitting
from spotweld._compile.fallback import Reporter, describe
from spotweld._compile.in_eager import with_views_of_inputs
from spotweld._compile.verification import reference
from spotweld._compile.verification.every_call import Checker
from spotweld._compile.verification.first_call import FirstCall
from spotweld._importer.builder import Builder
from spotweld._importer.corrections import corrected
from spotweld._importer.passes import run_passes
from spotweld._importer.propagation import Results
from spotweld._importer.regions import Decomposer
from spotweld._importer.sites import NotFunctional, Refusal, addresses_storage, as_number, in_eager, makes_view
from spotweld._importer.sizes.policy import Sizing
from spotweld._importer.sizes.symbols import MustBeFixed, Sizes
from spotweld._importer.specialization import Specialization
from spotweld._importer.values import NumberValue, TensorValue
from spotweld._importer.visitor import Visitor
from spotweld._runtime import freezing, host
from spotweld._runtime.watching import Origin
from spotweld._torch.api import symints
from spotweld._torch.api.dynamo import hidden_from_dynamo
from spotweld._torch.api.fakes import Fakes, compiling
from spotweld._torch.api.functional_graph import FunctionalGraph
from spotweld._torch.api.tensors import storage_id
from spotweld._torch.distributed.collective import Collective
from spotweld._torch.distributed.functional_collectives import collectives_in

aten = torch.ops.aten


def dispatcher(
    graph: FunctionalGraph, options: Options, reporter: Reporter, check_overlap: bool = True
) -> _core.Dispatcher:
    """A callable that stands for the graph. It compiles at its first call, and for any that no program fits."""
    return Specializer(graph, options, reporter, check_overlap).dispatcher()


def _unchecked(weights: frozenset[int], options: Options, module: torch.fx.GraphModule) -> _core.Dispatcher:
    options = dataclasses.replace(options, fallback=True, cache=False)
    environment = dataclasses.replace(read_environment(), check=False)
    return Specializer(
        FunctionalGraph(module, weights), options, Reporter(options), environment=environment
    ).dispatcher()


def _bare_variant(
    framework: _core.Framework, constants: list[Any], calls: dict[int, Any], program: _core.Program
) -> _core.Variant:
    return _core.Variant(framework, program, _core.PreparedSets(), constants, calls, None, None, list, False)


def find_writes(module: torch.fx.GraphModule) -> dict[torch.fx.Node, int]:
    """Each `copy_` that overwrites an input for good, with the input's position."""
    positions = {node: position for position, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    return {
        node: positions[node.args[0]]
        for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        if node.args[0] in positions and all(user.op == "output" for user in node.users)
    }


def _numbers_in_sizes(module: torch.fx.GraphModule, kind: type = object) -> set[int]:
    """The arguments that are numbers of this kind, bare or in a 0-d tensor, on which some tensor's size depends."""
    symbols = {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        items = [user for user in node.users if user.target is aten._local_scalar_dense.default]
        for number in (x.meta.get("val") for x in (node, *items)):
            if symints.has_example(number) and isinstance(number, kind):
                symbols[position] = symints.symbols(number)
    if not symbols:
        return set()
    used: set[Any] = set()
    for node in module.graph.nodes:
        for value in leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor):
                memory = (*value.stride(), value.storage_offset()) if value.layout == torch.strided else ()
                used.update(*map(symints.symbols, (*value.shape, *memory)))
    return {position for position, own in symbols.items() if own & used}


@dataclasses.dataclass(frozen=True)
class _Epilogue:
    """What Python does with a program's outputs."""

    numbers: list[int]  # The outputs that are Python numbers.
    writes: list[int]  # The arguments that eager overwrites, with the last outputs.
    written: set[int]  # All that the graph writes. Kernels count no versions.

    def __call__(self, arguments: list[Any], outputs: list[Any]) -> list[Any]:
        for position in self.numbers:
            outputs[position] = as_number(outputs[position])
        for position in reversed(self.writes):
            arguments[position].copy_(outputs.pop())
        torch.autograd.graph.increment_version([arguments[position] for position in self.written])
        return outputs


def _as_general_as_possible(sizing: Sizing, run: Callable[[Sizes], Builder]) -> tuple[Builder, str]:
    try:
        builder = sizing.attempt(sizing.examples(), set(), run)
        if not builder.refusals:
            return builder, ""
        reason = f"Spotweld needs fixed sizes for {describe(builder.refusals)[0]}"
    except MustBeFixed as error:
        reason = str(error)
    if (best := sizing.best(sizing.examples(), run)) is None:
        raise UnsupportedError(f"cannot save the program for dynamic shapes, because {reason}")
    return best, reason


class Specializer:
    def __init__(
        self,
        graph: FunctionalGraph,
        options: Options,
        reporter: Reporter,
        check_overlap: bool = True,
        conditions: Sequence[Any] = (),
        environment: Environment | None = None,
    ) -> None:
        """The graph holds only where the `conditions` on its symbols do, and is never asked to compile elsewhere."""
        communicator.prepare(graph.module)
        self._graph = graph
        self._options = options
        self._reporter = reporter
        self._environment = environment or read_environment()
        self.device = splitting.main_device(graph.module)
        self.framework = host.framework(self._environment.guard_pages, self.device)
        self._inputs = graph.module.graph.find_nodes(op="placeholder")
        self._writes = find_writes(graph.module)
        self._written = set(self._writes.values())
        self._check_overlap = check_overlap
        self.first_import: Builder | None = None  # Kept for a graph whose inputs the user has named.
        self._sizing = Sizing.of(graph.module, conditions)
        self._sized_numbers = self._sizing.numbers if self._sizing else set()
        self._baked = _numbers_in_sizes(graph.module, torch.SymFloat)
        graphs = (part.graph for part in graph.module.modules() if isinstance(part, torch.fx.GraphModule))
        self.uses_offsets = any(map(addresses_storage, {node.target for part in graphs for node in part.nodes}))

    def dispatcher(self) -> _core.Dispatcher:
        return _core.Dispatcher(self.framework, self, self.traits(), program_cache.CAPACITY)

    def collectives(self) -> list[str]:
        return sorted({Collective.of(node.args).pattern for node in collectives_in(self._graph.module)})

    def traits(self) -> list[int]:
        def of(position: int, traced: object) -> int:
            if isinstance(traced, torch.Tensor) and not host.is_native(traced):
                return _core.Trait.identified
            return (
                _core.Trait.by_value * (position in self._baked)
                + _core.Trait.size * (position in self._sized_numbers)
                + _core.Trait.by_offset * self.uses_offsets
                + _core.Trait.written * (self._check_overlap and position in self._written)
            )

        return [of(position, node.meta.get("val")) for position, node in enumerate(self._inputs)]

    @hidden_from_dynamo
    def __call__(self, *arguments: Any, symbolic: bool = True) -> tuple[_core.Variant | Callable[..., Any], list[int]]:
        for position in self._written:
            written = arguments[position]
            if host.is_native(written) and may_overlap_itself(written.shape, written.stride()):
                raise _core.Overlap(
                    "an argument that the graph writes has elements that share memory", position, position
                )
        if self._options.quantize:
            quantizing.check(self._graph, arguments, self.device, self._environment)
        with progress.doing("reading the graph"):
            return self._split or self._specialize(arguments, symbolic) or self._run_in_eager, self.traits()

    @functools.cached_property
    def _split(self) -> splitting.Split | None:
        # A view of an input's new value must be made of the input, which only a whole graph can do.
        if self.device == devices.CPU or (self._writes and self._graph.input_views):
            return None
        if not splitting.mixes_devices(self._graph.module):
            return None
        with compiling():
            return splitting.Split(
                self._graph,
                self._writes,
                lambda part: dispatcher(part, self._options, self._reporter, check_overlap=False),
            )

    @functools.cached_property
    def _in_eager(self) -> torch.fx.GraphModule:
        return with_views_of_inputs(self._graph, self._writes)

    def _run_in_eager(self, *arguments: Any) -> list[Any]:
        self._reporter.note_eager_run()
        return leaves(self._in_eager(*arguments))

    def _specialize(self, arguments: Sequence[Any], symbolic: bool) -> _core.Variant | None:
        try:
            with compiling():
                builder = self._import_best(arguments, symbolic)
        except NotFunctional as operator_name:
            self._reporter.graph(f"{operator_name} changes a tensor in place")
            return None
        self._edit(builder)
        if self._graph.names is not None and self.first_import is None:
            self.first_import = builder
        if builder.refusals and {refusal.site.name for refusal in builder.refusals} <= set(_core.operator_names()):
            self._reporter.raise_as_eager(self._graph.module, arguments)  # Rules also decline what eager refuses.
        whole_graph = bool(builder.refusals) and not builder.has_native_work and not self._options.passes
        self._reporter.operators(builder.refusals, whole_graph)
        if whole_graph:
            return None
        try:
            program = program_cache.cache.program_for(builder.graph, self.device, self._options, self._environment)
        except UnsupportedError as error:
            if builder.propagator.sizes is not None:
                return self._specialize(arguments, symbolic=False)
            if self._options.passes:  # Eager would run the graph as it was before them.
                raise
            self._reporter.graph(str(error))
            return None
        self._baked |= builder.baked
        epilogue = _Epilogue(builder.number_outputs, builder.eager_writes, self._written)
        if self._options.freeze:
            freezing.watch_optimizers()
        origin = self._origin(builder, program)
        sites = {id: builder.sites[id] for id in program.opaque_ids}
        if isinstance(origin.check, FirstCall):
            sites = {id: (reference.guarded(site), count) for id, (site, count) in sites.items()}
        return _core.Variant(
            self.framework,
            program,
            freezing.prepared_sets(program, self.device),
            builder.constants,
            {id: in_eager(*site) for id, site in sites.items()},
            epilogue if epilogue.numbers or self._written else None,
            communicator.for_program(builder, program, self._graph.is_whole),
            origin,
            origin.check is not None,
        )

    def _origin(self, builder: Builder, program: _core.Program) -> Origin:
        """It must not refer to this specialiser, which the garbage collector could then never free."""
        opaque = [builder.sites[id] for id in program.opaque_ids]
        repeatable = not program.buckets and not any(site.has_effect(count) for site, count in opaque)
        check: Checker | FirstCall | None = None
        if self._environment.check:
            check = Checker(
                self._graph.module, self._writes, functools.partial(_unchecked, self._graph.weights, self._options)
            )
        elif self.device != devices.CPU:
            has_effects = bool(program.buckets) or any(reference.leaves_out(site) for site, _ in opaque)
            check = FirstCall(
                self._graph, self._writes, self.device, has_effects, self._options, self._reporter, dispatcher
            )
        fusing = self._options.single_op_fusion
        calls = {id: in_eager(*site) for id, site in zip(program.opaque_ids, opaque, strict=True)}
        variant_for = functools.partial(_bare_variant, self.framework, builder.constants, calls)
        changes = {id(correction.change) for correction in self._options.corrections.values()}
        return Origin(
            builder.graph,
            program,
            fusing,
            self._written,
            repeatable,
            describe(builder.refusals),
            check,
            variant_for if self._options.quantize else None,
            [len(self._inputs) + k for k, x in enumerate(builder.constants) if id(x) in changes],
        )

    def _frozen(self, arguments: Sequence[Any]) -> set[int]:
        # A change to a weight may count no version, and only waiting for the GPU would show it there.
        weights = self._graph.weights if self._options.freeze and self.device == devices.CPU else ()
        # Nothing counts an inference tensor's changes.
        return {k for k in weights if host.is_native(arguments[k]) and not arguments[k].is_inference()}

    def for_saving(self, numbers: Mapping[int, float], weights: Sequence[torch.Tensor]) -> tuple[Builder, str]:
        """The graph as it was traced. Its last inputs are `weights`, and they are constant unless it writes them.

        If some sizes had to become constants, the text says why.
        """
        count = len(self._inputs) - len(weights)
        arguments = [numbers.get(k, node.meta["val"]) for k, node in enumerate(self._inputs[:count])]
        run = functools.partial(self._import, [*arguments, *weights], set(range(count, len(self._inputs))), saving=True)
        with compiling():
            builder, reason = (run(None), "") if self._sizing is None else _as_general_as_possible(self._sizing, run)
        self._edit(builder)
        return builder, reason

    def _edit(self, builder: Builder) -> None:
        if self._options.passes:
            run_passes(builder, self._options.passes)
        if self._options.quantize:
            quantizing.mark_weights(builder.graph, self._graph, self._options)

    def _import_best(self, arguments: Sequence[Any], symbolic: bool) -> Builder:
        run = functools.partial(self._import, arguments, self._frozen(arguments))
        if symbolic and self._sizing and (values := self._sizing.values(arguments, self.uses_offsets)) is not None:
            return self._sizing.best(values, run) or run(None)
        return run(None)

    def _import(
        self, arguments: Sequence[Any], constant: set[int], sizes: Sizes | None, saving: bool = False
    ) -> Builder:
        fakes = Fakes(sizes and sizes.symbols.mode, devices.device_at(self.device))
        with Specialization(arguments, self._sized_numbers) as specialization:
            builder = Builder(fakes, Decomposer(fakes, sizes), sizes, specialization=specialization)
            builder.without_python = saving
            visitor = Visitor(builder)
            self._add_inputs(visitor, constant, sizes)
            self._correct_weights(visitor, arguments, constant - self._written)
            self._add_calls(visitor)
        return builder

    def _add_inputs(self, visitor: Visitor, constant: set[int], sizes: Sizes | None) -> None:
        fixed = self._baked if sizes else self._baked | self._sized_numbers | _numbers_in_sizes(self._graph.module)
        names = self._graph.names or (() if self._graph.rearranges_inputs else self._graph.sources)
        for position, node in enumerate(self._inputs):
            name = names[position] if len(names) == len(self._inputs) else node.name
            if sizes:
                sizes.name(node.meta.get("val"), name)
            if sizes and position in self._sized_numbers:
                visitor.add_size(node, name)
            else:
                is_constant = position in constant and position not in self._written
                visitor.add_argument(node, position, name, is_constant, position in fixed)

    def _correct_weights(self, visitor: Visitor, arguments: Sequence[Any], constant: set[int]) -> None:
        for position in sorted(constant) if self._options.corrections else ():
            if (correction := self._options.corrections.get(arguments[position])) is not None:
                node = self._inputs[position]
                visitor.values[node] = corrected(visitor.builder, visitor.values[node], correction)

    def _add_calls(self, visitor: Visitor) -> None:
        builder = visitor.builder
        for node in self._graph.module.graph.nodes:
            if node in self._writes:
                visitor.values[node] = visitor.values[self._inputs[self._writes[node]]]
            else:
                visitor.visit(node)

        outputs = []
        for position, output in enumerate(leaves(self._graph.module.graph.output_node().args)):
            view = self._as_view_of_input(visitor, output) if position in self._graph.input_views else None
            output = view or (visitor.values[output] if isinstance(output, torch.fx.Node) else output)
            outputs.append(builder.as_value(output))
        builder.number_outputs = [k for k, output in enumerate(outputs) if isinstance(output, NumberValue)]
        for node, position in self._writes.items():
            site = visitor.site_of(node)
            target, source = site.args[:2]
            # The compiler cannot tell that a view made in eager shows the memory that a write changes.
            if not builder.has_opaque_view:
                known = target.fake if isinstance(target, TensorValue) else None
                outcome = builder.add_native(site, Results([target.traced], [known], [0]))
                if not isinstance(outcome, str):
                    continue
                builder.refusals.append(Refusal(site, outcome))
            outputs.append(source)
            builder.eager_writes.append(position)
        builder.set_outputs(outputs)

    def _as_view_of_input(self, visitor: Visitor, node: torch.fx.Node) -> Any:
        """The trace has a view of a written input's new value. Made of the input itself, it needs no second copy."""
        for write, position in self._writes.items():
            if node is write.args[1]:
                value = visitor.values[self._inputs[position]]
                return dataclasses.replace(value, traced=None) if isinstance(value, TensorValue) else None
        if not makes_view(node.target):
            return None
        source = node.args[0]
        if not isinstance(source, torch.fx.Node) or (base := self._as_view_of_input(visitor, source)) is None:
            return None
        values = {other: visitor.values[other] for other in node.all_input_nodes} | {source: base}
        view = visitor.evaluate(visitor.site_of(node, values), node.meta.get("val"))
        fakes = visitor.builder.propagator.fakes
        if isinstance(view, TensorValue) and isinstance(base, TensorValue) and fakes.owns(base.fake):
            # A copy would have the input's old elements.
            return view if storage_id(view.fake) == storage_id(base.fake) else None
        return view
