"""Runs calls in a child process, so that a crash or a hang is a result like any other."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

THREADS = 2
_CALLS_PER_PROCESS = 2500  # PyTorch's tracing caches only grow, and a new process must fill them again.
_PATIENCE = 15  # Seconds on the clock for each of processor time, which a worker in a deadlock does not use.
_LEAST_PROGRESS = 0.01  # The share of its processor time that a worker must use in that while, to be given another.


class Died(Exception):
    pass


def _serve(connection: Connection, parents_end: Connection, seconds: float) -> None:
    parents_end.close()
    torch.set_num_threads(THREADS)
    while True:
        try:
            function, args = connection.recv()
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        connection.send(function(*args))


class Worker:
    """A call has `seconds` of processor time, so that a busy machine makes none fail.

    The parent must never have started OpenMP's threads, which do not survive a fork.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.deadline = self._used = 0.0
        self._start()

    def _start(self) -> None:
        fork = multiprocessing.get_context("fork")
        self.connection, theirs = fork.Pipe()
        self._process = fork.Process(target=_serve, args=(theirs, self.connection, self._seconds), daemon=True)
        self._process.start()
        theirs.close()
        self._calls = 0

    def _restart(self) -> None:
        self._process.kill()
        self._process.join()
        self._start()

    def send(self, function: Callable[..., Any], *args: Any) -> None:
        if self._calls == _CALLS_PER_PROCESS:
            self._restart()
        self._calls += 1
        self._renew()
        self.connection.send((function, args))

    def _processor_time(self) -> float:
        assert self._process.pid is not None
        try:
            return time.clock_gettime(~self._process.pid << 3 | 2)  # Linux's clock for that process.
        except OSError:  # It has ended.
            return 0.0

    def _renew(self) -> None:
        self.deadline = time.monotonic() + _PATIENCE * self._seconds
        self._used = self._processor_time()

    def has_stalled(self) -> bool:
        """Asked at the deadline, which moves if the machine is only busy."""
        if self._processor_time() - self._used < _LEAST_PROGRESS * self._seconds:
            return True
        self._renew()
        return False

    def _wait(self) -> bool:
        while not self.connection.poll(max(self.deadline - time.monotonic(), 0)):
            if self.has_stalled():
                return False
        return True

    def receive(self) -> Any:
        try:
            if self._wait():
                return self.connection.recv()
            reason = f"no progress in {_PATIENCE * self._seconds:g} s"
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode or 0
            reason = f"the process ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}"
            if code == -signal.SIGPROF:
                reason = f"no result in {self._seconds:g} s of processor time"
        self._restart()
        raise Died(reason)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        self.send(function, *args)
        return self.receive()
