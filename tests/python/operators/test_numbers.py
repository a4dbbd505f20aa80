"""Python's arithmetic on numbers that a program reads from tensors, and assertions on tensors."""

import math
import operator

import pytest
import torch
from programs import native
from torch.fx.experimental import sym_node

from spotweld._tools import testing

ON_NUMBERS = ("builtins.", "math.", "operator.", "torch.")
UNARY = {
    "abs": abs,
    "pos": operator.pos,
    "neg": operator.neg,
    "float": torch.sym_float,
    "_sym_sqrt": lambda a: math.sqrt(abs(a)),
}
BINARY = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    "truediv": lambda a, _: a / 4,
    "floordiv": lambda a, _: a // 3,
    "mod": lambda a, _: a % 3,
    "pow": lambda a, _: a**2,
}
ON_INTEGERS = {
    "and_": lambda a, b: (a > 0) & (b > 0),
    "or_": lambda a, b: (a > 3) | (b > 3),
    "xor": operator.xor,
    "lshift": lambda a, _: a << 2,
    "rshift": lambda a, _: a >> 1,
    "sym_max": torch.sym_max,
    "sym_min": torch.sym_min,
    "sym_not": lambda a, b: torch.sym_not(a > b),
    "sym_ite": lambda a, b: torch.sym_ite(a > 0, a, b),
    "sym_sum": lambda a, b: torch.sym_sum([a, b, 2]),
}
ROUNDINGS = {"trunc": math.trunc, "floor": math.floor, "ceil": math.ceil, "round": round}
NAMES = "sin cos tan asin acos atan sinh cosh tanh log2"
FUNCTIONS = {f"_sym_{name}": getattr(math, name) for name in NAMES.split()}


def test_every_operator_on_numbers_is_listed():
    names = {name.partition(".")[2] for name in testing.operator_names() if name.startswith(ON_NUMBERS)}
    assert names == {*UNARY, *BINARY, *ON_INTEGERS, *ROUNDINGS, *FUNCTIONS}
    traced = {function.__name__ for function in sym_node.METHOD_TO_OPERATOR.values()}
    assert traced - names == {"sym_float", "<lambda>"}  # The first is "float", and `is_integer` takes a guard.


def in_a_branch(g):
    """Where kernels do all arithmetic. It returns the result for a Python number."""

    def f(x):
        return torch.cond(x == x, *[lambda x: torch.scalar_tensor(g(x.item()), dtype=torch.float64)] * 2, (x,))

    compiled = native(f)
    return lambda a: compiled(torch.tensor(a, dtype=torch.float64 if isinstance(a, float) else torch.int64)).item()


@pytest.mark.parametrize("g", ROUNDINGS.values(), ids=ROUNDINGS)
def test_a_float_becomes_an_int(g):
    compiled = in_a_branch(g)
    for a in (0.5, 1.5, 2.5, -0.5, -2.5, -2.75, 3.0, 0.49999999999999994, 2.0**52 + 1, -(2.0**63)):
        assert compiled(a) == g(a)
    with pytest.raises(ValueError, match="NaN"):
        compiled(math.nan)
    for a in (2.0**63, -math.inf):
        with pytest.raises(RuntimeError, match="64 bits"):
            compiled(a)


@pytest.mark.parametrize("digits", [0, 2, 15])
def test_rounding_to_decimals_is_exact(digits):
    compiled = in_a_branch(lambda a: round(a, digits))
    near_ties = [(k + 0.5) / 10**digits for k in range(-150, 150)]
    for a in (*near_ties, 2.675, 1 / 3, 7.123456789012345, -1e-30, 1e300, math.inf):
        assert repr(compiled(a)) == repr(round(a, digits))


