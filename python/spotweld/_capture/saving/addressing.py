"""Finds the arguments on whose layout a program depends. A loaded program may copy any other to new strides."""

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.fx import Node

from spotweld._base.errors import UnsupportedError
from spotweld._calling.required_layouts import Addressed
from spotweld._importer.sites import Site, makes_view
from spotweld._torch.api.operators import is_higher_order
from spotweld._torch.patches.shapes import expression

aten = torch.ops.aten
# Their results are row-major whatever their operands are. Most other operators pass an operand's layout on.
_ROW_MAJOR = (aten.addmm.default, aten.bmm.default, aten.embedding.default, aten.mm.default)


def _bodies(call: Node) -> Iterator[torch.fx.GraphModule]:
    module: Any = call.graph.owning_module
    attributes = (getattr(module, str(x.target)) for x in call.all_input_nodes if x.op == "get_attr")
    return (x for x in attributes if isinstance(x, torch.fx.GraphModule))


def _fixes_layout(call: Node) -> bool:
    return call.target in _ROW_MAJOR or call.kwargs.get("memory_format") not in (None, torch.preserve_format)


def _strided_calls(source: Node, views_only: bool) -> list[Node]:
    """The `as_strided` calls on what `source` feeds, or only on its views. Any input of a body may be one."""
    calls, pending, seen = [], [source], {source}
    while pending:
        node = pending.pop()
        for user in node.users:
            is_first = user.args[:1] == (node,)
            if is_first and "as_strided" in str(user.target):
                calls.append(user)
            inherits = is_first and makes_view(user.target) if views_only else not _fixes_layout(user)
            reached = [user] if inherits else []
            if is_higher_order(user.target):
                reached += [x for body in _bodies(user) for x in body.graph.find_nodes(op="placeholder")]
            pending += [x for x in reached if x not in seen]
            seen.update(reached)
    return calls


def _only_restrides_ones(call: Node) -> bool:
    """Whether it changes only the strides of dimensions of size 1, as the one within `adaptive_avg_pool2d` does."""
    old, new = call.all_input_nodes[0].meta.get("val"), call.meta.get("val")
    if call.target is not aten.as_strided.default or old is None or new is None:
        return False
    before, after = ([*map(expression, (x.storage_offset(), *x.shape))] for x in (old, new))
    dims = zip(*(map(expression, x) for x in (old.shape, old.stride(), new.stride())), strict=True)
    return before == after and {size for size, a, b in dims if a != b} == {1}


def _check_strides_follow_shape(traced: torch.Tensor) -> None:
    """The runtime demands the strides of the plan, so those must not be sizes of their own."""
    for dim in range(traced.dim()):
        stride = expression(traced.stride(dim))
        others = (k for k in range(traced.dim()) if k != dim and expression(traced.shape[k]) != 1)
        if not isinstance(stride, int) and all(
            expression(traced.stride(k) * traced.shape[k]) != stride for k in others
        ):
            raise UnsupportedError(
                f"cannot save the program, because it depends on an argument's dynamic strides {traced.stride()}"
            )


def addressed_arguments(
    module: torch.fx.GraphModule, argument_count: int, known: Container[int]
) -> Iterator[Addressed]:
    """Also those `known` to need their strides for another reason."""
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")[:argument_count]):
        traced = node.meta["val"]
        if not isinstance(traced, torch.Tensor):
            continue
        direct = _strided_calls(node, views_only=True)
        if position in known or direct or not all(map(_only_restrides_ones, _strided_calls(node, views_only=False))):
            absolute = any(Site(x.target, x.args, x.kwargs).arguments["storage_offset"] is not None for x in direct)
            _check_strides_follow_shape(traced)
            yield Addressed(position, int(traced.storage_offset()) if absolute else None)
