"""The shape environment of Spotweld's tracer, which tells the user's questions about numbers from PyTorch's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx.experimental.symbolic_shapes import ShapeEnv

from spotweld._torch.patches.plain_numbers import python_is_asking


class _Guards(list[Any]):
    """The shape environment's list, which notes the guards that the user's own code has caused."""

    def __init__(self) -> None:
        self.from_python: list[Any] = []
        self.listeners: list[Callable[[Any, bool], None]] = []  # Of each condition, and whether it is from Python.

    def append(self, guard: Any) -> None:
        super().append(guard)
        if is_from_python := python_is_asking():
            self.from_python.append(guard)
        for listener in self.listeners:
            listener(guard.expr, is_from_python)


class ShapeEnvironment(ShapeEnv):
    guards: _Guards

    def __init__(self) -> None:
        super().__init__(specialize_zero_one=True, duck_shape=False)
        self.guards = _Guards()
        self.refusal: Exception | None = None  # The latest that the user's code has met, and may have caught.
        self.has_misled = False  # Whether some code has raised after an answer that is false for the example.
        self._unguarded: list[list[tuple[Any, bool]]] = []  # Questions and their answers, for each running call.

    def note_unguarded(self, condition: Any, answer: bool) -> None:
        if self._unguarded:
            self._unguarded[-1].append((condition, answer))

    @contextlib.contextmanager
    def guarding_errors(self) -> Iterator[None]:
        """The way that suits every size needs no guards only if it succeeds. `a + b` raises unless a size is 1."""
        self._unguarded.append([])
        try:
            yield
        except Exception:
            for condition, answer in self._unguarded[-1]:
                self.has_misled |= bool(condition) != answer
            raise
        finally:
            self._unguarded.pop()

    def _make_data_dependent_error(self, *args: Any, **kwargs: Any) -> Any:
        error = super()._make_data_dependent_error(*args, **kwargs)
        if python_is_asking():
            self.refusal = error
        return error
