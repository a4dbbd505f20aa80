"""Imports a higher-order operator that has a definition in ATen operators, by tracing that in the call's place."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from spotweld._base.nests import leaves, map_leaves
from spotweld._importer.sites import Site
from spotweld._importer.values import NumberValue, TensorValue, Value
from spotweld._torch.api import flex_attention

if TYPE_CHECKING:
    from spotweld._importer.visitor import Visitor

_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "higher_order.flex_attention": flex_attention.forward,
    "higher_order.flex_attention_backward": flex_attention.backward,
}


class CannotExpand(Exception):
    """Says why."""


def has_definition(site: Site) -> bool:
    return site.name in _DEFINITIONS


def _trace(visitor: "Visitor", site: Site) -> torch.fx.GraphModule:
    """Its inputs are the site's operands, and then its symbolic numbers."""
    propagator = visitor.builder.propagator
    for graph in leaves(site.args):
        if isinstance(graph, torch.fx.GraphModule) and (op := flex_attention.unbatched_operator(graph)):
            raise CannotExpand(f"vmap has no rule for {op}")
    if not all(isinstance(operand, TensorValue | NumberValue) for operand in site.operands):
        raise CannotExpand("it takes something that kernels cannot hold")

    def function(*inputs: Any) -> list[Any]:
        numbers = iter(inputs[len(site.operands) :])
        call = site.replace_symbolic(lambda _: next(numbers)).replace(lambda x: inputs[site.operands.index(x)])
        return [x for x in leaves(_DEFINITIONS[site.name](*call.args, **call.kwargs)) if x is not None]

    examples = [propagator.fake_for(x.fake) if isinstance(x, TensorValue) else x.traced for x in site.operands]
    try:
        return propagator.fakes.trace(function, [*examples, *site.symbolic])
    except Exception as error:
        raise CannotExpand(str(error).strip().partition("\n")[0]) from error


def expand(visitor: "Visitor", site: Site, traced: Any) -> Any:
    """The call's results, nested as `traced` is."""
    propagator = visitor.builder.propagator

    def as_traced(value: Any, example: Any) -> Any:
        if isinstance(value, TensorValue):
            return dataclasses.replace(value, traced=example, fake=propagator.fake_for(value.fake, example))
        return value

    graph = _trace(visitor, site).graph
    given: list[Value | Any] = [*site.operands, *site.symbolic]
    for node, value in zip(graph.find_nodes(op="placeholder"), given, strict=True):
        visitor.values[node] = as_traced(value, node.meta.get("val"))
    for node in graph.nodes:
        node.meta["stack_trace"] = site.stack
        visitor.visit(node)
    results = iter(visitor.outputs_of(graph))
    return map_leaves(lambda x: None if x is None else as_traced(next(results), x), traced)
