"""Traces a program until its variants cover all the sizes that were declared.

Each trace holds in a region of sizes, which its guards describe. That region is taken from the declared sizes, and the
solver finds a point in what remains to trace at next, or proves that there is none.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn

import sympy

from spotweld._base import locations, progress
from spotweld._base.errors import CaptureError, GuardError, InternalError, UnsupportedError
from spotweld._base.limits import MAX_VARIANTS
from spotweld._capture.dynamic_shapes import Hints
from spotweld._capture.saving.declared import Declared
from spotweld._capture.saving.draft import Draft
from spotweld._capture.saving.host_calls import still_refused
from spotweld._capture.saving.remainder import Remainder
from spotweld._capture.saving.solver import Box, Point, Undecided, find, holds_at, narrow
from spotweld._capture.saving.source import Source
from spotweld._capture.trace import Trace
from spotweld._compile.fallback import describe
from spotweld._importer.builder import Builder
from spotweld._torch.api.compatibility import PatchError
from spotweld._torch.tracing.second_opinion import works_in_eager

_MAX_TRACES = 4 * MAX_VARIANTS  # With those that raise.
_STATIC_BOXES = 500  # To prove that one size is static. There is such a search for each, and a hard one takes seconds.
_PATTERN = 3  # So many equally narrow regions side by side suggest that all are.
_HUGE = 2**32  # Importing compares with more only to keep products within 64 bits. No memory holds such tensors.
_OURS = (CaptureError, GuardError, InternalError, PatchError, UnsupportedError, MemoryError, RecursionError)


@dataclasses.dataclass
class Variant:
    draft: Draft
    builder: Builder


@dataclasses.dataclass
class _Region:
    conditions: dict[Any, str]  # Each with the lines of Python behind it, if they are known.
    variant: Variant | None  # None where the function raises.
    reason: str = ""  # Why it is narrower than the function's own branches make it.

    def has(self, point: Point) -> bool:
        return all(holds_at(condition, point) for condition in self.conditions)


class Coverage:
    def __init__(self, source: Source, examples: dict[object, int], draft: Callable[[Hints, Trace], Draft]) -> None:
        self.source = source
        self._draft = draft
        self.declared = Declared(source.call.shapes, examples)
        self.equalities: list[Any] = []  # Between declared sizes. No call that breaks one is served.
        self._regions: list[_Region] = []
        self._working: list[Point] = []  # The points that variants were traced at.
        self._starts: dict[tuple[Any, int], set[int]] = collections.defaultdict(set)  # By symbol and width of a region.

    def variants(self, reuses_general: bool) -> list[Variant]:
        """The most general comes first."""
        typical = self.declared.typical
        general = self._general(reuses_general)
        self.equalities = self._settle_open_marks(general)
        remainder = Remainder(self.declared.box, self.equalities)
        with contextlib.suppress(Undecided):
            if not general.has(typical) and find(self.declared.box, list(general.conditions)) is None:
                return self._cover(remainder)  # A size that `Dim.AUTO` leaves at 1 was traced as 2.
        self._regions.append(general)
        self._working += [typical] * general.has(typical)
        return self._cover(remainder)

    def _cover(self, remainder: Remainder) -> list[Variant]:
        try:
            for region in self._regions:
                remainder.remove(list(region.conditions))
            while (point := remainder.pick(self.declared.typical)) is not None:
                if len(self._regions) >= _MAX_TRACES:
                    self._refuse(point)
                self._check_pattern(remainder, self._explore(remainder, point))
        except Undecided:
            raise UnsupportedError(
                "cannot save the program, because its conditions on sizes are too intricate to prove that all the "
                f"declared sizes are served:{self._causes()}\nDeclare a smaller range."
            ) from None
        return [region.variant for region in self._regions if region.variant is not None]

    def _general(self, reuses: bool) -> _Region:
        declared = self.declared
        typical = declared.typical
        small = {x for x, mark in declared.marks.items() if not mark.must_vary and declared.example[x] < typical[x]}
        if small:  # `capture` took them as constants, since they often broadcast.
            with contextlib.suppress(Exception):
                return self._trace(typical, ())
            for symbol in small:
                declared.box[symbol] = range(declared.example[symbol], declared.example[symbol] + 1)
        hints = declared.hints(declared.typical, ())
        return self._import(hints, self.source.general if reuses else self.source.trace(hints))

    def _settle_open_marks(self, general: _Region) -> list[Any]:
        """`Dim.AUTO` may turn out static. It and `Dim.DYNAMIC` keep the equalities that operators have demanded."""
        declared, conditions = self.declared, list(general.conditions)
        assert general.variant is not None
        for symbol, value in declared.typical.items():
            with contextlib.suppress(Undecided):
                may_be_static = not declared.marks[symbol].must_vary and not self._varies_nearby(symbol, conditions)
                if may_be_static and find(declared.box, [*conditions, sympy.Ne(symbol, value)], _STATIC_BOXES) is None:
                    declared.box[symbol] = range(declared.example[symbol], declared.example[symbol] + 1)
        trace = general.variant.draft.trace
        return [
            condition
            for condition, original in declared.rename(trace.sizes, trace.sizes.conditions).items()
            if isinstance(condition, sympy.Eq)
            and len(condition.free_symbols) > 1
            and any(declared.marks[symbol].name is None for symbol in condition.free_symbols)
            and original not in trace.assumptions.branches
            and holds_at(condition, declared.example)
        ]

    def _varies_nearby(self, symbol: Any, conditions: Sequence[Any]) -> bool:
        """Most sizes may change alone, or with those that equal them. Trying that spares a search."""
        typical, box = self.declared.typical, self.declared.box
        value = typical[symbol]
        for moved in ([symbol], [x for x in typical if typical[x] == value]):
            for other in (value + 1, value + 2, 2 * value):
                point = typical | dict.fromkeys(moved, other)
                if (
                    other != value
                    and all(point[x] in box[x] for x in box)
                    and all(holds_at(x, point) for x in conditions)
                ):
                    return True
        return False

    def _trace(self, point: Point, fixed: Container[Any]) -> _Region:
        hints = self.declared.hints(point, fixed)
        return self._import(hints, self.source.trace(hints))

    def _import(self, hints: Hints, trace: Trace) -> _Region:
        draft = self._draft(hints, trace)
        builder, reason = draft.imported()
        if refusals := still_refused(builder.refusals):
            names = sorted({refusal.site.name for refusal in refusals})
            details = "".join(f"\n  {x}" for x in {x.subject: x for x in describe(refusals)}.values())
            raise UnsupportedError(f"cannot save the program, because it leaves {', '.join(names)} to eager:{details}")
        declared, traced = self.declared, draft.trace.sizes
        conditions, accepted = list(draft.conditions), []
        if (sizes := builder.propagator.sizes) is not None:
            conditions += [x for x in sizes.conditions if all(abs(n) < _HUGE for n in x.atoms(sympy.Integer))]
            accepted = declared.accepted(traced, sizes)
        lines = {
            x: draft.trace.assumptions.lines.get(own, "") for x, own in declared.rename(traced, conditions).items()
        }
        bounds = dict.fromkeys([*declared.constants(traced), *accepted], "")
        return _Region(bounds | lines, Variant(draft, builder), reason)

    def _region_at(self, point: Point) -> _Region:
        """With symbolic sizes, but for those that are 0 or 1. If that fails, plain sizes tell whose fault it is."""
        small, reason = {symbol for symbol, value in point.items() if value < 2}, ""
        if len(small) < len(point):
            try:
                if (region := self._trace(point, small)).has(point):
                    return region
            except Exception as error:
                reason = f"With dynamic sizes, tracing raises {type(error).__name__}: {error}"
                reason += locations.where_raised(error)
        hints = self.declared.hints(point, point)
        try:
            trace = self.source.trace(hints)
        except _OURS:
            raise
        except Exception as error:
            if not any(self.declared.marks[x].is_exported for x in small) and works_in_eager(error):
                raise UnsupportedError(
                    f"cannot save the program, because PyTorch cannot trace a call that works in eager ({error}):"
                    f"{locations.where_raised(error)}"
                ) from error
            return self._failure(point, small, error)
        return dataclasses.replace(self._import(hints, trace), reason=reason)

    def _failure(self, point: Point, small: set[Any], error: Exception) -> _Region:
        declared = self.declared
        # Each attempt guards more than the one before, and so gives a narrower region.
        attempts = [(set(), True), (set(), False), *[(small, False)] * (0 < len(small) < len(point))]
        for fixed, takes_shortcuts in attempts:
            hints = dataclasses.replace(declared.hints(point, fixed), takes_shortcuts=takes_shortcuts)
            if (found := self.source.failure(hints, error)) is None:
                continue
            recording, conditions = found
            renamed = declared.rename(recording.sizes, conditions)
            lines = {x: recording.assumptions.lines.get(own, "") for x, own in renamed.items()}
            region = _Region(dict.fromkeys(declared.constants(recording.sizes), "") | lines, None)
            if region.has(point) and not any(map(region.has, self._working)):
                return region
        return _Region({sympy.Eq(x, value): locations.where_raised(error) for x, value in point.items()}, None)

    def _explore(self, remainder: Remainder, point: Point) -> Box:
        """Adds the region around the point, and returns a box that holds it."""
        words = self.declared.at(point)
        try:
            with progress.doing(f"tracing where {words}"):
                region = self._region_at(point)
        except (CaptureError, UnsupportedError) as error:
            raise type(error)(f"{error}\nThat is where {words}, which dynamic_shapes allows.") from None
        self._regions.append(region)
        if region.variant is not None:
            self._working.append(point)
            if sum(known.variant is not None for known in self._regions) > MAX_VARIANTS:
                self._refuse(point)
        remainder.remove(list(region.conditions))
        return self._hull(region)

    def _hull(self, region: _Region) -> Box:
        return narrow(self.declared.box, list(region.conditions)) or self.declared.box

    def _check_pattern(self, remainder: Remainder, hull: Box) -> None:
        """A loop over a size takes a variant for each value. One trace far ahead shows that, and spares the rest."""
        for symbol, values in hull.items():
            starts = self._starts[symbol, len(values)]
            if values.start < 2 or values.start in starts:
                continue
            starts.add(values.start)
            far = range(min(starts) + MAX_VARIANTS * len(values), self.declared.box[symbol].stop)
            point = remainder.pick(self.declared.typical, {symbol: far}) if len(starts) == _PATTERN and far else None
            if point is not None and len(self._explore(remainder, point)[symbol]) <= len(values):
                self._refuse(point)

    def _causes(self) -> str:
        """The lines that tell the most regions apart."""
        conditions = {x: lines for region in self._regions for x, lines in region.conditions.items() if lines}
        counts = collections.Counter(conditions.values()).most_common(3)
        reasons = [region.reason for region in self._regions if region.reason]
        if len(reasons) >= _PATTERN:
            return f"\n{reasons[-1]}"
        chosen = "".join(lines for lines, count in counts if 2 * count > counts[0][1])
        return "\n".join(dict.fromkeys(chosen.split("\n")))

    def _refuse(self, point: Point) -> NoReturn:
        shown: Sequence[str] = [x for region in self._regions[-3:] if (x := self.declared.in_words(self._hull(region)))]
        narrow_ones = "".join(f"\n  where {words}" for words in dict.fromkeys(shown or [self.declared.at(point)]))
        raise UnsupportedError(
            f"cannot save the program, because its declared sizes would take more than {MAX_VARIANTS} variants. "
            f"It needs one, for example:{narrow_ones}\nThe cause is:{self._causes()}\n"
            "Declare a smaller range, or write that with tensor operations, torch.cond or torch.while_loop."
        )
