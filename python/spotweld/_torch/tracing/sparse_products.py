"""Traces a sparse matrix times a dense one as a gather and a scatter of the matrix's parts.

That happens above autograd, which so finds the gradients of the values. A traced matrix is made all the same, for any
other use, and is dropped from the graph if it has none.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spotweld._torch.api import sparse
from spotweld._torch.api.sparse import Parts

# The ranks that each takes on the right.
_PRODUCTS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((torch.mm, Tensor.mm, torch.spmm, torch.sparse.mm), (2,)),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), (1, 2)),
    **dict.fromkeys((torch.mv, Tensor.mv), (1,)),
}
_SUMS = (torch.addmm, Tensor.addmm, torch.sparse.addmm)
_MAKERS = {torch.sparse_coo_tensor: "sparse_coo", torch.sparse_csr_tensor: "sparse_csr"}
_TRANSPOSES = (torch.t, Tensor.t, Tensor.T, Tensor.mT)
_COPIES = (Tensor.coalesce, Tensor.to_sparse_csr)


def _is_dense_like(value: Any, matrix: Tensor) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and (value.dtype, value.device) == (matrix.dtype, matrix.device)


def _times(parts: Parts, height: Any, dense: Tensor) -> Tensor:
    *positions, values = parts.tensors
    if parts.layout == "sparse_coo":
        rows, columns = positions[0].unbind()
    else:
        starts, columns = positions
        entries = torch.arange(columns.shape[0], dtype=starts.dtype, device=starts.device)
        rows = torch.searchsorted(starts, entries, right=True) - 1
    if parts.is_transposed:
        rows, columns = columns, rows
    terms = dense.index_select(0, columns) * (values if dense.dim() == 1 else values[:, None])
    return dense.new_zeros((height, *dense.shape[1:])).index_add(0, rows, terms)


class SparseProducts:
    def __init__(self, is_changed: Callable[[Tensor], bool]) -> None:
        """`is_changed` says whether the trace has written to a real tensor."""
        self._is_changed = is_changed

    def _parts(self, value: Any) -> Parts | None:
        parts = sparse.parts_of(value)
        return None if parts is None or self._is_changed(value) else parts

    def _product(self, left: Any, right: Any, ranks: tuple[int, ...], func: Any = None) -> Tensor | None:
        if (parts := self._parts(left)) and _is_dense_like(right, left) and right.dim() in ranks:
            torch._check(left.shape[1] == right.shape[0], lambda: "the matrices cannot be multiplied")
            return _times(parts, left.shape[0], right)
        if (parts := self._parts(right)) and _is_dense_like(left, right) and left.dim() == 2 and 2 in ranks:
            torch._check(left.shape[1] == right.shape[0], lambda: "the matrices cannot be multiplied")
            product = _times(parts._replace(is_transposed=not parts.is_transposed), right.shape[1], left.T).T
            return product if right.is_sparse or func is torch.sparse.mm else product.contiguous()  # As in eager.
        return None

    def replace(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None unless the call is such a product."""
        if func in _PRODUCTS and len(args) == 2 and not kwargs:
            return self._product(args[0], args[1], _PRODUCTS[func], func)
        if func in _SUMS and len(args) == 3 and kwargs.keys() <= {"alpha", "beta"} and sparse.layout_of(args[1]):
            fits = _is_dense_like(args[0], args[1]) and args[0].dim() == 2
            if fits and (product := self._product(args[1], args[2], (2,))) is not None:
                product, beta = product.mul(kwargs.get("alpha", 1)), kwargs.get("beta", 1)
                return product if beta == 0 else product.add(args[0].expand_as(product), alpha=beta)
        return None

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Remembers the parts of a matrix that the call has made."""
        if (layout := sparse.layout_of(result)) is None:
            return
        if func in _MAKERS:
            names = sparse.PART_NAMES[layout]
            given: list[Any] = [*args, *(kwargs.get(name) for name in names[len(args) :])][: len(names)]
            if all(isinstance(x, Tensor) and x.device == result.device for x in given) and given[-1].dim() == 1:
                positions = [x.long() if layout == "sparse_coo" else x for x in given[:-1]]
                sparse.remember(result, Parts(layout, (*positions, given[-1].to(result.dtype))))
        elif args and result is not args[0] and (parts := self._parts(args[0])):
            if func in _TRANSPOSES or getattr(func, "__self__", None) in _TRANSPOSES:
                sparse.remember(result, parts._replace(is_transposed=not parts.is_transposed))
            elif func in _COPIES:  # Entries that repeat a position add up in a product too.
                sparse.remember(result, parts._replace(tensors=tuple(x.clone() for x in parts.tensors)))
