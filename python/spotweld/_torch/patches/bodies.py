"""Corrects what PyTorch finds out about the body of a higher-order operator.

It looks for a body's writes only among the positional arguments of the body's own operators, and drops any other. It
also refuses operands and results that share memory. Spotweld copies them, and refuses only if one is written.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree

from spotweld._torch.api.operators import is_higher_order, mutates, written_arguments
from spotweld._torch.api.tensors import storage_id


def _written_arguments(node: torch.fx.Node) -> list[Any]:
    if mutates(node.target):
        return written_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
    if not is_higher_order(node.target):
        return []
    # An operator's last arguments are those of its graphs.
    flat = pytree.tree_leaves(node.args)
    names = (x.target for x in flat if isinstance(x, torch.fx.Node) and x.op == "get_attr")
    written = []
    for module in (getattr(node.graph.owning_module, str(name), None) for name in names):
        if isinstance(module, torch.fx.GraphModule):
            first = len(flat) - len(module.graph.find_nodes(op="placeholder"))
            written += [flat[first + position] for position in _written_inputs(module) if first >= 0]
    return written


def _written_inputs(module: torch.fx.GraphModule) -> list[int]:
    def storage(node: object) -> int | None:
        return (
            storage_id(node.meta.get("val", node.meta.get("example_value")))
            if isinstance(node, torch.fx.Node)
            else None
        )

    written = {storage(x) for node in module.graph.nodes for x in _written_arguments(node)} - {None}
    return [k for k, node in enumerate(module.graph.find_nodes(op="placeholder")) if storage(node) in written]


def find_writes(usual: Callable[..., Any], module: torch.fx.GraphModule) -> tuple[Any, ...]:
    *_aliases, written, outputs = usual(module)
    return ({}, {}, {}, sorted({*written, *_written_inputs(module)}), outputs)
