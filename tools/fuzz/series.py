"""Compiles a program once, and compares it with eager in a series of calls with new sizes and numbers."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import Dim

import spotweld
from fuzz import oracle, promise
from fuzz.comparison import Mismatch, check_addresses
from fuzz.oracle import Function
from fuzz.program import Program, Step, script
from fuzz.routes import (
    DYNAMIC_ARGUMENT,
    OPTIONS,
    Route,
    compile_by,
    dynamo_rejects,
    dynamo_rejects_body,
    is_verdict,
    make_fx_rejects,
)
from fuzz.rules import Undefined
from fuzz.variation import Call, Variation, shapes_of


class Counts(NamedTuple):
    """Of the calls with new values."""

    agreed: int = 0
    set_aside: tuple[str, ...] = ()  # With the reasons.


class Series:
    def __init__(self, program: Program, route: Route) -> None:
        self._route = route
        self.variation = Variation(program, route.seed, signed=route.tracer in DYNAMIC_ARGUMENT)
        general = self.variation.general
        self._general = general.with_public_control_flow() if route.is_public else general
        self._function = self._general.function()
        self._compiled: Any = None
        self._made: list[Call] = []

    def _arguments(self, call: Call, tensors: Sequence[Any]) -> list[Any]:
        device = tensors[0].device if tensors else None
        values = ((x, x.value(call.setting)) for x in self.variation.parameters)
        return [*tensors, *(torch.zeros(int(value), device=device) if x.is_shape else value for x, value in values)]

    def _marks(self) -> str:
        """The text of `dynamic_shapes`."""
        variation = self.variation
        marks = [
            ", ".join(f"{k}: Dim.AUTO(min={variation.lowest})" for k, n in enumerate(shape) if n in variation.sizes)
            for shape in shapes_of(variation.example.program)
        ]
        marks = [f"{{{mark}}}" for mark in marks]
        for parameter in variation.parameters:
            is_int = isinstance(parameter.value(variation.example.setting), int)
            mark = f"Dim.AUTO(min={variation.lowest_of(parameter)})" if is_int else "None"
            marks.append(f"{{0: {mark}}}" if parameter.is_shape else mark)
        return f"[{', '.join(marks)}]"

    def _run(self, *arguments: Any) -> Any:
        if self._compiled is None:
            self._compiled = self._compile(arguments)
        try:
            return self._compiled(*arguments)
        except spotweld.GuardError as error:
            if self._route.tracer != "sizes" or not self._is_about_new_float(error, self._made[-1]):
                raise
        return self._compile(arguments)(*arguments)  # As the message asks, for a float that Python has used.

    def _is_about_new_float(self, error: BaseException, call: Call) -> bool:
        values = ((x.name, x.value(call.setting), x.value(self._made[0].setting)) for x in self.variation.parameters)
        new = (name for name, value, first in values if isinstance(value, float) and repr(value) != repr(first))
        return any(f"argument {name!r}" in str(error) for name in new)

    def _compile(self, arguments: Sequence[Any]) -> Any:
        if self._route.tracer in DYNAMIC_ARGUMENT:
            return compile_by(self._route.tracer, self._function)
        marks = eval(self._marks(), {"Dim": Dim})
        return spotweld.capture(self._function, arguments, {}, dynamic_shapes=marks, **OPTIONS)

    def _bound(self, call: Call, function: Function) -> Function:
        return lambda *tensors: function(*self._arguments(call, tensors))

    def _pytorch_rejects(self, mismatch: Mismatch) -> bool:
        if is_verdict(mismatch):
            return False
        calls = (self._arguments(call, list(call.program.arguments().values())) for call in self._made)
        if self._route.tracer in DYNAMIC_ARGUMENT:
            return dynamo_rejects(self._route.tracer, self._function, calls)
        return make_fx_rejects(self._made[-1].program) or (
            self._route.is_public and dynamo_rejects_body(self._function, [*calls][-1])
        )

    def check(self) -> Counts:
        """Raises as `oracle.check` does."""
        agreed, set_aside = 0, list[str]()
        for call in self.variation.calls():
            self._made.append(call)
            try:
                with self._blaming(call):
                    oracle.check(call.program, self._bound(call, self._run))
                agreed += call is not self.variation.example
            except Mismatch as mismatch:
                if not self._pytorch_rejects(mismatch):
                    raise
                if call is self.variation.example:
                    raise Undefined(f"PyTorch cannot trace it: {mismatch}") from None
                self._made.pop()
                set_aside.append(str(mismatch))
                if self._route.tracer in DYNAMIC_ARGUMENT:  # Asking Dynamo has emptied its cache.
                    break
            if self._compiled is None:  # Tracing raised what eager raises.
                break
        if self._route.saves and self._compiled is not None:
            self._check_saved()
        return Counts(agreed, tuple(set_aside))

    def _check_saved(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "f.weld")
            try:
                covers = promise.save(self._compiled, path, [self._route.target] if self._route.target else None)
            except spotweld.UnsupportedError as error:
                if str(error).startswith("cannot save the program"):
                    return
                raise Mismatch("UnsupportedError", str(error)) from error
            loaded = spotweld.load(path)
            for call in self._made:
                try:
                    with self._blaming(call, "once saved, "):
                        oracle.check(call.program, self._bound(call, loaded), check_memory=check_addresses)
                except Mismatch as mismatch:
                    if not self._may_refuse(call, mismatch.__cause__, covers):
                        raise

    def _may_refuse(self, call: Call, error: BaseException | None, covers: promise.Promise) -> bool:
        """A file has no variant for another value of a fixed float, or for sizes at which the function raises."""
        if call is self.variation.example or not isinstance(error, spotweld.GuardError):
            return False
        names = (str(step.name) for step in self.variation.general.inputs)
        arguments = dict(zip(names, self._arguments(call, list(call.program.arguments().values())), strict=True))
        return self._is_about_new_float(error, call) or not covers(arguments) or oracle.raises(call.program)

    @contextlib.contextmanager
    def _blaming(self, call: Call, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except Mismatch as mismatch:
            where = f"{prefix}in call {self._made.index(call) + 1}, with {dict(call.setting)}"
            raise Mismatch(mismatch.kind, f"{where}, {mismatch.detail}") from mismatch.__cause__

    def script(self) -> str:
        """A stand-alone comparison with eager."""

        def arguments(call: Call) -> list[Step]:
            values = ((x, x.value(call.setting)) for x in self.variation.parameters)
            others = (Step(x.name, f"torch.zeros({value})" if x.is_shape else repr(value)) for x, value in values)
            return [*call.program.inputs, *others]

        calls = [*map(arguments, self.variation.calls())]
        if self._route.tracer in DYNAMIC_ARGUMENT:
            return script(self._general, calls, dynamic=DYNAMIC_ARGUMENT[self._route.tracer])
        return script(self._general, calls, dynamic_shapes=self._marks())
