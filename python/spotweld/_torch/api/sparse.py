"""A sparse matrix, in COO or CSR layout, as the dense tensors that it is made of."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

PART_NAMES = {"sparse_coo": ("indices", "values"), "sparse_csr": ("crow_indices", "col_indices", "values")}


class Parts(NamedTuple):
    layout: str
    tensors: tuple[Tensor, ...]  # As in PART_NAMES.
    is_transposed: bool = False  # Whether they describe the matrix's transpose.


_known = WeakIdKeyDictionary()  # For each matrix: what would show a change to it, and its parts.


def _outside_any_trace() -> contextlib.AbstractContextManager[object]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def _has_numbers(matrix: Tensor) -> bool:
    """And no dense blocks, as its entries."""
    with _outside_any_trace():
        return matrix.dense_dim() == 0


def layout_of(matrix: Any) -> str | None:
    """None for all but a sparse matrix of float32 or float64 numbers."""
    if not issubclass(type(matrix), Tensor):
        return None
    with torch._C.DisableTorchFunction():
        if matrix.layout == torch.strided:
            return None
        layout = str(matrix.layout).removeprefix("torch.")
        is_plain = layout in PART_NAMES and matrix.dim() == 2 and matrix.dtype in (torch.float32, torch.float64)
        return layout if is_plain and (isinstance(matrix, FunctionalTensor) or _has_numbers(matrix)) else None


def _version(matrix: Tensor) -> int:
    return 0 if matrix.is_inference() else matrix._version


def remember(matrix: Tensor, parts: Parts) -> Tensor:
    """For a traced matrix."""
    _known[matrix] = _version(matrix), parts
    return matrix


def parts_of(matrix: Any) -> Parts | None:
    """The same objects each time, until the matrix changes. Those of a traced one must have been remembered."""
    if type(matrix) is FunctionalTensor:
        mark, parts = _known.get(matrix, (None, None))
        return parts if parts is not None and mark == _version(matrix) else None
    if (layout := layout_of(matrix)) is None or matrix.requires_grad:  # Its gradient would be sparse.
        return None
    mark, parts = _known.get(matrix, (None, None))
    with torch._C.DisableTorchFunction(), _outside_any_trace():
        if layout == "sparse_coo":
            tensors: tuple[Tensor, ...] = matrix._indices(), matrix._values()
        else:
            tensors = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        if mark != (now := [(x.data_ptr(), x.shape, x.dtype) for x in tensors]):
            parts = Parts(layout, tuple(x.detach() for x in tensors))  # A view would keep the matrix alive.
            _known[matrix] = now, parts
    return parts  # type: ignore[no-any-return]


def part_of(position: int, matrix: Any) -> Tensor | None:
    parts = parts_of(matrix)
    return parts.tensors[position] if parts is not None and position < len(parts.tensors) else None


def form_of(matrix: Tensor) -> tuple[Any, ...]:
    """All else that `assemble` needs."""
    return layout_of(matrix), tuple(matrix.shape), matrix.is_sparse and matrix.is_coalesced()


def assemble(form: tuple[Any, ...], tensors: Sequence[Any]) -> Tensor:
    layout, shape, is_coalesced = form
    options = {"is_coalesced": is_coalesced} if layout == "sparse_coo" else {}
    matrix: Tensor = getattr(torch, f"{layout}_tensor")(*tensors, shape, check_invariants=False, **options)
    return remember(matrix, Parts(layout, tuple(tensors))) if isinstance(matrix, FunctionalTensor) else matrix


def copy_for_alias(usual: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Fake tensors have no values to share."""
    is_sparse_alias = op is torch.ops.aten.alias.default and args[0].layout != torch.strided
    return usual(mode, torch.ops.aten.clone.default if is_sparse_alias else op, types, args, kwargs)
