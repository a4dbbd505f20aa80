"""Predicts the speed-up on many cores, from the times of each launch's shares on one."""

import spotweld
from benchmarks import contenders
from benchmarks.results import Row
from benchmarks.work import count_work
from benchmarks.workloads import Workload
from spotweld._tools import testing

CORES = (1, 16, 64)
ROUNDS = 12  # Each launch counts with its best round, since the longest of many shares would collect all the noise.
BARRIER_SECONDS = 1e-6  # Assumed for each launch: a few cache lines that pass between distant cores.


def predict(row: Row, workload: Workload) -> None:
    """A launch waits for the one before it, and takes as long as its longest share."""
    program = spotweld.capture(workload.program, workload.arguments, freeze=True, fallback=False)
    contenders.check(contenders.outcome(program, workload), contenders.outcome(workload.program, workload))
    rounds = [
        {cores: testing.profile(program, *workload.arguments, repeat=1, threads=cores) for cores in CORES}
        for _ in range(ROUNDS)
    ]
    for cores in CORES:
        launches = zip(*(profiles[cores] for profiles in rounds), strict=True)
        barrier = BARRIER_SECONDS if cores > 1 else 0
        row.seconds[f"{cores} cores"] = sum(min(time for _, time in launch) / 1e6 + barrier for launch in launches)
    row.traffic_bytes = count_work(workload).traffic_bytes
