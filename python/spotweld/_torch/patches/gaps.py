"""Gaps between a tensor's dimensions, which make `reshape` and `contiguous` copy, but may close at other sizes.

`x[:, :k]` has one unless `k` is the length of `x`'s rows. Sizes of 1 close gaps too, which `copies` sees to.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from spotweld._torch.api.symints import example, expression


def memory_order(rank: int, order: torch.memory_format) -> Sequence[int]:
    """The dimensions, from the outermost in memory."""
    return range(rank) if order == torch.contiguous_format else [0, *range(2, rank), 1]


def conditions_for_copy(
    source: torch.Tensor, order: torch.memory_format, shape: Sequence[Any] | None, may_close: bool = False
) -> list[Any]:
    """Where these hold and no size is 1, eager copies as it does for the example. No shape stands for `contiguous`.

    With `may_close`, they allow the view that eager gives once the gap has closed.
    """
    if (environment := _environment(source, shape)) is None:
        return []
    examples = environment.backed_var_to_val
    found = (x for x in _reasons(source, order, shape) if all(term.xreplace(examples) != 0 for term in x))
    open_terms = min(
        ([term for term in reason[may_close:] if _may_vanish(term)] for reason in found), key=len, default=[]
    )
    return [sympy.Ne(term, 0) for term in open_terms]


def guard_copy(source: torch.Tensor, order: torch.memory_format, shape: Sequence[Any] | None) -> None:
    for condition in conditions_for_copy(source, order, shape):
        _environment(source, shape).evaluate_expr(condition)


def closes_to_contiguous(source: torch.Tensor) -> bool:
    """Whether the tensor has one gap at most, without which it would be contiguous."""
    dims = [(example(a) or 0, example(b) or 0) for a, b in zip(source.shape, source.stride(), strict=True)]
    pairs = itertools.pairwise([*(dim for dim in dims if dim[0] > 1), (1, 1)])
    gaps = [outer != size * stride for (_, outer), (size, stride) in pairs]
    return not any(gaps[-1:]) and sum(gaps) <= 1


def _environment(source: torch.Tensor, shape: Sequence[Any] | None) -> Any:
    """None if all sizes are constants, or data decides one."""
    numbers: list[Any] = [x for x in (*source.shape, *source.stride(), *(shape or ())) if isinstance(x, torch.SymInt)]
    return numbers[0].node.shape_env if numbers and None not in map(example, numbers) else None


def _reasons(source: torch.Tensor, order: torch.memory_format, shape: Sequence[Any] | None) -> Iterator[list[Any]]:
    """Each is a list of terms that starts with a gap, and forces a copy if none of them is 0."""
    long = [dim for dim in memory_order(source.dim(), order) if example(source.shape[dim]) != 1]
    sizes, strides = ([sympy.sympify(expression(x[dim])) for dim in long] for x in (source.shape, source.stride()))
    if shape is None:
        for k, stride in enumerate(strides):
            yield [stride - math.prod(sizes[k + 1 :])]
        return
    # A gap does no harm between two of the new dimensions.
    blocks = [math.prod(map(expression, shape[k:])) for k in range(1, len(shape))]
    for k in range(1, len(long)):
        yield [strides[k - 1] - sizes[k] * strides[k], *(math.prod(sizes[k:]) - block for block in blocks)]


def _may_vanish(term: Any) -> bool:
    large = {x: 2 + sympy.Dummy(integer=True, nonnegative=True) for x in term.free_symbols}
    return sympy.expand(term.xreplace(large)).is_zero is not False
