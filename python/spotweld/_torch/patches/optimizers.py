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


def step_unfused(fused: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(sys.modules[fused.__module__], fused.__name__.replace("_fused_", "_single_tensor_"))(*args, **kwargs)
