"""A program with its arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Workload:
    program: Callable[..., Any]
    arguments: tuple[torch.Tensor, ...]
    writes_arguments: bool = False  # Repeating the call must then write the same values again.

    @property
    def weights(self) -> list[torch.Tensor]:
        """Empty for a plain function."""
        if not isinstance(self.program, torch.nn.Module):
            return []
        return [*self.program.parameters(), *self.program.buffers()]
