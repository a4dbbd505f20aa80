"""The front end that records a whole function at the dispatcher."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram
from torch.utils.weak import WeakIdKeyDictionary

from spotweld._base import progress
from spotweld._base.errors import CaptureError, GuardError, UnsupportedError
from spotweld._base.garbage import without_collecting
from spotweld._base.options import Options, parse_options, read_environment
from spotweld._calling import binding
from spotweld._calling.program import Program
from spotweld._capture.attempts import record
from spotweld._capture.dynamic_shapes import DynamicShapes, by_name
from spotweld._capture.exported import Exported
from spotweld._capture.recording import Call
from spotweld._capture.saving.entries import gather
from spotweld._capture.saving.source import Source
from spotweld._capture.saving.writing import File, check_attachments, check_targets
from spotweld._capture.trace import Trace, unsteady
from spotweld._compile.calibration import Calibration
from spotweld._compile.fallback import Reporter
from spotweld._graph.graph import Graph
from spotweld._importer.passes import open_graph
from spotweld._runtime import forking
from spotweld._torch.api.dynamo import hidden_from_dynamo, uncompiled
from spotweld._torch.api.fakes import tracing_lock
from spotweld._torch.tracing.tracer import is_tracing

# For other strides, other Python state or sizes that take other branches. The first is kept, and the most recent.
# There is room for one more whenever a graph comes back that was dropped.
_FIRST_CAPACITY, _MAX_CAPACITY = 16, 256
_RESTLESS = 8  # So many traces for changes of one value mean that it will go on changing.
_ATTEMPTS = 3  # Another thread may change the state during a trace.


class CapturedProgram(Program):
    def __init__(self, call: Call, options: Options, compiles_now: bool, samples: Iterable[Any] | None = None) -> None:
        super().__init__(call.signature)
        self.__wrapped__ = call.function
        self._options = options
        self._reporter = Reporter(options)
        self._lock = forking.lock()
        self._traces: list[Trace] = []
        self._capacity = _FIRST_CAPACITY
        self._dropped: collections.deque[int] = collections.deque(maxlen=_MAX_CAPACITY)  # Their fingerprints.
        self._causes: collections.Counter[str] = collections.Counter()  # How often each change has taken a trace.
        trace = self._add_trace(call)
        if samples is not None:
            self._calibrate(samples)
        # The general trace may not hold for an example of size 0 or 1.
        inputs = trace.inputs_for(binding.bind(call.signature, call.args, call.kwargs))
        if compiles_now and inputs is not None:
            try:
                with without_collecting():
                    trace.admit(inputs)
            except GuardError as error:
                raise CaptureError(str(error)) from None

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a captured program cannot be pickled or copied, since it refers to live Python objects. "
            "Save it with program.save(path), and pass on spotweld.load(path), which can be."
        )

    def _add_trace(self, call: Call) -> Trace:
        with progress.doing("tracing"), without_collecting():
            new = [Trace(call, recording, self._options, self._reporter, self._lock) for recording in record(call)]
        new[0].sequel = next(iter(new[1:]), None)
        if self._dropped and new[0].fingerprint() in self._dropped:
            self._make_room(len(new))
        traces = [*self._traces, *new]
        end = max(len(traces) + 1 - self._capacity, 1)
        self._dropped.extend(dropped.fingerprint() for dropped in traces[1:end])
        self._traces = [traces[0], *traces[end:]]
        self._set_routes(tuple(known.route for known in self._traces if known.update is None))
        return new[0]

    def _make_room(self, count: int) -> None:
        if self._capacity == _MAX_CAPACITY:
            message = f"The captured function needs over {_MAX_CAPACITY} variants, so it is traced again and again."
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        self._capacity = min(self._capacity + count, _MAX_CAPACITY)

    def _calibrate(self, samples: Iterable[Any]) -> None:
        """Before any trace has compiled."""
        calibration = Calibration()
        observer = functools.cache(lambda trace: trace.observer(calibration))
        count = 0
        with progress.doing("calibrating"):
            for count, sample in enumerate(samples, start=1):
                progress.note_step(f"input {count}")
                args, kwargs = _arguments_in(sample, count)
                try:
                    arguments = binding.bind(self.__signature__, args, kwargs)
                    self._traces[0].check(arguments)
                except (GuardError, TypeError) as error:
                    raise type(error)(f"calibration input {count}: {error}") from None
                trace, inputs = self._find_trace(args, kwargs, arguments)
                observer(trace)(inputs)
            if count == 0:
                raise ValueError("calibration is empty; give it tuples of arguments, such as [(x1,), (x2,)]")
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                calibration.correct(self._options.corrections)

    def _call_with(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_example: bool) -> Call:
        if _defaults(_signature_of(self.__wrapped__, args, kwargs)) != _defaults(self.__signature__):
            raise GuardError("the function's parameters or their defaults have changed.\nCapture it again.")
        return Call(self.__wrapped__, self.__signature__, args, kwargs, self._traces[0].shapes, is_example)

    def _trace_again(self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: list[Any]) -> Trace:
        self._warn_if_restless(arguments)
        try:
            return self._add_trace(self._call_with(args, kwargs, is_example=False))
        except (RuntimeError, ValueError, AssertionError) as error:
            broken = self._traces[0].sizes.broken(dict(by_name(self.__signature__, arguments)))
            if broken is None or isinstance(error, CaptureError | GuardError):
                raise
            raise GuardError(f"the function needs {broken}, and for these arguments it raises: {error}") from error

    def _warn_if_restless(self, arguments: list[Any]) -> None:
        if (cause := self._traces[-1].changed_state(arguments)) is not None:
            self._causes[cause] += 1
            if self._causes[cause] == _RESTLESS:
                warnings.warn(
                    f"The captured function has been traced again {_RESTLESS} times because {cause!r} changed, "
                    "which is slow. Keep that value in a tensor, or pass it as an argument.",
                    RuntimeWarning,
                    stacklevel=5,
                )

    def _find_trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: list[Any]
    ) -> tuple[Trace, list[Any]]:
        """With its inputs."""

        def known() -> tuple[Trace, list[Any]] | None:
            fitting = ((trace, trace.inputs_for(arguments)) for trace in self._traces)
            return next(((trace, inputs) for trace, inputs in fitting if inputs is not None), None)

        if found := known():
            return found
        with tracing_lock:
            # Guards also fail while another thread traces, since fx then replaces methods of `Module`.
            if found := known():
                return found
            for _ in range(_ATTEMPTS):
                trace = self._trace_again(args, kwargs, arguments)
                if (inputs := trace.inputs_for(arguments)) is not None:
                    return trace, inputs
        raise unsteady(trace, arguments)

    def _source(self, name: str) -> Source:
        """For the example's arguments and grad mode, and for the Python state as it is now."""
        first = self._traces[0]
        args, kwargs = first.example()
        arguments = binding.bind(self.__signature__, args, kwargs)
        call = self._call_with(args, kwargs, is_example=True)
        with torch.set_grad_enabled(first.modes.grad):
            general = next((x for x in self._traces if x.is_general and x.gather(arguments) is not None), None)
            if general is None:
                first.check(arguments)
            return Source(name, call, self._options, general or self._add_trace(call))

    @functools.cached_property
    def graph(self) -> Graph:
        importer = self._traces[0].specializer.first_import
        if importer is None:
            raise UnsupportedError("the program runs in eager, and has no graph")
        return open_graph(importer)

    @hidden_from_dynamo
    def save(self, path: str | os.PathLike[str], targets: Sequence[str] | None = None) -> None:
        save(path, self, targets, {})

    @hidden_from_dynamo
    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return self.__wrapped__(*args, **kwargs)
        arguments = binding.bind(self.__signature__, args, kwargs)
        self._traces[0].check(arguments)
        with self._lock:
            trace, inputs = self._find_trace(args, kwargs, arguments)
            trace.admit(inputs)
            if trace.lock is not None:
                return trace.run(arguments, inputs)
        return trace.run(arguments, inputs)


