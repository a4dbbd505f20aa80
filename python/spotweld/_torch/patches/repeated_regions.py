"""Keeps what `nested_compile_region` marks as calls of `invoke_subgraph`, when `capture` traces without Dynamo.

Having Dynamo trace each call takes five times as long as tracing through it and then moving its nodes to a graph.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor

from spotweld._torch.api.operators import mutates
from spotweld._torch.api.tensors import is_dense, storage_id
from spotweld._torch.patches.fast_recording import Arithmetic
from spotweld._torch.patches.patching import state

Node = torch.fx.Node


def _can_cross(inputs: list[Node], outputs: list[Node]) -> bool:
    """A call's results are new tensors, so nothing may be able to tell them from copies."""
    given, made = ([node.meta.get("val") for node in nodes] for nodes in (inputs, outputs))
    tensors = [x for x in given if not isinstance(x, torch.SymInt)] + made
    if not made or not all(isinstance(x, torch.Tensor) and is_dense(x) and not x.is_complex() for x in tensors):
        return False
    repeats = any(type(stride) is int and stride == 0 for x in made if x is not None for stride in x.stride())
    return not repeats and len({*map(storage_id, made)} - {*map(storage_id, given)}) == len(made)


def _outline(nodes: list[Node], returned: list[Node], name: str) -> None:
    """Leaves them as they are if a call cannot stand for them."""
    nodes = [node for node in nodes if not node._erased]
    inside = set(nodes)
    inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
    used_outside = (node for node in nodes if not inside.issuperset(node.users))
    outputs = list(dict.fromkeys((*(node for node in returned if node in inside), *used_outside)))
    if any(node.meta.get("unbacked_bindings") or mutates(node.target) for node in nodes):
        return
    if not _can_cross(inputs, outputs):
        return
    outer, inner = nodes[0].graph, torch.fx.Graph()
    root = outer.owning_module
    assert root is not None
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node, placeholder in copies.items():
        placeholder.meta["val"] = node.meta["val"]
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in outputs))
    inner.eliminate_dead_code()
    root.add_module(name, torch.fx.GraphModule(root, inner))
    with outer.inserting_before(nodes[-1].next):
        call = outer.call_function(torch.ops.higher_order.invoke_subgraph, (outer.get_attr(name), name, *inputs))
        call.meta.update(val=tuple(x.meta["val"] for x in outputs), stack_trace=nodes[0].meta.get("stack_trace"))
        for position, node in enumerate(outputs):
            result = outer.call_function(operator.getitem, (call, position))
            result.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(nodes):
        outer.erase_node(node)


class Regions(list[tuple[list[Node], list[Node]]]):
    """The nodes of each region in a trace, and those that it returns."""

    def outline(self) -> None:
        """Once the trace has ended."""
        for number, (nodes, returned) in enumerate(self):
            _outline(nodes, returned, f"region{number}")


def trace_through(_usual: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode: Any = proxy_tensor.get_proxy_mode()
    if mode is None:
        return function(*args, **kwargs)
    graph, regions = mode.tracer.graph, state(Regions)
    before, count = len(graph.nodes), len(regions)
    state(Arithmetic).clear()  # No size may be computed on one side of the region's edge and used on the other.
    result = function(*args, **kwargs)
    state(Arithmetic).clear()
    tensors = (x.from_functional() for x in pytree.tree_leaves(result) if isinstance(x, FunctionalTensor))
    slots = [proxy_tensor.get_proxy_slot(x, mode.tracer, None) for x in tensors]
    added = itertools.islice(reversed(graph.nodes), len(graph.nodes) - before)
    nodes = [node for node in added if node.op != "placeholder"][::-1]
    regions[count:] = [(nodes, [slot.proxy.node for slot in slots if slot])]  # It takes in those within it.
    return result
