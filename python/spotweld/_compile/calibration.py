"""Finds how to round each weight so that its layer's results change least on sample inputs.

The result is a correction to add to the weight, which the compiler's plain rounding then leaves as it is.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any

import torch

from spotweld import _core
from spotweld._base import progress
from spotweld._base.errors import UnsupportedError
from spotweld._compile.surveying import Survey
from spotweld._importer.corrections import Correction
from spotweld._runtime import watching
from spotweld._runtime.watching import Fallback, Origin, Run

# Samples fix the correlations between channels only if there are enough, so each channel's own moment is raised by as
# much as this many more samples for each channel would add. Chosen for the least KL divergence of a language model.
_SAMPLES_PER_CHANNEL = 0.5
_FLOOR = 0.01  # Of the mean moment. It is added too, for channels that no sample has used.


@dataclasses.dataclass
class _Use:
    """A matrix within a weight, with the moments of all activations that it has met."""

    layer: _core.Layer
    matrix: _core.Matrix
    _sum: torch.Tensor | float = 0.0
    _rows: list[torch.Tensor] = dataclasses.field(default_factory=list)  # Until their moments would be smaller.

    def add(self, statistic: torch.Tensor) -> None:
        if statistic.dim() == 2:
            self._sum = self._sum + statistic
            return
        self._rows.append(statistic[0])
        if sum(map(len, self._rows)) >= statistic.shape[-1]:
            self._sum, self._rows = self.moments(), []

    def moments(self) -> torch.Tensor:
        if not self._rows:
            return torch.as_tensor(self._sum)
        rows = torch.cat(self._rows)
        return rows.new_zeros(2 * rows.shape[1:]).add_(self._sum).addmm_(rows.T, rows)  # Autocast leaves this alone.


def _damped(moments: torch.Tensor) -> torch.Tensor:
    own = moments.diagonal()
    samples = own.sum()  # Each has length 1.
    return moments + torch.diag(own * (_SAMPLES_PER_CHANNEL * len(own) / samples) + _FLOOR * own.mean())


def _rounded(matrix: torch.Tensor, moments: torch.Tensor, group: int, bits: int) -> torch.Tensor:
    """`matrix` is [columns, taps, channels]. Groups are rounded in turn, and each makes up for the errors before it."""
    _, taps, channels = matrix.shape
    exact = matrix.flatten(1).T.float().contiguous()
    factor = torch.linalg.cholesky(_damped(moments).flip(0, 1)).flip(0, 1)  # Upper triangular.
    errors = torch.empty_like(exact)
    for tap in range(0, taps * channels, channels):
        for start in range(tap, tap + channels, group):
            rows = slice(start, min(start + group, tap + channels))
            block = factor[rows, rows]
            owed = torch.linalg.solve_triangular(block.T, factor[:start, rows].T @ errors[:start], upper=False)
            target = (exact[rows] + owed).contiguous()
            if len(target) == group:  # Codes for a padded group stand for no weights.
                _core.round_group(target, block.double() @ block.double().T, bits)
            errors[rows] = exact[rows] - target
    return (exact - errors).T.view(matrix.shape)


def _correction(weight: torch.Tensor, uses: Iterable[_Use]) -> Correction | None:
    flat, is_narrow = weight.detach().flatten(), weight.dtype.itemsize < 4
    change = torch.zeros_like(flat, dtype=weight.dtype if is_narrow else torch.bfloat16)
    for use in uses:
        moments = use.moments()
        if not moments.isfinite().all():
            raise ValueError(f"with the calibration inputs, a NaN or an infinity reaches the weight {use.layer.name!r}")
        geometry = use.matrix.shape, use.matrix.strides
        matrix = flat.as_strided(*geometry, int(flat.storage_offset()) + use.matrix.offset)
        part = change.as_strided(*geometry, use.matrix.offset)
        if part.any():  # Two products read the same elements in different ways.
            return None
        # A sum in 16 bits would not hit 8-bit codes.
        if moments.any() and matrix.isfinite().all() and not (is_narrow and use.layer.bits == 8):
            part.copy_(_rounded(matrix, moments, use.matrix.group, use.layer.bits) - matrix)
    return Correction(change, flat.max().item()) if change.any() else None


class Calibration:
    """Stands between a call and its program, and runs a survey in that one's place."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._surveys: dict[Origin, Survey] = {}
        self._weights: dict[int, torch.Tensor] = {}  # By their ids, as are the next two.
        self._uses: dict[int, dict[object, _Use]] = {}
        self._tables: set[int] = set()  # A lookup gains nothing from errors that cancel in a product.

    def observe(self, call: Callable[..., Any], arguments: Sequence[Any]) -> None:
        watching.watchers.append(self)
        try:
            call(*arguments)
        finally:
            watching.watchers.remove(self)

    def wants_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def note_eager(self, fallbacks: Sequence[Fallback]) -> None:
        raise UnsupportedError(f"cannot calibrate a program that runs in eager: {'; '.join(map(str, fallbacks))}")

    def run_program(self, origin: Origin, run: Run, arguments: Sequence[Any]) -> list[Any]:
        if not origin.repeatable:
            raise UnsupportedError("cannot calibrate a program that has collectives, or side effects that run in eager")
        if origin not in self._surveys:
            self._surveys[origin] = Survey(origin, _core.Statistic.moments)
        statistics = self._surveys[origin](arguments)
        for layer in self._surveys[origin].layers:
            if layer.bits and layer.is_lookup:
                self._tables.add(id(arguments[layer.input]))
            if layer.output is None or (matrix := layer.matrix) is None:
                continue
            weight, view = arguments[layer.input], (*matrix.shape, *matrix.strides, matrix.offset)
            self._weights[id(weight)] = weight
            self._uses.setdefault(id(weight), {}).setdefault(view, _Use(layer, matrix)).add(statistics[layer.output])
        return []

    def correct(self, corrections: MutableMapping[torch.Tensor, Correction]) -> None:
        self._surveys.clear()
        weights = [weight for key, weight in self._weights.items() if key not in self._tables]
        for done, weight in enumerate(weights):
            progress.note_step(f"weight {done + 1} of {len(weights)}")
            if (correction := _correction(weight, self._uses.pop(id(weight)).values())) is not None:
                corrections[weight] = correction
