"""Gives fake results eager's strides.

A trace does so at once, since it decides by them whether `contiguous` or `reshape` copies. The importer does so for
views, and for the operators that it runs again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from spotweld._base.nests import map_leaves
from spotweld._torch.api.fakes import make_fake
from spotweld._torch.api.operators import Operator, bind, mutates
from spotweld._torch.api.symints import example
from spotweld._torch.api.tensors import is_dense
from spotweld._torch.strides.rules import generalize, rule_for


def corrections(
    op: Any, arguments: dict[str, Any], results: Sequence[torch.Tensor | None], sample: Callable[[Any], Any]
) -> Iterator[tuple[int, Sequence[Any]]]:
    """The position of each result whose strides are not eager's, and those strides.

    `sample` gives typical values to the symbols in an argument or result, so that the rules can branch on them.
    """
    rule = rule_for(op, next((x.device.type for x in results if x is not None), "cpu"))
    if rule is None:
        return
    samples = [*map(sample, results)]
    for position, strides in enumerate(rule(map_leaves(sample, arguments), samples)):
        fake, typical = results[position], samples[position]
        if fake is not None and strides is not None and tuple(strides) != typical.stride():
            yield position, strides if typical is fake else generalize(strides, typical, fake)


class _Unknown(Exception):
    pass


def _at_the_example(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        if (number := example(value)) is None and value is not None:
            raise _Unknown
        return number
    if not is_dense(value):
        raise _Unknown
    if not value._has_symbolic_sizes_strides:
        return value
    shape, strides = map_leaves(_at_the_example, (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")


def with_eager_strides(usual: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if mode.is_correcting or rule_for(op) is None or op.is_view or mutates(op):
        return usual(mode, op, types, args, kwargs)
    mode.is_correcting = True
    try:
        result = usual(mode, op, types, args, kwargs)
    finally:
        mode.is_correcting = False
    results = list(result) if isinstance(result, tuple) else [result]
    if not all(type(x) is FakeTensor for x in results) or results[0].dim() < 2:
        return result
    try:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for position, strides in corrections(op, bind(op, args, kwargs), results, _at_the_example):
                if (fake := results[position]).constant is None:
                    results[position] = make_fake(fake.fake_mode, fake.fake_device, fake.dtype, fake.shape, strides, 0)
    except _Unknown:
        return result
    return tuple(results) if isinstance(result, tuple) else results[0]


# A trace never sees these operators, only those that they are made of. So their last step sets the strides.


def max_pool1d(_op: Operator, signal: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Where it needs no gradient, eager has a CPU kernel of its own, whose result is contiguous."""
    result = torch.ops.aten.max_pool1d_with_indices(signal, *args, **kwargs)[0]
    has_kernel = signal.device.type == "cpu" and not result.requires_grad
    return result.clone(memory_format=torch.contiguous_format) if has_kernel else result


def like_fused_attention(query: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Eager's fused kernels lay out their result like the query, which a later `view` may count on."""
    strides = [*map(example, query.stride())]
    if query.dim() != result.dim() or not all(strides):
        return result
    order = sorted(range(query.dim()), key=lambda dim: -strides[dim])
    return result.permute(order).contiguous().permute([*map(order.index, range(query.dim()))])
