"""The three measurements, each of which fills in one row."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import torch

from benchmarks import contenders, machine, peaks
from benchmarks.results import Row
from benchmarks.timing import Turn, interleave, take_turn, turn_of
from benchmarks.work import count_work
from benchmarks.workloads import Workload, seeded


@contextlib.contextmanager
def noting_failure(row: Row, culprit: str) -> Iterator[None]:
    """One failure must not cost the rest of a long run."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        row.failures[culprit] = f"{type(error).__name__}: {cause[:200]}"


def compare(row: Row, workload: Workload, chosen: Collection[str], budget_seconds: float) -> None:
    """Eager and the chosen contenders, beside the machine's limits."""
    expected = contenders.outcome(workload.program, workload)
    work = count_work(workload)
    turns = {"copy": machine.copy_turn(work.traffic_bytes)}
    usual = contenders.FOR_MODULES if workload.weights else contenders.FOR_FUNCTIONS
    for name in contenders.FOR_PRETRAINED if row.group == "pretrained" else usual:
        if name == "eager" or name in chosen:
            with noting_failure(row, name):
                entrant = contenders.enter(name, workload, expected)
                turns[name] = turn_of(entrant.program, *workload.arguments)
                if entrant.memory:
                    row.memory[name] = entrant.memory
    row.seconds = interleave(turns, budget_seconds)
    if work.flops:
        row.peak_flops = peaks.peak(torch.get_num_threads())
        row.seconds["fma"] = work.flops / row.peak_flops


def scale_up(row: Row, builder: Callable[..., Workload], budget_seconds: float) -> None:
    """Spotweld and two kinds of copy, at the usual size and at ten times the elements."""
    turns: dict[str, Turn] = {}
    for scale in (1, 10):
        workload = seeded(builder, scale=scale)
        entrant = contenders.enter("spotweld", workload, contenders.outcome(workload.program, workload))
        traffic = count_work(workload).traffic_bytes
        turns[f"spotweld {scale}"] = turn_of(entrant.program, *workload.arguments)
        turns[f"copy {scale}"] = machine.copy_turn(traffic)
        turns[f"clone {scale}"] = machine.copy_turn(traffic, allocating=True)
    row.seconds = interleave(turns, budget_seconds)


def add_thread(row: Row, workload: Workload, budget_seconds: float) -> None:
    """Spotweld and the multiply-add loop, on one thread and on two."""
    expected = contenders.outcome(workload.program, workload)

    def turn_on(threads: int, program: contenders.Program) -> float:
        torch.set_num_threads(threads)
        return take_turn(program, *workload.arguments)

    usual = torch.get_num_threads()
    turns: dict[str, Turn] = {}
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            entrant = contenders.enter("spotweld-frozen", workload, expected)
            turns[f"spotweld {threads}"] = functools.partial(turn_on, threads, entrant.program)
            turns[f"fma {threads}"] = functools.partial(lambda count: 1 / peaks.peak(count), threads)
        row.seconds = interleave(turns, budget_seconds)
    finally:
        torch.set_num_threads(usual)
