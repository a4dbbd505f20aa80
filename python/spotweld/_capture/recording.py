"""Runs the user's function once on traced values, and puts the Python state back as it was."""

import dataclasses
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch

from spotweld._base import locations
from spotweld._base.errors import CaptureError
from spotweld._calling import binding, containers, trees
from spotweld._calling.routes import Access
from spotweld._calling.trees import Kind, Tree
from spotweld._capture.dynamic_shapes import DynamicShapes, Hints, by_name
from spotweld._capture.refusals import check_generators, check_storable, refusal_for
from spotweld._capture.state.changes import Change, forget_patches, holds_traced, undo
from spotweld._capture.state.execution import Execution
from spotweld._capture.state.modes import Modes
from spotweld._capture.state.optimizers import Settings, refuse_new_settings
from spotweld._capture.state.places import Place
from spotweld._capture.state.search import State
from spotweld._capture.symbolic_arguments import SizedInputs
from spotweld._capture.updates import Update, Watch
from spotweld._torch.api.dtensors import is_local_view
from spotweld._torch.api.frames import function_modes, without_torch_function
from spotweld._torch.api.functional_graph import FunctionalGraph
from spotweld._torch.api.tensors import is_wrapped
from spotweld._torch.patches.plain_numbers import PLAIN_TYPES
from spotweld._torch.patches.shapes import unrecorded
from spotweld._torch.tracing.assumptions import Assumptions, graphs_so_far
from spotweld._torch.tracing.python_values import NeedsData, PythonValues
from spotweld._torch.tracing.tracer import Input, Tracer, is_traced


@dataclasses.dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    signature: inspect.Signature
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    shapes: DynamicShapes
    is_example: bool = True  # It is the one given to `capture`, and no later call that needs a trace of its own.
    hints: Hints | None = None
    bakes_floats: bool = False  # Whether float arguments are constants from the first attempt on.
    reads_constants: bool = False  # Whether Python gets the values of tensors that follow from constants.


class ChangesConstant(Exception):
    """Python has used the value of a tensor that the function changes."""


def _has_bits_of(seen: torch.Tensor, tensor: torch.Tensor) -> bool:
    if (tensor.dtype, tensor.shape, tensor.device) != (seen.dtype, seen.shape, seen.device):
        return False
    return torch.equal(*(x.reshape(-1, 1).contiguous().flatten().view(torch.uint8) for x in (seen, tensor.detach())))


