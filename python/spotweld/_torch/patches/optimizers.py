"""Makes PyTorch's optimisers traceable, with eager's results."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor


def modules() -> list[Any]:
    return [sys.modules.get(cls.__module__) for cls in torch.optim.Optimizer.__subclasses__()]


def read_step_count(usual: Callable[[Any], Any], count: Any) -> Any:
    """Eager reads it into a Python float."""
    if not isinstance(count, torch.Tensor):
        return usual(count)
    exact = count.double()
    if isinstance(exact, FunctionalTensor):  # A new count is a constant, and folding `beta ** count` would fix `beta`.
        torch._from_functional_tensor(exact.elem).constant = None  # type: ignore[attr-defined]
    return exact


def _plain_form(step: Any) -> Any:
    """The function of the same optimiser that loops over the parameters."""
    return getattr(sys.modules[step.__module__], f"_single_tensor_{step.__name__.rpartition('_')[2]}")


def step_unfused(fused: Any, *args: Any, **kwargs: Any) -> Any:
    return _plain_form(fused)(*args, **kwargs)


def step_in_tensors(usual: Any, *args: Any, **kwargs: Any) -> None:
    """Takes the branch-free form that CUDA graphs use, but with float64 counts, since eager computes in Python."""
    *others, counts = args
    exact = [read_step_count(usual, count) for count in counts]
    usual(*others, exact, **kwargs | {"capturable": True})
    for count, after in zip(counts, exact, strict=True):
        count.copy_(after)
