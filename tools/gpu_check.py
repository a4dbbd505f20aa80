"""Runs the checks of tests/gpu/checks on a GPU, and then times the benchmark beside eager and Inductor."""

import argparse
import atexit
import collections
import functools
import gc
import importlib
import logging
import os
import sys
import time
import traceback
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import simulated_gpu

sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu"))
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # The workers share the cores.
os.environ.setdefault("SYMPY_CACHE_SIZE", "100000")  # Programs ask the same questions about their sizes.
os.environ["HF_HUB_OFFLINE"] = "1"  # The models are built from their configurations.

CHECK_STAGES = ("workloads", "runtime", "libraries", "schedules", "programs", "corpus", "fuzz")
BENCHMARK_STAGES = ("kernels", "models")
PASSED, SKIPPED, FAILED, BROKE = "passed", "set aside", "failed", "broke the device"
EMPTY = "without a row"
INCOMPLETE, NOT_CHOSEN = "incomplete", "not chosen"  # Of a stage, which may also have PASSED or FAILED.
PROGRAMS = 2000
JOB_SECONDS = 120  # Of processor time, which waiting for a GPU takes too.


def part(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N, such as 2/3")
    return int(number), int(count)


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    stages = (*CHECK_STAGES, *BENCHMARK_STAGES)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(stages)} (default: all)")
    parser.add_argument("--bundle", action="store_true", help="only collect the headers to take to another machine")
    parser.add_argument("--build", action="store_true", help="only build, so that later commands need not")
    parser.add_argument("--simulate", action="store_true", help="check on the simulated GPU, and time nothing")
    parser.add_argument("--only", default="", metavar="TEXT", help="take the checks and workloads whose names hold it")
    parser.add_argument("--part", type=part, default=(1, 1), metavar="K/N", help="take the Kth of every N of a stage")
    parser.add_argument("--seconds", type=float, default=570, help="the most for each stage (default: 570)")
    parser.add_argument("--spent", type=float, default=0, help=argparse.SUPPRESS)  # On the build.
    parser.add_argument("--seed", type=int, default=1, help="of the fuzzer's first program (default: 1)")
    parser.add_argument("--programs", type=int, default=PROGRAMS, help=f"of the fuzzer's (default: {PROGRAMS})")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 12), help="processes for checks")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.stages) - set(stages):
        parser.error(f"there is no stage {min(unknown)!r}; they are {', '.join(stages)}")
    if arguments.simulate and set(arguments.stages) & set(BENCHMARK_STAGES):
        parser.error("the simulated GPU cannot be timed")
    if arguments.bundle or arguments.build:
        parser.error("--bundle and --build each go alone")
    if min(arguments.seconds, arguments.programs, arguments.jobs) <= 0:
        parser.error("--seconds, --programs and --jobs must be positive")
    chosen = arguments.stages or (CHECK_STAGES if arguments.simulate else stages)
    arguments.stages = [stage for stage in stages if stage in chosen]
    return arguments


def prepare() -> None:
    """Imports once what the workers need. They are forked, so this process must never touch the GPU."""
    import torch

    from spotweld._compile import backend

    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    if "spotweld" not in torch.compiler.list_backends():  # The package is not installed.
        torch._dynamo.register_backend(backend.compile_graph, "spotweld")


def describe() -> str:
    import torch

    if not torch.cuda.is_available():
        return ""
    name, (major, minor) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    return f"{name} (sm_{major}{minor}), PyTorch {torch.__version__}, Python {sys.version.split()[0]}"


def checks_of(stage: str) -> Any:
    return importlib.import_module(f"checks.{stage}")


def attempt(work: Callable[[], object], simulated: bool) -> tuple[str, Any]:
    """The verdict, with the result or the reason."""
    import torch

    verdict: tuple[str, Any]
    try:
        verdict = PASSED, work()
    except checks_of("corpus").NoRows:
        verdict = EMPTY, ""
    except unittest.SkipTest as reason:
        verdict = SKIPPED, str(reason)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
        verdict = FAILED, " ".join(cause.split())[:500]
    if simulated and (refusals := simulated_gpu.take_refusals()):
        return FAILED, refusals[0]
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:  # Such an error lasts as long as the process.
        return BROKE, verdict[1] if verdict[0] == FAILED else str(error).partition("\n")[0]
    return verdict


def run_check(stage: str, name: str, simulated: bool) -> tuple[str, Any]:
    def work() -> None:
        with checks_of("comparing").afresh():
            checks_of("corpus").random_program(int(name)) if stage == "fuzz" else checks_of(stage).CHECKS[name]()

    return attempt(work, simulated)


def run_benchmark(stage: str, name: str, simulated: bool) -> tuple[str, Any]:
    from benchmarks import gpu

    return attempt(functools.partial(gpu.measure, stage, name), simulated)


def verdict_on(tally: collections.Counter[str], missing: int) -> str:
    """For a stage of checks, of which `missing` did not run."""
    from fuzz.campaign import SET_ASIDE_ALLOWANCE, SET_ASIDE_SHARE

    if tally[FAILED] or tally[BROKE]:
        return FAILED
    if missing or tally[SKIPPED] > SET_ASIDE_ALLOWANCE + SET_ASIDE_SHARE * tally.total():
        return INCOMPLETE
    return PASSED if tally[PASSED] else INCOMPLETE if tally[SKIPPED] else NOT_CHOSEN


