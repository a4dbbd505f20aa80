"""Makes PyTorch's optimisers traceable, with eager's results."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def modules() -> list[Any]:
    return [sys.modules.get(cls.__module__) for cls in torch.optim.Optimizer.__subclasses__()]


def read_step_count(usual: Callable[[Any], Any], count: Any) -> Any:
    """Eager reads it into a Python float."""
    return count.double() if isinstance(count, torch.Tensor) else usual(count)


def step_unfused(fused: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(sys.modules[fused.__module__], fused.__name__.replace("_fused_", "_single_tensor_"))(*args, **kwargs)
