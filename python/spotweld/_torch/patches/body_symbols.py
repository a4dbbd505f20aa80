"""Dynamo traces a branch or a loop body with symbols of its own, inside a trace that has others."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import _get_closure_vars
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, GuardOnDataDependentSymNode
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from spotweld._torch.api.symints import example, has_example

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


def guard_outer_trace(
    usual: Callable[..., None], checker: Any, code: Any, graph: Any, *args: Any, **kwargs: Any
) -> None:
    """Dynamo follows the example where Python tests a size, and states that as guards on its arguments.

    Here those have the outer trace's symbolic sizes, so evaluating the guards adds them to that trace.
    """
    usual(checker, code, graph, *args, **kwargs)
    scope = {**SYMPY_INTERP, **_get_closure_vars(), "L": graph.local_scope, "G": graph.global_scope}
    scope |= {"__name__": __name__, "cast_symbool_to_symint_guardless": bool}  # PyTorch's own fails on a symbol.
    for guard in _guards(graph):
        with contextlib.suppress(GuardOnDataDependentSymNode):  # Such a size has no example to follow.
            bool(eval(guard, scope))


def describe_storage(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo renames the symbols of an operand's sizes, but would compare them with those of its storage's size."""
    storage = usual(*args, **kwargs)
    return dataclasses.replace(storage, size=example(storage.size)) if has_example(storage.size) else storage


def create_symbol(usual: Callable[..., Any], environment: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch lets such a size be 0, but tells SymPy that it is positive, which then answers without a guard."""
    if not kwargs.get("do_not_specialize_zero_one") or "positive" in kwargs:
        return usual(environment, *args, **kwargs)
    symbol = usual(environment, *args, **kwargs, positive=None)
    if symbol in environment.var_to_range:
        environment.var_to_range[symbol] &= ValueRanges(0, int_oo)
    return symbol
