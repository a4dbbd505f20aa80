"""A shorter way to the fake result of a common operator on symbolic sizes.

PyTorch proves each step of finding a layout in SymPy, which takes ten times as long as finding it for numbers. Where a
result's sizes are plain from its operands', the example's sizes give its dtype and the order of its dimensions.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from spotweld._torch.api.operators import is_operator, mutates
from spotweld._torch.api.symints import Symbolic, empty_like_example, example, expression, has_example
from spotweld._torch.api.tensors import is_dense, suggests_channels_last
from spotweld._torch.patches.sizes import asking_the_example

Shape = Callable[..., Sequence[Any] | None]  # Takes the operator's arguments. None leaves the call to PyTorch.


def _of_first(tensor: torch.Tensor, *_args: Any, **_kwargs: Any) -> Sequence[Any]:
    return tensor.shape


def _broadcast(*args: Any, **kwargs: Any) -> Sequence[Any] | None:
    shapes = [x.shape for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    result: list[Any] = []
    for dim in range(-max(map(len, shapes)), 0):
        first, *others = [x[dim] for x in shapes if len(x) >= -dim and expression(x[dim]) != 1] or [1]
        for other in others:
            if expression(other) != expression(first):
                torch._check(other == first)
        result.append(first)
    return result


def _reduced(tensor: torch.Tensor, dim: Any = None, keepdim: bool = False, **_kwargs: Any) -> Sequence[Any] | None:
    if tensor.dim() == 0:
        return []
    if dim is not None and not isinstance(dim, int) and not dim:
        return None  # Operators disagree on what no dimensions mean.
    dims = range(tensor.dim()) if dim is None else [k % tensor.dim() for k in ([dim] if isinstance(dim, int) else dim)]
    return [1 if k in dims else size for k, size in enumerate(tensor.shape) if keepdim or k not in dims]


_OPERATORS: dict[Shape, str] = {  # And every pointwise operator broadcasts.
    _of_first: """
        _log_softmax _softmax _to_copy clone cumprod cumsum empty_like flip full_like ones_like tril triu zeros_like
    """,
    _broadcast: "floor_divide",
    _reduced: "all any mean nansum sum",
}
_SHAPES = {name: shape for shape, names in _OPERATORS.items() for name in names.split()}
_FORMATTED = frozenset(
    getattr(torch.ops.aten, name).default
    for name in ("convolution", "constant_pad_nd", "cat", "reflection_pad2d", "replication_pad2d", "pixel_shuffle")
)


@functools.cache
def _shape_of(op: Any) -> Shape | None:
    if not is_operator(op) or op.namespace != "aten" or mutates(op) or op.is_view or len(op._schema.returns) != 1:
        return None
    return _SHAPES.get(op._opname, _broadcast if torch.Tag.pointwise in op.tags else None)


def _is_typical(mode: FakeTensorMode, argument: Any) -> bool:
    """A symbol whose example is 0 or 1 says nothing of the other sizes."""
    if not isinstance(argument, torch.Tensor):
        items = argument if isinstance(argument, list | tuple) else (argument,)
        return not any(isinstance(x, Symbolic | torch.Tensor) for x in items)
    if type(argument) is not FakeTensor or argument.fake_mode is not mode or not is_dense(argument):
        return False
    sizes_suit = all(expression(size) == 1 or (example(size) or 0) > 1 for size in argument.shape)
    return sizes_suit and None not in map(example, argument.stride())


def _sample(argument: Any) -> Any:
    if not isinstance(argument, FakeTensor):
        return example(argument)
    return FakeTensor(argument.fake_mode, empty_like_example(argument, "meta"), argument.fake_device)


def _generalized(sample: Any, shape: Sequence[Any]) -> torch.Tensor | None:
    """None unless the sample is dense."""
    if type(sample) is not FakeTensor or not is_dense(sample) or list(sample.shape) != [*map(example, shape)]:
        return None
    steps: dict[int, Any] = {1: 1}
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(sample.stride()) if sample.shape[dim] > 1):
        if stride != max(steps):
            return None
        steps[stride * sample.shape[dim]] = steps[stride] * shape[dim]
    if not steps.keys() >= set(sample.stride()):
        return None
    meta = torch.empty_strided(shape, [steps[stride] for stride in sample.stride()], dtype=sample.dtype, device="meta")
    return FakeTensor(sample.fake_mode, meta, sample.fake_device)


def _has_format(argument: Any) -> bool:
    """Whether it is an image whose strides may suggest a memory format, as eager's kernels do or do not see."""
    if not isinstance(argument, FakeTensor) or argument.dim() < 3:
        return False
    shape, strides = [*map(example, argument.shape)], [*map(example, argument.stride())]
    return None not in (*shape, *strides) and strides != [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _laid_out_by_example(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """For a call whose sizes PyTorch has found. Where it cannot prove a memory format, it takes another."""
    flat = pytree.tree_leaves((args, kwargs))
    if type(result) is not FakeTensor or not result._has_symbolic_sizes_strides or not any(map(_has_format, flat)):
        return result
    if not all(_is_typical(mode, x) or (type(x) is torch.SymInt and has_example(x)) for x in flat):
        return result
    sample: Any = mode._dispatch_impl(op, types, *pytree.tree_map(_sample, (args, kwargs)))
    if _is_typical(mode, result):
        general = _generalized(sample, result.shape)
        return result if general is None else general
    # A window that just fits leaves a size of 1 that is larger elsewhere. Its stride still shows the format.
    if sample.numel() == 0 or not suggests_channels_last(sample):
        return result
    strides = torch._prims_common.make_channels_last_strides_for(result.shape)
    meta = torch.empty_strided(result.shape, strides, dtype=sample.dtype, device="meta")
    return FakeTensor(mode, meta, sample.fake_device)


def _guard_failure(call: Callable[[], object], arguments: Sequence[Any]) -> None:
    """For a call that raises at the example's sizes. What follows from that holds only where it raises too."""
    with contextlib.suppress(Exception), asking_the_example():
        call()
        for size in (size for x in arguments if isinstance(x, torch.Tensor) for size in x.shape):
            int(size)


def by_example(usual: Callable[..., Any], mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    shape_of, given = _shape_of(op), (*args, *kwargs.values())
    symbolic = shape_of is not None and any(getattr(x, "_has_symbolic_sizes_strides", False) for x in given)
    if shape_of and symbolic and all(_is_typical(mode, x) for x in given):
        samples = tuple(map(_sample, args)), {name: _sample(x) for name, x in kwargs.items()}
        try:
            sample = mode._dispatch_impl(op, types, *samples)
        except Exception:
            _guard_failure(lambda: usual(mode, op, types, args, kwargs), given)
            raise
        if (shape := shape_of(*args, **kwargs)) is not None and (result := _generalized(sample, shape)) is not None:
            return result
    if op is torch.ops.aten.convolution.default and has_example(channels := args[0].shape[1]):
        bool(channels == 0)  # A guard: eager's result then has no channels either, which PyTorch assumes away.
    result = usual(mode, op, types, args, kwargs)
    return _laid_out_by_example(mode, op, types, args, kwargs, result) if op in _FORMATTED else result
