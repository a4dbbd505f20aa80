"""Every shape of graph compiles, under every mode that eager has."""

import math

import pytest
import torch
import torch.nn.functional as F
from programs import assert_like_eager, native
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from spotweld._importer import decompositions, propagation
from spotweld._tools import testing

aten = torch.ops.aten


def test_constant_tensors_belong_to_their_graph_though_the_program_is_shared():
    x = torch.ones(3)
    with testing.record() as record:
        assert native(lambda x: x + torch.tensor([1.0, 2.0, 3.0]).square())(x).tolist() == [2, 5, 10]
        assert native(lambda x: x + torch.tensor([4.0, 5.0, 6.0]).square())(x).tolist() == [17, 26, 37]
    assert len(record.compiled) == 1


def test_a_returned_constant_is_new_in_each_call():
    compiled = native(lambda: torch.tensor([1.0, 2.0]))
    compiled().zero_()
    assert compiled().tolist() == [1, 2]


def test_no_inputs():
    assert native(lambda: torch.arange(5) * 2)().tolist() == [0, 2, 4, 6, 8]


def test_no_operators():
    x = torch.ones(2)
    module = make_fx(lambda x: (x, None, 3, x))(x)
    first, nothing, three, again = testing.compile_aten_graph(module, fallback=False)(x)
    assert first is x and again is x and nothing is None and three == 3


def test_numbers_come_back_as_numbers():
    compiled = native(lambda x, n: (x * n, n + 1, n > 2, x.sum().item()), dynamic=True)
    compiled(torch.ones(2), 3)
    _, *numbers = compiled(torch.ones(2), 4)
    assert [(type(n), n) for n in numbers] == [(int, 5), (bool, True), (float, 2.0)]


def test_an_item_stays_in_the_program():
    def f(x):
        return x / x.sum().item()

    assert_like_eager(f, native(f), torch.rand(9))


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexing_with_a_scalar_tensor(dynamic):
    def f(x, i):
        return x[i] + 1, x.permute(2, 1, 0)[:, i].t().exp(), x[..., i].sum()

    compiled = native(f, dynamic)
    for i in (2, -1, 0):
        assert_like_eager(f, compiled, torch.randn(3, 4, 5), torch.tensor(i))
    with pytest.raises(IndexError):
        compiled(torch.randn(3, 4, 5), torch.tensor(3))


def test_a_nested_region():
    @torch.compiler.nested_compile_region
    def block(x):
        return x.sin() * 2

    def f(x):
        return block(block(x)) + 1

    assert_like_eager(f, native(f), torch.randn(3))


def test_numbers_that_only_python_can_handle_are_no_fallback():
    def f(x, n):
        return x * float(n) + n * n % 7, n**2, x * math.sqrt(n)

    compiled = native(f)
    for n in (2, 3, 2**40, 2**70, 5):
        (a, square, b), expected = compiled(torch.ones(2), n), f(torch.ones(2), n)
        torch.testing.assert_close((a, b), expected[::2])
        assert square == n**2


def test_a_run_time_float_promotes_as_a_python_float():
    def f(x, n, s):
        return x == s, n * s

    compiled = native(f)
    for s in (0.5, 0.1, 0.3):
        assert_like_eager(f, compiled, torch.tensor(s), torch.arange(4), s)


def test_python_arithmetic_raises_pythons_errors():
    compiled = native(lambda x, s: x * (1 / s))
    assert [compiled(torch.ones(1), s).item() for s in (2.0, 4.0)] == [0.5, 0.25]
    with pytest.raises((ZeroDivisionError, torch._dynamo.exc.Unsupported), match=r"(?i)zero"):
        compiled(torch.ones(1), 0.0)


def test_an_operator_without_a_rule_is_decomposed(monkeypatch):
    library = torch.library.Library("frontend_decomposed", "DEF")
    library.define("twice_plus(Tensor x, float amount) -> Tensor")
    library.impl("twice_plus", lambda x, amount: x * 2 + amount, "CompositeExplicitAutograd")
    op = torch.ops.frontend_decomposed.twice_plus.default
    traced = []

    def in_place(x, amount):
        traced.append(amount)
        return x.mul(torch.tensor([2.0])).add_(amount)

    attempts = [lambda x, amount: NotImplemented, op, lambda x, amount: x.sum(), in_place]
    monkeypatch.setattr(decompositions, "candidates", lambda wanted: attempts if wanted is op else [])

    def f(x):
        return op(op(op(x, 1.0), 1.0), 3.0)

    assert_like_eager(f, native(f), torch.randn(4, 5))
    assert traced == [1.0, 3.0]


def test_corrected_strides_reach_what_follows(monkeypatch):
    def corrections(op, _arguments, results, _sample):
        return [(0, (1, results[0].shape[0]))] if op is aten.sin.default else []

    monkeypatch.setattr(propagation, "corrections", corrections)
    x = torch.randn(3, 4)
    doubled, flat = native(lambda x: (x.sin() * 2, x.sin().reshape(-1)))(x)
    assert doubled.stride() == (1, 3)
    torch.testing.assert_close((doubled, flat), (x.sin() * 2, x.sin().reshape(-1)))


def test_autocast():
    compiled = native(lambda x, w: F.linear(x, w).relu())
    x, w = torch.randn(4, 8), torch.randn(6, 8)
    assert compiled(x, w).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(x, w), F.linear(x, w).relu())


def test_inference_mode():
    def f(x):
        return x.add_(torch.tensor([1.0, 2.0]).exp()) * 2

    compiled = native(f)
    with torch.inference_mode():
        assert_like_eager(f, compiled, torch.randn(2))
        assert compiled(torch.randn(2)).is_inference()
    assert not compiled(torch.randn(2)).is_inference()


def test_the_default_dtype():
    def f(n):
        return n / 3, n == 2.0**24

    compiled = native(f)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            assert_like_eager(f, compiled, torch.tensor([2**24 + 1]))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_wrapper_subclass_is_compiled_through():
    a, b = torch.randn(5), torch.randn(5)
    result = native(lambda x: x.sin() + 1)(TwoTensor(a, b))
    torch.testing.assert_close((result.a, result.b), (a.sin() + 1, b.sin() + 1))


def test_random_numbers_follow_the_seed_even_in_the_call_that_compiles():
    compiled = native(lambda x: x + torch.rand_like(x))
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append([compiled(torch.zeros(8)).tolist() for _ in range(2)])
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] != draws[0][1]


def test_the_generator_is_left_alone_by_a_graph_that_draws_nothing():
    before = torch.get_rng_state()
    native(lambda x: F.mish(x) + 1)(torch.ones(8))
    assert torch.equal(torch.get_rng_state(), before)
