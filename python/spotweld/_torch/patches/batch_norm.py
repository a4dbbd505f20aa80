"""Gives the fake results of batch normalisation in inference directly. PyTorch would run its fifteen operators."""

from collections.abc import Callable
from typing import Any

import torch

from spotweld._torch.api.fakes import make_fake
from spotweld._torch.patches.memo import is_plain


def _is_usual(input: Any, *per_channel: Any) -> bool:
    """PyTorch has the errors, and the dtypes, of all else."""
    given = [x for x in per_channel if x is not None]
    if not all(is_plain(x) and x.fake_device.type == "cpu" and x.dtype == torch.float32 for x in (input, *given)):
        return False
    return bool(input.dim() >= 2 and input.numel() > 0 and all(x.shape == input.shape[1:2] for x in given))


def find_results(usual: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if op is not torch.ops.aten._native_batch_norm_legit_no_training.default or not _is_usual(*args[:5]):
        return usual(mode, op, types, args, kwargs)
    input = args[0]
    with torch._C._DisableTorchDispatch():
        layouts = (input.shape, torch._prims_common.make_contiguous_strides_for(input.shape)), *[((0,), (1,))] * 2
        return tuple(make_fake(mode, input.fake_device, input.dtype, *layout, 0) for layout in layouts)
