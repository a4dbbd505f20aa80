"""Where sizes of 0 or 1 would give eager other layouts than a trace has, and when the difference shows.

The trace makes a copy where eager might make a view, and takes the example's memory formats.
"""

import dataclasses
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._subclasses.fake_impls import _compute_stride
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._torch.api.symints import example, expression, has_example
from spotweld._torch.api.tensors import suggests_channels_last
from spotweld._torch.patches.gaps import closes_to_contiguous, conditions_for_copy, guard_copy

aten = torch.ops.aten

_MOST_SIZES = 6  # Every subset of a tensor's symbolic sizes is tried.

# Operators beside the pointwise ones whose results are ordered like an operand.
_KEEP_ORDER = re.compile(
    r"^(_to_copy|clone|copy|fill|flip|floor_divide|index|index_fill|index_put|sort|zero)$"
    r"|^(empty|full|ones|zeros)_like$|^(diagonal|select|slice)_scatter$"
)
# Those whose results are channels-last if an operand is, and else contiguous.
_KEEP_FORMAT = re.compile("^cat$|^roll$|batch_norm|convolution|group_norm|pad|pool|shuffle|upsample")


def is_contiguous(shape: Sequence[int], strides: Sequence[int], order: Any = torch.contiguous_format) -> bool:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return torch.empty_strided(shape, strides, device="meta").is_contiguous(memory_format=order)


@dataclasses.dataclass(frozen=True)
class _Request:
    """Of `reshape` if there is a shape, and else of `contiguous`."""

    memory_format: torch.memory_format
    shape: Sequence[Any] | None


def write_counts(tensors: Sequence[Any]) -> list[int]:
    """How often each traced tensor's memory has been written."""
    return [torch._functionalize_mutation_counter(x.elem) for x in tensors]


class Copies:
    def __init__(self) -> None:
        self._made: list[tuple[list[torch.Tensor], list[int], _Request]] = []

    def make(self, source: torch.Tensor, order: torch.memory_format, shape: Sequence[Any] | None = None) -> Any:
        copy = source.clone(memory_format=order)
        if isinstance(source, FunctionalTensor) and source._has_symbolic_sizes_strides:
            request = _Request(order, shape)
            self._made.append(([source, copy], write_counts([source, copy]), request))
            if (mode := get_proxy_mode()) is not None:
                # PyTorch 2.11 may record the copy's sizes after it.
                nodes = reversed(mode.tracer.graph.nodes)
                latest = next((x for x in nodes if isinstance(x.meta.get("val"), torch.Tensor)), None)
                if latest is not None and latest.target is aten.clone.default:
                    latest.meta["request"] = request
        return copy if shape is None else aten._unsafe_view(copy, shape)

    def guard_written(self) -> None:
        """A write to either tensor would give other values."""
        for tensors, writes, request in self._made:
            if write_counts(tensors) != writes:
                for size in filter(has_example, tensors[0].shape):
                    bool(size > 1)
                guard_copy(tensors[0], request.memory_format, request.shape)


def _is_view(node: torch.fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _name(node: torch.fx.Node) -> str:
    return getattr(node.target, "_opname", "")


def _keeps_layout(node: torch.fx.Node) -> bool:
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    follows = pointwise or node.target is operator.getitem or bool(_KEEP_ORDER.search(_name(node)))
    return _is_view(node) or (follows and node.kwargs.get("memory_format") in (None, torch.preserve_format))


def _keeps_format(node: torch.fx.Node) -> bool:
    return _keeps_layout(node) or bool(_KEEP_FORMAT.search(_name(node)))


def _returned(graph: torch.fx.Graph, through: Callable[[torch.fx.Node], bool]) -> set[torch.fx.Node]:
    found = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in found and through(node):
            found.update(node.all_input_nodes)
    return found


def _hypothetical(size: Any, replacements: dict[Any, Any], examples: dict[Any, Any]) -> int:
    """A formula that stops making sense with the replacements, as `n - 2` does, gives 0."""
    try:
        return max(int(sympy.sympify(expression(size)).xreplace(replacements).xreplace(examples)), 0)
    except ZeroDivisionError:
        return 0


def _with_ones(source: torch.Tensor, other: Sequence[Any]) -> Iterator[tuple[Sequence[Any], list[list[int]]]]:
    """Each set of the tensor's symbolic sizes, with its shape, its strides and the `other` sizes where those are 1."""
    numbers: list[Any] = [x for x in (*source.shape, *source.stride(), *other) if has_example(x)]
    examples = numbers[0].node.shape_env.backed_var_to_val if numbers else {}
    sizes = [*dict.fromkeys(expression(x) for x in source.shape if has_example(x) and example(x) > 1)][:_MOST_SIZES]
    for ones in (x for count in range(len(sizes)) for x in itertools.combinations(sizes, count + 1)):
        replacements = dict.fromkeys(ones, sympy.Integer(1))
        values = [
            [_hypothetical(x, replacements, examples) for x in part] for part in (source.shape, source.stride(), other)
        ]
        yield ones, values


def _views(source: torch.Tensor, request: _Request) -> Iterator[tuple[Sequence[Any], list[int], list[int]]]:
    """The sets of sizes that give eager a view when they are 1, each with the shape and strides of that view."""
    for ones, (shape, strides, wanted) in _with_ones(source, request.shape or ()):
        if request.shape is None:
            if is_contiguous(shape, strides, request.memory_format):
                yield ones, shape, strides
        elif math.prod(shape) == math.prod(wanted) and (found := _compute_stride(shape, strides, wanted)) is not None:
            yield ones, wanted, [*map(int, found)]


def conditions_for_layouts(graph: torch.fx.Graph) -> list[Any]:
    """Where these hold, no size gives eager's results another layout."""
    return [*conditions_for_copies(graph), *conditions_for_formats(graph)]


def conditions_for_copies(graph: torch.fx.Graph) -> list[Any]:
    """Where these hold, no result has other strides than eager's, or shares other memory, on account of a copy."""
    viewed, followed, formatted = (_returned(graph, through) for through in (_is_view, _keeps_layout, _keeps_format))
    conditions = []
    for copy in (node for node in graph.nodes if "request" in node.meta and node in formatted):
        request, root = copy.meta["request"], copy.all_input_nodes[0]
        source = root.meta["val"]
        if None in map(example, (*source.shape, *source.stride(), *(request.shape or ()))):
            continue
        while _is_view(root):
            root = root.all_input_nodes[0]
        would_share = copy in viewed and (root.op == "placeholder" or root in viewed)
        reshapes = request.shape is not None
        for ones, shape, strides in _views(source, request):
            steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride]
            shows = not is_contiguous(shape, strides) if copy in viewed else steps != sorted(steps, reverse=True)
            if copy not in followed:
                shows = len(shape) in (4, 5) and shows and min(steps) == strides[1]
            if would_share or (shows and reshapes):
                conditions.append(sympy.Ne(math.prod(ones), 1))
        if would_share or (reshapes and copy in followed and not closes_to_contiguous(source)):
            conditions += conditions_for_copy(source, request.memory_format, request.shape)
        elif reshapes and copy in viewed:
            conditions += conditions_for_copy(source, request.memory_format, request.shape, may_close=True)
    return [condition for condition in conditions if condition is not sympy.true]


