"""What tests, the demo and the benchmark may know of the inside. None of it is a stable API."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from spotweld import _core
from spotweld._base.options import parse_options
from spotweld._compile import fallback, program_cache
from spotweld._compile.specializer import dispatcher
from spotweld._runtime import freezing, host
from spotweld._torch.api import pytrees
from spotweld._torch.api.functional_graph import FunctionalGraph

operator_names = _core.operator_names
prepared_bytes = freezing.prepared_bytes
clear_cache = program_cache.cache.clear


class Record:
    """What has happened since `record()` was entered, until it is left."""

    def __init__(self) -> None:
        self.compiled: list[_core.Program] = []  # Those that were not in memory, even if the disk cache had them.
        self.fallback_operators: list[str] = []  # For a graph that falls back for another reason, that reason.
        self._before = {program: (program.runs, program.prepares) for program in program_cache.cache.alive}
        self._final: dict[_core.Program, tuple[int, int]] | None = None

    def _counts(self) -> dict[_core.Program, tuple[int, int]]:
        if self._final is not None:
            return self._final
        before = self._before | dict.fromkeys(self.compiled, (0, 0))
        return {p: (p.runs - runs, p.prepares - prepares) for p, (runs, prepares) in before.items()}

    def stop(self) -> None:
        self._final = {program: counts for program, counts in self._counts().items() if any(counts)}
        self._before = {}

    @property
    def ran(self) -> list[_core.Program]:
        return [program for program, (runs, _) in self._counts().items() if runs]

    @property
    def launches(self) -> int:
        """Over all runs, and without the prepare steps."""
        return sum(runs * len(program.launches) for program, (runs, _) in self._counts().items() if runs)

    @property
    def prepares(self) -> int:
        """How often prepare steps ran."""
        return sum(prepares for _, prepares in self._counts().values())

    @property
    def arena_bytes(self) -> int:
        return max((program.arena_bytes for program in self.ran), default=0)


@contextlib.contextmanager
def record() -> Iterator[Record]:
    made = Record()
    program_cache.cache.listeners.append(made.compiled)
    fallback.listeners.append(made.fallback_operators)
    try:
        yield made
    finally:
        program_cache.cache.listeners[:] = [x for x in program_cache.cache.listeners if x is not made.compiled]
        fallback.listeners[:] = [x for x in fallback.listeners if x is not made.fallback_operators]
        made.stop()


def release_idle_memory() -> None:
    """Gives back what is kept between calls only to be used again."""
    host.recycler.clear()
    host.framework(_core.GuardPages.none).release_idle_workspaces()


def profile(compiled: Callable[..., Any], *args: Any, repeat: int = 20, threads: int = 0) -> list[tuple[str, float]]:
    """The name and the median microseconds of each launch in `compiled(*args)`.

    Given `threads`, one thread runs the shares of that many in turn, and a launch's time is that of its longest share.
    """
    with record() as first:
        compiled(*args)
    for program in first.ran:
        program.profiling, program.simulated_threads = True, threads
    try:
        for _ in range(repeat):
            compiled(*args)
    finally:
        for program in first.ran:
            program.profiling, program.simulated_threads = False, 0
    return [
        (name, statistics.median(nanoseconds) / 1000)
        for program in first.ran
        for name, nanoseconds in zip(program.launches, zip(*program.take_profiles(), strict=True), strict=True)
    ]


def dispatcher_for(module: torch.fx.GraphModule, **options: bool) -> _core.Dispatcher:
    chosen = parse_options(options)
    return dispatcher(FunctionalGraph(module), chosen, fallback.Reporter(chosen))


def compile_aten_graph(module: torch.fx.GraphModule, **options: bool) -> Callable[..., Any]:
    """Compiles a graph from `make_fx`, without Dynamo or AOTAutograd.

    It must be functional, but for `copy_` into its inputs at the end. Its arguments are flat, need no gradients, and
    have the traced dtypes and, unless the trace was symbolic, sizes.
    """
    compiled = dispatcher_for(module, **options)
    _, structure = pytrees.flatten(module.graph.output_node().args[0])
    return lambda *args: module.graph.process_outputs(pytrees.unflatten(compiled(*args), structure))


def guarded_copy(tensor: torch.Tensor, before: bool = False) -> torch.Tensor:
    """The same values and strides, in memory that ends at a guard page, or starts at one."""
    guard = _core.GuardPages.before if before else _core.GuardPages.after
    copy = host.allocate_guarded(tensor.shape, tensor.stride(), tensor.dtype, guard)
    span = (copy.untyped_storage().nbytes() // copy.element_size(),)
    copy.as_strided(span, (1,)).copy_(tensor.as_strided(span, (1,)))
    return copy
