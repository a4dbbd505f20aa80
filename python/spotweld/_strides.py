"""Corrects the strides of fake tensors where they differ from those that eager's CPU kernels give."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Strides = Sequence[int] | None  # None keeps what the fake tensor has.

# A rule takes every argument of the schema by name, with fake tensors for tensors, and the flat fake results (None for
# one that is no native tensor). It gives strides for each result. Whatever follows is then worked out again.
Rule = Callable[[dict[str, Any], list[torch.Tensor | None]], list[Strides]]

_RULES: dict[Any, Rule] = {}


def rule_for(op: Any) -> Rule | None:
    return _RULES.get(op)
