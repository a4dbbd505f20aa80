import itertools
import random

import pytest
import sympy
from sympy import And, Eq, Ge, Gt, Le, Lt, Ne, Or
from torch.utils._sympy.functions import FloorDiv, Max, Mod

from spotweld._capture.saving.remainder import Remainder
from spotweld._capture.saving.solver import find, holds_at

a, b, c = sympy.symbols("a b c", integer=True)
WIDE = dict.fromkeys((a, b, c), range(2**31))


def random_condition(rng):
    def term(depth):
        if depth == 0:
            return rng.choice([a, b, a, b, sympy.Integer(rng.randrange(12))])
        left, right, k = term(depth - 1), term(rng.randrange(depth)), rng.randrange(2, 6)
        return rng.choice(
            [left + right, left - right, left * right, Max(left, right), FloorDiv(left, k), Mod(left**2, k)]
        )

    def relation():
        return rng.choice([Eq, Ne, Lt, Le, Gt, Ge])(term(rng.randrange(3)), term(rng.randrange(2)))

    return rng.choice([And, Or])(relation(), relation()) if rng.random() < 0.2 else relation()


def test_it_agrees_with_trying_every_point():
    rng, box, outcomes = random.Random(0), {a: range(9), b: range(1, 8)}, set()
    points = [dict(zip(box, values, strict=True)) for values in itertools.product(*box.values())]
    for _ in range(120):
        conditions = [random_condition(rng) for _ in range(3)]
        found = find(box, conditions)
        solutions = (point for point in points if all(holds_at(x, point) for x in conditions))
        assert found in solutions if found else next(solutions, None) is None, conditions
        outcomes.add(found is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "conditions",
    [
        [a < b, b < c, c < a],
        [a <= b, a >= b, Ne(a, b)],
        [Eq(2 * a, 2 * b + 1)],
        [Eq(Mod(a, 8), 0), Ne(Mod(a, 2), 0)],
        [Ne(Mod(a, 3), 0), Ne(Mod(a, 3), 1), Ne(Mod(a, 3), 2)],
        [Eq(Mod(a, 4), 0), Ne(4 * FloorDiv(a, 4), a)],
        [a * b > 4096, a * b <= 4096],
        [a > 1, b > 1, Eq(a * b, 1)],
        [FloorDiv(a, 1000) >= 2, a < 2000],
    ],
    ids=str,
)
def test_it_proves_that_an_unbounded_range_has_no_solution(conditions):
    assert find(WIDE, conditions) is None


def test_it_finds_the_one_size_that_is_left_among_billions():
    remainder = Remainder({a: range(2**31), b: range(2**31)})
    for region in ([a < 123_456_789], [a > 123_456_789], [Ne(b, a + 7)]):
        remainder.remove(region)
    assert remainder.pick({a: 2, b: 2}) == {a: 123_456_789, b: 123_456_796}
    remainder.remove([b > a])
    assert remainder.pick({a: 2, b: 2}) is None
