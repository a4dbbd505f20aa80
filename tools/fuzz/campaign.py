"""Tries seed after seed on several workers, and reports each failure."""

import collections
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from fuzz import oracle
from fuzz.comparison import Mismatch
from fuzz.generator import generate
from fuzz.program import Program, script
from fuzz.routes import DYNAMIC_ARGUMENT, VARYING, Route, compile_program, pytorch_rejects, route_for, tracer_for
from fuzz.rules import Undefined
from fuzz.series import Counts, Series
from fuzz.shrink import candidates, shrink
from fuzz.worker import Died, Worker

AGREED, UNDEFINED, DIED = "agreed", "set aside", "crash or hang"
CONTROL_FLOW, DYNAMIC, DYNAMO, PLAIN = (
    "control flow",
    "new sizes and numbers",
    "Dynamo's dynamic shapes",
    "none of these",
)

# What is set aside is not judged, so a fault could hide there. More than this fails the campaign.
SET_ASIDE_SHARE, SET_ASIDE_ALLOWANCE = 0.01, 5


class Verdict(NamedTuple):
    kind: str
    detail: str = ""
    features: tuple[str, ...] = ()
    calls: Counts = Counts()


def judge(program: Program, route: Route) -> Verdict:
    os.environ.update(route.environment)
    try:
        if route.tracer in VARYING:
            return Verdict(AGREED, calls=Series(program, route).check())
        oracle.check(program, compile_program(route.tracer, program))
    except Mismatch as mismatch:
        if route.tracer not in VARYING and pytorch_rejects(program, route.tracer, mismatch):
            return Verdict(UNDEFINED, f"PyTorch cannot trace it: {mismatch}")
        return Verdict(mismatch.kind, str(mismatch))
    except Undefined as undefined:
        return Verdict(UNDEFINED, str(undefined))
    return Verdict(AGREED)


def _features(program: Program, route: Route) -> tuple[str, ...]:
    present = {
        CONTROL_FLOW: program.has_control_flow,
        DYNAMIC: route.tracer in VARYING,
        DYNAMO: route.tracer in DYNAMIC_ARGUMENT,
    }
    return tuple(feature for feature, has in present.items() if has) or (PLAIN,)


def _judge_seed(seed: int, wanted: frozenset[str]) -> Verdict | None:
    """None for a program that has none of the features, if any are wanted."""
    if wanted and wanted <= {DYNAMIC, DYNAMO} and tracer_for(seed) not in VARYING:
        return None
    program = generate(seed)
    route = route_for(seed, program)
    features = _features(program, route)
    return None if wanted and wanted.isdisjoint(features) else judge(program, route)._replace(features=features)


def _judge_candidate(program: Program, route: Route) -> Verdict:
    return judge(program, route) if oracle.is_defined(program) else Verdict(UNDEFINED)


def _script(program: Program, route: Route) -> str:
    return Series(program, route).script() if route.tracer in VARYING else script(program, [program.inputs])


def _receive(worker: Worker) -> Any:
    try:
        return worker.receive()
    except Died as died:
        return Verdict(DIED, str(died))


def as_script(worker: Worker, seed: int, verdict: Verdict, shrinks: bool) -> str:
    try:
        program: Program = worker.call(generate, seed)
    except Died:
        return f"# Seed {seed}: eager itself fails while the program is generated: {verdict.detail}\n"
    route = route_for(seed, program)

    def verdict_on(program: Program, route: Route = route) -> Verdict:
        worker.send(_judge_candidate, program, route)
        verdict: Verdict = _receive(worker)
        return verdict

    notes = []
    if shrinks:
        program = shrink(program, lambda x: verdict_on(x).kind == verdict.kind, lambda x: worker.call(candidates, x))
        if (again := verdict_on(program)).kind == verdict.kind:
            verdict = again
        else:
            notes.append("It does not fail every time.")
        if (
            route.tracer in ("aten", "backend")
            and verdict_on(program, dataclasses.replace(route, tracer="dynamo")).kind == AGREED
        ):
            notes.append(f"It fails by the route {route.tracer!r}, but not through Dynamo.")
    notes += [f"Run it with {name}={value}." for name, value in route.environment.items() if value]
    header = "".join(f"# {line}\n" for line in (*f"Seed {seed}: {verdict.detail}".splitlines()[:8], *notes))
    return header + str(worker.call(_script, program, route))


