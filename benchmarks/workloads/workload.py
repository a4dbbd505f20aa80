"""A program with its arguments."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Workload:
    program: Callable[..., Any]
    arguments: tuple[torch.Tensor, ...]
    writes_arguments: bool = False  # Repeating the call must then write the same values again.
    # For a module that returns a loss, what trains it.
    optimizer: Callable[[Iterator[torch.nn.Parameter]], torch.optim.Optimizer] | None = None
    flops: int | None = None  # For a program whose operators cannot be watched. It reads all of its arguments.

    @property
    def weights(self) -> list[torch.Tensor]:
        """Empty for a plain function."""
        if not isinstance(self.program, torch.nn.Module):
            return []
        return [*self.program.parameters(), *self.program.buffers()]
