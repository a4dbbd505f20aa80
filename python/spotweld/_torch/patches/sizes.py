"""Keeps PyTorch from assuming more, or less, about symbolic sizes than a trace needs."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_impls import _compute_stride
from torch.fx.experimental import _config, symbolic_shapes
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._core import unprofiled
from spotweld._torch.api.operators import Operator
from spotweld._torch.api.symints import example, expression, has_example
from spotweld._torch.patches.copies import Copies, is_contiguous
from spotweld._torch.patches.patching import COMPOSITE, Setting, state
from spotweld._torch.tracing.shape_environment import ShapeEnvironment

aten = torch.ops.aten


def _is_about_small_size(condition: torch.SymBool) -> bool:
    """Whether it compares a constant with a computed size, such as `n - 2`, that is 0 or 1 in the example.

    The way that suits every size may then not suit the example, which broadcasts, say.
    """
    assert condition.node.shape_env is not None
    examples = condition.node.shape_env.backed_var_to_val
    sides = (relation.args for relation in expression(condition).atoms(sympy.Rel))
    sizes = (b if a.is_Integer else a for a, b in sides if a.is_Integer or b.is_Integer)
    return any(not size.is_Symbol and size.xreplace(examples) in (0, 1) for size in sizes)


def asking_the_example() -> contextlib.AbstractContextManager[object]:
    return Setting("", False).applied(_config, "backed_size_oblivious")


def index_by_sign(usual: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """For an index such as `n - 1` or `-n`, whose sign is open, PyTorch would make up a size that data decides."""
    is_indexing = op is aten.slice.Tensor or op is aten.select.int
    indices = filter(has_example, (*args, *kwargs.values()) if is_indexing else ())
    if all(symbolic_shapes.statically_known_true(x >= 0 if example(x) >= 0 else x < 0) for x in indices):
        return usual(mode, op, types, args, kwargs)
    with asking_the_example():
        return usual(mode, op, types, args, kwargs)


def slice_index(usual: Callable[[Any, Any], Any], size: Any, index: Any) -> Any:
    """PyTorch 2.11 gives up on an index that may lie past the end, and makes up a size too."""
    found = usual(size, index)
    if found is not None or example(size) is None or example(index) is None:
        return found
    return torch.sym_min(index, size) if index >= 0 else torch.sym_max(index + size, 0)


def guard_or(usual: Callable[[Any, bool], bool], condition: Any, default: bool) -> bool:
    if not has_example(condition) or not _config.backed_size_oblivious:
        return usual(condition, default)
    answer = default
    if condition.node.hint != default:  # Otherwise no proof could give anything else.
        answer = bool(condition) if _is_about_small_size(condition) else usual(condition, default)
    if isinstance(environment := condition.node.shape_env, ShapeEnvironment):
        environment.note_unguarded(condition, answer)
    return answer


def _examples(numbers: Sequence[Any]) -> list[Any]:
    return [*map(example, numbers)]


def example_has_view(source: torch.Tensor, shape: Sequence[Any]) -> bool | None:
    """Whether eager's `reshape` gives a view at the example's sizes. None if data decides them."""
    sizes, strides, wanted = (_examples(numbers) for numbers in (source.shape, source.stride(), shape))
    if None in (*sizes, *strides, *wanted):
        return None
    return _compute_stride(sizes, strides, torch._prims_common.infer_size(wanted, math.prod(sizes))) is not None


def reshape(_op: Operator, source: torch.Tensor, shape: Sequence[Any]) -> Any:
    """PyTorch's own asks which sizes are 0 or 1, where a view may do."""
    shape = torch._prims_common.infer_size(list(shape), source.numel())
    has_view = example_has_view(source, shape)
    if has_view is False:
        return state(Copies).make(source, torch.contiguous_format, shape)
    with _disable_current_modes():
        always_views = _compute_stride(source.shape, source.stride(), shape, size_oblivious=True) is not None
    if always_views:
        return aten.view(source, shape)
    if has_view is None:
        return aten.reshape.default._op_dk(COMPOSITE, source, shape)
    with asking_the_example():
        return aten.view(source, shape)  # It assumes what makes the example's a view.


