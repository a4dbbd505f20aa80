"""Chooses the operators that a trace writes interpolations and `unique` with."""

from typing import Any

import torch
import torch._decomp

from spotweld._torch.api.operators import Operator, bind
from spotweld._torch.api.symints import example
from spotweld._torch.patches.patching import AUTOGRAD


def _is_zero(size: Any) -> bool:
    """It adds a guard only if so."""
    return example(size) == 0 and bool(size == 0)


def resize(op: Operator, image: torch.Tensor, size: Any, *options: Any) -> Any:
    """The overload that takes a list of scales, in terms of the one that has a kernel."""
    *flags, scales = options
    size = torch._decomp.decompositions.upsample_compute_output_size(image.shape, size, scales)
    if any(map(_is_zero, image.shape[1:])):  # Fake tensors raise a TypeError.
        raise RuntimeError(
            f"Non-empty {image.dim()}D data tensor expected but got a tensor with sizes {[*image.shape]}"
        )
    if _is_zero(image.shape[0]):  # Eager takes an empty batch, but fake tensors fail.
        return image.new_empty(0, image.shape[1], *size)
    return op.overloadpacket.default(image, size, *flags, *(scales or ()))


def unique_slices(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Eager moves the dimension to the front, and back."""
    arguments = bind(op, args, kwargs)
    if not (dim := arguments["dim"]):
        return op._op_dk(AUTOGRAD, *args, **kwargs)
    arguments |= {"self": arguments["self"].movedim(dim, 0), "dim": 0}
    values, inverse, counts = op._op_dk(AUTOGRAD, *arguments.values())
    return values.movedim(0, dim), inverse, counts