@hidden_from_dynamo
def save(
    path: str | os.PathLike[str], programs: Any, targets: Sequence[str] | None, attachments: Mapping[str, bytes]
) -> None:
    entries = _by_entry(programs)
    os.fspath(path)
    check_targets(targets)
    check_attachments(attachments)
    with contextlib.ExitStack() as stack, progress.doing("saving"):
        for program in sorted(set(entries.values()), key=id):  # In one order, so that two saves cannot deadlock.
            stack.enter_context(program._lock)
        file = gather_entries(entries)
        if not file.has_state:  # Or else a call could change that while it is written.
            stack.close()
        file.write(
            path, targets, attachments, Options(cache=all(program._options.cache for program in entries.values()))
        )


def gather_entries(programs: Mapping[str, Program]) -> File:
    """No other thread may be using them."""
    return gather([program._source(name) for name, program in _by_entry(programs).items()])


def _by_entry(programs: Any) -> dict[str, CapturedProgram]:
    entries = {"forward": programs} if isinstance(programs, Program) else programs
    if not isinstance(entries, Mapping):
        raise TypeError(f"save takes a path and a dict of captured programs by name, not a {type(programs).__name__}")
    if not entries:
        raise ValueError("there are no programs to save")
    for name, program in entries.items():
        if not isinstance(name, str):
            raise TypeError(f"an entry's name must be a str, not {name!r}")
        if not name or not name.isprintable():
            raise ValueError(f"an entry's name must be printable text, not {name!r}")
        if not isinstance(program, CapturedProgram):
            kind = "a loaded program" if isinstance(program, Program) else f"a {type(program).__name__}"
            raise TypeError(f"the entry {name!r} is {kind}; save takes what spotweld.capture returns")
    return dict(entries)


