"""The strides that eager's kernels give their results, for the operators whose fake results have others."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_impls import _compute_stride

from spotweld._torch.api.operators import is_operator
from spotweld._torch.api.symints import empty_like_example
from spotweld._torch.api.tensors import is_mask, suggests_channels_last

Strides = Sequence[int] | None  # None keeps what the fake tensor has.

# A rule takes every argument of the schema by name, with fake tensors for tensors, and the flat fake results (None for
# one that is no native tensor). It gives strides for each result. Whatever follows is then worked out again.
Rule = Callable[[dict[str, Any], list[torch.Tensor | None]], list[Strides]]

# The strides of the first result and of others of its shape, given the call's arguments and that result.
Layout = Callable[[dict[str, Any], torch.Tensor], Strides]

# The strides of dimensions of size 1 count too: later operators take them as a hint of the memory format.


def _dense(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """`order` lists the dimensions from the innermost in memory."""
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return strides


def _row_major(_arguments: object, result: torch.Tensor) -> list[int]:
    return _dense(result.shape, range(result.dim() - 1, -1, -1))


def _channels_last(result: torch.Tensor) -> list[int]:
    return _dense(result.shape, [1, *range(result.dim() - 1, 1, -1), 0])


def _is_dense(shape: Sequence[int], strides: Sequence[int], dense: Sequence[int] | None = None) -> bool:
    """In the order of `dense`, or else in any."""
    dense = dense or _dense(shape, sorted(range(len(shape)), key=strides.__getitem__))
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


def _sorted_like(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> list[int]:
    """Each pair of dimensions is ordered by the first operand that moves along both."""

    def should_swap(inner: int, outer: int) -> bool | None:
        for strides in operands:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] > strides[outer]
                if shape[inner] > shape[outer]:
                    return True
        return None

    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            swap = should_swap(order[earlier], order[moving])
            if swap:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif swap is not None:
                break
    return _dense(shape, order)


def _broadcast(shape: Sequence[int], strides: Sequence[int], to: Sequence[int]) -> list[int]:
    rank = len(shape)
    return [0] * (len(to) - rank) + [stride * (shape[k] == to[k - rank]) for k, stride in enumerate(strides)]


def _of_copy(tensor: torch.Tensor) -> Sequence[int]:
    shape, strides = tensor.shape, tensor.stride()
    return strides if _is_dense(shape, strides) else _sorted_like(shape, [strides])


def _first_tensor(arguments: dict[str, Any]) -> torch.Tensor:
    return next(x for x in arguments.values() if isinstance(x, torch.Tensor))


def _like_input(arguments: dict[str, Any], _result: torch.Tensor) -> Strides:
    preserves = arguments.get("memory_format") in (None, torch.preserve_format)
    return _of_copy(_first_tensor(arguments)) if preserves else None


def _memory_format_of_input(arguments: dict[str, Any], result: torch.Tensor) -> Strides:
    suggested = suggests_channels_last(_first_tensor(arguments))
    return _channels_last(result) if suggested else _row_major(arguments, result)


def _elementwise(arguments: dict[str, Any], result: torch.Tensor) -> Strides:
    """As eager's TensorIterator, which first copies each operand that it must convert."""
    shape = result.shape
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    common = result.dtype
    if common == torch.bool and "other" in arguments:
        common = torch.result_type(arguments["self"], arguments["other"])
    strides = [
        _of_copy(x) if common not in (x.dtype, torch.bool) and name != "condition" else x.stride()
        for name, x in tensors.items()
    ]
    has_number = any(name in arguments and name not in tensors for name in ("self", "other"))
    if not has_number and all(x.shape == shape for x in tensors.values()):
        for dense in (_row_major(arguments, result), *([_channels_last(result)] if len(shape) == 4 else [])):
            if all(_is_dense(shape, own, dense) for own in strides):
                return dense
        if _is_dense(shape, strides[0]) and all(tuple(own) == tuple(strides[0]) for own in strides):
            return strides[0]
    pairs = zip(tensors.values(), strides, strict=True)
    return _sorted_like(shape, [_broadcast(x.shape, own, shape) for x, own in pairs])


