"""One trace of a captured function, compiled, with the guards under which it holds."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from spotweld import _core
from spotweld._base import devices
from spotweld._base.errors import GuardError
from spotweld._base.layouts import extent
from spotweld._base.options import Options
from spotweld._calling import binding
from spotweld._calling.routes import Route
from spotweld._calling.trees import Tree, sequence
from spotweld._capture.guards import Guards
from spotweld._capture.recording import Call, Recording
from spotweld._capture.state.optimizers import is_optimizer_state
from spotweld._capture.state.places import Path, Place, store
from spotweld._capture.state.search import State
from spotweld._compile.calibration import Calibration
from spotweld._compile.fallback import Reporter
from spotweld._compile.quantizing import check_exemptions
from spotweld._compile.specializer import Specializer, find_writes
from spotweld._torch.api.tensors import is_wrapped
from spotweld._torch.tracing.assumptions import float_conditions

_AGAIN = "\nCapture it again."


class _Geometry(NamedTuple):
    """What a trace assumes of a tensor."""

    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    shape: list[int]
    strides: tuple[int, ...]
    offset: int
    requires_grad: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Geometry":
        strided = tensor.layout == torch.strided
        memory = (tensor.stride(), int(tensor.storage_offset())) if strided else ((), 0)
        return _Geometry(tensor.dtype, tensor.device, tensor.layout, list(tensor.shape), *memory, tensor.requires_grad)

    def example(self) -> torch.Tensor:
        """Its memory is never touched."""
        memory = torch.empty(self.offset + extent(self.shape, self.strides), dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides, self.offset).detach().requires_grad_(self.requires_grad)

    def check(self, value: object, what: str, dynamic: Container[int | None] = ()) -> None:
        """For all that no other trace would mend, but the sizes of the `dynamic` dimensions."""
        if not isinstance(value, torch.Tensor) or value.is_nested or is_wrapped(value):
            kind = "no plain tensor" if isinstance(value, torch.Tensor) else f"of type {type(value).__name__}"
            raise GuardError(f"{what} is {kind}, but the program was captured for a tensor.{_AGAIN}")
        given = _Geometry.of(value)
        for field in ("dtype", "device", "layout", "shape"):
            own, other = getattr(self, field), getattr(given, field)
            if field == "shape" and len(own) == len(other):
                own = [other[dim] if dim in dynamic else size for dim, size in enumerate(own)]
            if own != other:
                remedy = _AGAIN
                if field == "shape" and len(own) == len(other) and what.startswith("argument"):
                    dim = next(k for k in range(len(own)) if own[k] != other[k])
                    remedy = f"\nCapture it again, or mark dimension {dim} in dynamic_shapes."
                raise GuardError(f"{what} has {field} {other}, but the program was captured for {own}.{remedy}")


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: list[torch.Tensor], anchor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "a captured program has no backward pass of its own. "
            "Call backward inside the captured function, or use torch.compile."
        )


@dataclasses.dataclass(frozen=True)
class _Runner:
    """Runs a graph that stores values in Python state, or that meets autograd."""

    dispatcher: _core.Dispatcher
    paths: list[Path]
    stored: _core.Tree  # A list with an item for each path. Its leaves are the outputs from `first_stored` on.
    first_stored: int
    differentiable: list[int]
    # They are dropped first, as `zero_grad` does, so that the new ones reuse their memory.
    unread_gradients: list[Path]

    def __call__(self, *inputs: Any) -> list[Any]:
        for path in self.unread_gradients:
            path.owner(inputs).grad = None
        with torch.no_grad():
            outputs = self.dispatcher(*inputs)
        if self.differentiable:
            given = set(map(id, inputs))
            made = {id(outputs[k]): outputs[k] for k in self.differentiable if id(outputs[k]) not in given}
            marked = _WithoutBackward.apply(list(made.values()), torch.empty(0, requires_grad=True))
            replacements = dict(zip(made, marked, strict=True))
            outputs = [replacements.get(id(output), output) for output in outputs]
        owners = [path.owner(inputs) for path in self.paths]  # Before any store, which may cut another's path.
        for path, owner, value in zip(self.paths, owners, self.stored.build(outputs[self.first_stored :]), strict=True):
            store(owner, *path.steps[-1], value)
        return outputs


class Store(NamedTuple):
    """A change that a call makes to the Python state."""

    name: str
    path: Path
    tree: Tree  # Of the new value. Its leaves are outputs of the graph.
    is_training: bool  # Whether it is a parameter's gradient, or an optimiser's state.

    @staticmethod
    def of(place: Place, tree: Tree) -> "Store":
        path = Path.to(place)
        return Store(place.name, path, tree, (place.is_gradient and not path.from_input) or is_optimizer_state(place))


def _outermost_modules(state: State) -> list[tuple[str, Path]]:
    def is_module(place: Place) -> bool:
        return issubclass(type(place.value), torch.nn.Module)

    places = (snapshot.place for snapshot in state.snapshots.values() if is_module(snapshot.place))
    return [(place.name, Path.to(place)) for place in places if not any(map(is_module, place.way()[:-1]))]


def bake(trees: Sequence[Tree], numbers: Mapping[int, float], positions: set[int]) -> list[Tree]:
    """The floats at `positions` stay inputs, but must keep their values."""
    counter = itertools.count()

    def guard(tree: Tree) -> Tree:
        position = next(counter)
        return dataclasses.replace(tree, value=numbers[position]) if position in positions else tree

    return [tree.map_leaves(guard) for tree in trees]


class Trace:
    """It keeps no argument and no weight alive, except one that is reached by no attribute or variable."""

    def __init__(self, call: Call, recording: Recording, options: Options, reporter: Reporter, lock: Any) -> None:
        """A call that changes the state holds the `lock`."""
        self.is_general = call.is_example
        self.sequel: Trace | None = None  # For the Python state that this one leaves, if that is another.
        self._form = len(call.args), recording.keywords
        self._plain_leaves = [None if isinstance(x, torch.Tensor) else x for x in recording.leaves]
        self.signature = call.signature
        self.numbers = {k: x for k, x in enumerate(recording.leaves) if isinstance(x, float)}
        self.bakes_floats = recording.bakes_floats
        self.float_conditions = float_conditions(recording.values)
        self.parameters = bake(recording.parameters, self.numbers, recording.values.floats_used_by_python())
        self.result = recording.result
        self.update = recording.update
        self.module = recording.graph.module
        self.input_views = recording.graph.input_views
        self.argument_names = recording.names
        self.needs_strides = recording.needs_strides
        self.shapes = call.shapes
        self.sizes = recording.sizes
        self.assumptions = recording.assumptions
        self.modules = _outermost_modules(recording.state)
        self.changes = [Store.of(place, tree) for place, tree in recording.stored]
        self.lifted = [(place.name, Path.to(place)) for place in recording.lifted]
        self.constants_read = [place.name for place in recording.lifted if id(place.value) in recording.constants_read]
        self.effects = [place.name for place, _ in recording.effects]
        self.stored = recording.stored_tensors
        self.settings = recording.settings.names * recording.steps
        self.setting_trees = [(place.key, tree) for place, tree in recording.settings.entries] * recording.steps
        self._names = self.argument_names + self.settings + [name for name, _ in self.lifted]
        floats = recording.settings.floats * recording.steps
        inputs = recording.leaves + floats + [place.value for place in recording.lifted]
        self._geometries = [_Geometry.of(x) if isinstance(x, torch.Tensor) else None for x in inputs]
        self.modes = recording.modes

        weights = [len(inputs) - len(self.lifted) + k for k, place in enumerate(recording.lifted) if place.is_weight]
        graph = dataclasses.replace(
            recording.graph, weights=frozenset(weights), is_whole=True, names=tuple(self._names)
        )
        self.weight_names = [self._names[k] for k in weights]
        check_exemptions(self.weight_names, options)
        self.specializer = Specializer(graph, options, reporter, conditions=self.sizes.conditions)
        if self.specializer.device != devices.CPU:  # It decides which kernels there are.
            self.modes.add([torch.are_deterministic_algorithms_enabled])
        self._dispatcher = self.specializer.dispatcher()
        read = {id(place.value) for place in recording.lifted}
        runner = _Runner(
            self._dispatcher,
            [change.path for change in self.changes],
            _core.Tree(sequence(list, [tree for _, tree in recording.stored])),
            len(list(self.result.leaves(""))),
            recording.differentiable,
            [Path.to(place) for place, _ in recording.stored if place.is_gradient and id(place.value) not in read],
        )
        meets_autograd = self.modes.grad and any(getattr(x, "requires_grad", False) for x in inputs)
        writes_state = max(find_writes(graph.module).values(), default=-1) >= len(recording.leaves)
        self.lock = lock if writes_state or recording.stored else None
        self._guards = Guards(recording)
        self.route = _core.Route(
            Route(
                self.parameters,
                self.result,
                self._dispatcher,
                runner if recording.stored or meets_autograd else None,
                self._guards.nodes,
                self._guards.leaves,
                self._guards.names,
                self.modes.probes,
                recording.values.float_guard(),
                self.lock,
            )
        )

    def example(self) -> tuple[list[Any], dict[str, Any]]:
        """Arguments like those that it was traced with."""
        pairs = zip(self._plain_leaves, self._geometries, strict=False)
        leaves = [plain if geometry is None else geometry.example() for plain, geometry in pairs]
        return binding.unbind(self.signature, sequence(list, self.parameters).build(leaves), *self._form)

    def changed_state(self, arguments: Sequence[Any]) -> str | None:
        """The name of something in the Python state that is no longer as it was."""
        difference = self.route.difference(arguments)
        return difference and self._guards.name(*difference)

    def fingerprint(self) -> int:
        """Equal for two traces of the same call in the same state, and seldom otherwise."""
        return hash((self.module.code, repr(self._geometries)))

    def computes_like(self, other: "Trace") -> bool:
        """False may be mistaken, and True is not."""

        def summary(trace: Trace) -> Any:
            graphs = [part for part in trace.module.modules() if isinstance(part, torch.fx.GraphModule)]
            named = (
                operator.attrgetter(x.target)(part) for part in graphs for x in part.graph.find_nodes(op="get_attr")
            )
            constants = [x.tolist() for x in named if isinstance(x, torch.Tensor)]
            result = trace.result.build([None] * len(list(trace.result.leaves(""))))
            return [str(part.graph) for part in graphs], trace._names, constants, repr(result)

        return bool(summary(self) == summary(other))

    def check(self, arguments: Sequence[Any]) -> None:
        """Raises GuardError if the call differs from this trace's in a way that calls for no other trace."""
        self.modes.check_autocast()
        if self.update and self.update.has_changed(self.parameters[self.update.parameter], arguments):
            return
        pairs = binding.pair_arguments(self.signature, self.parameters, arguments)
        for pair, geometry in zip(pairs, self._geometries, strict=False):
            if geometry is not None:
                geometry.check(pair.value, f"argument {pair.name!r}", self.shapes.marks.get(pair.name, ()))
        self.shapes.solve({pair.name: pair.value for pair in pairs})
        for (name, path), geometry in zip(
            self.lifted, self._geometries[len(pairs) + len(self.settings) :], strict=True
        ):
            if geometry is not None and isinstance(value := path.get([pair.value for pair in pairs]), torch.Tensor):
                geometry.check(value, f"the tensor {name!r}")

    def inputs_for(self, arguments: Sequence[Any]) -> list[Any] | None:
        """None unless the trace holds for the arguments, and for the Python state as it is now."""
        inputs = self.gather(arguments)
        return inputs if inputs is not None and self.sizes.fit(inputs) else None

    def gather(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Likewise, but for any dynamic sizes."""
        inputs = self.route.gather(arguments) if self.modes.hold() else None
        if inputs is None:
            return None
        fields = ["dtype", "device", "layout", *["offset"] * self.specializer.uses_offsets]
        names = [*self.argument_names, *[None] * (len(self.settings) + len(self.lifted))]
        for value, own, name in zip(reversed(inputs), reversed(self._geometries), reversed(names), strict=False):
            compared = operator.attrgetter(*fields, *(() if name in self.shapes.marks else ("shape", "strides")))
            if own is not None and compared(_Geometry.of(value)) != compared(own):
                return None
        return inputs

    def admit(self, inputs: Sequence[Any]) -> None:
        """Compiles for the inputs, unless that is done."""
        with self._naming_overlaps():
            self._dispatcher.admit(*inputs)

    def run(self, arguments: Sequence[Any], inputs: Sequence[Any]) -> Any:
        result = self.route.run(*inputs)
        return result if self.update is None else self.update.apply(arguments, result)

    def observer(self, calibration: Calibration) -> Callable[[Sequence[Any]], None]:
        """Shows inputs to the calibration. What is compiled for that serves no call."""
        dispatcher = self.specializer.dispatcher()

        def observe(inputs: Sequence[Any]) -> None:
            with self._naming_overlaps():
                calibration.observe(dispatcher, inputs)

        return observe

    @contextlib.contextmanager
    def _naming_overlaps(self) -> Iterator[None]:
        try:
            yield
        except _core.Overlap as overlap:
            written, other = (self._names[position] for position in overlap.args[1:])
            shared = "has elements that share memory" if written == other else f"shares memory with {other!r}"
            raise GuardError(f"the program writes {written!r}, which {shared}.\nPass a clone of it.") from None


def unsteady(trace: Trace, arguments: Sequence[Any]) -> GuardError:
    name = trace.changed_state(arguments) or "the Python state"
    return GuardError(f"{name!r} changes while the function is traced, so no trace holds for it")
