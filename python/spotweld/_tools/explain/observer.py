"""Calls a function once, and accounts for each program that runs meanwhile."""

import contextlib
import functools
import math
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from spotweld import _core
from spotweld._base.errors import UnsupportedError
from spotweld._calling.program import Program
from spotweld._capture.captured_program import capture
from spotweld._compile.surveying import Survey
from spotweld._runtime import forking, watching
from spotweld._runtime.loaded_program import LoadedProgram
from spotweld._runtime.watching import Fallback, Origin, Run, with_copies
from spotweld._tools.explain.account import Account, Layer, Neighbour, Part, Roofs, Step
from spotweld._tools.explain.outside import Tally
from spotweld._torch.api.dynamo import is_compiled, is_in_backward, uncompiled

_TIMING_SECONDS = 0.2  # For each program.
_FEWEST_RUNS, _MOST_RUNS = 3, 101
_WHERE = {"eager": "runs in eager", "collective": "a collective"}
_ROOF_SIDE = 1024  # Of the matrices.
_ROOF_ELEMENTS = 1 << 25  # Of the addition: 256 MiB read and written, which is beyond most caches.


def _rehearse(origin: Origin, run: Run, arguments: Sequence[Any], device: torch.device) -> None:
    """Runs the program a few times, unnoticed."""
    deadline = time.monotonic() + _TIMING_SECONDS
    with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        for done in range(1, _MOST_RUNS):  # The caller's own run counts too.
            if done >= _FEWEST_RUNS and time.monotonic() > deadline:
                return
            run(*with_copies(arguments, origin.written))


def _layers(origin: Origin, arguments: Sequence[Any]) -> list[Layer]:
    if origin.variant_for is None:
        return []
    survey = Survey(origin, _core.Statistic.errors)
    squares = survey(arguments) if origin.repeatable else None
    layers = []
    for layer in survey.layers:
        error = None
        if squares is not None and layer.output is not None:
            missed, whole = squares[layer.output].tolist()
            error = math.sqrt(missed / whole) if whole else None
        format = f"int{layer.bits}" if layer.bits else layer.dtype.name
        name = layer.name + " (lookup)" * layer.is_lookup
        layers.append(Layer(name, format, layer.bytes, error))
    return layers


def _part(origin: Origin, profiles: Sequence[Sequence[int]], layers: Sequence[Layer]) -> Part:
    program = origin.program
    with forking.delaying_forks():
        accounts = _core.explain(origin.graph, program, origin.single_op_fusion)
    times = (statistics.median(nanoseconds) / 1e9 for nanoseconds in zip(*profiles, strict=True))
    steps = []
    for kind, name, schedule, lines, read, written, flops, neighbours, body in accounts:
        others = [Neighbour(*neighbour) for neighbour in neighbours]
        seconds = None if kind in _WHERE else next(times)
        steps.append(Step(name, _WHERE.get(kind, schedule), lines, read, written, flops, others, body, seconds))
    return Part(program.target, steps, len(program.prepare_launches), program.arena_bytes, len(profiles), layers)


class _Observer:
    def __init__(self) -> None:
        self.parts: dict[Origin, Part] = {}
        self.fallbacks: list[Fallback] = []
        self.device = torch.device("cpu")
        self.outside = Tally()
        self._thread = threading.current_thread()

    def wants_this_thread(self) -> bool:
        return threading.current_thread() is self._thread or (self.device.type == "cuda" and is_in_backward())

    def note_eager(self, fallbacks: Sequence[Fallback]) -> None:
        self.fallbacks += fallbacks

    def run_program(self, origin: Origin, run: Run, arguments: Sequence[Any]) -> list[Any]:
        with self.outside.paused():
            return self._account_for(origin, run, arguments)

    def _account_for(self, origin: Origin, run: Run, arguments: Sequence[Any]) -> list[Any]:
        if origin in self.parts:
            self.parts[origin].calls += 1
            return run(*arguments)
        self.device = next((x.device for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda), self.device)
        layers = _layers(origin, arguments)
        origin.program.profiling = True
        try:
            if origin.repeatable:
                _rehearse(origin, run, arguments, self.device)
            results = run(*arguments)
        finally:
            origin.program.profiling = False
            profiles = origin.program.take_profiles()
        self.parts[origin] = _part(origin, profiles, layers)
        self.fallbacks += origin.fallbacks
        return results


def _observe(compiled: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Observer:
    observer = _Observer()
    watching.watchers.append(observer)
    try:
        # A captured program is one graph.
        with contextlib.nullcontext() if isinstance(compiled, Program) else observer.outside.counting():
            compiled(*args, **kwargs)
    finally:
        watching.watchers.remove(observer)
    return observer


@functools.cache
def _roofs(device: torch.device, threads: int) -> Roofs:
    """For the present number of `threads`."""

    def slowest_step(f: Callable[[torch.Tensor], torch.Tensor], *shape: int) -> tuple[Step, float]:
        x = torch.ones(shape, dtype=torch.float32, device=device)
        (part,) = _observe(capture(f, (x,), None, None, {}), (x,), {}).parts.values()
        step = max(part.steps, key=lambda step: step.seconds or 0)
        return step, step.seconds or 1

    product, product_seconds = slowest_step(lambda x: x @ x, _ROOF_SIDE, _ROOF_SIDE)
    addition, addition_seconds = slowest_step(lambda x: x + 1, _ROOF_ELEMENTS)
    return Roofs(product.flops / product_seconds, (addition.bytes_read + addition.bytes_written) / addition_seconds)


def account_for(f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Account:
    if not callable(f):
        raise TypeError(f"explain takes a function or a module, not a {type(f).__name__}")
    if isinstance(f, LoadedProgram):
        raise UnsupportedError("a loaded program has no graph to explain; explain the one that was captured")
    plain = f.__wrapped__ if isinstance(f, Program) else uncompiled(f)  # type: ignore[attr-defined]
    if not isinstance(f, Program) and not is_compiled(f):
        f = torch.compile(f, backend="spotweld", dynamic=False)
    observer = _observe(f, args, kwargs)
    fallbacks = list(map(str, dict.fromkeys(observer.fallbacks)))
    name = str(getattr(plain, "__name__", type(plain).__name__))
    roofs = functools.partial(_roofs, observer.device, torch.get_num_threads())
    return Account(name, list(observer.parts.values()), fallbacks, observer.outside.operators(), roofs)
