"""The entry point that `torch.compile(backend="spotweld")` finds."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from spotweld._base import progress
from spotweld._base.limits import TooLarge, check_operator_count
from spotweld._base.options import parse_options, read_environment
from spotweld._compile import sharing
from spotweld._compile.fallback import Reporter
from spotweld._compile.specializer import dispatcher, find_writes
from spotweld._importer.higher_order import check_nesting
from spotweld._runtime import host
from spotweld._torch.api.compatibility import PatchError
from spotweld._torch.api.dynamo import DynamoSignal, sources_of
from spotweld._torch.api.functional_graph import FunctionalGraph
from spotweld._torch.distributed.functional_collectives import is_whole_function
from spotweld._torch.tracing.aot import functionalize, functionalize_again
from spotweld._torch.tracing.inference import trace_inference


def _functionalize(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    compiler: Callable[[FunctionalGraph], Callable[..., Any]],
) -> tuple[Callable[..., Any], FunctionalGraph]:
    graph = trace_inference(module, examples)
    return functionalize(module, examples, compiler) if graph is None else (compiler(graph), graph)


def compile_graph(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiling proper waits for the first call, so that Dynamo does not wrap its errors."""
    chosen = parse_options(options, mode)
    read_environment()  # A mistake there is an error, and no reason to fall back.
    reporter = Reporter(chosen)
    check_nesting(module)
    check_operator_count(len(module.graph.nodes))
    is_whole = is_whole_function()
    sources = sources_of(module) if chosen.quantize else ()

    def compiler(graph: FunctionalGraph, check_overlap: bool = True) -> Callable[..., Any]:
        return dispatcher(
            dataclasses.replace(graph, is_whole=is_whole, sources=sources), chosen, reporter, check_overlap
        )

    try:
        with progress.doing("tracing"):
            compiled, graph = _functionalize(module, examples, compiler)
    except (TooLarge, PatchError, *DynamoSignal):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return reporter.in_eager(module.forward, f"PyTorch cannot trace it ({cause})", suspect=True)
    if not graph.writes_outside and not find_writes(graph.module):
        return compiled

    def trace(arguments: Sequence[Any]) -> Callable[..., Any]:
        return functionalize_again(module, arguments, lambda graph: compiler(graph, check_overlap=False))

    merged = graph.rearranges_inputs and sharing.shares_storage(examples)
    readable = all(host.is_native(x) for x in examples if isinstance(x, torch.Tensor))
    return sharing.BySharing(
        module, None if merged else compiled, readable and not graph.writes_outside, trace, reporter
    )
