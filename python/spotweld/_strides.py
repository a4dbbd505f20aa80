"""Corrects the strides of fake tensors where they differ from those that eager's CPU kernels give."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld import _torch

aten = torch.ops.aten

Strides = Sequence[int] | None  # None keeps what the fake tensor has.

# A rule takes every argument of the schema by name, with fake tensors for tensors, and the flat fake results (None for
# one that is no native tensor). It gives strides for each result. Whatever follows is then worked out again.
Rule = Callable[[dict[str, Any], list[torch.Tensor | None]], list[Strides]]

# The order of a result's dimensions in memory, innermost first, given the call's tensors and the result's shape.
Order = Callable[[list[torch.Tensor], Sequence[int]], Sequence[int]]


def _row_major(_tensors: list[torch.Tensor], shape: Sequence[int]) -> Sequence[int]:
    return range(len(shape) - 1, -1, -1)


def _memory_format_of_input(tensors: list[torch.Tensor], shape: Sequence[int]) -> Sequence[int]:
    if not _torch.suggests_channels_last(tensors[0]):
        return _row_major(tensors, shape)
    return [1, *range(len(shape) - 1, 1, -1), 0]


def _elementwise(tensors: list[torch.Tensor], shape: Sequence[int]) -> Sequence[int]:
    """Each pair of dimensions is ordered by the first operand that moves along both, as in eager's TensorIterator."""
    order = list(_row_major(tensors, shape))
    if all(tensor.shape == shape and tensor.is_contiguous() for tensor in tensors):
        return order
    strides = [
        [0] * (len(shape) - tensor.dim())
        + [stride if tensor.shape[k] == shape[k - tensor.dim()] else 0 for k, stride in enumerate(tensor.stride())]
        for tensor in tensors
    ]

    def should_swap(inner: int, outer: int) -> bool | None:
        for stride in strides:
            if stride[inner] and stride[outer]:
                if stride[inner] != stride[outer]:
                    return stride[inner] > stride[outer]
                if shape[inner] > shape[outer]:
                    return True
        return None

    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            swap = should_swap(order[earlier], order[moving])
            if swap:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif swap is not None:
                break
    return order


def _like_input(tensors: list[torch.Tensor], shape: Sequence[int]) -> Sequence[int]:
    return _elementwise(tensors[:1], shape)


def _first_result_in(order: Order) -> Rule:
    def rule(arguments: dict[str, Any], results: list[torch.Tensor | None]) -> list[Strides]:
        result = results[0]
        if result is None or result.dim() < 2:
            return []
        strides, step = [0] * result.dim(), 1
        for dim in order([x for x in arguments.values() if isinstance(x, torch.Tensor)], result.shape):
            strides[dim] = step
            step *= max(result.shape[dim], 1)
        return [strides]

    return rule


_OPERATORS: dict[Order, str] = {
    _row_major: "log_sigmoid_forward nll_loss2d_forward normal",
    _like_input: "binary_cross_entropy",
    _memory_format_of_input: """
        native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training channel_shuffle reflection_pad3d replication_pad3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    """,
    _elementwise: """
        copysign div floor_divide heaviside logaddexp logaddexp2 logical_and logical_or logical_xor special_xlog1py
        xlogy
    """,
}

_RULES = {getattr(aten, name): _first_result_in(order) for order, names in _OPERATORS.items() for name in names.split()}


def rule_for(op: Any) -> Rule | None:
    return _RULES.get(getattr(op, "overloadpacket", None))
