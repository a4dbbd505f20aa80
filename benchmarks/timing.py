"""Times several calls in turns, so that a busy machine slows all of them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

TURN_SECONDS = 0.025  # Long enough for the caches to settle, and short enough for many rounds.
MIN_ROUNDS = 5  # The median then survives two disturbed turns.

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


def interleave(turns: Mapping[str, Turn], budget_seconds: float) -> dict[str, float]:
    """The median over rounds, in each of which everyone takes a turn."""
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + budget_seconds
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < deadline:
        order = list(turns) if len(rounds) % 2 else reversed(list(turns))  # Nobody always follows the same rival.
        rounds.append({name: turns[name]() for name in order})
    return {name: statistics.median(times[name] for times in rounds) for name in turns}