def _reversed_elementwise(arguments: dict[str, Any], result: torch.Tensor) -> Strides:
    return _elementwise(dict(reversed(arguments.items())), result)


def _indexed(arguments: dict[str, Any], result: torch.Tensor) -> Strides:
    """Ordered by the source along the dimensions that stay, and by the indices along theirs."""
    indices = {dim: index for dim, index in enumerate(arguments["indices"]) if index is not None}
    if any(map(is_mask, indices.values())):
        return None
    kept = [stride for dim, stride in enumerate(arguments["self"].stride()) if dim not in indices]
    count = result.dim() - len(kept)
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    own = result.shape[start : start + count]
    operands = [[*kept[:start], *[0] * count, *kept[start:]]]
    for index in indices.values():
        shape = [*[1] * start, *own, *[1] * (len(kept) - start)]
        strides = [0] * start + _broadcast(index.shape, index.stride(), own) + [0] * (len(kept) - start)
        step = strides[start + count - 1] if count else 1
        for dim in reversed(range(len(shape))):  # Eager reshapes the index, which gives strides to the sizes of 1.
            strides[dim] = step if shape[dim] == 1 else strides[dim]
            step = strides[dim] * shape[dim]
        operands.append(_broadcast(shape, strides, result.shape))
    return _sorted_like(result.shape, operands)


def _expanded(arguments: dict[str, Any], result: torch.Tensor) -> Strides:
    """A new dimension of size 1 steps over the one inside it."""
    source = arguments["self"]
    strides = _broadcast(source.shape, source.stride(), result.shape)
    for dim in reversed(range(result.dim() - source.dim() if source.dim() else 0)):
        strides[dim] = strides[dim + 1] * result.shape[dim + 1] * (result.shape[dim] == 1)
    return strides


def _viewed(arguments: dict[str, Any], result: torch.Tensor) -> Strides:
    """The trace keeps the stride of a dimension of size 1, which eager works out anew."""
    source = arguments["self"]
    if 1 not in result.shape:
        return None
    strides = _compute_stride(source.shape, source.stride(), result.shape)
    return None if strides is None else [*map(int, strides)]


def _rolled(arguments: dict[str, Any], result: torch.Tensor) -> Strides:
    """For each dimension, eager concatenates two parts, and keeps a memory format that both suggest."""
    strides = arguments["self"].stride()
    for shift, dim in zip(arguments["shifts"], arguments["dims"], strict=False):
        whole = torch.empty_strided(result.shape, strides, device="meta")
        size = result.shape[dim]
        if not all(suggests_channels_last(whole.narrow(dim, 0, n)) for n in (shift % size, size - shift % size)):
            return _row_major(arguments, result)
        strides = _channels_last(result)
    return strides if arguments["dims"] else _row_major(arguments, result)


def _padded(arguments: dict[str, Any], result: torch.Tensor) -> Strides:
    """If nothing is added, eager clones what is left."""
    if any(amount > 0 for amount in arguments["pad"]):
        return _memory_format_of_input(arguments, result)
    return _of_copy(torch.empty_strided(result.shape, arguments["self"].stride(), device="meta"))


def _convolved(arguments: dict[str, Any], _result: torch.Tensor) -> Strides:
    """Some of eager's kernels copy each group, and a copy with one number for each image has lost its memory format."""
    image, groups = arguments["input"], arguments["groups"]
    if groups == 1 or math.prod(image.shape[1:]) != groups:
        return None
    # Which kernel runs depends on the machine, so eager is asked.
    real = (empty_like_example(x, "cpu") if torch.is_tensor(x) else x for x in arguments.values())
    strides: Strides = torch.ops.aten.convolution.default(*real).stride()
    return strides


def _of_base(arguments: dict[str, Any], _result: torch.Tensor) -> Strides:
    """Eager keeps even the gaps of what it scatters into, unless that is expanded."""
    base = arguments["self"]
    return (
        _of_copy(base)
        if any(size > 1 and not step for size, step in zip(base.shape, base.stride(), strict=True))
        else None
    )