def conditions_for_formats(graph: torch.fx.Graph) -> list[Any]:
    """Where these hold, eager takes an image for channels-last, and pads in that format, just as in the example."""
    calls = (x for x in _returned(graph, _keeps_format) if _KEEP_FORMAT.search(_name(x)) and _gives_channels(x))
    images = {
        tuple(map(expression, (*x.shape, *x.stride()))): x
        for x in (operand.meta.get("val") for call in calls for operand in call.all_input_nodes)
        if isinstance(x, torch.Tensor) and x.dim() in (4, 5) and x.layout == torch.strided
    }
    conditions = {expression(x) if example(x) else ~expression(x) for x in _growth_of_pads(graph)}
    for image in images.values():
        shape, strides = [*map(example, image.shape)], [*map(example, image.stride())]
        if None not in (*shape, *strides):
            usual = _suggests_channels_last(shape, strides)
            # Only the order of the other dimensions is amiss, and a view gives a size of 1 a stride that fits.
            nearly = not usual and shape[1] > 1 and all(0 < strides[1] < x for x in (strides[0], *strides[2:]))
            for ones, (own_shape, own_strides, _) in _with_ones(image, ()):
                if nearly or _suggests_channels_last(own_shape, own_strides) != usual:
                    conditions.add(sympy.Ne(math.prod(ones), 1))
    return sorted(conditions - {sympy.true}, key=str)


def _growth_of_pads(graph: torch.fx.Graph) -> Iterator[torch.SymBool]:
    """For each pad whose layout shows and depends on it, whether the pad adds anything.

    Eager then gives the result a memory format, and otherwise keeps the order of the input's dimensions.
    """
    pads = graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default)
    shown = _returned(graph, _keeps_layout) if pads else set()
    for pad in filter(shown.__contains__, pads):
        source, amounts = torch.fx.node.map_arg(pad.args[:2], lambda node: node.meta["val"])
        shape, strides = [*map(example, source.shape)], [*map(example, source.stride())]
        if not any(map(has_example, amounts)) or None in (*shape, *strides, *map(example, amounts)):
            continue
        order = [0, *range(2, len(shape)), 1] if _suggests_channels_last(shape, strides) else range(len(shape))
        steps = [strides[dim] for dim in order if strides[dim] and expression(source.shape[dim]) != 1]
        if steps != sorted(steps, reverse=True):
            yield functools.reduce(torch.sym_max, amounts) > 0


def guard_pads(graph: torch.fx.Graph) -> None:
    """Has Dynamo trace again where a pad would give a result another layout."""
    for grows in _growth_of_pads(graph):
        bool(grows)


def _gives_channels(call: torch.fx.Node) -> bool:
    """With one channel, the formats are alike."""
    results = call.meta.get("val")
    first = results[0] if isinstance(results, list | tuple) else results
    return isinstance(first, torch.Tensor) and first.dim() > 1 and expression(first.shape[1]) != 1


def _suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return suggests_channels_last(torch.empty_strided(shape, strides, device="meta"))
