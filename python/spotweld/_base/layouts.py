"""Facts about strided layouts."""

from collections.abc import Sequence


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from the first to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False only if no two elements share an address. Unlike the runtime's test, it takes symbolic sizes."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach and all(shape):
            return True
        reach += (size - 1) * stride
    return False
