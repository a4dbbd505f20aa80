"""Fits the polynomials and tables of the CPU's math functions, and prints src/cpu/math/coefficients.h.

Usage: python tools/fit_math.py | clang-format > src/cpu/math/coefficients.h
"""

import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np

Real = Any  # An mpmath number.
Curve = Callable[[Real], Real]

mp.mp.prec = 256
F32, F64 = 24, 53  # Bits in a significand.
POINTS = 240  # Where a fit is judged: ten or more for each ripple of the error.
LN2 = mp.log(2)


def rounded(value: Real, digits: int) -> Real:
    with mp.workprec(digits):
        return +mp.mpf(value)


def horner(coefficients: Sequence[Real], x: Any) -> Any:
    total = x * 0
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def lawson(basis: Any, target: Any) -> Any:
    """The combination of columns that is nearest to `target` at the worst row, by reweighted least squares."""
    weights = np.ones(len(target))
    for _ in range(60):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        weights *= np.abs(basis @ solution - target) + 1e-300
        weights = weights / weights.max() + 1e-12
    return solution


def fit(
    f: Curve, scale: Curve, span: tuple[Real, Real], degree: int, digits: int, fixed: Sequence[Real] = ()
) -> tuple[list[Real], float]:
    """Minimises the largest |p - f| / scale, and returns p's coefficients, lowest first, with that error.

    Each coefficient is rounded in turn and the later ones are fitted again, so that they make up for it.
    """
    middle, radius = mp.mpf(span[0] + span[1]) / 2, mp.mpf(span[1] - span[0]) / 2
    unit = np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)
    xs = np.array([middle + radius * u for u in unit])
    wanted, scales = np.array([f(x) for x in xs]), np.array([abs(scale(x)) for x in xs])
    # Chebyshev's polynomials keep the least squares well conditioned, and only corrections are solved for in doubles.
    chebyshev = [np.array([mp.mpf(1)]), np.array([-middle / radius, 1 / radius])]
    while len(chebyshev) <= degree:
        chebyshev.append(2 * np.convolve(chebyshev[-1], chebyshev[1]) - np.append(chebyshev[-2], [0, 0]))
    p = np.array([*fixed, *[mp.mpf(0)] * (degree + 1 - len(fixed))], dtype=object)
    for first in range(len(fixed), degree + 1):
        basis = np.polynomial.chebyshev.chebvander(unit, degree - first) * (xs**first / scales).astype(float)[:, None]
        for _ in range(2):
            correction = lawson(basis, ((wanted - horner(list(p), xs)) / scales).astype(float))
            for amount, term in zip(correction, chebyshev, strict=False):
                p[first : first + len(term)] += term * mp.mpf(amount)
        p[first] = rounded(p[first], digits)
    return list(p), float(max(abs((wanted - horner(list(p), xs)) / scales)))


def listed(values: Sequence[Real], digits: int) -> str:
    return "{" + ", ".join(str(np.float32(v)) + "F" if digits == F32 else repr(float(v)) for v in values) + "}"


def emit_array(name: str, comment: str, values: Sequence[Real], digits: int) -> None:
    print(f"// {comment}\nconstexpr std::array<double, {len(values)}> k{name} = {listed(values, digits)};")


def emit_by_width(name: str, comment: str, single: Sequence[Real], double: Sequence[Real]) -> None:
    print(f"// {comment}\nconstexpr ByWidth<{len(single)}, {len(double)}> k{name} =")
    print(f"{{{listed(single, F32)}, {listed(double, F64)}}};")


def emit_constant(name: str, value: Real, count: int = 2) -> None:
    def parts(digits: int) -> list[Real]:
        found: list[Real] = []
        for _ in range(count):
            found.append(rounded(value - sum(found), digits))
        return found

    emit_by_width(name, f"{mp.nstr(value, 6)}, as a sum.", parts(F32), parts(F64))


def reported(name: str, digits: int, result: tuple[list[Real], float]) -> list[Real]:
    print(f"{name}: {result[1] * 2**digits:.3f} units of 2^-{digits}", file=sys.stderr)
    return result[0]


