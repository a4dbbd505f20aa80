"""Lets `explain` and SPOTWELD_CHECK stand between a call and its program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from spotweld import _core
from spotweld._torch.api.dynamo import hidden_from_dynamo
from spotweld._torch.api.tensors import is_dense

Run = Callable[..., list[Any]]


class Fallback(NamedTuple):
    subject: str  # An operator, or the whole graph.
    reason: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.subject}{f' ({self.file}:{self.line})' if self.file else ''}: {self.reason}"


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """What one variant was made from."""

    graph: _core.Graph
    program: _core.Program
    single_op_fusion: bool
    written: set[int]  # The positions of the arguments that it overwrites.
    repeatable: bool  # Whether one more run, on copies of those, would go unnoticed.
    fallbacks: Sequence[Fallback]
    check: Callable[..., list[Any]] | None  # Makes a call, given the variant and the arguments.
    # With `quantize=`: makes another program callable, which has this one's inputs and calls into eager.
    variant_for: Callable[[_core.Program], Run] | None
    corrections: list[int]  # The graph's inputs that calibration has added.

    @hidden_from_dynamo
    def __call__(self, variant: _core.Variant, *arguments: Any) -> list[Any]:
        def run(*given: Any) -> list[Any]:
            return variant(*given) if self.check is None else self.check(variant, *given)

        watcher = next((watcher for watcher in watchers[::-1] if watcher.wants_this_thread()), None)
        return run(*arguments) if watcher is None else watcher.run_program(self, run, arguments)


class Watcher(Protocol):
    def wants_this_thread(self) -> bool: ...
    def run_program(self, origin: Origin, run: Run, arguments: Sequence[Any]) -> list[Any]: ...
    def note_eager(self, fallbacks: Sequence[Fallback]) -> None: ...


watchers: list[Watcher] = []


def note_eager(fallbacks: Sequence[Fallback]) -> None:
    """A whole graph is about to run in eager."""
    for watcher in watchers:
        if watcher.wants_this_thread():
            watcher.note_eager(fallbacks)


def copy_of(value: Any) -> Any:
    """With the same strides and offset, on which results and errors can depend."""
    if not isinstance(value, torch.Tensor):
        return value
    if not is_dense(value):
        return value.detach().clone()
    memory = value.untyped_storage().clone()
    return value.new_empty(0).set_(memory, value.storage_offset(), value.shape, value.stride())


def with_copies(arguments: Sequence[Any], positions: set[int]) -> list[Any]:
    return [copy_of(x) if position in positions else x for position, x in enumerate(arguments)]
