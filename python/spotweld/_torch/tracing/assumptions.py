"""Notes where in the program a trace makes each assumption about its sizes."""

import types
from collections.abc import Callable
from typing import Any

import torch

from spotweld._base import locations
from spotweld._base.bytecode import is_bound_to_raise
from spotweld._torch.tracing.python_values import PythonValues
from spotweld._torch.tracing.tracer import Tracer


class _Noting(list[Any]):
    def __init__(self, note: Callable[[Any], None]) -> None:
        self._note = note

    def append(self, condition: Any) -> None:
        super().append(condition)
        self._note(condition)


class Assumptions:
    def __init__(self, tracer: Tracer, values: PythonValues, outer: types.CodeType) -> None:
        """`outer` is the function that runs the trace."""
        self.lines: dict[Any, str] = {}  # By the condition.
        self.branches: set[Any] = set()  # Those that Python code has asked about, as opposed to an operator.
        self.in_messages: set[Any] = set()  # Those that only served to word an exception.
        self._outer = outer
        tracer.shape_env.guards.listeners.append(self._note)
        values.numbers.conditions = _Noting(self._note_conversion)

    def _note(self, condition: Any, is_branch: bool) -> None:
        self.lines.setdefault(condition, locations.where_in(locations.frames_within(self._outer)))
        if is_branch:
            self.branches.add(condition)

    def _note_conversion(self, condition: Any) -> None:
        frames = locations.frames_within(self._outer)
        own = [x for x in frames if locations.author_of(x.f_code.co_filename) <= locations.Author.LIBRARY]
        if not any(map(is_bound_to_raise, own)):
            self.in_messages.discard(condition)
        elif condition not in self.lines:
            self.in_messages.add(condition)
        self._note(condition, True)


def graphs_so_far(tracer: Tracer) -> list[torch.fx.Graph]:
    """Of a trace that may have ended in an exception."""
    if tracer._recorder is None:
        return []
    bodies = (x.graph for x in tracer._recorder.root.modules() if isinstance(x, torch.fx.GraphModule))
    return [tracer._recorder.graph, *bodies]


def float_conditions(values: PythonValues) -> list[tuple[Any, list[int]]]:
    """Each assumption about floats, with their positions among the inputs."""
    floats = values._floats
    conditions = (guard.expr for guard in values._guards)
    return [(x, [floats[symbol] for symbol in used]) for x in conditions if (used := x.free_symbols & floats.keys())]