def emit_polynomials() -> None:
    def both(name: str, comment: str, f: Curve, scale: Curve, span: tuple[Real, Real], *degrees: int) -> None:
        single, double = (
            reported(name, digits, fit(f, scale, span, degree, digits))
            for degree, digits in zip(degrees, (F32, F64), strict=True)
        )
        emit_by_width(name, comment, single, double)

    def odd(name: str, g: Curve, reach: Real, *degrees: int) -> None:
        def ratio(z: Real) -> Real:
            return g(mp.sqrt(z)) / mp.sqrt(z)

        comment = f"{name.lower()}(r) = r + r^3 P(r^2), for |r| <= {reach:.3}."
        both(name, comment, lambda z: (ratio(z) - 1) / z, lambda z: ratio(z) / z, (0, reach**2), *degrees)

    def one(name: str, comment: str, digits: int, good_to: int, f: Curve, scale: Curve, *how: Any, **more: Any) -> None:
        span, degree = how
        emit_array(name, comment, reported(name, good_to, fit(f, scale, span, degree, digits, **more)), digits)

    def log1p_rest(f: Real) -> Real:
        return (mp.log1p(f) - f) / f**2

    def atanh_ratio(z: Real) -> Real:
        return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    def erf_ratio(z: Real) -> Real:
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z)

    def gaussian(v: Real) -> Real:
        a = 1 / (v + mp.mpf(3) / 16) - 3
        return mp.exp(-a * a) / (a + 3)

    def erfc_rest(v: Real) -> Real:
        return mp.erfc(1 / (v + mp.mpf(3) / 16) - 3) / gaussian(v)

    def exp2(r: Real) -> Real:
        return 2**r

    comment = "e^r = 1 + r + r^2 P(r), for |r| <= ln(2) / 2."
    both("Exp", comment, lambda r: (mp.expm1(r) - r) / r**2, lambda r: mp.expm1(r) / r**2, (-0.347, 0.347), 4, 10)
    for entries, degree in ((8, 3), (32, 2)):
        comment = f"e^r = P(r), for |r| <= ln(2) / {2 * entries}."
        reach = LN2 / (2 * entries) * 1.001
        one(f"ExpBetween{entries}", comment, F32, F32, mp.exp, mp.exp, (-reach, reach), degree, fixed=[1])
    one("Exp2Short", "2^r = P(r) to 28 bits, for |r| <= 1/2.", F64, F32, exp2, exp2, (-0.5, 0.5), 6, fixed=[1])

    comment = "ln(1 + f) = f + f^2 P(f), for 1 + f within a factor of sqrt(2) of 1."
    one("Log", comment, F32, F32, log1p_rest, lambda f: mp.log1p(f) / f**2, (-0.293, 0.4143), 8)
    comment = "ln(1 + r) = r P(r), for |r| <= 1/30."
    one("LogBetween", comment, F32, F32, lambda r: mp.log1p(r) / r, lambda _: 1, (-0.0334, 0.0334), 3, fixed=[1])
    comment = "ln((1 + s) / (1 - s)) = 2 s + s^3 P(s^2), for |s| <= 0.172."
    one("LogOfRatio", comment, F64, F64, lambda z: (atanh_ratio(z) - 2) / z, lambda z: 2 / z, (0, 0.02945), 6)
    comment = "log2((1 + s) / (1 - s)) = s P(s^2) to 37 bits, for |s| <= 0.172."
    one("Log2Short", comment, F64, 37, lambda z: atanh_ratio(z) / LN2, lambda _: 2 / LN2, (0, 0.02945), 4)

    odd("Sin", mp.sin, 0.83, 3, 6)
    comment = "cos(r) = 1 + r^2 P(r^2), for |r| <= 0.83."
    both("Cos", comment, lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: 0.5 / z, (0, 0.83**2), 3, 6)
    odd("Asin", mp.asin, 0.5, 4, 12)
    odd("Atan", mp.atan, 1.0, 8, 19)

    comment = "erf(x) = x + x P(x^2), for |x| <= 1."
    one("Erf", comment, F64, F64, lambda z: erf_ratio(z) - 1, erf_ratio, (0, 1), 11)
    comment = "erfc(a) = e^(-a^2) u P(u - 3/16) with u = 1 / (a + 3): "
    one("ErfcShort", comment + "to 28 bits, for a <= 10.2.", F64, F32, erfc_rest, erfc_rest, (-0.112, 0.146), 10)
    comment += "to 2^-56, for 1 <= a <= 6."
    one("ErfcTail", comment, F64, F64, erfc_rest, lambda v: 0.5 / gaussian(v), (-0.0764, 0.0626), 11)