def _signature_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.Signature:
    return binding.signature_of(function.forward if isinstance(function, torch.nn.Module) else function, args, kwargs)


def _arguments_in(sample: Any, number: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    if not isinstance(sample, tuple | list):
        kind = type(sample).__name__
        raise TypeError(f"calibration input {number} is a {kind}; give a tuple of arguments, such as (x,), or a dict")
    return tuple(sample), {}


def _with_calibration(options: Options, calibration: Any) -> tuple[Options, Iterable[Any] | None]:
    """With the samples, unless there are none to run."""
    if calibration is None:
        return options, None
    if options.quantize is None:
        raise ValueError("option 'calibration' goes with quantize='int8' or quantize='int4'")
    if isinstance(calibration, CapturedProgram):
        if (other := calibration._options).quantize != options.quantize:
            raise ValueError(f"the program given as calibration has quantize={other.quantize!r}")
        return dataclasses.replace(options, corrections=other.corrections), None
    if isinstance(calibration, torch.Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        kind = type(calibration).__name__
        raise TypeError(f"calibration must be a list of tuples of arguments, such as [(x1,), (x2,)], not a {kind}")
    return dataclasses.replace(options, corrections=WeakIdKeyDictionary()), calibration


def _defaults(signature: inspect.Signature) -> list[tuple[str, int]]:
    return [(name, id(parameter.default)) for name, parameter in signature.parameters.items()]


@hidden_from_dynamo
def capture(
    function: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    options: Mapping[str, Any],
    for_calls: bool = True,
) -> Program:
    """A program that is only for saving, and not `for_calls`, is not compiled for this machine."""
    if not callable(function):
        raise TypeError(f"capture takes a function, a module or an exported program, not a {type(function).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of example arguments, such as (x,), not a {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of example arguments, not a {type(kwargs).__name__}")
    common = {name: value for name, value in options.items() if name not in ("mode", "calibration")}
    chosen, samples = _with_calibration(parse_options(common, options.get("mode")), options.get("calibration"))
    read_environment()
    exported = Exported(function) if isinstance(function, ExportedProgram) else None
    function = uncompiled(function) if exported is None else exported.module
    args, kwargs = (tuple(args), dict(kwargs or {})) if exported is None or args or kwargs else exported.example
    signature = _signature_of(function, args, kwargs)
    if exported is not None and dynamic_shapes is None:
        dynamic_shapes = exported.marks(signature)
    shapes = DynamicShapes(dynamic_shapes, function, signature, args, kwargs)
    return CapturedProgram(Call(function, signature, args, kwargs, shapes), chosen, for_calls, samples)