_OPERATORS: dict[Layout, str] = {
    _row_major: """
        _log_softmax _softmax index_add index_copy isin log_sigmoid_forward masked_fill native_layer_norm
        nll_loss2d_forward normal pow.Scalar rrelu_with_noise_functional tril triu
        avg_pool3d _adaptive_avg_pool3d grid_sampler_2d grid_sampler_3d
    """,
    _like_input: """
        _to_copy binary_cross_entropy clone deg2rad empty_like fill flip full_like index_fill index_put nan_to_num
        ones_like rad2deg sort zero zeros_like _scaled_dot_product_flash_attention_for_cpu
    """,
    _memory_format_of_input: """
        native_group_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
        _batch_norm_no_update _native_batch_norm_legit_no_training channel_shuffle reflection_pad3d replication_pad3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa
        avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d max_pool2d_with_indices max_pool3d_with_indices
        reflection_pad2d replication_pad2d max_unpool2d
    """,
    _elementwise: "floor_divide",  # And every other operator that is tagged as pointwise.
    _reversed_elementwise: "rsub",
    _of_base: "diagonal_scatter select_scatter slice_scatter",
    _expanded: "expand",
    _viewed: "view.default _unsafe_view",
    _rolled: "roll",
    _padded: "constant_pad_nd",
    _convolved: "convolution",
    _indexed: "index.Tensor _unsafe_index",
}
_LAYOUTS = {f"aten.{name}": layout for layout, names in _OPERATORS.items() for name in names.split()}

# These choose their layout within the CPU's kernel. The rest do so in code that all devices share: TensorIterator, a
# composite, or the meta function of a structured kernel. (On a GPU, only Spotweld calls the CPU's attention operator.)
_ONLY_ON_CPU = """
    native_group_norm native_layer_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _batch_norm_no_update _native_batch_norm_legit_no_training convolution channel_shuffle roll
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d grid_sampler_2d grid_sampler_3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool3d_with_indices max_unpool2d
    binary_cross_entropy log_sigmoid_forward nll_loss2d_forward rrelu_with_noise_functional
""".split()  # noqa: SIM905


@functools.cache
def rule_for(op: Any, device: str = "cpu") -> Rule | None:
    """`device` is the type of the results' device."""
    if not is_operator(op) or op.namespace != "aten" or (device != "cpu" and op._opname in _ONLY_ON_CPU):
        return None
    by_tag = _elementwise if torch.Tag.pointwise in op.tags else None
    layout = _LAYOUTS.get(str(op), _LAYOUTS.get(str(op.overloadpacket), by_tag))
    if layout is None:
        return None

    def rule(arguments: dict[str, Any], results: list[torch.Tensor | None]) -> list[Strides]:
        result = results[0]
        if result is None or result.dim() < 2 or result.numel() == 0:
            return []
        strides = layout(arguments, result)
        return [strides if x is not None and x.shape == result.shape else None for x in results]

    return rule


def generalize(strides: Sequence[int], sample: torch.Tensor, fake: torch.Tensor) -> list[Any]:
    """Strides for `fake` that are laid out as `strides` are for its sample."""
    general: list[Any] = list(fake.stride())
    steps: dict[int, Any] = {0: 0, 1: 1}
    moving = sorted((dim for dim in range(fake.dim()) if sample.shape[dim] > 1), key=strides.__getitem__)
    dense = all(strides[dim] == math.prod(sample.shape[k] for k in moving[:n]) for n, dim in enumerate(moving))
    reordered = any(strides[dim] != sample.stride(dim) for dim in moving)  # A view may be dense in the sample alone.
    for dim in moving:
        general[dim] = steps[strides[dim]] if dense and reordered else general[dim]
        steps |= {strides[dim]: general[dim], strides[dim] * sample.shape[dim]: general[dim] * fake.shape[dim]}
    # A dimension of size 1 only hints at a memory format.
    units = (dim for dim in range(fake.dim()) if type(fake.shape[dim]) is int and fake.shape[dim] == 1)
    for dim in units:
        general[dim] = steps.get(strides[dim], strides[dim])
    return general
