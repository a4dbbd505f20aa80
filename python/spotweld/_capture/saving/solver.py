"""Finds sizes that satisfy some conditions, or proves that there are none.

The search is branch and bound. The compiler's index expressions bound each condition over a box of sizes, and
Fourier-Motzkin elimination refutes what no box can, such as `a < b` together with `b < a`.
"""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from sympy.core.relational import Relational

from spotweld._base.errors import UnsupportedError
from spotweld._core import Size
from spotweld._importer.sizes.formulas import NoFormula, translate

Box = Mapping[Any, range]  # The values that each symbol may take. No range is empty.
Point = dict[Any, int]
_Inequality = dict[
    Any, int
]  # The sum of its terms, each times its coefficient, is at least 0. The constant's term is 1.

_Part = tuple[tuple[Any, range], ...]  # Of a box, for the symbols of one formula.

_REMEMBERED = 1 << 15  # Answers. Searches ask the same questions again and again, and SymPy is slow.
_MAX_BOXES = 5000  # A few seconds. The conditions of real models take under a hundred.
_MAX_INEQUALITIES = 200  # Elimination may square their number at each step.


class Undecided(Exception):
    """The search has given up."""


@functools.lru_cache(_REMEMBERED)
def _symbols(formula: Any) -> frozenset[Any]:
    return frozenset(formula.free_symbols)


def _part(box: Box, formula: Any) -> _Part:
    own = _symbols(formula)
    return tuple(item for item in box.items() if item[0] in own)


def holds_at(condition: Any, point: Point) -> bool:
    """True also where it divides by 0, so that neither it nor its negation rules such a point out."""
    own = _symbols(condition)
    return _holds(condition, tuple(item for item in point.items() if item[0] in own))


@functools.lru_cache(_REMEMBERED)
def _holds(condition: Any, values: tuple[tuple[Any, int], ...]) -> bool:
    try:
        return bool(condition.xreplace({symbol: sympy.Integer(x) for symbol, x in values}) == sympy.true)
    except ZeroDivisionError:
        return True


@functools.lru_cache(_REMEMBERED)
def _bounds(formula: Any, part: _Part) -> tuple[int, int] | None:
    """Of an integer, or of a condition's margin."""
    sizes = {}
    for id, (symbol, values) in enumerate(part):
        if len(values) == 1:
            sizes[symbol] = Size(values[0])
        elif values.step == 1:
            sizes[symbol] = Size.variable(id, values[0], values[-1], values[0])
        else:
            sizes[symbol] = Size.variable(id, 0, len(values) - 1, 0) * values.step + values[0]
    try:
        return translate(formula, sizes).bounds
    except (NoFormula, UnsupportedError, ZeroDivisionError):
        return None


def truth_in(condition: Any, box: Box) -> bool | None:
    """None unless it is known to be the same throughout the box."""
    part = _part(box, condition)
    if all(len(values) == 1 for _, values in part):
        return holds_at(condition, _corner(box))
    margin = _bounds(condition, part)
    return None if margin is None or margin[0] < 0 <= margin[1] else margin[0] >= 0


def _corner(box: Box) -> Point:
    return {symbol: values[0] for symbol, values in box.items()}


def _false_prefix(condition: Any, box: Box, symbol: Any, backwards: bool) -> int:
    """A number of the symbol's first or last values at which the condition is proved false."""
    values = box[symbol]

    def may_hold(count: int) -> bool:
        part = values[len(values) - count :] if backwards else values[:count]
        return truth_in(condition, {**box, symbol: part}) is not False

    return 0 if may_hold(1) else bisect.bisect_left(range(1, len(values) + 1), True, key=may_hold)


@functools.lru_cache(_REMEMBERED)
def _narrow_part(condition: Any, part: _Part) -> _Part | None:
    box = dict(part)
    for symbol in box:
        box[symbol] = box[symbol][_false_prefix(condition, box, symbol, backwards=False) :]
        if box[symbol]:
            box[symbol] = box[symbol][: len(box[symbol]) - _false_prefix(condition, box, symbol, backwards=True)]
        if not box[symbol]:
            return None
    return tuple(box.items())


