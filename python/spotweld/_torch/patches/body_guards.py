"""Hands Dynamo's assumptions about a body's sizes to the trace around it.

Dynamo traces a branch or a loop body with symbols of its own, and follows the example where Python tests one. It states
that as guards on its arguments, which here have the outer trace's symbolic sizes. So evaluating them guards that trace.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import _get_closure_vars
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, GuardOnDataDependentSymNode

_LAYOUT_QUESTIONS = frozenset(("stride", "storage_offset", "is_contiguous", "dim_order"))


def _guards(graph: Any) -> list[str]:
    """As Python expressions. The body's operators are traced again, so strides matter only if Python may read them."""
    environment = graph.shape_env
    tracked = environment.tracked_fakes
    fakes, sources, contexts = ([getattr(x, name) for x in tracked] for name in ("fake", "source", "symbolic_context"))
    guards: list[str] = environment.produce_guards(fakes, sources, input_contexts=contexts, ignore_static=False)
    if any(_LAYOUT_QUESTIONS.intersection(code.co_names) for code in graph.tracing_context.traced_code):
        return guards
    return [guard for guard in guards if ".stride()" not in guard and ".storage_offset()" not in guard]


def evaluate(usual: Callable[..., None], checker: Any, code: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
    usual(checker, code, graph, *args, **kwargs)
    scope = {**SYMPY_INTERP, **_get_closure_vars(), "L": graph.local_scope, "G": graph.global_scope}
    for guard in _guards(graph):
        with contextlib.suppress(GuardOnDataDependentSymNode):  # Such a size has no example to follow.
            bool(eval(guard, scope))
