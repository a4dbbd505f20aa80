"""Counts the operators that run outside all compiled graphs, where Dynamo has skipped code or broken a graph."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from spotweld._tools.explain.account import Outside
from spotweld._torch.api.watching_operators import OperatorWatch


class Tally:
    def __init__(self) -> None:
        self._calls: collections.Counter[str] = collections.Counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._watch = OperatorWatch(self._timing)

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start
        self._calls[name] += 1

    def counting(self) -> contextlib.AbstractContextManager[Any]:
        return self._watch

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return self._watch.paused()

    def operators(self) -> list[Outside]:
        """The slowest first."""
        found = (Outside(name, calls, self._seconds[name]) for name, calls in self._calls.items())
        return sorted(found, key=lambda x: -x.seconds)
