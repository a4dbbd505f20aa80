"""What one call ran, and the words and units in which both reports put it."""

import dataclasses
import linecache
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Neighbour(NamedTuple):
    step: int  # An earlier one, counted from 0.
    feeds: bool  # It writes what this one reads. Otherwise both read the same data.
    obstacle: str


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    schedule: str
    lines: Sequence[tuple[str, int]]
    bytes_read: int
    bytes_written: int
    flops: int
    neighbours: Sequence[Neighbour]
    body: str
    seconds: float | None  # None for a step that is no kernel.

    def facts(self) -> str:
        if self.seconds is None:
            return self.schedule
        rates = [scaled((self.bytes_read + self.bytes_written) / self.seconds, "B/s")] if self.seconds else []
        rates += [scaled(self.flops / self.seconds, "FLOP/s")] if self.seconds and self.flops else []
        work = f"reads {scaled(self.bytes_read, 'B')}, writes {scaled(self.bytes_written, 'B')}"
        return f"{work}, {scaled(self.flops, 'FLOP')}" + (f" ({', '.join(rates)})" if rates else "")


class Layer(NamedTuple):
    """A product or a lookup of a weight, under `quantize=`."""

    weight: str
    format: str
    bytes: int
    error: float | None  # Of its result in this call, relative to the norm. None if it is not known.

    def cells(self) -> tuple[str, ...]:
        return self.weight, self.format, scaled(self.bytes, "B"), "" if self.error is None else f"{self.error:.2%}"


LAYER_HEADINGS = ("Weight", "Format", "Size", "Error")


@dataclasses.dataclass
class Part:
    """One compiled graph."""

    target: str
    steps: Sequence[Step]
    prepare_steps: int
    arena_bytes: int
    timed_runs: int
    layers: Sequence[Layer]
    calls: int = 1

    @property
    def seconds(self) -> float:
        return sum(step.seconds or 0 for step in self.steps)

    def summary(self) -> str:
        kernels = sum(step.seconds is not None for step in self.steps)
        how = f"the median of {self.timed_runs} runs" if self.timed_runs > 1 else "timed once"
        facts = [f"{counted(kernels, 'kernel')} in {duration(self.seconds)} ({how})", f"for {self.target}"]
        facts += [f"{scaled(self.arena_bytes, 'B')} of intermediates"] * (self.arena_bytes > 0)
        facts += [f"{counted(self.prepare_steps, 'more kernel')} run once, on constants"] * (self.prepare_steps > 0)
        return ", ".join(facts + [f"called {self.calls} times"] * (self.calls > 1))


class Outside(NamedTuple):
    """An operator that eager ran outside all compiled graphs."""

    name: str
    calls: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.name}: {counted(self.calls, 'call')}, {duration(self.seconds)}"


class Roofs(NamedTuple):
    flops: float  # In a second.
    bytes: float


@dataclasses.dataclass(frozen=True)
class Account:
    name: str
    parts: Sequence[Part]
    fallbacks: Sequence[str]
    outside: Sequence[Outside]
    roofs: Callable[[], Roofs]  # Measuring them takes a second, and only the page needs them.

    def eager_sections(self) -> list[tuple[str, list[str]]]:
        """Headings, with their lines."""
        seconds = duration(sum(operator.seconds for operator in self.outside))
        sections = [
            ("Fell back to eager", list(self.fallbacks)),
            (f"Ran in eager for {seconds}, outside any graph", [*map(str, self.outside)]),
        ]
        return [section for section in sections if section[1]]

    def summary(self) -> str:
        if not self.parts:
            return "nothing ran in a compiled graph"
        seconds = sum(part.seconds * part.calls for part in self.parts)
        return f"{counted(len(self.parts), 'compiled graph')}, {duration(seconds)} in kernels"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def scaled(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} P{unit}"


def duration(seconds: float) -> str:
    factor, unit = (1e6, "us") if seconds < 999.5e-6 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * factor:.3g} {unit}"


def printable(text: str) -> str:
    """Users' names and lines must not steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def source_of(file: str, line: int) -> tuple[str, str]:
    return printable(f"{file.rpartition('/site-packages/')[2]}:{line}"), printable(
        linecache.getline(file, line).strip()
    )


def why_apart(neighbour: Neighbour) -> str:
    return f"{'which feeds it' if neighbour.feeds else 'which reads the same data'}: {neighbour.obstacle}"
