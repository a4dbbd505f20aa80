"""Judges a compiled program by eager, with no tolerance that could build up or hide a fault.

A step that is not exactly rounded must be an output of the program. Its compiled result is checked against the bound
for that step alone, and eager then carries on from the compiled result. So everything else, even a comparison or a sort
of inexact values, must agree bit for bit.
"""

import math
from collections.abc import Callable

import torch

from fuzz.comparison import Mismatch, check_aliasing, check_elements, check_layout, same_bits
from fuzz.program import Program, Step, evaluate
from fuzz.rules import RULES, Slack, Trial, Undefined, require

Values = dict[str, torch.Tensor]
Function = Callable[..., list[torch.Tensor]]


def storage(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def slack_of(step: Step, values: Values) -> Slack:
    slack = RULES[step.rule](Trial(step, values))
    if step.name is None:
        target, *sources = (storage(values[name]) for name in step.operands)
        require(target not in sources, "eager's order of reads and writes decides the result")
        require(slack is None, "a write is inexact")
    return slack


def must_raise_too(step: Step, values: Values, error: Exception) -> bool:
    """Whether the step's data is at fault, whatever uses its value. Other errors are found while PyTorch traces."""
    if not any(text in str(error) for text in ("ZeroDivisionError", "is out of bounds for dim", "index out of range")):
        return False
    if "hop." not in step.code:  # Control flow needs data.
        try:
            evaluate(step.code, {x: values[x].to("meta") for x in step.operands})
        except (RuntimeError, IndexError):
            return False
    return True


def _check_inexact(step: Step, values: Values, slack: torch.Tensor, got: torch.Tensor, want: torch.Tensor) -> None:
    """The result is near eager's, or near the float64 result, give or take a few times eager's own error."""

    def near(reference: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
        largest = torch.finfo(got.dtype).max  # Next to it, a last place decides between a number and infinity.
        close = (got.double().clamp(-largest, largest) - reference).abs() <= allowed
        return close | (got == reference.to(got.dtype)) | got.isnan() & reference.isnan()

    right = near(want.double(), slack)
    if not right.all() and slack.any():
        precise = Trial(step, values).precisely()
        right |= near(precise, slack + 4 * (want.double() - precise).abs().nan_to_num(0, 0, 0))
    check_elements(f"({step})", right, got, want)


def _replay(
    program: Program, values: Values, results: Values | None, most_elements: float = math.inf
) -> Exception | None:
    """Runs the steps in eager, following the compiled results where there are any. Returns what eager raises."""
    followed = set()
    for step in program.steps:
        try:
            slack = slack_of(step, values)
            value = evaluate(step.code, values)
        except (RuntimeError, IndexError) as error:
            require(must_raise_too(step, values, error), f"eager rejects {step}: {error}")
            return error
        if step.name is None:
            require(storage(values[step.operands[0]]) not in followed, "an inexact result is overwritten")
            continue
        require(value.numel() <= most_elements, "eager would take minutes")
        if slack is not None:
            require(step.name in program.outputs, "an inexact result is hidden")
            followed.add(storage(value))
            if results is not None:
                check_layout(f"({step})", results[step.name], value)
                _check_inexact(step, values, slack, results[step.name], value)
                value.copy_(results[step.name])
        values[step.name] = value
    return None


def check(
    program: Program,
    compiled: Function,
    place: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
    check_memory: Callable[[Values, Values], None] = check_aliasing,
) -> None:
    """Raises Mismatch, or Undefined for a program that eager itself does not settle.

    `place` may move the compiled program's arguments to other memory.
    """
    ours, theirs = {name: place(x) for name, x in program.arguments().items()}, program.arguments()
    try:
        results = dict(zip(program.outputs, compiled(*ours.values()), strict=True))
    except Exception as error:
        expected = _replay(program, theirs, None)
        if type(error) is type(expected):
            return
        raise Mismatch(type(error).__name__, f"{error} (eager raises {expected!r})") from error
    if (expected := _replay(program, theirs, results)) is not None:
        raise Mismatch("no error", f"eager raises {expected!r}")

    codes = {step.name: f"({step})" for step in program.steps}
    pairs = [(codes.get(name, name), x, theirs[name]) for name, x in (*results.items(), *ours.items())]
    # The elements between an argument's own must not change either.
    for name, x in ours.items():
        if x._base is not None and (base := theirs[name]._base) is not None:
            pairs.append((f"{name}._base", x._base, base))
    for name, got, want in pairs:
        check_layout(name, got, want)
        check_elements(name, same_bits(got, want), got, want)
    labelled = ours | {f"output {name}": x for name, x in results.items()}
    check_memory(labelled, {label: theirs[label.removeprefix("output ")] for label in labelled})


def raises(program: Program) -> bool:
    return _replay(program, program.arguments(), None) is not None


def is_defined(program: Program, most_elements: float = math.inf) -> bool:
    """A program that raises must do so at its end. Eager checks no later step, but tracing would."""
    try:
        values = program.arguments()
        if _replay(program, values, None, most_elements) is not None:
            last = program.steps[-1]
            if any(x.name and x.name not in values for x in program.steps[-2:-1]) and values.keys() >= {*last.operands}:
                evaluate(last.code, values)  # It comes after the error, and must not have one of its own.
            return all(step.name in values for step in program.steps[:-2] if step.name)
    except (Undefined, RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
        return False
    return True
