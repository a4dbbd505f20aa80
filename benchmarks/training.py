"""A training step: its time, and the memory that it takes."""

import copy
import ctypes
import gc
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import spotweld
from benchmarks import contenders, peaks
from benchmarks.experiments import noting_failure
from benchmarks.results import Row
from benchmarks.timing import interleave, turn_of
from benchmarks.workloads import Workload
from spotweld._tools import testing

TRAINERS = ("eager", "inductor", "spotweld", "capture")
CHECKED_STEPS = 4  # The first two make the optimiser's state and meet it, so each may compile.


class Trainer:
    """A model and an optimiser of its own, and one way to step them."""

    def __init__(self, contender: str, workload: Workload) -> None:
        assert isinstance(workload.program, torch.nn.Module)
        assert workload.optimizer is not None
        self.arguments = workload.arguments
        model = copy.deepcopy(workload.program)
        self.optimizer = optimizer = workload.optimizer(model.parameters())
        forward: Callable[..., Any] = model
        update: Callable[..., Any] = optimizer.step
        if contender == "inductor":
            contenders.require_vectorised_inductor()
        if contender in ("inductor", "spotweld"):
            options: dict[str, Any] = {"fallback": False} if contender == "spotweld" else {}
            forward = torch.compile(model, backend=contender, dynamic=False, options=options)
            update = torch.compile(optimizer.step, backend=contender, dynamic=False, options=options)

        def step(*arguments: torch.Tensor) -> Any:
            optimizer.zero_grad()
            loss = forward(*arguments)
            loss.backward()
            update()
            return loss.detach()

        self.step = spotweld.capture(step, self.arguments, fallback=False) if contender == "capture" else step

    def losses(self) -> list[torch.Tensor]:
        return [self.step(*self.arguments) for _ in range(CHECKED_STEPS)]

    def peak_bytes(self) -> int:
        """How far two steps raise the resident set, from a process that holds no gradient and no free memory."""
        self.optimizer.zero_grad()
        testing.release_idle_memory()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _resident_peak()
        for _ in range(2):
            self.step(*self.arguments)
        return _resident_peak() - before


def _resident_peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


@torch.enable_grad()
def compare(row: Row, workload: Workload, chosen: Collection[str], budget_seconds: float) -> None:
    trainers = {"eager": Trainer("eager", workload)}
    with FlopCounterMode(display=False) as counter:
        expected = trainers["eager"].losses()
    for name in TRAINERS[1:]:
        if name in chosen:
            with noting_failure(row, name):
                trainer = Trainer(name, workload)
                contenders.check(trainer.losses(), expected)
                trainers[name] = trainer
    row.seconds = interleave({name: turn_of(t.step, *t.arguments) for name, t in trainers.items()}, budget_seconds)
    row.peak_bytes = {name: trainer.peak_bytes() for name, trainer in trainers.items()}
    row.peak_flops = peaks.peak(torch.get_num_threads())
    row.seconds["fma"] = counter.get_total_flops() / CHECKED_STEPS / row.peak_flops
