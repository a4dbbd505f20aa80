"""Gives a backward pass the autocast state in which `backward` is called, as eager does.

AOTAutograd traces it ahead of that call, by default in the state of the forward pass. Here it is traced without
autocast, and a call under autocast gets a copy of the graph with the casts added.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from spotweld._torch.api.fakes import tracing_lock
from spotweld._torch.api.operators import is_operator
from spotweld._torch.patches.patching import state

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_SETS_OWN = "sets_own_autocast"  # In a node's meta: a custom backward function has chosen the state, as by custom_bwd.

AutocastState = tuple[torch.dtype | None, ...]
without_autocast = torch._C._DisableAutocast


def autocast_state() -> AutocastState:
    """Empty if it is off."""
    if not torch._C._is_any_autocast_enabled():
        return ()
    return tuple(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None for device in _KEYS)


class Autocasts:
    """Follows the `torch.autocast` blocks of one run of AOTAutograd."""

    def __init__(self) -> None:
        self.outer_task = torch._C._current_graph_task_id()
        self.starts: dict[int, tuple[torch.fx.Graph, int]] = {}  # Of the blocks that a backward pass is in.
        self.has_traced = False  # AOTAutograd then makes its wrappers.


def note_start(usual: Callable[..., Any], context: Any) -> Any:
    mode: Any = get_proxy_mode()
    if mode is not None and torch._C._current_graph_task_id() != state(Autocasts).outer_task:
        state(Autocasts).starts[id(context)] = mode.tracer.graph, len(mode.tracer.graph.nodes)
    return usual(context)


def mark_nodes(usual: Callable[..., Any], context: Any, *error: Any) -> Any:
    if start := state(Autocasts).starts.pop(id(context), None):
        graph, count = start
        for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - count):
            node.meta[_SETS_OWN] = True
    return usual(context, *error)


def hide_from_wrappers(usual: Callable[[], bool]) -> bool:
    """They would turn autocast off before the compiled graphs can see it."""
    return not state(Autocasts).has_traced and usual()


def _follows_autocast(node: torch.fx.Node) -> bool:
    result, op = node.meta.get("val"), node.target
    if node.meta.get("partitioner_tag") != "is_backward" or _SETS_OWN in node.meta or not is_operator(op):
        return False
    key = _KEYS.get(result.device.type) if isinstance(result, torch.Tensor) else None
    return key is not None and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)  # type: ignore[union-attr]


def _converted(node: torch.fx.Node, dtype: torch.dtype) -> torch.fx.Node:
    """As autocast converts an operand."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype in (dtype, torch.float64):
        return node
    cast = node.graph.call_function(torch.ops.aten._to_copy.default, (node,), {"dtype": dtype})
    cast.meta.update(val=value.to(dtype), stack_trace=node.meta.get("stack_trace"))
    return cast


def _apply_autocast(node: torch.fx.Node) -> bool:
    """The result keeps its dtype, since autograd converts each gradient back to its tensor's."""
    traced, users = node.meta["val"], list(node.users)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    with traced.fake_mode, enable_python_dispatcher():
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        if result.dtype == traced.dtype:
            return False
        with node.graph.inserting_before(node):
            node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: _converted(x, result.dtype))
        node.meta["val"] = result
        with node.graph.inserting_after(node):
            restored = _converted(node, traced.dtype)
    for user in users:
        user.replace_input_with(node, restored)
    return True


def under_autocast(backward: torch.fx.GraphModule) -> torch.fx.GraphModule | None:
    """The graph for this thread's autocast state. None if that changes nothing."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(backward.graph, {}))
    with tracing_lock, torch.no_grad():
        changes = [_apply_autocast(node) for node in list(graph.nodes) if _follows_autocast(node)]
    return torch.fx.GraphModule(backward, graph) if any(changes) else None
