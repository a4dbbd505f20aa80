"""The shape environment of Spotweld's tracer, which tells the user's questions about numbers from PyTorch's."""

from collections.abc import Callable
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

    def _make_data_dependent_error(self, *args: Any, **kwargs: Any) -> Any:
        error = super()._make_data_dependent_error(*args, **kwargs)
        if python_is_asking():
            self.refusal = error
        return error
