"""Complex tensors compile, fuse and cross the boundary as real ones do."""

import math

import pytest
import torch
from programs import assert_identical, assert_like_eager, native, partly_eager
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld._tools import testing


def crandn(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def capture(f, *args, **options):
    return spotweld.capture(f, args, fallback=False, **options)


def agrees(f, *args):
    assert_like_eager(f, capture(f, *args), *args)


FUNCTIONS = """
    abs angle sgn sqrt rsqrt reciprocal exp expm1 log log1p sigmoid sin cos tan sinh cosh tanh asin acos atan asinh
    acosh atanh
""".split()  # noqa: SIM905


def test_functions_take_eagers_side_of_each_branch_cut():
    def f(z):
        return [getattr(torch, name)(z) for name in FUNCTIONS]

    steps = torch.tensor([-3, -0.9, -1e-3, -0.0, 0.0, 1e-3, 0.4, 2.5])
    z = torch.complex(*torch.meshgrid(steps, steps, indexing="ij")).flatten()
    z = z[z != 0]
    for name, got, want in zip(FUNCTIONS, capture(f, z)(z), f(z.cdouble()), strict=True):
        assert_close(got, want, rtol=1e-6, atol=0, check_dtype=False, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_arithmetic_promotes_as_in_eager(dtype):
    def f(z, x, n):
        return (z * x + n) / (z - 2j), torch.add(x, z, alpha=1 - 1j) ** 2, x * 1j, z == z.real, z.conj() * z

    agrees(f, crandn(3, 19, dtype=dtype), torch.randn(19), torch.arange(3)[:, None])


def test_division_and_magnitude_do_not_overflow():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j])
    quotient, magnitude = capture(lambda z: (z / z.conj(), z.abs()), z)(z)
    assert_close(quotient, torch.tensor([-0.28 + 0.96j, -0.28 - 0.96j]))
    assert_close(magnitude, torch.tensor([5e30, 5e-30]), atol=0, rtol=1e-6)


def test_products_and_reductions():
    def f(a, b):
        return a @ b.mH, torch.vdot(a[0], b[0]), a.sum(0), a.prod(1), a.var(), b.norm(), a.cumsum(1), a.any()

    agrees(f, crandn(4, 5), crandn(3, 5))


def test_moving_elements_keeps_their_bits():
    def f(z, x, i):
        placed = z.index_put((i,), z[:2] + 1j)
        padded = torch.nn.functional.pad(z, (1, 2), value=3)
        return torch.cat([z.mT.flip(0), x]), z[i], placed, padded, z.where(x.mT > 0, 2j), torch.full_like(z, 1 - 2j)

    given = crandn(3, 4), torch.randn(4, 3), torch.tensor([2, 0])
    assert_close(capture(f, *given)(*given), f(*given), rtol=0, atol=0, check_stride=True)
    with pytest.raises(IndexError):
        capture(f, *given)(*given[:2], torch.tensor([3, 0]))


def test_views_and_writes_share_memory_as_in_eager():
    def f(z, x):
        z.imag.add_(1)
        torch.view_as_complex(x).mul_(z[1])
        doubled = z * 2
        return doubled, doubled.real, z[1:].imag, x.view(torch.complex64)

    given = crandn(3, 4).real.round() + 1j, torch.arange(8.0).view(4, 2)
    ours, theirs = ([x.clone() for x in given] for _ in range(2))
    got = capture(f, *given)(*ours)
    assert_close((got, ours), (f(*theirs), theirs), check_stride=True)
    storages = [x.untyped_storage().data_ptr() for x in (*got, *ours)]
    assert storages[0] == storages[1] and storages[2:4] == storages[4:]


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rotary_embedding_is_one_kernel_for_any_length(dtype):
    def given(length):
        return torch.randn(2, length, 38, dtype=dtype), torch.polar(torch.ones(length, 19), torch.randn(length, 19))

    length = Dim("length", min=2)
    program = capture(rotate, *given(5), dynamic_shapes=({1: length}, {0: length}))
    for size in (2, 5, 16):
        x, turns = given(size)
        with testing.record() as record:
            assert_close(program(testing.guarded_copy(x), testing.guarded_copy(turns)), rotate(x, turns))
        assert record.launches == 1 and not record.compiled


@pytest.mark.filterwarnings("ignore::spotweld.FallbackWarning")
def test_a_lazily_conjugated_argument_is_not_read_raw():
    def f(z):
        return z * 1j + 1

    z = crandn(5)
    for program in (partly_eager(f), spotweld.capture(f, (z,))):
        for given in (z, z.conj(), z):
            assert_close(program(given), f(given))


def test_a_conjugate_is_computed_unless_it_is_returned_as_a_view():
    z = crandn(5)
    agrees(lambda z: (z.conj().imag + 1, (z * 2).conj()), z)
    with pytest.warns(spotweld.FallbackWarning, match="conjugated"):
        view = spotweld.capture(lambda z: (z.conj(), z + 1), (z,))(z)[0]
    assert view.is_conj() and view.data_ptr() == z.data_ptr()


def test_an_operator_without_a_complex_rule_runs_in_eager():
    def f(z):
        return torch.logcumsumexp(z * 2, 0) + 1

    with pytest.warns(spotweld.FallbackWarning, match="with complex numbers"):
        assert_like_eager(f, partly_eager(f), crandn(5))


def test_control_flow_carries_complex_state():
    def f(state, xs):
        last, all_states = scan(lambda h, x: (h * (0.5 + 0.5j) + x, h.abs()), state, xs)
        return torch.cond(last.abs().sum() > 1, lambda h: h * 1j, lambda h: h + 1, (last,)), all_states

    agrees(f, crandn(3), crandn(4, 3))


def test_gradients_even_if_autograd_conjugates_them_lazily():
    def f(z, w):
        return (z * w).exp() @ w / z.abs().sum()

    compiled = native(f)
    z, w = crandn(2, 3).requires_grad_(), crandn(3).requires_grad_()
    with torch.enable_grad():
        for finish in (torch.clone, torch.conj):
            upstream = crandn(2)
            got, want = (torch.autograd.grad(finish(g(z, w)), (z, w), upstream) for g in (compiled, f))
            assert_close(got, want)


def test_normal_draws_have_a_variance_of_one():
    draws = capture(torch.randn_like, crandn(20000))(crandn(20000))
    assert math.isclose(draws.var(), 1, rel_tol=0.05) and (draws.real * draws.imag).mean().abs() < 0.02


def test_a_real_stack_of_two_is_stored_interleaved():
    def f(x, y):
        return torch.stack([x + y, x * y], -1), torch.stack([x - y, y], -1).to(torch.int8)

    assert_identical(f, torch.arange(37.0), torch.ones(37))