@pytest.mark.parametrize("g", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_math_function_gives_or_raises_what_python_does(g):
    compiled = in_a_branch(g)
    for a in (0.3, 0.0, -1.0, 1.5, 1000.0, math.inf, math.nan):
        try:
            expected = g(a)
        except (ValueError, OverflowError) as error:
            with pytest.raises(ValueError if isinstance(error, ValueError) else RuntimeError, match="math"):
                compiled(a)
        else:
            assert compiled(a) == pytest.approx(expected, rel=1e-15, nan_ok=True)


def test_the_logarithm_of_a_power_of_two_is_exact():
    compiled = in_a_branch(lambda a: math.ceil(math.log2(a)))
    for a in (2**k + step for k in range(1, 40) for step in (0, 1)):
        assert compiled(a) == math.ceil(math.log2(a))


@pytest.mark.parametrize(
    ("g", "good", "bad", "error", "message"),
    [
        (lambda a: a << 60, -8, 8, RuntimeError, "64 bits"),
        (lambda a: 40 >> a, 70, -1, ValueError, "negative shift"),
        (lambda a: a**-1.0, 4.0, 0.0, RuntimeError, "ZeroDivisionError"),
        (lambda a: a**0.5, 4.0, -4.0, RuntimeError, "complex"),
        (lambda a: a**3.0, math.inf, 1e200, RuntimeError, "OverflowError"),
    ],
)
def test_what_has_no_result_in_a_kernel_raises(g, good, bad, error, message):
    compiled = in_a_branch(g)
    assert compiled(good) == g(good)
    with pytest.raises(error, match=message):
        compiled(bad)


@pytest.mark.parametrize("g", [lambda n: int(n * 1.5) > 9, lambda n: math.floor(-n / 4), lambda n: round(n / 2)])
def test_a_rounded_size_in_a_branch(g):
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x + g(x.shape[0]), torch.neg, (x,))

    compiled = native(f, dynamic=True)
    for size in (7, 5, 8):
        assert torch.equal(compiled(torch.ones(size)), torch.ones(size) + g(size))


def test_integers_in_a_loop_agree_with_python():
    def f(x):
        def body(a, b, total):
            return a + 3, b - 2, total * 2 + torch.stack([x + g(a, b) for g in ON_INTEGERS.values()])

        return torch.while_loop(lambda a, *_: a < 9, body, (-4, 5, torch.zeros(len(ON_INTEGERS))))[2]

    with torch.compiler.set_stance("force_eager"):
        expected = f(torch.tensor(0.5))
    torch.testing.assert_close(native(f)(torch.tensor(0.5)), expected)


@pytest.mark.parametrize(
    "pairs", [[(7, 2), (-7, 2), (5, 5)], [(7.5, 2.0), (-0.25, 3.0), (1.5, 1.5)]], ids=["int", "float"]
)
def test_numbers_agree_with_python(pairs):
    def f(x, y):
        a, b = x.item(), y.item()
        numbers = [g(a) for g in UNARY.values()] + [g(a, b) for g in BINARY.values()]
        return [torch.scalar_tensor(number, dtype=torch.float64) for number in numbers]

    compiled = native(f)
    for a, b in pairs:
        torch.testing.assert_close(compiled(torch.tensor(a), torch.tensor(b)), f(torch.tensor(a), torch.tensor(b)))


def test_an_assertion_is_kept_where_no_result_has_elements():
    def f(x):
        torch._assert_async((x > 0).all(), "not all positive")
        return x[:0] + 1

    compiled = native(f)
    assert compiled(torch.ones(9)).shape == (0,)
    with pytest.raises(RuntimeError, match="not all positive"):
        compiled(torch.arange(9.0))


@pytest.mark.parametrize("message", [(), ("not all positive",)])
def test_an_assertion_is_kept(message):
    def f(x):
        torch.ops.aten._assert_tensor_metadata(x, dtype=torch.float32)
        torch._assert_async((x > 0).all(), *message)
        return x + 1

    compiled = native(f)
    assert torch.equal(compiled(torch.ones(9)), torch.full((9,), 2.0))
    with pytest.raises(RuntimeError, match=(*message, "nonzero")[0]) as raised:
        compiled(torch.arange(9.0))
    assert raised.type is RuntimeError
