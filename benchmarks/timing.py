"""Times several calls in turns, so that a busy machine slows all of them alike."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

TURN_SECONDS = 0.025  # Long enough for the caches to settle, and short enough for many rounds.
MIN_ROUNDS = 5  # The median then survives two disturbed turns.
MAX_ERROR = 0.03  # Of a stable figure.
PATIENCE = 3  # How many times as long a row may take if its figures do not settle.

Turn = Callable[[], float]


def take_turn(call: Callable[..., object], *arguments: object) -> float:
    """The median seconds of a call. The first is untimed: it meets the last contender's cache and spinning threads."""
    call(*arguments)
    times: list[float] = []
    deadline = time.perf_counter() + TURN_SECONDS
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def turn_of(call: Callable[..., object], *arguments: object) -> Turn:
    return functools.partial(take_turn, call, *arguments)


def _shares(rounds: Sequence[Mapping[str, float]], name: str) -> list[float]:
    """Each time over its round's geometric mean, from which the machine's changes of speed cancel."""
    return [times[name] / statistics.geometric_mean(times.values()) for times in rounds]


def _is_stable(shares: Sequence[float]) -> bool:
    """The quartiles' distance over the root of the count is about the standard error of the median."""
    low, median, high = statistics.quantiles(shares, n=4)
    return high - low <= MAX_ERROR * median * math.sqrt(len(shares))


def interleave(turns: Mapping[str, Turn], budget_seconds: float) -> dict[str, float]:
    """Everyone takes a turn in each round. After the budget, rounds go on until the ratios between them are stable."""
    rounds: list[dict[str, float]] = []
    start = time.perf_counter()

    def is_done() -> bool:
        spent = time.perf_counter() - start
        if len(rounds) < MIN_ROUNDS or spent < budget_seconds:
            return False
        has_run_long = len(rounds) >= PATIENCE * MIN_ROUNDS and spent >= PATIENCE * budget_seconds
        return has_run_long or all(_is_stable(_shares(rounds, name)) for name in turns)

    while not is_done():
        order = list(turns) if len(rounds) % 2 else reversed(list(turns))  # Nobody always follows the same rival.
        rounds.append({name: turns[name]() for name in order})
    usual = statistics.median(statistics.geometric_mean(times.values()) for times in rounds)
    return {name: usual * statistics.median(_shares(rounds, name)) for name in turns}
