"""Checks at run time that `reshape` or `contiguous` copies in eager too, where data decides that and a write shows it.

`x[:, :k.item()].contiguous()` is traced as a copy, but is a view of `x` if `k` takes whole rows. No guard can tell
before the call. So once either tensor is written and the other is then used, the program asserts that eager would copy.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from spotweld._base.nests import leaves
from spotweld._torch.api.symints import example
from spotweld._torch.api.tensors import storage_id
from spotweld._torch.patches.copies import write_counts
from spotweld._torch.patches.gaps import memory_order

_RESHAPES = ("reshape", "reshape_as", "flatten")
_MAY_COPY = (*_RESHAPES, "contiguous", "ravel")
_READ_NO_ELEMENTS = ("__get__", "__len__", "dim", "getattr", "numel", "size", "sym_size", "sym_size.int")
_MESSAGE = (
    "at these sizes, which come from data, {} gives a view in eager, but it was compiled as a copy, and one of the two "
    "tensors is written before the other is used. Write clone() for a copy, or write to the slice itself for a view."
)


def _name(function: Any) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", "")


def _has_size_from_data(value: object) -> bool:
    return isinstance(value, torch.Tensor) and None in map(example, value.shape)


def _any(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, conditions, False)


def _all(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, conditions, True)


def _contiguous_copies(source: torch.Tensor, order: torch.memory_format) -> Any:
    dims = memory_order(source.dim(), order)
    sizes, strides = ([x[dim] for dim in dims] for x in (source.shape, source.stride()))
    return _any((sizes[k] != 1) & (strides[k] != math.prod(sizes[k + 1 :])) for k in range(len(sizes)))


def _reshape_copies(source: torch.Tensor, shape: Sequence[Any]) -> Any:
    """It does if a gap between two dimensions, with only sizes of 1 between them, lies inside a new dimension."""
    sizes, strides = source.shape, source.stride()
    return _any(
        _all(size == 1 for size in sizes[outer + 1 : inner])
        & _all((sizes[outer] != 1, sizes[inner] != 1, strides[outer] != sizes[inner] * strides[inner]))
        & _all(math.prod(sizes[inner:]) != math.prod(shape[k:]) for k in range(1, len(shape)))
        for outer, inner in itertools.combinations(range(source.dim()), 2)
    )


class _Copy(NamedTuple):
    name: str
    order: torch.memory_format
    tensors: tuple[FunctionalTensor, FunctionalTensor]  # The source and the result.
    writes: list[int]

    def is_told_from_view(self, used: set[int | None]) -> bool:
        pairs = zip(write_counts(self.tensors), self.writes, reversed(self.tensors), strict=True)
        return any(now != before and storage_id(other) in used for now, before, other in pairs)

    def assert_copied(self) -> None:
        source, result = self.tensors
        is_reshape = self.name in _RESHAPES
        copies = _reshape_copies(source, result.shape) if is_reshape else _contiguous_copies(source, self.order)
        # As a tensor, since PyTorch would put its own message on an assertion about sizes.
        holds = torch.scalar_tensor(copies | (source.numel() == 0), dtype=torch.bool, device=source.device)
        torch._assert_async(holds, _MESSAGE.format(self.name))


class UncertainCopies:
    """Of one trace."""

    def __init__(self) -> None:
        self._copies: list[_Copy] = []

    def note_use(self, operands: Any, function: Any = "") -> None:
        """Before the call. When the trace ends, its inputs and results are used too."""
        if self._copies and _name(function) not in _READ_NO_ELEMENTS:
            used = {storage_id(x) for x in leaves(operands)}
            for position in reversed(range(len(self._copies))):
                if self._copies[position].is_told_from_view(used):
                    self._copies.pop(position).assert_copied()

    def note_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        source = args[0] if args else kwargs.get("input")
        if type(source) is not FunctionalTensor or (name := _name(function)) not in _MAY_COPY:
            return
        if None in map(example, (*source.shape, *source.stride())) and storage_id(source) != storage_id(result):
            order = kwargs.get("memory_format", torch.contiguous_format)
            self._copies.append(_Copy(name, order, (source, result), write_counts((source, result))))


def _reads_size(node: torch.fx.Node) -> bool:
    """Dynamo may know the example's `item`, but AOTAutograd never does."""
    value = node.meta.get("example_value")
    return _has_size_from_data(value) or (node.target == "item" and isinstance(value, torch.SymInt))


def _add_notes(graph: torch.fx.Graph, calls: Sequence[torch.fx.Node]) -> Iterator[torch.fx.Node]:
    with graph.inserting_before(calls[0]):
        yield (copies := graph.call_function(UncertainCopies))
    for node in calls:
        used = [*node.all_input_nodes, *(graph.find_nodes(op="placeholder") if node.op == "output" else ())]
        with graph.inserting_before(node):
            yield graph.call_method("note_use", (copies, used, _name(node.target)))
        if _name(node.target) in _MAY_COPY:
            with graph.inserting_after(node):
                yield graph.call_method("note_call", (copies, _name(node.target), node.args, node.kwargs, node))


@contextlib.contextmanager
def checking_copies(module: torch.fx.GraphModule) -> Iterator[None]:
    """Meanwhile Dynamo's graph tells an `UncertainCopies` of its calls. A copy of it would lack Dynamo's sources."""
    later = itertools.dropwhile(lambda node: not _reads_size(node), module.graph.nodes)
    calls = [node for node in later if node.op != "placeholder"]
    if not any(_name(node.target) in _MAY_COPY for node in calls):
        yield
        return
    notes = [*_add_notes(module.graph, calls)]
    module.recompile()
    try:
        yield
    finally:
        for note in reversed(notes):
            module.graph.erase_node(note)
        module.recompile()
