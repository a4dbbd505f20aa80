"""Finds which of the arguments that share a storage have an element in common, for AOTAutograd to merge them."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld._torch.api.compatibility import ASKS_OVERLAP_AT_EACH_CALL
from spotweld._torch.api.fakes import Untraceable

_MAX_STEPS = 10_000  # Of the search for one pair. Beyond that they count as overlapping, which is always right.


def _may_sum_to(total: int, terms: Sequence[tuple[int, int]]) -> bool:
    """Whether it is a sum of strides, each taken at most `count` times. The (stride, count) terms are descending."""
    reaches = [sum(stride * count for stride, count in terms[k + 1 :]) for k in range(len(terms))]
    totals = {total}
    for (stride, count), reach in zip(terms, reaches, strict=True):
        choices = {x: range(max(-((reach - x) // stride), 0), min(x // stride, count) + 1) for x in totals}
        if sum(map(len, choices.values())) > _MAX_STEPS:
            return True
        totals = {x - stride * times for x, own in choices.items() for times in own}
    return 0 in totals


def may_share_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Of one storage. It asks whether steps from the first byte of `a` can meet steps back from the last of `b`."""
    if a.numel() == 0 or b.numel() == 0:
        return False

    def terms(x: torch.Tensor) -> list[tuple[int, int]]:
        pairs = zip(x.stride(), x.shape, strict=True)
        return [(1, x.element_size() - 1), *((step * x.element_size(), size - 1) for step, size in pairs if step)]

    counts: collections.Counter[int] = collections.Counter()
    for stride, count in (*terms(a), *terms(b)):
        counts[stride] += count
    first, other_first = (int(x.storage_offset()) * x.element_size() for x in (a, b))
    last = other_first + sum(stride * count for stride, count in terms(b))
    return _may_sum_to(last - first, sorted(counts.items(), reverse=True))


def find_exactly(usual: Callable[..., Any], tensors: Sequence[torch.Tensor], symbolic: bool) -> set[int]:
    """For fixed sizes. PyTorch's own test takes some matrices for disjoint that are not, such as `x` and `x[1:]`."""
    pairs = itertools.combinations(enumerate(tensors), 2)
    found = {k for (i, a), (j, b) in pairs if may_share_bytes(a, b) for k in (i, j)}
    if found and ASKS_OVERLAP_AT_EACH_CALL and not usual(tensors, symbolic=symbolic):
        raise Untraceable("a call would not merge its overlapping arguments")
    return found


def find_symbolically(usual: Callable[..., Any], tensors: Sequence[torch.Tensor], symbolic: bool) -> Any:
    """Python sees a size that has become a constant as a plain int, but C++ still needs the symbolic way."""
    return usual(tensors, symbolic=symbolic or any(x._has_symbolic_sizes_strides for x in tensors))