class Recording:
    """The graph takes the leaves of the arguments and `settings`, then `lifted`; it gives those of the result and
    `stored`."""

    graph: FunctionalGraph
    result: Tree
    update: Update | None
    lifted: list[Place]
    stored: list[tuple[Place, Tree]]
    state: State
    stored_tensors: list[str]
    effects: list[Change]  # The other stores, if they leave something else than they found.
    needs_strides: set[int]  # The arguments that would mean something else with other strides.
    steps: bool  # Whether an optimiser's settings are inputs.
    needs_data = False  # Whether the trace failed for want of a tensor's value.
    differentiable: list[int]  # The outputs that need a gradient in eager.

    def __init__(self, call: Call, bakes_floats: bool) -> None:
        self._call = call
        self.bakes_floats = bakes_floats
        self._roots: list[tuple[str, Any]] = [("", call.function), *(("a mode", x) for x in function_modes())]
        self.modes = Modes()
        self.pinned: list[Any] = []  # The objects that the program returns or stores as they are.
        self.leaves: list[Any] = []
        arguments = binding.bind(call.signature, call.args, call.kwargs)
        named = by_name(call.signature, arguments)
        self._marked = (name in call.shapes.marks for name, _ in named)
        self.parameters = [
            self._describe_parameter(parameter, value)
            for parameter, value in zip(call.signature.parameters.values(), arguments, strict=True)
        ]
        trees_by_name = [*zip(self.parameters, binding.names_of(call.signature), strict=True)]
        self.names = [name for tree, own in trees_by_name for name, _ in tree.leaves(own)]
        # Each argument is passed as the user did, because decorators may look at that.
        self.keywords = {*call.kwargs} | {
            name for name, tree in zip(call.signature.parameters, self.parameters, strict=True) if any(tree.leaves(""))
        }
        self._tracer = Tracer(locations.current_stack, call.reads_constants)
        self._arrays = {name for tree, own in trees_by_name for name in tree.arrays(own)}
        self.values = PythonValues(self._tracer, takes_arrays=bool(self._arrays))
        self.settings = Settings(None if bakes_floats else self.values, len(self.leaves))
        self.sizes = SizedInputs(call.shapes, dict(named), self._tracer, call.is_example, call.hints)
        self.assumptions = Assumptions(self._tracer, self.values, Recording.trace.__code__)
        self.gradients: list[Place] = []  # Of the arguments that need one.

    def trace(self) -> "Recording":
        try:
            with self.sizes.tracing():
                self.graph = self._tracer.trace(self._run)
        except Exception as error:
            if (refusal := refusal_for(error)) is None:
                raise
            self.needs_data = isinstance(error, NeedsData)
            raise CaptureError(refusal) from None
        forget_patches(self.state)
        if torch.is_inference_mode_enabled in self._execution.settings and torch.is_inference_mode_enabled():
            raise CaptureError("the function asks whether inference mode is on, and it is off in a trace; use no_grad")
        self.modes.add(self._execution.settings)
        self.sizes.finish(self.graph.module, self.values.numbers.conditions)
        tensors = iter(self.leaves)
        self.parameters = [tree.map_leaves(lambda x: self._guard_leaf(x, next(tensors))) for tree in self.parameters]
        return self

    def conditions_so_far(self) -> list[Any] | None:
        """After `trace` has raised: wherever these hold, the function takes the same path to the same exception.

        None if a shortcut may have caused it.
        """
        if self._tracer.shape_env.has_misled:
            return None
        from_python = [x for x in self.values.numbers.conditions if x not in self.assumptions.in_messages]
        return self.sizes.assumed(graphs_so_far(self._tracer), from_python)

    def _guard_leaf(self, tree: Tree, leaf: Any) -> Tree:
        return self.tensor_tree(leaf) if tree.kind is Kind.TENSOR else tree

    def tensor_tree(self, tensor: torch.Tensor) -> Tree:
        """The guards on a tensor, beyond its dtype and layout."""
        probes: list[tuple[Callable[[Any], object], object]] = [(torch.Tensor.is_neg, tensor.is_neg())]
        probes += [(torch.Tensor.is_conj, tensor.is_conj())] * tensor.is_complex()
        if self.modes.grad or self.values.uses_gradients or self.values.reads_requires_grad:
            probes.append((operator.attrgetter("requires_grad"), tensor.requires_grad))
            probes += [(operator.attrgetter("is_leaf"), tensor.is_leaf)] * tensor.requires_grad
        if (seen := self.constants_read.get(id(tensor))) is not None:
            probes.append((functools.partial(_has_bits_of, seen), True))
        return Tree(Kind.TENSOR, (type(tensor), torch.Tensor, torch.nn.Parameter), probes=tuple(probes))

    @property
    def constants_read(self) -> dict[int, torch.Tensor]:
        """Copies of the state's tensors whose values Python has used, by their ids."""
        return {} if self._tracer.known is None else self._tracer.known.read

    def has_only_looked_at(self, tensor: torch.Tensor) -> bool:
        """Whether it may have read the shape or the dtype of a tensor that is no input."""
        is_seen = id(tensor) in self.values.seen or self.state.follows_all_code
        return is_seen and id(tensor) not in self._tracer.lifted and not torch.nn.parameter.is_lazy(tensor)

    def _describe_parameter(self, parameter: Parameter, value: Any) -> Tree:
        def leaf(item: Any) -> Tree:
            if next(self._marked) and type(item) is int:
                self.leaves.append(item)
                return Tree(Kind.NUMBER, (int,))
            if isinstance(item, torch.Tensor):
                if is_wrapped(item):
                    raise CaptureError(f"argument {parameter.name!r} is a {type(item).__name__}; pass a plain tensor")
                if is_local_view(item):
                    raise CaptureError(f"argument {parameter.name!r} is a DTensor that needs a gradient; detach it")
                self.leaves.append(item)
                return Tree(Kind.TENSOR)
            if type(item) is float and math.isfinite(item) and not self.bakes_floats:
                self.leaves.append(item)
                return Tree(Kind.NUMBER, (float,))
            if hasattr(type(item), "__array_interface__") and type(item).__hash__ is None:
                raise CaptureError(f"argument {parameter.name!r} holds a kind of NumPy array that no tensor matches")
            self._roots.append((parameter.name, item))
            return trees.constant(item)

        tree = containers.describe(value, leaf, is_argument=True)
        return dataclasses.replace(tree, ordered=False) if parameter.kind is Parameter.VAR_KEYWORD else tree

    def _add_argument(self, position: int, leaf: Any) -> Input:
        if isinstance(leaf, float):
            return self.values.add_float(leaf, position)
        with unrecorded():
            sized = self.sizes.traced(position, self.names[position], leaf)
        input = self._tracer.add_input(self._tracer.fake_of(leaf) if sized is None else sized)
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
            input.traced.requires_grad_()
            if leaf.is_leaf:
                owner = Place(leaf, access=Access.INPUT, key=position, root_name=self.names[position])
                self.gradients.append(owner.child(Access.ATTRIBUTE, "grad", leaf.grad))
                input.traced.grad = None if leaf.grad is None else self._tracer.lift(leaf.grad)
        return input

    def _invoke(self, values: Sequence[Any], describe: Callable[[Any], Tree]) -> list[Change]:
        """Returns what the function has changed, which is undone."""
        args, kwargs = binding.unbind(self._call.signature, values, len(self._call.args), self.keywords)
        with without_torch_function():
            self.state = State(self._roots, self.settings.substitute)
        has_symbols = not all(isinstance(leaf, torch.Tensor) for leaf in self.leaves) or bool(self._call.shapes.marks)
        self._execution = Execution(self.state, self.values.numbers, has_symbols, self.values.repeats.forget)
        try:
            with self.values.watching(), self._execution.following():
                result = self._call.function(*args, **kwargs)
            self.result = describe(result)
        finally:
            with without_torch_function():
                changes = self.modes.undo() + undo(self.state, self._execution)
                self.settings.restore()
        return changes

    def _run(self) -> tuple[list[Input], list[Any]]:
        inputs = [self._add_argument(position, leaf) for position, leaf in enumerate(self.leaves)]
        traced = [input.traced for input in inputs]
        nest = trees.sequence(tuple, self.parameters).map_leaves(lambda leaf: Tree(leaf.kind))
        values = nest.build(traced)
        outputs: list[Any] = []
        watch = Watch(nest.children, values)

        def describe(value: Any) -> Tree:
            return containers.describe(value, lambda item: self._describe_result(item, outputs))

        def describe_result(result: Any) -> Tree:
            self.update = watch.update(result)
            return describe(result)

        changes = self._invoke(values, describe_result)
        for name, input in zip(self.names, inputs, strict=True):
            if name in self._arrays and input.is_written:  # A call may have to pass a copy.
                raise CaptureError(f"the function writes to the NumPy array {name!r}; copy it first, or pass a tensor")
        refuse_new_settings(changes)
        check_generators(changes, self._tracer, self.state)
        changes += self._gradients_of_arguments(traced)
        self.stored_tensors, self.effects = [], []
        for change in changes:
            if isinstance(change.place.value, torch.Tensor) or holds_traced(self.state, change.new):
                check_storable(change)
                self.stored_tensors.append(change.place.name)
            elif containers.describe(change.place.value, trees.constant).flatten(change.new) is None:
                self.effects.append(change)
        self.stored = [(place, self._constant(new) if self._is_known(new) else describe(new)) for place, new in changes]
        self._check_constants(changes)
        self.steps = any(input.node.users for input in self.settings.inputs) or (
            max(self.values.floats_assumed(), default=-1) >= len(inputs)
        )
        inputs += self.settings.inputs * self.steps
        self.values.copies.note_use([traced, [x.input.traced for x in self._tracer.lifted.values()], outputs])
        self.needs_strides = self.values.layouts.arguments(traced, outputs)
        self.differentiable = [k for k, output in enumerate(outputs) if getattr(output, "requires_grad", False)]
        return inputs + self._place_lifted(), outputs

    def _check_constants(self, changes: Sequence[Change]) -> None:
        """One that each call changes would take a trace for each call."""
        replaced = {id(change.place.value) for change in changes}
        for key in self.constants_read:
            if key in replaced or self._tracer.lifted[key].input.is_written:
                raise ChangesConstant

    def _place_lifted(self) -> list[Input]:
        gradients = {id(place.value): place for place in self.gradients}
        lifted = []
        for k, x in enumerate(self._tracer.lifted.values()):
            if id(x.real) not in gradients or self.values.uses_gradients or x.input.node.users:
                place = gradients.get(id(x.real)) or self.state.place_of(x.real)
                lifted.append((place or Place.root(x.real, f"tensor{k}", sys.maxsize), x.input))
        lifted.sort(key=lambda pair: pair[0].order)
        self.lifted = [place for place, _ in lifted]
        return [input for _, input in lifted]

    def _is_known(self, value: Any) -> bool:
        return id(value) in self.state.snapshots and not isinstance(value, torch.Tensor)

    def _constant(self, value: Any) -> Tree:
        self.pinned.append(value)
        return trees.constant(value)

    def _traced(self, tensor: torch.Tensor) -> Any:
        return tensor if is_traced(tensor) else self._tracer.lift(tensor)

    def _describe_result(self, item: Any, outputs: list[Any]) -> Tree | None:
        if isinstance(item, torch.Tensor):
            outputs.append(self._traced(item))
            return Tree(Kind.TENSOR)
        for symbolic, plain in PLAIN_TYPES.items():
            if issubclass(type(item), symbolic):
                outputs.append(symbolic(item.node))
                return Tree(Kind.NUMBER, (plain,))
        if not holds_traced(self.state, item):
            return self._constant(item)
        if type(item).__new__ is not object.__new__ or not hasattr(item, "__dict__"):  # type: ignore[comparison-overlap]
            raise CaptureError(
                f"the result holds tensors in a {type(item).__name__}, which Spotweld cannot build again; "
                "return a tuple, a dict or a dataclass, or register the class with PyTorch's pytree"
            )
        return None

    def _gradients_of_arguments(self, traced: Sequence[Any]) -> Iterator[Change]:
        for place in self.gradients:
            assert place.parent is not None
            new = traced[place.parent.key].grad
            if new is not (None if place.value is None else self._tracer.lift(place.value)):
                yield Change(place, new)
        for name, leaf, stand_in in zip(self.names, self.leaves, traced, strict=True):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None and stand_in.grad is not None:
                raise CaptureError(f"the backward pass would go on through argument {name!r}; detach it")
