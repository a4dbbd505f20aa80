"""A write never overtakes a read, and results share memory exactly where eager's do."""

import pytest
import torch
import torch.nn.functional as F
from programs import assert_identical


def ramp(*shape):
    return (torch.arange(torch.Size(shape).numel()) % 251).float().view(shape)


def reverse(x):
    x.copy_(x.flip(0, 1))


def transpose(x):
    x.copy_(x.t() + 1)


def subtract_first_row(x):
    x.sub_(x[0].clone())


def smooth(x):
    x[1:-1] = x[:-2] + x[2:]


def subtract_column_maxima(x):
    x.sub_(x.amax(0))


def permute_rows(x):
    x.copy_(x[(torch.arange(len(x)) * 7 + 3) % len(x)])


def square_as_a_matrix(x):
    x.copy_((x % 3) @ (x % 2))


def scatter_from_itself(x):
    x.index_add_(0, torch.arange(len(x)).flip(0), x.clone())


def read_before_and_after(x):
    before = x.t() * 2
    x.add_(1)
    return before, x.t() * 2


@pytest.mark.parametrize("size", [19, 400])
@pytest.mark.parametrize(
    "f",
    [
        *(reverse, transpose, subtract_first_row, smooth, subtract_column_maxima),
        *(permute_rows, square_as_a_matrix, scatter_from_itself, read_before_and_after),
    ],
)
def test_a_write_does_not_overtake_a_read(f, size):
    assert_identical(f, ramp(size, size))


def test_arguments_trade_values():
    def f(a, b, c):
        kept = a.clone()
        a.copy_(b)
        b.copy_(c)
        c.copy_(kept)

    assert_identical(f, ramp(37), -ramp(37), ramp(37) * 2)


@pytest.mark.parametrize(
    "views",
    [lambda x: (x, x), lambda x: (x[:5], x[2:]), lambda x: (x, x.t()), lambda x: (x[:, ::2], x[:, ::2].t().t())],
    ids=["same", "shifted", "transposed", "gapped"],
)
def test_a_write_is_seen_through_an_overlapping_argument(views):
    def f(a, b):
        before = b + 0
        a.mul_(3)
        return before, b - 1

    assert_identical(f, *views(ramp(7, 7)))


def test_a_write_through_a_view_leaves_the_rest():
    def f(x):
        x[1::2].diagonal(1).neg_()
        x.view(-1)[5:40:3] = 7
        return x[1], x.amin(1)

    assert_identical(f, ramp(9, 11))


def test_a_write_through_a_view_of_another_dtype():
    def f(x):
        x.view(torch.int32).bitwise_xor_(-(2**31))
        return x * 2, x.view(torch.int16)

    assert_identical(f, ramp(3, 17))


def test_an_operator_that_changes_nothing_still_makes_a_new_tensor():
    def f(x):
        return (
            *(x - 0, x / 1, x**1, -(-x), x.flip(0).flip(0), x.roll(0, 0), x.repeat(1, 1), torch.cat([x])),  # noqa: B002
            *(F.pad(x, (0, 0)), x[None].sum(0), x.double().float(), x.where(torch.tensor(True), 0), x.clamp(min=-1)),
        )

    assert_identical(f, ramp(4, 5))


def test_equal_results_are_distinct_tensors():
    assert_identical(lambda x: (x + 1, x + 1, torch.zeros(3), torch.zeros(3)), ramp(9))


def test_what_is_a_view_in_eager_stays_one():
    def f(x):
        y = x * 2
        return x, x.float(), x.contiguous(), x[1:].t(), y, y[2], y.view(-1)[3:], y.expand(2, 4, 5)

    assert_identical(f, ramp(4, 5))
