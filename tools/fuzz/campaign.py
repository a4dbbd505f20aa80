"""Tries seed after seed on several workers, and reports each failure."""

import collections
import dataclasses
import os
import time
from collections.abc import Iterator
from multiprocessing.connection import wait
from typing import NamedTuple

from fuzz import oracle, sizes
from fuzz.comparison import Mismatch
from fuzz.generator import generate
from fuzz.program import Program
from fuzz.routes import Route, compile_program, dynamo_rejects, route_for
from fuzz.rules import Undefined
from fuzz.shrink import candidates, shrink
from fuzz.worker import Died, Worker

AGREED, UNDEFINED, DIED = "agreed", "set aside", "crash or hang"


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


def judge(program: Program, route: Route) -> Verdict:
    os.environ.update(route.environment)
    try:
        if route.tracer == "sizes":
            sizes.check(program)
        else:
            oracle.check(program, compile_program(route.tracer, program))
    except Mismatch as mismatch:
        raised = mismatch.__cause__ is not None
        if raised and dynamo_rejects(
            program.function(), program.arguments().values(), route.tracer in ("dynamic", "sizes")
        ):
            return Verdict(UNDEFINED, "Dynamo cannot trace it")
        return Verdict(mismatch.kind, str(mismatch))
    except Undefined as undefined:
        return Verdict(UNDEFINED, str(undefined))
    return Verdict(AGREED)


def _judge_seed(seed: int, route: Route) -> Verdict:
    return judge(generate(seed), route)


def _judge_candidate(program: Program, route: Route) -> Verdict:
    return judge(program, route) if oracle.is_defined(program) else Verdict(UNDEFINED)


def _receive(worker: Worker) -> Verdict:
    try:
        verdict: Verdict = worker.receive()
    except Died as died:
        return Verdict(DIED, str(died))
    return verdict


def report(worker: Worker, seed: int, verdict: Verdict, shrinks: bool) -> str:
    route = route_for(seed)

    def verdict_on(program: Program, route: Route = route) -> Verdict:
        worker.send(_judge_candidate, program, route)
        return _receive(worker)

    try:
        program: Program = worker.call(generate, seed)
    except Died:
        return f"# Seed {seed}: eager itself fails while the program is generated: {verdict.detail}\n"
    notes = []
    if shrinks:
        program = shrink(program, lambda x: verdict_on(x).kind == verdict.kind, lambda x: worker.call(candidates, x))
        if (again := verdict_on(program)).kind == verdict.kind:
            verdict = again
        else:
            notes.append("It does not fail every time.")
        if (
            route.tracer in ("aten", "backend", "sizes")
            and verdict_on(program, dataclasses.replace(route, tracer="dynamo")).kind == AGREED
        ):
            notes.append(f"It fails by the route {route.tracer!r}, but not through Dynamo.")
    notes += [f"Run it with {name}={value}." for name, value in route.environment.items() if value]
    header = "".join(f"# {line}\n" for line in (*f"Seed {seed}: {verdict.detail}".splitlines()[:8], *notes))
    return header + program.script(", dynamic=True" if route.tracer in ("dynamic", "sizes") else "")


@dataclasses.dataclass(frozen=True)
class Limits:
    count: float  # Of programs that get a verdict. Those that eager does not define are not counted.
    seconds: float
    failures: int


def run(seeds: Iterator[int], workers: list[Worker], limits: Limits, shrinks: bool) -> collections.Counter[str]:
    tally: collections.Counter[str] = collections.Counter()
    busy: dict[Worker, int] = {}
    end = time.monotonic() + limits.seconds
    while True:
        for worker in workers:
            judged = tally.total() - tally[UNDEFINED]
            wanted = judged + len(busy) < limits.count and judged - tally[AGREED] < limits.failures
            if worker not in busy and wanted and time.monotonic() < end:
                busy[worker] = next(seeds)
                worker.send(_judge_seed, busy[worker], route_for(busy[worker]))
        if not busy:
            return tally
        first = min(busy, key=lambda worker: worker.deadline)
        ready = wait([worker.connection for worker in busy], max(first.deadline - time.monotonic(), 0))
        for worker in [worker for worker in busy if worker.connection in ready] or [first]:
            seed, verdict = busy.pop(worker), _receive(worker)
            tally[verdict.kind] += 1
            if verdict.kind not in (AGREED, UNDEFINED):
                print(report(worker, seed, verdict, shrinks), flush=True)
            elif verdict.kind == AGREED and tally[AGREED] % 1000 == 0:
                print(f"# {tally[AGREED]} programs agree so far", flush=True)
