"""Linear algebra by the runtime's builtins, and unrolled for batches of small matrices."""

import pytest
import torch
from programs import native
from torch import linalg
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld._tools import testing

# Unrolled, one matrix for each task, and large enough for blocks and shared tiles.
SHAPES = [(33, 3), (2, 9), (211,)]


def capture(f, *args, **options):
    return spotweld.capture(f, args, fallback=False, **options)


def matrices(*shape):
    return torch.randn(shape, dtype=torch.float64)


def square(shape):
    return matrices(*shape, shape[-1])


def positive_definite(a):
    return a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype)


def agrees(f, *args, **tolerance):
    assert_close(capture(f, *args)(*map(testing.guarded_copy, args)), f(*args), check_stride=True, **tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_what_comes_from_lu(shape):
    def f(a, b):
        factors, pivots = linalg.lu_factor(a)
        solved = (
            linalg.solve(a, b),
            linalg.solve(a, b.mT, left=False),
            linalg.lu_solve(factors, pivots, b, adjoint=True),
        )
        return solved, linalg.inv(a), linalg.det(a / 4), linalg.slogdet(a), pivots, linalg.lu(b), linalg.lu(b.mT)

    agrees(f, square(shape), matrices(*shape, 2))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_what_comes_from_cholesky(shape):
    def f(a, b):
        lower, upper = linalg.cholesky(a), linalg.cholesky(a, upper=True)
        solved = linalg.solve_triangular(a / a.norm(), b, upper=True, unitriangular=True)
        return lower, upper, torch.cholesky_solve(b, lower), torch.cholesky_inverse(upper, True), solved

    agrees(f, positive_definite(square(shape)), matrices(*shape, 2))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_qr(shape):
    def f(a):
        reflections = torch.geqrf(a)
        return linalg.qr(a, "complete"), linalg.qr(a.mT), torch.ormqr(*reflections, a, transpose=True)

    agrees(f, matrices(*shape, shape[-1] - 1))


def test_ldl_of_an_indefinite_matrix():
    def f(a, b):
        factors, pivots = linalg.ldl_factor(a)
        return factors, pivots, linalg.ldl_solve(factors, pivots, b)

    a = square((3, 20))
    agrees(f, a + a.mT, matrices(3, 20, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_spectra_of_any_size_are_orthogonal_and_rebuild_their_matrix(dtype):
    def f(a):
        gram = a @ a.mT
        return linalg.svd(a, full_matrices=False), linalg.eigh(gram), linalg.eigh(gram, "U"), linalg.svdvals(a)

    program = capture(f, matrices(5, 7).to(dtype), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    graded = matrices(9, 9) * torch.logspace(0, -12, 9)
    hard = torch.zeros(4, 3), torch.ones(6, 6), torch.eye(5), graded, matrices(30, 2) @ matrices(2, 30)
    for a in (*hard, *(matrices(*shape) for shape in [(2, 2), (5, 7), (40, 9), (3, 50), (150, 130)])):
        a = a.to(dtype)
        (u, s, vh), *pairs, values = program(a)
        size, error = max(a.norm(), 1), 10 * max(a.shape) * torch.finfo(dtype).eps
        assert_close((s, values, u * s @ vh), (linalg.svdvals(a), s, a), rtol=0, atol=error * size)
        for w, q in pairs:
            assert_close((w, q * w @ q.mT), (linalg.eigvalsh(a @ a.mT), a @ a.mT), rtol=0, atol=error * size**2)
        for q in (u, vh.mT, *(q for _, q in pairs)):
            assert_close(q.mT @ q, torch.eye(q.shape[1], dtype=dtype), rtol=0, atol=error)


@pytest.mark.parametrize("shape", [(5, 5), (3, 9), (7, 4)], ids=str)
def test_small_matrices_have_eagers_signs(shape):
    agrees(
        lambda a: (linalg.svd(a, full_matrices=False), linalg.eigh(a @ a.mT if shape[0] < 7 else a[:, :4])),
        matrices(9, *shape),
    )


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
def test_rarer_forms():
    def f(a):
        reflections = linalg.householder_product(*torch.geqrf(a))
        roots = [getattr(linalg, name)(a @ a.mT) for name in ("matrix_sqrth", "polar") if hasattr(linalg, name)]
        return reflections, torch.lu_unpack(*linalg.lu_factor(a)), torch.triangular_solve(a, a, transpose=True), roots

    agrees(f, square((2, 5)))


def test_functions_of_a_matrix():
    def f(a):
        low_rank = a[..., :2] @ a[..., :2, :4]
        return linalg.pinv(low_rank), linalg.matrix_rank(low_rank), linalg.matrix_norm(a, "nuc")

    agrees(f, square((2, 6)))


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd"])
def test_least_squares(driver):
    def f(a, b):
        tall = linalg.lstsq(a, b, driver=driver), linalg.lstsq(a, b[:, 0], driver=driver)
        return tall, linalg.lstsq(a.mT.expand(2, -1, -1), b[None, :3], driver=driver)

    a, b = matrices(7, 3), matrices(7, 2)
    agrees(f, a, b)
    a[:, 2] = 0
    if driver == "gels":
        with pytest.raises(linalg.LinAlgError, match="full rank"):
            capture(f, a, b)(a, b)
    elif driver == "gelsd":
        agrees(f, a, b)


@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize(
    ("f", "fill", "message"),
    [
        (linalg.inv, 0, "singular"),
        (lambda a: linalg.solve(a, a[0, 0]), 1, "singular"),
        (linalg.cholesky, -1, "not positive-definite"),
        (lambda a: (linalg.svdvals(a), a + 1)[1], torch.nan, "non-finite"),
    ],
)
def test_it_raises_eagers_error(f, fill, message, batch):
    a = positive_definite(square((batch, 3)))
    programs = capture(f, a), native(f)
    a[-1] = fill
    for program in (f, *programs):
        with pytest.raises(linalg.LinAlgError, match=message):
            program(a)


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
@torch.enable_grad()
def test_gradients(shape):
    def f(a, b):
        gram = positive_definite(a)
        terms = linalg.solve(a, b), linalg.cholesky(gram), linalg.det(a), linalg.qr(a).R, linalg.eigh(gram)[1].square()
        return sum(term.sin().sum() for term in (*terms, linalg.svdvals(a)))

    args = square(shape).requires_grad_(), matrices(*shape, 2).requires_grad_()
    got, want = (torch.autograd.grad(g(*args), args) for g in (native(f), f))
    assert_close(got, want, rtol=1e-5, atol=1e-5)


def kalman_step(x, p, z, motion, sensor):
    x, p = motion @ x, motion @ p @ motion.mT + 0.01 * torch.eye(4)
    gain = linalg.solve(sensor @ p @ sensor.mT + torch.eye(2), sensor @ p).mT
    return x + gain @ (z - sensor @ x), p - gain @ sensor @ p


@pytest.mark.parametrize("batch", [2, 50])
def test_a_kalman_filter_is_saved(tmp_path, batch):
    p = positive_definite(torch.randn(batch, 4, 4))
    args = torch.randn(batch, 4, 1), p, torch.randn(batch, 2, 1), torch.randn(4, 4) / 2, torch.randn(2, 4)
    capture(kalman_step, *args).save(tmp_path / "f.weld", targets=["avx2"])
    assert_close(spotweld.load(tmp_path / "f.weld")(*args), kalman_step(*args), rtol=1e-4, atol=1e-4)
