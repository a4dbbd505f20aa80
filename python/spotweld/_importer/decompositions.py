"""Chooses how to write an operator that the compiler has no rule for in terms of other operators."""

from collections.abc import Callable
from typing import Any

from spotweld import _core
from spotweld._importer import quantized, transformer
from spotweld._torch.api import flex_attention
from spotweld._torch.api.operators import Operator, composite_kernel, decomposition_tables, prim_in_aten

_HAS_RULE = frozenset(_core.operator_names())
_OWN: dict[str, Callable[..., Any]] = {
    "aten._native_multi_head_attention.default": transformer.multi_head_attention,
    "aten._transformer_encoder_layer_fwd.default": transformer.encoder_layer,
    "flex_lib.zeros_and_scatter.default": flex_attention.add_into_zeros,
}


def may_compile(op: Operator) -> bool:
    """Whether it has a rule or a decomposition, which may yet refuse a call."""
    return str(op) in _HAS_RULE or bool(candidates(op))


def candidates(op: Operator) -> list[Callable[..., Any]]:
    """Functions that take the operator's arguments, best first.

    The first whose operators are all native, or can be decomposed in turn, is used. One may decline by raising or by
    returning NotImplemented.
    """
    if str(op) in _HAS_RULE:
        return []  # A rule refuses what eager rejects, and a decomposition might well accept that.
    found = [_OWN.get(str(op)), quantized.decomposition(op)]
    found += [table.get(op) for table in decomposition_tables()]
    found += [composite_kernel(op), prim_in_aten(op)]
    return [function for function in found if function is not None]