def nearly_exact(candidates: Any, f: Curve) -> Real:
    """The float32 among `candidates` at which f comes closest to a float32, so that a table loses nothing by it."""
    return min((rounded(c, F32) for c in candidates), key=lambda c: abs(f(c) - rounded(f(c), F32)))


def emit_log_table() -> None:
    inverses, logs = [1.0], [0.0]
    for j in range(1, 16):
        # An input just below 1 subtracts the rounded ln(2) from the upper entries, so they carry its error too.
        def entry(inverse: Real, upper: bool = j >= 7) -> Real:
            return -mp.log(inverse) + (rounded(LN2, F32) - LN2 if upper else 0)

        inverses.append(0.5 if j == 15 else nearly_exact(15 / (15 + j) + np.arange(-200, 200) * 2.0**-24, entry))
        logs.append(rounded(entry(inverses[-1]), F32))
    emit_array("LogInverses", "1 / c, for c near 1 + j / 15.", inverses, F32)
    emit_array("LogValues", "ln(c).", logs, F32)


def emit_piecewise(name: str, f: Curve, limit: float, vertex: float | None, pieces: int, degree: int) -> None:
    """Fits an odd f that rounds to 1 from `limit` on. Pieces are even, or widen along a parabola with this vertex."""
    top, end = pieces - 0.51, rounded(limit, F32)
    slope = rounded(top / limit if vertex is None else 2 * top / vertex, F32)
    bend = rounded(0 if vertex is None else -top / vertex**2, F32)
    inner = [2 * (j - 0.5) / (slope + mp.sqrt(slope**2 + 4 * bend * (j - 0.5))) for j in range(1, pieces)]
    rows, errors = [], []
    for low, high in pairwise([0, *inner, end]):

        def around(centre: Real, fixed: list[Real], digits: int, low: Real = low, high: Real = high) -> Any:
            def last_place(r: Real) -> Real:
                value = f(centre + r)
                return value if low == 0 else 2 ** mp.ceil(mp.log(value, 2))

            return fit(lambda r: f(centre + r), last_place, (low - centre, high - centre), degree, digits, fixed)

        if low == 0:
            centre, fixed = 0, [0, rounded(mp.diff(f, 0), F32)]
        elif high == end:
            centre, fixed = end, [1]
        else:
            middle, free = (low + high) / 2, around((low + high) / 2, [], F64)[0]
            candidates = np.linspace(-0.1, 0.1, 400) * float(high - low) + float(middle)
            centre, fixed = nearly_exact(candidates, lambda c, p=free, at=middle: horner(p, c - at)), []  # type: ignore[misc]
        coefficients, error = around(centre, fixed, F32)
        rows.append([centre, *coefficients])
        errors.append(f"{error * 2**F32:.2f}")
    print(f"{name}{pieces}:", *errors, file=sys.stderr)
    centres, *columns = (listed(column, F32) for column in zip(*rows, strict=True))
    print(f"constexpr Piecewise<{pieces}, {degree + 1}> k{name}{pieces} = {{")
    print(f"{listed([end, slope, bend], F32)[1:-1]}, {centres}, {{{{{', '.join(columns)}}}}}}};")


def main() -> None:
    print("// Written by tools/fit_math.py. The coefficients of a polynomial P are listed lowest first.")
    print('#pragma once\n\n#include "cpu/math/formula.h"\n\nnamespace spotweld::cpu {')
    print("// NOLINTBEGIN(modernize-use-std-numbers)\n")
    emit_constant("Ln2", LN2)
    emit_constant("Log2E", 1 / LN2)
    emit_constant("Log10E", mp.log10(mp.e))
    emit_constant("Log10Of2", mp.log10(2))
    emit_constant("HalfPi", mp.pi / 2, count=3)
    emit_polynomials()
    emit_array("Exp2Steps", "2^(j / 32).", [rounded(2 ** (mp.mpf(j) / 32), F32) for j in range(32)], F32)
    emit_log_table()
    print()
    emit_piecewise("Erf", mp.erf, 3.92, None, pieces=16, degree=5)
    emit_piecewise("Erf", mp.erf, 3.92, None, pieces=8, degree=6)
    emit_piecewise("Tanh", mp.tanh, 9.02, 7.9, pieces=16, degree=5)
    emit_piecewise("Tanh", mp.tanh, 9.02, 7.9, pieces=8, degree=7)
    print("\n// NOLINTEND(modernize-use-std-numbers)\n}  // namespace spotweld::cpu")


if __name__ == "__main__":
    main()
