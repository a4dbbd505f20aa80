"""The symbolic arguments of one trace of a captured function, and the sizes for which that trace holds."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from spotweld._capture.dynamic_shapes import Dimension, DynamicShapes, Hints, size_of, where
from spotweld._importer.sizes.symbols import holds, in_words, solve
from spotweld._torch.api import symints
from spotweld._torch.api.fakes import make_fake
from spotweld._torch.patches.copies import conditions_for_layouts
from spotweld._torch.patches.shapes import Symbols, expression, keeping_sizes_symbolic, new_size
from spotweld._torch.tracing.tracer import Tracer


def _strides_like(example: torch.Tensor, shape: Sequence[Any]) -> list[Any]:
    """A dimension that follows on from the next inner one goes on doing so. Any other keeps its stride."""
    dense = example.is_contiguous()
    order = sorted(range(example.dim()), key=lambda dim: (0 if dense else example.stride(dim), -dim))
    if example.dim() == 4 and not dense and example.is_contiguous(memory_format=torch.channels_last):
        dense, order = True, [1, 3, 2, 0]
    strides: list[Any] = list(example.stride())
    next_example, following = 1, 1
    steps: dict[int, Any] = {1: 1}  # What strides of the example stand for.
    for dim in order:
        if dense or example.stride(dim) == next_example:
            strides[dim] = following
        if dense or example.stride(dim):
            next_example = example.stride(dim) * example.shape[dim]
            following = strides[dim] * (1 if expression(shape[dim]) == 0 else shape[dim])
        if example.shape[dim] > 1:
            steps[example.stride(dim) * example.shape[dim]] = strides[dim] * shape[dim]
    # The stride of a size of 1 moves to no element, but eager takes it for a hint of the memory format.
    for dim, size in enumerate(shape) if [*map(symints.example, shape)] == [*example.shape] else ():
        if type(size) is int and size == 1 and symints.example(strides[dim]) != example.stride(dim):
            strides[dim] = steps.get(example.stride(dim), strides[dim])
    return strides


class Pinned(NamedTuple):
    place: str
    mark: Dimension
    size: int


class SizedInputs:
    def __init__(
        self, shapes: DynamicShapes, arguments: Mapping[str, Any], tracer: Tracer, first: bool, hints: Hints | None
    ) -> None:
        """The `first` trace is the general one. A later one may be there for a size of 0 or 1, and fixes those."""
        self._marks = shapes.marks
        self._mode = tracer.fake_mode  # Not the tracer, which holds the model's tensors.
        self._first = first
        self._hints = hints
        self._examples = shapes.solve(arguments) if hints is None else hints.values
        self.roots: dict[object, int | torch.SymInt] = {}
        self.constants: dict[Any, Any] = {}  # The value of each symbol that stands for an int which is fixed.
        self._traced: dict[int, Any] = {}  # By the position among the inputs.
        self._sizes: list[tuple[str, int | None, Dimension, Any]] = []
        self.pinned: dict[object, Pinned] = {}  # The roots that should vary, but have one value in this trace.
        self.conditions: list[Any] = []
        self.conditions_for_values: list[Any] = []  # Without those that only results' layouts depend on.

    def _root(self, mark: Dimension) -> Any:
        example = self._examples[mark.root]
        if self._hints is not None and mark.lowest != mark.highest and mark.root not in self._hints.fixed:
            return new_size(self._mode.shape_env, example, mark.lowest, mark.highest)
        if (
            self._hints is not None
            or mark.lowest == mark.highest
            or (example < 2 and not (self._first and mark.must_vary))
        ):
            return example
        # Tracing follows the example wherever the function asks, and 0 and 1 are the answers that hold least often.
        typical = max(example, 2 if mark.highest is None else min(2, mark.highest))
        return new_size(self._mode.shape_env, typical, mark.lowest, mark.highest)

    def traced(self, position: int, name: str, example: Any) -> Any:
        """A fake tensor or a symbolic number, or None if the argument has no mark."""
        if name not in self._marks:
            return None
        sizes = {}
        for dim, mark in self._marks[name].items():
            if mark.root not in self.roots:
                self.roots[mark.root] = self._root(mark)
            sizes[dim] = self.roots[mark.root] * mark.scale + mark.offset
            self._sizes.append((name, dim, mark, sizes[dim]))
        if None in sizes:
            self._traced[position] = size = sizes[None]
            if type(size) is int:  # It is an input of the graph all the same.
                self._traced[position] = symbol = new_size(self._mode.shape_env, size, size, size)
                self.conditions.append(sympy.Eq(expression(symbol, original=True), size))
                self.constants[expression(symbol, original=True)] = sympy.Integer(size)
        else:
            shape = [sizes.get(dim, size) for dim, size in enumerate(example.shape)]
            self._traced[position] = make_fake(
                self._mode,
                example.device,
                example.dtype,
                shape,
                _strides_like(example, shape),
                example.storage_offset(),
            )
        return self._traced[position]

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        marks = [mark for own in self._marks.values() for mark in own.values()]
        small = any(mark.lowest * mark.scale + mark.offset < 2 for mark in marks)
        if self._hints is not None and not self._hints.takes_shortcuts:
            return keeping_sizes_symbolic(False)
        return keeping_sizes_symbolic(small) if marks else contextlib.nullcontext()

    def assumed(self, graphs: Sequence[torch.fx.Graph], from_python: Sequence[Any]) -> list[Any]:
        """What the path through the function depends on. PyTorch does not know of the conditions `from_python`."""
        conditions = [*self.conditions, *Symbols(self._mode).assumptions(), *from_python]
        for node in (node for graph in graphs for node in graph.nodes):
            if "squeeze" in str(node.target) and "unsqueeze" not in str(node.target) and node.op == "call_function":
                conditions += _kept_by_squeeze(node)
        return conditions

    def finish(self, module: torch.fx.GraphModule, from_python: Sequence[Any]) -> None:
        """Gathers the conditions, once the function has run."""
        if not self._marks:
            return
        symbols = Symbols(self._mode)
        graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
        self.conditions_for_values = self.assumed(graphs, from_python)
        self.conditions = [*self.conditions_for_values, *conditions_for_layouts(module.graph)]
        for name, dim, mark, size in self._sizes:
            if not isinstance(size, torch.SymInt) or not mark.must_vary:
                continue
            lowest, highest = symbols.bounds(sympy.sympify(expression(size)))
            if lowest is not None and lowest == highest:
                self.pinned.setdefault(mark.root, Pinned(where(name, dim), mark, lowest))

    def broken(self, arguments: Mapping[str, Any]) -> str | None:
        """A condition that the arguments do not meet, in words."""
        marked = [(name, dim, size) for name, dim, _, size in self._sizes if isinstance(size, torch.SymInt)]
        values = solve([x for _, _, x in marked], [size_of(arguments[name], dim) for name, dim, _ in marked], True)
        names = {
            str(expression(size, original=True)): name if dim is None else f"{name}.shape[{dim}]"
            for name, dim, size in reversed(marked)
        }
        known = (x for x in self.conditions_for_values if values is not None and x.free_symbols <= values.keys())
        failed = (x for x in known if not holds(x, values or {}))
        return next((in_words(condition, names) for condition in failed), None)

    def fit(self, inputs: Sequence[Any]) -> bool:
        """Whether the trace holds for the marked ones among its inputs."""
        values = solve(list(self._traced.values()), [inputs[k] for k in self._traced], original=True)
        return values is not None and all(holds(condition, values) for condition in self.conditions)


def _kept_by_squeeze(node: torch.fx.Node) -> list[Any]:
    """PyTorch takes a size that may be 1 for a larger one, without saying so."""
    source = node.all_input_nodes[0].meta["val"]
    named: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(source.dim()))
    sizes = [source.shape[dim] for dim in ([named] if isinstance(named, int) else named) if source.dim()]
    formulas = [(expression(size), symints.example(size) == 1) for size in sizes if symints.has_example(size)]
    removed = source.dim() - node.meta["val"].dim()
    all_went = removed == sum(symints.example(size) == 1 for size in sizes)
    return [(sympy.Eq if is_one and all_went else sympy.Ne)(formula, 1) for formula, is_one in formulas]