def as_line(_worker: Worker, seed: int, verdict: Verdict) -> str:
    return f"# Seed {seed}: {' '.join(verdict.detail.split())[:400]}"


@dataclasses.dataclass(frozen=True)
class Limits:
    count: float  # Of programs that get a verdict. Those that eager does not define are not counted.
    seconds: float
    failures: float


class Tally:
    def __init__(self) -> None:
        self.kinds: collections.Counter[str] = collections.Counter()
        self._features: collections.Counter[str] = collections.Counter()  # Of those that agreed.
        self._calls: collections.Counter[str] = collections.Counter()  # With new values.

    def add(self, verdict: Verdict) -> None:
        self.kinds[verdict.kind] += 1
        self._features.update(verdict.features if verdict.kind == AGREED else ())
        self._calls.update({AGREED: verdict.calls.agreed, UNDEFINED: len(verdict.calls.set_aside)})

    @property
    def judged(self) -> int:
        return self.kinds.total() - self.kinds[UNDEFINED]

    @property
    def failures(self) -> int:
        return self.judged - self.kinds[AGREED]

    @property
    def sets_aside_too_much(self) -> bool:
        pairs = (self.kinds[UNDEFINED], self.judged), (self._calls[UNDEFINED], self._calls[AGREED])
        return any(aside > SET_ASIDE_ALLOWANCE + SET_ASIDE_SHARE * judged for aside, judged in pairs)

    @property
    def passed(self) -> bool:
        return self.judged > 0 and not self.failures and not self.sets_aside_too_much

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.kinds.most_common())
        features = ", ".join(f"{count} with {feature}" for feature, count in self._features.most_common())
        calls = f"calls with new values: {self._calls[AGREED]} agreed, {self._calls[UNDEFINED]} set aside"
        return (
            f"{kinds} (agreed: {features or 'none'}; {calls})" + "; too much was set aside" * self.sets_aside_too_much
        )


def run(
    seeds: Iterator[int],
    features: frozenset[str],
    workers: list[Worker],
    limits: Limits,
    report: Callable[[Worker, int, Verdict], str],
) -> Tally:
    tally = Tally()
    busy: dict[Worker, int] = {}
    end = time.monotonic() + limits.seconds
    while True:
        for worker in workers:
            wanted = tally.judged + len(busy) < limits.count and tally.failures < limits.failures
            if worker not in busy and wanted and not tally.sets_aside_too_much and time.monotonic() < end:
                busy[worker] = next(seeds)
                worker.send(_judge_seed, busy[worker], features)
        if not busy:
            return tally
        first = min(busy, key=lambda worker: worker.deadline)
        ready = wait([worker.connection for worker in busy], max(first.deadline - time.monotonic(), 0))
        for worker in [worker for worker in busy if worker.connection in ready] or [first] * first.has_stalled():
            seed, verdict = busy.pop(worker), _receive(worker)
            if verdict is None:
                continue
            tally.add(verdict)
            for reason in (verdict.detail,) if verdict.kind == UNDEFINED else verdict.calls.set_aside:
                print(as_line(worker, seed, verdict._replace(detail=f"set aside: {reason}")), flush=True)
            if verdict.kind not in (AGREED, UNDEFINED):
                print(report(worker, seed, verdict), flush=True)
            if verdict.kind != UNDEFINED and tally.judged % 250 == 0:
                print(f"# Up to seed {seed}: {tally}", flush=True)
