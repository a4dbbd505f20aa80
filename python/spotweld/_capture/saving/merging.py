"""Merges the graph of a program's first call into that of its later calls.

An optimiser's first step creates its state. The two graphs agree on the forward and backward passes, which are kept
once. Where they differ, a flag in the state selects, unless the first only has zeros where the later reads its state.
"""

import collections
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from spotweld._torch.api import symints

aten = torch.ops.aten
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_SAME_VALUES = (aten.lift_fresh_copy.default, aten.alias.default, aten.clone.default, aten._to_copy.default)


class Unmergeable(Exception):
    pass


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _contents(attribute: Any) -> str:
    if isinstance(attribute, torch.Tensor):
        return repr((attribute.dtype, attribute.shape, attribute.tolist()))
    constants = [_contents(_attribute(node)) for node in attribute.graph.find_nodes(op="get_attr")]
    return repr((str(attribute.graph), constants))


def _key(node: Node, name_of: Callable[[Node], Any]) -> tuple[Any, str]:
    """Equal for nodes that do the same with operands of the same names."""
    if node.op == "get_attr":
        return None, _contents(_attribute(node))
    return node.target, repr(map_arg((node.args, node.kwargs), name_of))


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _is_zero(node: Node) -> bool:
    if node.op == "get_attr":
        return isinstance(constant := _attribute(node), torch.Tensor) and not constant.any()
    return node.target in _ZEROS or (node.target in _SAME_VALUES and _is_zero(node.all_input_nodes[0]))


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _are_alike(first: Node, later: Node) -> bool:
    """Whether they are tensors of one dtype and shape."""
    values: list[Any] = [node.meta.get("val") for node in (first, later)]
    if not all(isinstance(value, torch.Tensor) for value in values):
        return False
    return len({(x.dtype, x.device, *map(symints.example, x.shape)) for x in values}) == 1


class Merger:
    def __init__(
        self,
        first: torch.fx.Graph,
        later: torch.fx.GraphModule,
        inputs: Mapping[Node, Node],
        blank: Container[Node],
        call: Callable[[Any, Any, Any], Node],
        flag: Callable[[], Node],
    ) -> None:
        """The `blank` inputs start as zeros. `call` adds a node to `later`, and `flag` is false in the first call."""
        self._later, self._blank, self._call, self._flag = later, blank, call, flag
        self._same = dict(inputs)  # For nodes of the first graph, those of the later that have the same value.
        self._merged: dict[tuple[Node, Node], Node | None] = {}
        # In order, so that each random operator meets the one that drew at the same point.
        waiting: dict[Any, collections.deque[Node]] = collections.defaultdict(collections.deque)
        for node in later.graph.nodes:
            if node.op in ("call_function", "get_attr"):
                waiting[_key(node, lambda x: x.name)].append(node)
        for node in first.nodes:
            may_match = node.op in ("call_function", "get_attr") and all(x in self._same for x in node.all_input_nodes)
            if may_match and (queue := waiting.get(_key(node, lambda x: self._same[x].name))):
                self._same[node] = queue.popleft()
        matched = {*self._same, *self._same.values()}
        for node in (*first.nodes, *later.graph.nodes):
            if node.op == "call_function" and node.meta.get("val") is None and node not in matched:
                raise Unmergeable  # It is there for a check or an effect.

    def merge(self, first: Node | None, later: Node, unchanged: Node | None = None) -> Node:
        """A node with the value of `first` in the first call, or else of `unchanged`, and then with that of `later`."""
        merged = self._select(later, unchanged) if first is None else self._merge(first, later)
        if merged is None:
            raise Unmergeable
        return merged

    def _select(self, later: Node, first: Node | None) -> Node:
        return later if later is first else self._call(aten.where.self, (self._flag(), later, first), {})

    def _merge(self, first: Node, later: Node) -> Node | None:
        if self._same.get(first) is later or (later in self._blank and _is_zero(first) and _are_alike(first, later)):
            return later
        if (first, later) not in self._merged:
            merged = self._merge_operands(first, later)
            if merged is None and _are_alike(first, later):
                merged = self._select(later, self._copy(first))
            self._merged[first, later] = merged
        return self._merged[first, later]

    def _merge_operands(self, first: Node, later: Node) -> Node | None:
        are_calls = first.op == later.op == "call_function" and not _is_random(first)
        if not are_calls or _key(first, lambda _: ...) != _key(later, lambda _: ...):
            return None
        operands = [*map(self._merge, _operands(first), _operands(later))]
        if None in operands:
            return None
        if operands == _operands(later):
            return later
        remaining = iter(operands)
        return self._call(later.target, *map_arg((later.args, later.kwargs), lambda _: next(remaining)))

    def _copy(self, node: Node) -> Node:
        if node not in self._same and node.op == "get_attr":
            setattr(self._later, name := f"first_{node.name}", _attribute(node))
            self._same[node] = self._call(name, (), {})
        elif node not in self._same:
            self._same[node] = self._call(node.target, *map_arg((node.args, node.kwargs), self._copy))
        return self._same[node]
