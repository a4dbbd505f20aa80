"""Every use of PyTorch's private Python APIs. When a release moves one, this is the package to change."""

from spotweld._torch.aot import (
    DynamoSignal,
    FunctionalGraph,
    NeedsGradients,
    functionalize,
    functionalize_again,
    inline_regions,
    is_autocast_enabled,
    needs_gradients,
)
from spotweld._torch.fakes import DataDependent, Fakes, compiling
from spotweld._torch.numbers import Symbolic, as_symbol, has_example, substitute, symbols
from spotweld._torch.operators import (
    Operator,
    Parameter,
    composite_kernel,
    decomposition_tables,
    is_higher_order,
    is_operator,
    mutates,
    parameters,
    prim_in_aten,
)
from spotweld._torch.tensors import (
    WatchedStorage,
    empty_strided,
    is_dense_cpu,
    is_fake,
    storage_id,
    suggests_channels_last,
    version,
    view_base,
)
from spotweld._torch.trees import flatten, unflatten

__all__ = [
    "DataDependent",
    "DynamoSignal",
    "Fakes",
    "FunctionalGraph",
    "NeedsGradients",
    "Operator",
    "Parameter",
    "Symbolic",
    "WatchedStorage",
    "as_symbol",
    "compiling",
    "composite_kernel",
    "decomposition_tables",
    "empty_strided",
    "flatten",
    "functionalize",
    "functionalize_again",
    "has_example",
    "inline_regions",
    "is_autocast_enabled",
    "is_dense_cpu",
    "is_fake",
    "is_higher_order",
    "is_operator",
    "mutates",
    "needs_gradients",
    "parameters",
    "prim_in_aten",
    "storage_id",
    "substitute",
    "suggests_channels_last",
    "symbols",
    "unflatten",
    "version",
    "view_base",
]
