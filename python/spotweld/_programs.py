"""Compiles graphs, and remembers the programs."""

import collections
import hashlib
import threading
import weakref

import torch

from spotweld import _core
from spotweld._options import Environment, Options

CAPACITY = 1024


class ProgramCache:
    """Keeps the programs that were most recently asked for."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._programs: collections.OrderedDict[object, _core.Program] = collections.OrderedDict()
        self.alive: weakref.WeakSet[_core.Program] = weakref.WeakSet()
        self.listeners: list[list[_core.Program]] = []  # Each receives every program that was not in memory.
        self.disk_hits = 0

    def clear(self) -> None:
        with self._lock:
            self._programs.clear()

    def program_for(self, graph: _core.Graph, options: Options, environment: Environment) -> _core.Program:
        if not options.cache:
            return self._compile(graph, options, environment)
        # The text holds every argument's dtype, sizes and strides, and which arguments are frozen.
        digest = hashlib.sha256(graph.text(False).encode()).digest()
        key = digest, _core.describe_target(environment.isa), options.single_op_fusion, environment
        with self._lock:
            program = self._programs.get(key)
        if program is None:
            program = self._compile(graph, options, environment)
        with self._lock:
            self._programs[key] = program
            self._programs.move_to_end(key)
            if len(self._programs) > self._capacity:
                self._programs.popitem(last=False)
        return program

    def _compile(self, graph: _core.Graph, options: Options, environment: Environment) -> _core.Program:
        program, from_disk = _core.compile(
            graph,
            environment.isa,
            options.single_op_fusion,
            options.cache,
            torch.get_num_threads(),
            environment.dump_folder,
            environment.guard_pages,
        )
        self.disk_hits += from_disk
        self.alive.add(program)
        for listener in self.listeners:
            listener.append(program)
        return program


cache = ProgramCache()