def narrow(box: Box, conditions: Sequence[Any]) -> Box | None:
    """A box that has all the solutions, or None if there are none."""
    box = dict(box)
    for condition in conditions:
        if (part := _narrow_part(condition, _part(box, condition))) is None:
            return None
        box.update(part)
    return box


@functools.lru_cache(_REMEMBERED)
def _inequalities(condition: Any) -> list[_Inequality]:
    """What it implies, with each part that is not linear as a term of its own."""
    if not isinstance(condition, Relational) or not all(side.is_integer for side in condition.args):
        return []
    implied = []
    terms = sympy.expand_mul(condition.lhs - condition.rhs).as_coefficients_dict()
    if all(coefficient.is_Integer for coefficient in terms.values()):
        for sign in {"==": (1, -1), ">=": (1,), ">": (1,), "<=": (-1,), "<": (-1,), "!=": ()}[condition.rel_op]:
            inequality = {term: sign * int(coefficient) for term, coefficient in terms.items()}
            implied.append(inequality | {1: inequality.get(1, 0) - (condition.rel_op in ("<", ">"))})
    return implied


def _eliminate(term: Any, below: _Inequality, above: _Inequality) -> _Inequality:
    """Its constant is rounded down, since all terms are integers."""
    total = {x: below.get(x, 0) * -above[term] + above.get(x, 0) * below[term] for x in below | above}
    factor = math.gcd(*(coefficient for x, coefficient in total.items() if x != 1)) or 1
    return {x: coefficient // factor for x, coefficient in total.items() if coefficient}


@functools.lru_cache(_REMEMBERED)
def _replaced(condition: Any, replacements: tuple[tuple[Any, Any], ...]) -> Any:
    return condition.xreplace(dict(replacements))


def _substituted(conditions: Sequence[Any], box: Box) -> list[Any]:
    """What they imply once a symbol gives way to its one value, or to a symbol that it equals."""
    replacements = {symbol: sympy.Integer(values[0]) for symbol, values in box.items() if len(values) == 1}
    for condition in conditions:
        if isinstance(condition, sympy.Eq) and all(side.is_Symbol for side in condition.args):
            old, new = (replacements.get(side, side) for side in condition.args)
            if old.is_Symbol:
                replacements = {symbol: x.xreplace({old: new}) for symbol, x in replacements.items()} | {old: new}
    try:
        return [
            _replaced(x, own)
            for x in conditions
            if (own := tuple(y for y in replacements.items() if y[0] in _symbols(x)))
        ]
    except ZeroDivisionError:
        return []


def _contradict(conditions: Sequence[Any], box: Box) -> bool:
    conditions = [*dict.fromkeys([*conditions, *_substituted(conditions, box)])]
    if sympy.false in conditions:
        return True
    known = [inequality for condition in conditions for inequality in _inequalities(condition)]
    terms = [term for term in dict.fromkeys(itertools.chain(*known)) if term != 1]
    for term in terms:
        if (bounds := _bounds(term, _part(box, term))) is not None:
            known += [{term: 1, 1: -bounds[0]}, {term: -1, 1: bounds[1]}]
    numbers = {term: number for number, term in enumerate([1, *terms], start=1)}  # They hash faster than formulas.
    return _have_no_solution([{numbers[term]: x for term, x in inequality.items()} for inequality in known])


def _have_no_solution(known: list[_Inequality]) -> bool:
    """Eliminates the term that makes the fewest new inequalities, until a false one appears."""
    while True:
        tightest: dict[frozenset[tuple[int, int]], _Inequality] = {}  # Of those that differ only in their constants.
        for inequality in known:
            key = frozenset(item for item in inequality.items() if item[0] != 1 and item[1])
            if key not in tightest or inequality.get(1, 0) < tightest[key].get(1, 0):
                tightest[key] = inequality
        if tightest.pop(frozenset(), {}).get(1, 0) < 0:
            return True
        if not tightest:
            return False
        sides: dict[int, tuple[list[_Inequality], list[_Inequality]]] = collections.defaultdict(lambda: ([], []))
        for key, inequality in tightest.items():
            for term, coefficient in key:
                sides[term][coefficient < 0].append(inequality)
        term = min(sides, key=lambda x: (len(sides[x][0]) * len(sides[x][1]), x))
        pairs = itertools.islice(itertools.product(*sides[term]), _MAX_INEQUALITIES)
        known = [x for x in tightest.values() if not x.get(term)] + [_eliminate(term, *pair) for pair in pairs]


def _period(formula: Any, symbol: Any) -> int:
    """In steps of it, the formula's divisions by constants are linear in the symbol."""
    if symbol not in _symbols(formula):
        return 1
    period = math.lcm(*(_period(part, symbol) for part in formula.args))
    divides = type(formula).__name__ in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") and formula.args[1].is_Integer
    return period * abs(int(formula.args[1])) if divides else period


def _split(box: Box, condition: Any) -> list[Box]:
    """By remainders if the condition divides, and else in halves."""
    symbols = [symbol for symbol in box if symbol in _symbols(condition)]
    for symbol in symbols:
        values, period = box[symbol], _period(condition, symbol)
        if 1 < (missing := period // math.gcd(period, values.step)) < len(values):
            factor = min(sympy.primefactors(missing))
            return [{**box, symbol: values[start::factor]} for start in range(factor)]
    symbol = max(symbols, key=lambda x: len(box[x]))
    middle = len(box[symbol]) // 2
    return [{**box, symbol: box[symbol][:middle]}, {**box, symbol: box[symbol][middle:]}]


def _cases(condition: Any) -> list[list[Any]] | None:
    """Lists of simpler conditions. It holds exactly where all of one list do."""
    if isinstance(condition, sympy.And):
        return [list(condition.args)]
    if isinstance(condition, sympy.Or):
        return [[part] for part in condition.args]
    if isinstance(condition, sympy.Ne) and len(_symbols(condition)) > 1 and condition.lhs.is_integer:
        return [[relation(*condition.args, evaluate=False)] for relation in (sympy.Lt, sympy.Gt)]
    return None


def _search(whole: Box, conditions: Sequence[Any], most_boxes: int) -> Point | None:
    pending: list[tuple[Box, Sequence[Any]]] = [(whole, conditions)]
    for _ in range(most_boxes):
        if not pending:
            return None
        given, conditions = pending.pop()
        if (box := narrow(given, conditions)) is None:
            continue
        truths = {condition: truth_in(condition, box) for condition in conditions}
        if False in truths.values():
            continue
        unknown = [condition for condition, truth in truths.items() if truth is None]
        failing = next((condition for condition in unknown if not holds_at(condition, _corner(box))), None)
        if failing is None:
            return _corner(box)
        if _contradict(unknown, box):
            continue
        if (compound := next((x for x in unknown if _cases(x)), None)) is not None:
            unknown.remove(compound)
            pending += [(box, [*unknown, *case]) for case in reversed(_cases(compound) or ())]
        else:
            pending += [(part, unknown) for part in reversed(_split(box, failing))]
    raise Undecided


def find(box: Box, conditions: Sequence[Any], most_boxes: int = _MAX_BOXES) -> Point | None:
    """A point of the box at which all conditions hold, with small values. None is a proof. Raises Undecided."""
    if not all(holds_at(condition, {}) for condition in conditions if not _symbols(condition)):
        return None
    groups = [{symbol} for symbol in box]  # Those that no condition links are solved apart.
    for symbols in filter(None, (_symbols(condition) for condition in conditions)):
        groups = [*(x for x in groups if not x & symbols), set().union(*(x for x in groups if x & symbols))]
    point: Point = {}
    for group in groups:
        own = [sympy.to_nnf(x, simplify=False) for x in conditions if _symbols(x) & group]
        if (found := _search({symbol: box[symbol] for symbol in box if symbol in group}, own, most_boxes)) is None:
            return None
        point |= found
    return point
