"""Symbolic numbers."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max

Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool


def expression(number: Any, original: bool = False) -> Any:
    """A symbolic number's formula, which can be compared and hashed without making PyTorch assume anything.

    The `original` still has the symbols that the trace has since found equal to something else.
    """
    if not isinstance(number, Symbolic):
        return number
    formula: Any = number.node._expr if original else number.node.expr
    return int(formula) if formula.is_Integer else formula


def symbols(number: object) -> frozenset[Any]:
    return frozenset(number.node.expr.free_symbols) if isinstance(number, Symbolic) else frozenset()


def as_symbol(number: object) -> Any | None:
    """The symbol that is all there is to the number, if so."""
    return number.node.expr if isinstance(number, Symbolic) and number.node.expr.is_Symbol else None


def example(number: Any) -> Any:
    """Its value in the call that is being traced. None if data decides."""
    return number.node.hint if isinstance(number, Symbolic) else number


def empty_like_example(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """With the sizes and strides that it has in the call that is being traced."""
    shape, strides = [*map(example, tensor.shape)], [*map(example, tensor.stride())]
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=device)


def is_always_packed(tensor: torch.Tensor) -> bool:
    """Whether its formulas show that it has neither gaps nor overlaps at any size. Asking makes no assumption."""
    sizes = [sympy.sympify(expression(size)) for size in tensor.shape]
    with_elements = {Max(1, size): size for size in sizes}
    strides = (sympy.sympify(expression(stride)).xreplace(with_elements).expand() for stride in tensor.stride())
    dims = [(stride, size) for stride, size in zip(strides, sizes, strict=True) if size != 1]
    step = sympy.Integer(1)
    while (inner := next((dim for dim in dims if dim[0] == step), None)) is not None:
        dims.remove(inner)
        step = (step * inner[1]).expand()
    return not dims


def has_example(number: object) -> bool:
    """Whether the number comes from the caller's Python values and not from a tensor's data."""
    return isinstance(number, Symbolic) and number.node.hint is not None


def product_fits(first: Any, second: Any, limit: int) -> Any:
    """The condition that two formulas' product is within the limit, in terms that stay within it themselves."""
    return abs(second) <= FloorDiv(limit, Max(1, abs(first)))


def substitute(
    number: int | torch.SymInt, values: Mapping[Any, int | float], memo: dict[Any, int | None]
) -> int | None:
    """None if it still depends on data."""
    if isinstance(number, int):
        return number
    expression = number.node.expr
    if expression not in memo:
        known = expression.free_symbols <= values.keys()
        memo[expression] = int(expression.subs({s: values[s] for s in expression.free_symbols})) if known else None
    return memo[expression]
