"""A captured program as saving sees it: something to trace at other sizes, which leaves the program as it is."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch

from spotweld._base import locations
from spotweld._base.errors import GuardError
from spotweld._base.options import Options
from spotweld._calling import binding
from spotweld._capture.attempts import record
from spotweld._capture.dynamic_shapes import Hints
from spotweld._capture.recording import Call, Recording
from spotweld._capture.trace import Trace, unsteady
from spotweld._compile.fallback import Reporter


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # Of its entry.
    call: Call  # With arguments like the example's.
    options: Options
    general: Trace  # For the example, and for the Python state as it is now.

    @functools.cached_property
    def _arguments(self) -> list[Any]:
        return binding.bind(self.call.signature, self.call.args, self.call.kwargs)

    def _in_its_mode(self) -> contextlib.AbstractContextManager[object]:
        return torch.set_grad_enabled(self.general.modes.grad)

    def trace(self, hints: Hints) -> Trace:
        call = dataclasses.replace(self.call, hints=hints, is_example=False, bakes_floats=self.general.bakes_floats)
        with self._in_its_mode():
            first, *later = (Trace(call, x, self.options, Reporter(self.options), None) for x in record(call))
        first.sequel = next(iter(later), None)
        return first

    def failure(self, hints: Hints, like: Exception) -> tuple[Recording, list[Any]] | None:
        """The conditions under which the function raises as it does for `hints`, if that is `like` this exception."""
        with self._in_its_mode():
            recording = Recording(dataclasses.replace(self.call, hints=hints, is_example=False), bakes_floats=True)
            try:
                recording.trace()
            except Exception as error:
                is_alike = type(error) is type(like) and locations.where_raised(error) == locations.where_raised(like)
                if is_alike and (conditions := recording.conditions_so_far()) is not None:
                    return recording, conditions
        return None

    def fits(self, trace: Trace) -> bool:
        """Whether the trace holds for the Python state as it is now."""
        with contextlib.suppress(GuardError):
            self.inputs(trace)
            return True
        return False

    def inputs(self, trace: Trace) -> list[Any]:
        with self._in_its_mode():
            if (inputs := trace.gather(self._arguments)) is None:
                raise unsteady(trace, self._arguments)
        return inputs
