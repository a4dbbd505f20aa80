"""Traces `torch.linalg.lstsq`, which PyTorch cannot, as a QR factorisation or a pseudoinverse."""

from typing import Any

import torch
from torch import Tensor

from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.operators import Operator, bind

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


def _by_reflections(a: Tensor, b: Tensor) -> Any:
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = torch.linalg.qr(a if is_tall else a.mT)
    info = (r.diagonal(0, -2, -1) == 0).any(-1).int()
    torch.ops.aten._linalg_check_errors(info, "torch.linalg.lstsq", is_matrix=a.dim() == 2)
    if is_tall:
        return torch.linalg.solve_triangular(r, q.mT @ b, upper=True)
    return q @ torch.linalg.solve_triangular(r.mT, b, upper=False)


def _check(a: Tensor, b: Tensor, driver: str) -> None:
    torch._check(driver in _DRIVERS, lambda: f"torch.linalg.lstsq: parameter `driver` should be one of {_DRIVERS}")
    torch._check(a.is_cpu or driver == "gels", lambda: "torch.linalg.lstsq: `driver` must be 'gels' on CUDA")
    torch._check(a.dim() >= 2, lambda: "torch.linalg.lstsq: input must have at least 2 dimensions.")
    torch._check(a.dim() - b.dim() in (0, 1), lambda: "torch.linalg.lstsq: input.dim() - other.dim() must be 0 or 1")
    torch._check(a.dtype == b.dtype, lambda: "torch.linalg.lstsq: Expected input and other to have the same dtype")
    if a.is_complex() or a.numel() == 0 or b.numel() == 0:
        raise Untraceable("it gives torch.linalg.lstsq a complex or empty matrix")


def solve(op: Operator, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given = bind(op, args, kwargs)
    a, b, cutoff = given["self"], given["b"], given["rcond"]
    driver = (given["driver"] or ("gelsy" if a.is_cpu else "gels")).lower()
    _check(a, b, driver)
    rows, columns = a.shape[-2:]
    holds_vectors = b.dim() == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if holds_vectors else b
    torch._check(b.shape[-2] == rows, lambda: "torch.linalg.lstsq: input.size(-2) should match other.size(-2)")
    a = a.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)

    residuals, rank, values = a.new_empty(0), a.new_empty(0, dtype=torch.int64), a.new_empty(0)
    if driver == "gels":
        x = _by_reflections(a, b)
    else:
        roundoff = torch.finfo(a.dtype).eps
        if cutoff is None:
            cutoff = roundoff * torch.sym_max(rows, columns)
        elif cutoff < 0:
            cutoff = 0 if driver == "gelsy" else roundoff
        cutoff = a.new_full((), cutoff, dtype=torch.float64)
        x = torch.linalg.pinv(a, rtol=cutoff) @ b
        spectrum = torch.linalg.svdvals(a.detach())
        rank = (spectrum > cutoff * spectrum[..., :1]).sum(-1)
        values = values if driver == "gelsy" else spectrum
    if driver != "gelsy" and rows > columns:
        residuals = (a @ x - b).square().sum(-2)
        if driver != "gels":  # Eager gives residuals only if the rank is full.
            if a.dim() > 2:
                raise Untraceable(f"data decides the shape of lstsq's residuals for a batch with driver={driver!r}")
            residuals = residuals[(rank == columns).expand_as(residuals)]
    # LAPACK solves in place, in columns that have room for the right side too.
    x = torch.nn.functional.pad(x.mT, (0, torch.sym_max(rows - columns, 0))).contiguous()[..., :columns].mT
    return x.squeeze(-1) if holds_vectors else x, residuals, rank, values
