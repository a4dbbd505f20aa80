"""What python/bindings/route.cpp is told about one way through a program."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

from spotweld import _core
from spotweld._trees import Tree


class Access(enum.Enum):
    """In the order of python/bindings/route.h."""

    ROOT = 0  # The key itself.
    INPUT = 1  # The input at the position `key`.
    ATTRIBUTE = 2
    ITEM = 3


@dataclasses.dataclass(frozen=True)
class Step:
    """Reaches one object of the Python state, on each call."""

    access: Access
    key: Any
    parent: int = -1  # The position of an earlier step.
    exact_type: type | None = None  # If that matters.
    same_as: int = -1  # An earlier step that must reach the same object.
    tree: Tree | None = None  # It must fit the object, and its leaves are further inputs.


@dataclasses.dataclass(frozen=True)
class Route:
    parameters: Sequence[Tree]  # Their leaves are the first inputs.
    result: Tree
    dispatcher: _core.Dispatcher | None = None  # It must know the inputs' signature.
    run: Callable[..., Sequence[Any]] | None = None  # From inputs to outputs, if that takes more than the dispatcher.
    steps: Sequence[Step] = ()
    ambient: Sequence[tuple[Callable[[], object], object]] = ()  # Functions, and the very objects they must return.
    accepts: Callable[[Sequence[Any]], bool] | None = None  # A last guard, on the inputs.
