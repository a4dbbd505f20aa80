"""Seconds to the first result, each in a new process with empty caches, and how they grow with a program's length.

Run it as `python -m benchmarks.first_result`.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import spotweld
from benchmarks.contenders import check, outcome
from benchmarks.workloads import GROUPS, Workload, seeded

COMPILERS: dict[str, Callable[[Workload], Callable[..., Any]]] = {
    "dynamo": lambda workload: torch.compile(workload.program, backend="eager"),
    "inductor": lambda workload: torch.compile(workload.program),
    "spotweld": lambda workload: torch.compile(workload.program, backend="spotweld", options={"fallback": False}),
    "capture": lambda workload: spotweld.capture(workload.program, workload.arguments, freeze=True, fallback=False),
}


def chain(operators: int) -> Workload:
    """Pointwise, with other constants in each link, so that no two kernels are alike."""

    def program(x: torch.Tensor) -> torch.Tensor:
        for link in range(operators // 4):
            x = (x * 0.5 + link % 1000 / 1000).sin().abs()
        return x

    return Workload(program, (torch.randn(64, 64),))


def layers(operators: int) -> Workload:
    weights = [torch.randn(32, 32) / 8 for _ in range(operators // 5)]

    def program(x: torch.Tensor) -> torch.Tensor:
        for weight in weights:
            x = torch.softmax(x + (x @ weight).relu() * 2, -1)
        return x

    return Workload(program, (torch.randn(16, 32),))


BUILDERS: dict[str, Callable[..., Workload]] = {builder.__name__: builder for builder in GROUPS["models"]} | {
    f"{builder.__name__}_{count}": functools.partial(builder, count)
    for builder in (chain, layers)
    for count in (1000, 10000)
}


@torch.no_grad()
def _seconds(name: str, compiler: str) -> float:
    tiny = Workload(lambda x: x.sin() + 1, (torch.ones(64),))  # It pays for imports and probes.
    outcome(COMPILERS[compiler](tiny), tiny)
    workload = seeded(BUILDERS[name])
    expected = outcome(workload.program, workload)
    start = time.perf_counter()
    actual = outcome(COMPILERS[compiler](workload), workload)
    seconds = time.perf_counter() - start
    check(actual, expected)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_result", description=__doc__)
    parser.add_argument("names", nargs="*", default=[x.__name__ for x in GROUPS["models"]], help=", ".join(BUILDERS))
    parser.add_argument("--with", dest="compilers", default=",".join(COMPILERS), help="(default: %(default)s)")
    options = parser.parse_args()
    if unknown := {*options.names} - BUILDERS.keys() | {*options.compilers.split(",")} - COMPILERS.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    for name in options.names:
        for compiler in options.compilers.split(","):
            with tempfile.TemporaryDirectory() as cache:
                os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, SPOTWELD_CACHE_DIR=cache)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    print(f"{name}, {compiler}: {process.submit(_seconds, name, compiler).result():.2f} s", flush=True)


if __name__ == "__main__":
    main()
