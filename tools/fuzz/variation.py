"""One function that stands for a program at many sizes and numbers, and the calls to try it with.

A program's text names its sizes as numbers, and marks others with `given`. Putting another number in the place of one,
everywhere, gives a relative of the program, which eager can judge. Putting an argument there, or a dimension of an
argument, gives the function that stands for all the relatives.
"""

import dataclasses
import math
import random
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fuzz import branches, oracle
from fuzz.program import GIVEN, NUMBER, Program, Step

NEW_CALLS = 4
_ATTEMPTS = 8  # At each new call, since eager rejects many relatives.
_MOST_NUMBERS = 3
_DISTINCTIVE = 7  # A smaller number in the text is as likely a dimension or an offset as a size.
_SIZES = (0, 1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 48, 50, 67, 130)
_FLOATS = (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 3.0, -2.0, 0.25, 1.5, 0.1, -2.25, 1e-3, 256.0)
_ANY_NUMBER = re.compile(f"{GIVEN.pattern}|{NUMBER.pattern}")

# What may change: a size of the arguments, as an int, or a given number, as its text.
Variable = int | str
Setting = Mapping[Variable, int | float]


class Parameter(NamedTuple):
    """An argument that the function takes beside the program's own."""

    name: str
    variable: Variable
    is_shape: bool  # It is a tensor, of which only the length is used.
    is_negated: bool

    @property
    def word(self) -> str:
        return f"({'-' * self.is_negated}{self.name}{'.shape[0]' * self.is_shape})"

    def value(self, setting: Setting) -> int | float:
        return -setting[self.variable] if self.is_negated else setting[self.variable]


class Call(NamedTuple):
    program: Program
    setting: Setting


def _replaced(steps: tuple[Step, ...], words: Mapping[Variable, object]) -> tuple[Step, ...]:
    def replace(number: re.Match[str]) -> str:
        text = number[1] or number[0]
        size = int(text) if text.isdigit() else None
        return str(words.get(number[1], words.get(size, text) if size is not None else text))

    return tuple(dataclasses.replace(step, code=_ANY_NUMBER.sub(replace, step.code)) for step in steps)


def shapes_of(program: Program) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in program.arguments().values()]


def _elements(shape: tuple[int, ...]) -> int:
    return math.prod(max(size, 1) for size in shape)


