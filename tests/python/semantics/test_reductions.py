"""Ties, tails, empty tensors, accuracy and repeatability."""

import pytest
import torch
import torch.nn.functional as F
from programs import assert_identical, native


@pytest.mark.parametrize(
    "layout",
    [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x.mT[:, ::2], lambda x: x[:, :1].expand(-1, 40, -1)],
    ids=["contiguous", "permuted", "gapped", "expanded"],
)
def test_the_first_of_equal_values_wins_in_any_layout(layout):
    def f(x):
        return x.argmax(), x.argmin(), [(x.max(dim), x.argmin(dim)) for dim in range(3)], x.flip(2).argmax(2)

    assert_identical(f, layout(torch.randint(-20, 21, (3, 21, 70)).clamp(-18, 18).float()))


def test_the_first_of_equal_values_wins_in_a_split_reduction():
    x = torch.zeros(700, 1001)
    x[650, 3] = x[20, 900] = x[21, 900] = 1
    assert_identical(lambda x: (x.argmax(), x.t().argmax(), x.argmin(), x.argmax(0)), x)


@pytest.mark.parametrize("length", [1, 7, 17, 65])
def test_lanes_past_the_end_do_not_count(length):
    def f(x, flags):
        shifted = (x + 1).sum(1), (x == 0).any(1), (1 / (x / x)).prod(1), (x.abs() + 1).amin(1), x.argmax(1)
        return shifted, x.amax(1), flags.all(1), (~flags).sum(1), (flags.to(torch.int8) - 5).amax(1), x.cumsum(1)

    assert_identical(f, -torch.randint(2, 9, (3, length)).float(), torch.ones(3, length, dtype=torch.bool))


def test_padding_is_not_passed_through_what_came_before_it():
    def f(x):
        y = (1 / (x * x + 1)).floor() + 2
        windows = F.max_pool2d(-y, 3, 1, 1), F.avg_pool2d(y, 2, 2, 1), F.conv2d(y, torch.ones(3, 2, 3, 3), padding=2)
        return F.pad(y, (2, 17, 1, 0)), F.pad(F.pad(y, (1, 1), value=5) * 2, (-1, 3)).sum(-1), y.tril(), windows

    assert_identical(f, torch.randint(-1, 2, (1, 2, 6, 18)).float())


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)], ids=str)
def test_empty_tensors(shape):
    def f(x):
        reduced = x.sum(), x.prod(0), x.mean(0), x.any(1), x.all(0), x.logsumexp(1), x.cumsum(0), x.sort(1).values
        return reduced, x.t() @ x + 1, F.pad(x.exp(), (1, 2, 1, 0), value=3), torch.cat([x.flatten(), torch.ones(2)])

    assert_identical(f, torch.zeros(shape))


@pytest.mark.parametrize(
    ("f", "make"),
    [
        (lambda x: x.sum(), lambda: torch.full((6_000_001,), 0.3)),
        (lambda x: x.mean(0), lambda: torch.rand(500_000, 3) + 7),
        (lambda x: x.sum(1), lambda: torch.full((3, 400_000), 1.1)),
        (lambda x: x.cumsum(0)[::1000], lambda: torch.full((1_000_000,), 0.7)),
        (lambda x: x.sum(0), lambda: torch.ones(5000, 9, dtype=torch.bfloat16)),
        (lambda x: x.std(), lambda: torch.randn(300_000) + 1e5),
        (lambda x: x.var(0), lambda: torch.randn(3000, 20) - 3e4),
        (lambda x: F.layer_norm(x, (777,)), lambda: torch.randn(5, 777) + 1e3),
        (lambda x: x @ x.t(), lambda: torch.rand(20, 50_000)),
    ],
    ids=["sum", "outer", "rows", "scan", "bfloat16", "std", "variance", "layer_norm", "matmul"],
)
def test_the_error_is_within_a_small_factor_of_eagers(f, make):
    x = make()
    precise = f(x.double())
    ours, theirs = ((g(x).double() - precise).abs().max() for g in (native(f), f))
    assert ours <= 4 * (theirs + torch.finfo(x.dtype).eps * precise.abs().max())


def test_sums_and_scatters_have_the_same_bits_with_any_number_of_threads():
    def f(x, rows):
        flat = torch.zeros(7).index_put((rows.repeat(40) % 7,), x[:, :40].flatten(), accumulate=True)
        scattered = torch.zeros(50, 300).index_add(0, rows, x), x[:50].scatter_add(0, rows[:, None].expand_as(x), x)
        return flat, scattered, x.sum(), x.sum(0), x.var(), x.softmax(0), x.flatten().cumsum(0), x.t() @ x

    args, compiled, threads = (torch.randn(3000, 300), torch.randint(50, (3000,))), native(f), torch.get_num_threads()
    try:
        results = []
        for count in (1, 2, 3, 2):
            torch.set_num_threads(count)
            results.append(compiled(*args))
    finally:
        torch.set_num_threads(threads)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
    torch.testing.assert_close(results[0], f(*args), rtol=1e-3, atol=1e-2)
