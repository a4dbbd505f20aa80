"""Runs the user's passes over an imported graph."""

from collections.abc import Callable, Iterator, Sequence

from spotweld import _core
from spotweld._graph.graph import Graph, Node
from spotweld._importer.builder import Builder
from spotweld._importer.insertion import Inserter


def open_graph(builder: Builder) -> Graph:
    """An editable copy of its graph."""
    editor = _core.Editor(builder.graph)
    return Graph(editor, Inserter(builder, editor))


def _calls_from_last(graph: Graph) -> Iterator[Node]:
    """With those of the regions that can be edited."""
    for node in reversed([node for node in graph if node.kind == "call"]):
        for region in () if node.falls_back else node.regions:
            yield from _calls_from_last(region)
        yield node


def run_passes(builder: Builder, passes: Sequence[Callable[[Graph], object]]) -> None:
    graph = open_graph(builder)
    only_raising = {node for node in _calls_from_last(graph) if not node.users}  # Tracing kept them for their checks.
    for function in passes:
        name = getattr(function, "__name__", type(function).__name__)
        returned = function(graph)
        if isinstance(returned, Graph) and returned != graph:
            raise ValueError(f"the pass {name!r} returned another graph; a pass edits the one that it is given")
        try:
            graph.verify()
        except ValueError as error:
            raise ValueError(f"after the pass {name!r}, {error}") from None
        for node in () if graph.keep_dead_code else _calls_from_last(graph):
            if not node.users and not node.has_effect and node not in only_raising:
                node._graph.erase(node)
    builder.graph = graph._editor.finish()
    left = {id(builder.sites[node._facts.opaque_id][0]) for node in graph if node.falls_back}
    builder.refusals = [refusal for refusal in builder.refusals if id(refusal.site) in left]