class Variation:
    """Each choice is drawn from the seed and from what it is about, so a program that shrinks keeps the others."""

    def __init__(self, program: Program, seed: int, signed: bool) -> None:
        """An int argument is negative only if they are `signed`."""
        self._program, self._seed, self._signed = program, seed, signed
        self._shapes = shapes_of(program)
        self.lowest = 0 if signed else self._draw("lowest").choice((0, 1, 2))  # Of a size.
        texts = dict.fromkeys(GIVEN.findall("".join(step.code for step in program.steps)))
        has_static_tensors = bool(texts) and self._draw("static").random() < 0.25
        places = {
            size: f"{given.name}.shape[{dim}]"
            for given, shape in zip(program.inputs, self._shapes, strict=True)
            for dim, size in enumerate(shape)
            if size > 1 and not has_static_tensors
        }
        self.sizes = sorted(places)
        named = [size for size in self.sizes if size >= _DISTINCTIVE]
        free = [text for text in texts if text not in map(str, named)]
        self._numbers = sorted(free, key=lambda text: self._draw("rank", text).random())[:_MOST_NUMBERS]
        passed = [size for size in named if self._draw("passed", size).random() < 0.2]
        self.parameters = [self._parameter(k, x) for k, x in enumerate((*self._numbers, *passed))]
        words: dict[Variable, str] = {size: places[size] for size in named}
        words |= {parameter.variable: parameter.word for parameter in self.parameters}
        inputs = (*program.inputs, *(Step(parameter.name, "") for parameter in self.parameters))
        self.general = Program(inputs, _replaced(program.steps, words), program.outputs)
        example: dict[Variable, int | float] = {size: size for size in self.sizes}
        self.example = Call(program, example | {text: _value(text) for text in self._numbers})

    def _draw(self, *subject: object) -> random.Random:
        return random.Random(repr((self._seed, subject)))

    def _parameter(self, position: int, variable: Variable) -> Parameter:
        value = variable if isinstance(variable, int) else _value(variable)
        is_shape = isinstance(value, int) and self._draw("shape", variable).random() < 0.3
        is_negated = isinstance(value, int) and value < 0 and (is_shape or not self._signed)
        return Parameter(f"{'s' if is_shape else 'n'}{position}", variable, is_shape, is_negated)

    def lowest_of(self, parameter: Parameter) -> int:
        return min(self.lowest, int(parameter.value(self.example.setting)))

    def calls(self) -> Iterator[Call]:
        """The example, new calls as far as eager defines them, and the example again."""
        yield self.example
        settings = [self.example.setting]
        for turn in range(NEW_CALLS if self.example.setting else 0):
            for attempt in range(_ATTEMPTS):
                setting = self._changed(settings[-1], turn, attempt)
                if setting not in settings and (program := self._relative(setting)) is not None:
                    settings.append(setting)
                    yield Call(program, setting)
                    break
        if len(settings) > 1:
            yield self.example

    def _changed(self, last: Setting, turn: int, attempt: int) -> Setting:
        """Often only numbers change, which a cache that goes by the tensors would miss. Late attempts change least."""
        draw = self._draw("call", turn, attempt)
        only_numbers = self._numbers and turn > 0 and draw.random() < (1 if (turn, attempt) == (1, 0) else 0.4)
        variables: list[Variable] = [*self._numbers, *(() if only_numbers else self.sizes)]
        variables.sort(key=lambda x: self._draw("order", turn, attempt, x).random())
        most = 1 if attempt >= _ATTEMPTS // 2 else len(variables)
        count = most if turn < 2 and attempt == 0 else 1 + int(most * draw.random())
        return {**last, **{x: self._other(x, last[x], self._draw(turn, attempt, x)) for x in variables[:count]}}

    def _other(self, variable: Variable, last: int | float, draw: random.Random) -> int | float:
        if isinstance(variable, int):
            return draw.choice([size for size in _SIZES if size >= self.lowest and size != last])
        if isinstance(last, float):
            return draw.choice(_FLOATS)
        (parameter,) = (x for x in self.parameters if x.variable == variable)
        near = [last + step for step in (-3, -2, -1, -1, 1, 1, 2, 3)] + [2 * last, last // 2, -last, 0, 1, 9]
        if parameter.is_shape or not self._signed:
            near = [x for x in near if parameter.value({variable: x}) >= self.lowest_of(parameter)]
        return draw.choice([x for x in near if x != last])

    def _relative(self, setting: Setting) -> Program | None:
        """None where eager does not define it, or would take minutes."""
        program = self._program
        sizes = {size: int(setting[size]) for size in self.sizes}
        expected = [tuple(sizes.get(size, size) for size in shape) for shape in self._shapes]
        elements = sorted(map(_elements, expected))
        if expected != self._shapes:
            loops = max(len(re.findall(r"\.(scan|map_impl)\(", step.code)) for step in program.steps)
            if elements[-1] > 10**6 or max(new for old, new in sizes.items() if new != old) ** loops > 20_000:
                return None
            if "conv" in program.source() and math.prod(elements[-2:]) > 10**8:
                return None
        named = {x: value for x, value in setting.items() if isinstance(x, str) or x >= _DISTINCTIVE}
        inputs = _replaced(program.inputs, {size: setting[size] for size in self.sizes})
        other = Program(inputs, _replaced(program.steps, named), program.outputs)
        if other.has_control_flow and not branches.all_fit(other):
            return None
        return other if oracle.is_defined(other, most_elements=4e6) and shapes_of(other) == expected else None


def _value(text: str) -> int | float:
    return int(text) if text.lstrip("-").isdigit() else float(text)