def conclusion(verdicts: dict[str, str], arguments: argparse.Namespace) -> tuple[str, int]:
    """The last line and the exit status. Only all of every stage, on a real GPU, can have all passed."""
    stages = {kind: [x for x in verdicts if verdicts[x] == kind] for kind in (FAILED, INCOMPLETE, PASSED)}
    if stages[FAILED] or stages[INCOMPLETE]:
        lines = (f"{kind.capitalize()}: {', '.join(stages[kind])}" for kind in (FAILED, INCOMPLETE) if stages[kind])
        return ". ".join(lines), 1 if stages[FAILED] else 3
    if not stages[PASSED]:
        return "Incomplete: nothing was chosen", 3
    limits = [
        *[f"only names with {arguments.only!r}"] * bool(arguments.only),
        *["part {} of {}".format(*arguments.part)] * (arguments.part[1] > 1),
        *[f"{arguments.programs} programs"] * ("fuzz" in verdicts and arguments.programs < PROGRAMS),
        *["on the simulated GPU"] * arguments.simulate,
    ]
    if not limits and len(verdicts) == len(CHECK_STAGES + BENCHMARK_STAGES):
        return "All passed", 0
    return f"Passed: {', '.join(stages[PASSED])}" + f" ({'; '.join(limits)})" * bool(limits), 0


class Session:
    def __init__(self, arguments: argparse.Namespace, start: float) -> None:
        """The first stage's time counts from `start`."""
        from fuzz.worker import Worker

        self._arguments = arguments
        self._start = start
        self._new_worker = functools.partial(Worker, JOB_SECONDS)
        self._workers = [self._new_worker() for _ in range(arguments.jobs)]
        self.machine: str = self._workers[0].call(describe)

    def _replace(self, k: int) -> None:
        self._workers[k]._process.kill()
        self._workers[k] = self._new_worker()

    def _verdicts(self, job: Any, stage: str, names: Iterator[str], jobs: int) -> Iterator[tuple[str, str, Any]]:
        """A job that is still running when the stage's time is up is ended, and has no verdict."""
        from fuzz.worker import Died

        deadline = self._start + self._arguments.seconds
        busy: dict[int, str] = {}
        while time.monotonic() < deadline:
            for k in set(range(jobs)) - set(busy):
                if (name := next(names, None)) is not None:
                    busy[k] = name
                    self._workers[k].send(job, stage, name, self._arguments.simulate)
            if not busy:
                return
            soonest = min(deadline, *(self._workers[k].deadline for k in busy))
            ready = wait([self._workers[k].connection for k in busy], soonest - time.monotonic())
            for k in list(busy):
                if self._workers[k].connection not in ready and time.monotonic() < self._workers[k].deadline:
                    continue
                try:
                    verdict, detail = self._workers[k].receive()
                except Died as died:
                    verdict, detail = FAILED, str(died)
                if verdict == BROKE:
                    self._replace(k)
                if verdict in (FAILED, BROKE):
                    print(f"  {stage} {busy[k]} {verdict}: {detail}", flush=True)
                yield busy.pop(k), verdict, detail
        for k in busy:
            self._replace(k)

    def _chosen(self, names: Sequence[str]) -> list[str]:
        number, count = self._arguments.part
        return [name for name in names if self._arguments.only in name][number - 1 :: count]

    def run(self, stage: str) -> str:
        verdict, text = self._check(stage) if stage in CHECK_STAGES else self._benchmark(stage)
        print(f"{text}, after {time.monotonic() - self._start:.0f} s", flush=True)
        self._start = time.monotonic()
        return verdict

    def _check(self, stage: str) -> tuple[str, str]:
        arguments = self._arguments
        seeds = range(arguments.seed, arguments.seed + arguments.programs)
        names = self._chosen(list(map(str, seeds) if stage == "fuzz" else checks_of(stage).CHECKS))
        tally = collections.Counter(x for _, x, _ in self._verdicts(run_check, stage, iter(names), arguments.jobs))
        left = len(names) - tally.total()
        counts = [*(f"{count} {verdict}" for verdict, count in tally.items()), *[f"no time for {left}"] * (left > 0)]
        return verdict_on(tally, left), f"{stage}: {', '.join(counts) or 'none chosen'}"

    def _benchmark(self, stage: str) -> tuple[str, str]:
        from benchmarks import gpu
        from benchmarks.workloads import GROUPS

        names = self._chosen([builder.__name__ for builder in GROUPS[stage]])
        print(gpu.heading(stage), flush=True)
        rows, tally = [], collections.Counter[str]()
        for _, verdict, row in self._verdicts(run_benchmark, stage, iter(names), jobs=1):
            if verdict == PASSED:
                rows.append(row)
                print(gpu.line(row), flush=True)
            elif verdict == SKIPPED:
                print(f"  {row}", flush=True)
            tally[FAILED if verdict == PASSED and "spotweld" in row.failures else verdict] += 1
        summary, good = gpu.summary(stage, rows, len(names))
        verdict = verdict_on(tally, len(names) - len(rows))
        return FAILED if verdict == PASSED and not good else verdict, summary


def main() -> int:
    arguments = parse_arguments()
    start = time.monotonic() - arguments.spent
    if arguments.simulate:
        try:
            simulated_gpu.start()
        except simulated_gpu.Unavailable as reason:
            sys.exit(f"gpu-check: there is no simulated GPU, since {reason}")
    prepare()
    checks_of("corpus")
    gc.freeze()  # So that the workers' collections skip all that was imported.
    atexit.register(gc.unfreeze)  # Or the extension would see its types leak.
    session = Session(arguments, start)
    if not session.machine:
        sys.exit("gpu-check: PyTorch finds no GPU. With --simulate, the checks run on a simulated one.")
    print(session.machine, flush=True)
    line, status = conclusion({stage: session.run(stage) for stage in arguments.stages}, arguments)
    print(line)
    return status


if __name__ == "__main__":
    sys.exit(main())
