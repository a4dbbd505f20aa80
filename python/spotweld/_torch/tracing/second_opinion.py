"""Tells an error that only fake tensors raise from one that eager raises too."""

import traceback
from typing import Any

import torch
import torch.utils._pytree as pytree

from spotweld._torch.api.fakes import compiling
from spotweld._torch.api.symints import example
from spotweld._torch.tracing.python_values import PythonValues

_MAX_ELEMENTS = 1 << 26


def _zeros(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return example(value)
    if value.numel() > _MAX_ELEMENTS:
        raise MemoryError
    return torch.zeros(tuple(value.shape), dtype=value.dtype, device=value.device)


def works_in_eager(error: BaseException) -> bool:
    """Whether it ended a trace with plain sizes in a call of PyTorch's that works on real zeros of those sizes."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    call = next((x.f_locals for x in frames if x.f_code is PythonValues.__torch_function__.__code__), None)
    if call is None or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    arguments = call["args"], call["kwargs"]
    if any(callable(x) or isinstance(x, torch.Generator) for x in pytree.tree_leaves(arguments)):
        return False  # It could change something of the user's.
    try:
        args, kwargs = pytree.tree_map(_zeros, arguments)
        gpus = {x.device for x in pytree.tree_leaves((args, kwargs)) if getattr(x, "is_cuda", False)}
        with compiling(), torch.random.fork_rng(devices=list(gpus)):
            call["func"](*args, **kwargs)
    except Exception:
        return False
    return True
