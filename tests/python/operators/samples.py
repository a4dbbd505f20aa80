"""Turns a family of the table into programs: one for each dtype, and one for each layout and edge of shape."""

import dataclasses
import functools
import math

import torch
from fuzz import inputs
from fuzz.oracle import slack_of
from fuzz.program import Program, Step, evaluate
from fuzz.rules import Undefined
from torch.utils._python_dispatch import TorchDispatchMode

# Just below, at and just above 8 lanes (float32 under AVX2), 16 (under AVX-512) and 64 (bytes under AVX-512).
LENGTHS = (17, 7, 65, 16, 9, 63, 8, 33, 15, 64)
_LEADING = {1: (), 2: (3,), 3: (2, 4), 4: (2, 4, 5), 5: (1, 2, 2, 3)}


@dataclasses.dataclass(frozen=True)
class Variant:
    dtype: str | None  # None stands for float32, or else for the first dtype that a row accepts.
    shape: tuple[int, ...]
    layout: str = "contiguous"
    styles: tuple[str, ...] = ("edges", "holes", "spread", "small")  # The first for which eager defines the result.

    def __str__(self):
        return f"{self.dtype or 'usual'}-{'x'.join(map(str, self.shape)) or '0d'}-{self.layout}"


def variants(family, turn):
    """The turn pairs each family's dtypes with other lengths and layouts."""
    leading = _LEADING[family.rank or 2]
    found = [
        Variant(dtype, (*leading, LENGTHS[(k + turn) % 10]), ("contiguous", "contiguous", "offset")[(k + turn) % 3])
        for k, dtype in enumerate(inputs.DTYPES)
    ]
    plain = ("spread", "small")
    found += [Variant(None, (*leading, 19), layout, plain) for layout in ("transposed", "gapped", "expanded")]
    if family.rank in (None, 3, 4, 5):
        found.append(Variant(None, (*_LEADING[family.rank or 4], 9), "channels_last", plain))
    found.append(Variant(None, (0, *leading[1:], 9)[-len(leading) - 1 :] if leading else (0,)))
    if family.rank is None:
        found += [Variant(None, (3, 0)), Variant(None, (), styles=plain)]
    return found


class Operands:
    """What a row's braces may name. Rows share equal operands, so their kernels can fuse."""

    def __init__(self, variant, dtype, style, given):
        self._layout, self._dtype, self._style = variant.layout, dtype, style
        self._given = given  # From each input's code to its name.
        self._news = 0
        self.shape = variant.shape
        self.m, self.n = (1, 1, *self.shape)[-2:]
        self.k = (*self.shape, 1, 1)[1]  # The number of channels.
        self.dtype = f"torch.{dtype}"

    def __getitem__(self, name):
        if name not in dir(self):
            raise KeyError(name)
        return getattr(self, name)

    def _input(self, code):
        return self._given.setdefault(code, f"x{len(self._given)}")

    def _spell(self, seed, shape, dtype=None, style=None):
        return inputs.spell(seed, style or self._style, shape, dtype or self._dtype, self._layout)

    a = property(lambda self: self._input(self._spell(0, self.shape)))
    b = property(lambda self: self._input(self._spell(1, self.shape)))
    c = property(lambda self: self._input(self._spell(2, self.shape)))
    mask = property(lambda self: self.typed("bool"))
    unit = property(lambda self: self.fractions(*self.shape))
    above_one = property(lambda self: f"({self.unit} * 4 + 1.5)")

    # `a`, for rows that are tested in these dtypes alone.
    real = property(lambda self: self._only(inputs.FLOATS))
    wide = property(lambda self: self._only(("float32", "float64")))
    integer = property(lambda self: self._only(inputs.INTEGERS))
    number = property(lambda self: self._only(inputs.INTEGERS + inputs.FLOATS))

    def _only(self, dtypes):
        if self._dtype not in dtypes:
            raise TypeError
        return self.a

    @property
    def nonzero(self):
        code = self._spell(1, self.shape)
        return self._input(f"{code}.masked_fill({code} == 0, 1)")

    @property
    def unique(self):
        count = math.prod(self.shape)
        return self._input(f"distinct(0, ({count},), {count}, 0).view({self.shape}).to({self.dtype})")

    def typed(self, dtype):
        return self._input(self._spell(4, self.shape, dtype))

    def new(self, *shape):
        self._news += 1
        return self._input(self._spell(4 + self._news, shape))

    def positive(self, *shape):
        return self._input(f"{self._spell(3, shape, style='spread')}.abs()")

    def fractions(self, *shape):
        self._only(inputs.FLOATS)
        return self._input(f"({self._spell(3, shape, 'float64', 'spread')}.sigmoid() * 0.9 + 0.05).to({self.dtype})")

    def ascending(self, *shape):
        return self._input(f"{self._spell(3, shape, style='small')}.sort().values")

    def below(self, size, *shape):
        if size == 0 and math.prod(shape):
            raise IndexError
        return self._input(f"indices({size}, {shape}, {size})")

    def permutation(self, *shape):
        return self._input(f"distinct(0, {shape}, {shape[-1]}, {len(shape) - 1})")


class Builder:
    """Collects the rows that eager accepts in one variant."""

    def __init__(self, variant):
        self._variant = variant
        self._given = {}
        self._values = {}
        self.steps = []

    def add(self, row):
        for dtype in [self._variant.dtype] if self._variant.dtype else ("float32", "int8", "int64"):
            for style in self._variant.styles:
                try:
                    self.steps += self._steps(row, Operands(self._variant, dtype, style, self._given))
                    return True
                except Undefined:
                    continue
                except (RuntimeError, IndexError, ValueError, TypeError):
                    break
        return False

    def _steps(self, row, operands):
        code = eval(f'f"{row.code}"', {}, operands)
        for source, name in self._given.items():
            if name in Step(None, code).operands and name not in self._values:
                self._values[name] = evaluate(source, {})
        result = evaluate(code, self._values)
        codes = [code] if isinstance(result, torch.Tensor) else [f"{code}[{k}]" for k in range(len(result))]
        steps = [Step(f"v{len(self.steps) + k}", code, row.rule) for k, code in enumerate(codes)]
        for step in steps:
            slack_of(step, self._values)
        return steps

    def program(self):
        given = tuple(Step(name, code) for code, name in self._given.items())
        return Program(given, tuple(self.steps), tuple(step.name for step in self.steps)).pruned()


def program(family, variant):
    builder = Builder(variant)
    for row in family.rows:
        builder.add(row)
    return builder.program()


class Calls(TorchDispatchMode):
    """Notes the operators that eager runs."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(str(op))
        return op(*args, **(kwargs or {}))


@functools.cache
def survey(row, rank):
    """The dtypes in which the row is tested, and the operators that it calls."""
    dtypes, names = [], set()
    for dtype in inputs.DTYPES:
        builder = Builder(Variant(dtype, (*_LEADING[rank or 2], 8), styles=("spread", "small")))
        if builder.add(row):
            dtypes.append(dtype)
            made = builder.program()
            arguments, function = made.arguments(), made.function()
            with Calls() as calls:
                function(*arguments.values())
            names.update(calls.names)
    return dtypes, names