def flatten(op: Operator, source: torch.Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    """PyTorch's own would pass `reshape` by."""
    first, last = (torch._prims_common.canonicalize_dim(source.dim(), dim) for dim in (start_dim, end_dim))
    if first >= last:
        return op._op_dk(COMPOSITE, source, start_dim, end_dim)
    sizes = source.shape
    return reshape(op, source, [*sizes[:first], math.prod(sizes[first : last + 1]), *sizes[last + 1 :]])


def contiguous(
    _usual: object, source: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Any:
    """Likewise: it copies unless the example needs no copy."""
    shape, strides = _examples(source.shape), _examples(source.stride())
    has_examples = source._has_symbolic_sizes_strides and None not in (*shape, *strides)
    if has_examples and not is_contiguous(shape, strides, memory_format):
        return contiguous_copy(source, memory_format)
    return torch.Tensor.contiguous(source, memory_format=memory_format)


def contiguous_copy(source: torch.Tensor, memory_format: torch.memory_format) -> Any:
    """Function modes see it, since eager would make no copy of a tensor with other strides."""
    if torch.overrides.has_torch_function_unary(source):
        return torch.overrides.handle_torch_function(contiguous_copy, (source,), source, memory_format)
    return state(Copies).make(source, memory_format)


def linear(op: Operator, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """PyTorch's own asks whether sizes of 0 or 1 make the input contiguous after all."""
    if bias is None or input.dim() <= 2 or torch._prims_common.is_contiguous_or_false(input):
        return unprofiled(op._op_dk, COMPOSITE, input, weight, bias)
    return torch.matmul(input, weight.t()) + bias


def solve(usual: Callable[..., Any], relation: Any, unknown: Any, *args: Any, **kwargs: Any) -> Any:
    """From `a * b == b` PyTorch would conclude that `a` is 1, even where `b` is 0."""
    if isinstance(relation, sympy.Eq) and sympy.expand_mul(relation.lhs - relation.rhs).coeff(unknown).is_zero is None:
        return None
    return usual(relation, unknown, *args, **kwargs)


def _guard_divisor(other: Any, divisor: Any) -> None:
    """PyTorch takes it for granted that a symbolic divisor is not 0. In the user's code, that needs a guard."""
    is_pytorchs = sys._getframe(2).f_globals.get("__name__", "").startswith(("torch.", "spotweld."))
    if not is_pytorchs and isinstance(other, int | torch.SymInt) and has_example(divisor):
        bool(divisor != 0)


def divide(usual: Callable[[Any, Any], Any], number: torch.SymInt, other: Any) -> Any:
    _guard_divisor(other, other)
    return usual(number, other)


def divide_reflected(usual: Callable[[Any, Any], Any], number: torch.SymInt, other: Any) -> Any:
    _guard_divisor(other, number)
    return usual(number, other)


def round_to_tens(usual: Callable[[Any], Any], number: torch.SymInt, ndigits: int | None = None) -> Any:
    """With a guard on the number."""
    return usual(number) if ndigits is None or ndigits >= 0 else round(int(number), ndigits)


def with_plain_scales(resize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`interpolate` passes its scale factors last, and PyTorch's parser refuses symbolic ones. This guards them."""
    *others, scales = args
    if len(others) > 1 and others[1] is None and isinstance(scales, list | tuple):
        args = *others, [float(int(x) if isinstance(x, torch.SymInt) else x) for x in scales]
    return resize(*args, **kwargs)


class Assumptions(NamedTuple):
    """What operators assume of a finished trace's sizes."""

    environment: symbolic_shapes.ShapeEnv
    conditions: list[Any]


def note_assumption(usual: Callable[..., Any], environment: Any, formula: Any, *args: Any, **kwargs: Any) -> Any:
    answer = usual(environment, formula, *args, **kwargs)
    own, conditions = state(Assumptions)
    from_examples = environment is own and formula.free_symbols <= environment.backed_var_to_val.keys()
    if from_examples and formula.free_symbols and environment._maybe_evaluate_static(formula) is None:
        is_truth = isinstance(answer, bool | sympy.logic.boolalg.BooleanAtom)
        conditions.append((formula if answer else sympy.Not(formula)) if is_truth else sympy.Eq(formula, answer))
    return answer
